"""The settings that say how a champion is served, and what is kept of its traffic."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_serializer, field_validator, model_validator

from tunegate.config.servers import Fallback
from tunegate.config.values import Count, Number, Seconds, Section, Variable, switch
from tunegate.wording import redacted

TRAFFIC_URL = "TUNEGATE_TRAFFIC_URL"
SystemPrompt = Literal["auto", "trained", "request"]


class Vllm(Section):
    vllm: str = Field(description="The address of a vLLM server that has the base model.")

    @field_validator("vllm")
    @classmethod
    def _is_an_address(cls, url: str) -> str:
        if not re.fullmatch(r"https?://\S+", url):
            raise ValueError("should be an address, as in http://127.0.0.1:8001")
        return url.rstrip("/").removesuffix("/v1")

    @field_serializer("vllm", when_used="json")
    def _without_secrets(self, url: str) -> str:
        return redacted(url)


def _engine(value: Any) -> Any:
    """Validate the long form by its own model, so that an error names one key and not every alternative."""
    if isinstance(value, dict):
        return Vllm.model_validate(value)
    if not isinstance(value, Vllm) and value not in ("builtin", "llama.cpp"):
        raise ValueError("should be builtin, llama.cpp or {vllm: URL}")
    return value


class Log(Section):
    retention: Seconds = Field(30 * 86400, description="How long a request is kept, unless training reads it.")
    url_env: Variable = Field(TRAFFIC_URL, description="The variable with a PostgreSQL URL. If it is unset: SQLite.")


class Endpoint(Section):
    engine: Annotated[Literal["builtin", "llama.cpp"] | Vllm, BeforeValidator(_engine)] = Field(
        "builtin", description="What computes the answers."
    )
    log: Annotated[Log | None, BeforeValidator(switch)] = Field(
        None, description="Keep requests and answers, so that they can get feedback."
    )
    fallback: Fallback | None = Field(None, description="The server that answers what the champion is not proven on.")
    canary: Number = Field(0.0, ge=0, lt=1, description="Share of requests that the newest undecided version answers.")
    system_prompt: SystemPrompt = Field(
        "auto", description="Whose system prompt the model gets. `auto`: the trained one for labels and JSON."
    )
    max_tokens: Count = Field(1024, description="The longest answer to a request that sets no limit.")
    max_requests: Count = Field(128, description="Requests in progress or waiting, above which more get a 429.")

    @model_validator(mode="before")
    @classmethod
    def _fallback_switches_the_log_on(cls, written: Any) -> Any:
        return {"log": True} | written if isinstance(written, dict) and written.get("fallback") else written

    @model_validator(mode="after")
    def _has_the_log_that_it_needs(self) -> Self:
        if self.fallback and not self.log:
            raise ValueError("a fallback's answers are kept in the log, so that cannot be switched off")
        if self.canary and not self.log:
            raise ValueError("a canary is judged by the scores of logged requests, so it needs log: true")
        return self
