"""The settings of the OpenAI-compatible servers that a pipeline asks: its teacher, its judge and its fallback."""

import os
import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, field_validator

from tunegate.config.values import Count, Number, Positive, Section, Text, not_boolean
from tunegate.errors import InputError


class Address(Section):
    url: str = Field(description="The base URL, as in `http://127.0.0.1:8080/v1`.")
    model: Text = Field(description="The model's name on that server.")
    key_env: str | None = Field(None, description="The environment variable that holds the key. Default: no key.")
    timeout: Positive = Field(120.0, description="Seconds to wait for a reply.")

    @field_validator("url")
    @classmethod
    def _is_an_address_without_secrets(cls, url: str) -> str:
        if not re.fullmatch(r"https?://[^\s/]\S*", url):
            raise ValueError("should be an address, as in http://127.0.0.1:8080/v1")
        if re.search(r"://[^/]*@|[?#]", url):
            raise ValueError("should have no password and no query. Put the key into the variable that key_env names")
        return url.rstrip("/").removesuffix("/chat/completions")

    @field_validator("key_env")
    @classmethod
    def _is_not_the_key_itself(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
            raise ValueError("should name an environment variable, in capitals, and not be the key itself")
        return name

    def api_key(self, name: str) -> str:
        """`name` is the key of these settings.

        The result is never empty, or OpenAI's client would send OPENAI_API_KEY to a server that it was not meant for.
        """
        if not self.key_env:
            return "none"
        if not re.fullmatch(r"[!-~]+", key := os.environ.get(self.key_env, "").strip()):
            raise InputError(f"{name}: set the environment variable {self.key_env} to the server's key, and no more.")
        return key


class Server(Address):
    concurrency: Count = Field(4, le=256, description="Requests in progress at once.")
    max_requests: Count = Field(10_000, description="Cap on a run's requests. Cached answers take none.")
    max_tokens: Count = Field(1024, description="The longest reply.")
    temperature: Number | None = Field(
        0.0, ge=0, description="`null` sends none. So does 0, once the server refuses that."
    )
    retries: Annotated[int, BeforeValidator(not_boolean)] = Field(
        4, ge=0, le=20, description="Further tries after a rate limit, a time-out or a server's error."
    )


class Teacher(Server):
    system_prompt: Text | None = Field(None, description="The teacher's instructions. Default: the student's.")


class JudgeSettings(Server):
    rubric: Path | None = Field(None, description="A text file that says what makes an answer better.")
    structured: bool = Field(True, description="Send a JSON Schema for the verdict. `false` if the server refuses one.")


class Prices(Section):
    input: Number = Field(ge=0, description="Of a million tokens in prompts.")
    output: Number = Field(ge=0, description="Of a million tokens in answers.")


class Fallback(Address):
    max_disagreement: Number = Field(
        0.05, gt=0, lt=1, description="The largest share of requests that may get another answer than the fallback's."
    )
    sample: Number = Field(0.1, gt=0, le=1, description="Share of requests that always goes there, as evidence.")
    on_error: Literal["fail", "champion"] = Field("fail", description="`champion` answers while the fallback is down.")
    prices: Prices | None = Field(None, description="What it charges, for the figure of the money saved.")
