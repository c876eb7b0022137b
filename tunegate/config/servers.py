"""The settings of the OpenAI-compatible servers that a pipeline asks: its teacher and its judge."""

import re
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field, field_validator

from tunegate.config.values import Count, Number, Positive, Section, Text, not_boolean


class Server(Section):
    url: str = Field(description="The base URL, as in `http://127.0.0.1:8080/v1`.")
    model: Text = Field(description="The model's name on that server.")
    key_env: str | None = Field(None, description="The environment variable that holds the key. Default: no key.")
    concurrency: Count = Field(4, le=256, description="Requests in progress at once.")
    max_requests: Count = Field(10_000, description="Cap on a run's requests. Cached answers take none.")
    max_tokens: Count = Field(1024, description="The longest reply.")
    temperature: Number | None = Field(
        0.0, ge=0, description="`null` sends none. So does 0, once the server refuses that."
    )
    timeout: Positive = Field(120.0, description="Seconds to wait for a reply.")
    retries: Annotated[int, BeforeValidator(not_boolean)] = Field(
        4, ge=0, le=20, description="Further tries after a rate limit, a time-out or a server's error."
    )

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


class Teacher(Server):
    system_prompt: Text | None = Field(None, description="The teacher's instructions. Default: the student's.")


class JudgeSettings(Server):
    rubric: Path | None = Field(None, description="A text file that says what makes an answer better.")
    structured: bool = Field(True, description="Send a JSON Schema for the verdict. `false` if the server refuses one.")
