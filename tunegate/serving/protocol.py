"""OpenAI's chat completions on the wire: the request, an answer's parts and the errors. Also the feedback request."""

import json
import logging
import re
import uuid
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, RootModel, ValidationError, model_validator

from tunegate.answers.schemas import MOST_CHARACTERS, Schema, SchemaError, normal_form
from tunegate.config.values import listed
from tunegate.data.accounting import RowError
from tunegate.data.questions import question
from tunegate.errors import InputError, TransientError, explained
from tunegate.records import Chat
from tunegate.wording import excerpt, unquoted

logger = logging.getLogger(__name__)
Json = dict[str, Any]
_Body = TypeVar("_Body", bound=BaseModel)
_WITHOUT_EFFECT = {"metadata", "store", "service_tier", "parallel_tool_calls", "safety_identifier", "prompt_cache_key"}
_ONLY_AS = {"modalities": ["text"]}
_MOST_VALUES = 32_768  # validation holds the interpreter for as long as it takes
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class ApiError(InputError):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    def body(self) -> Json:
        kind = _ERROR_TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    logger.warning("A request has failed. %s", unquoted(explained(error)))
    return ApiError(503 if isinstance(error, TransientError) else 500, explained(error))


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class _Message(_Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[Json], Field(fail_fast=True)] | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[Json], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None


class _StreamOptions(_Strict):
    include_usage: bool | None = False


class Sampling(_Strict):
    """The defaults give the answer that the gate has judged."""

    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(0, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: Annotated[list[Annotated[str, Field(min_length=1, max_length=256)]], BeforeValidator(listed)] = Field(
        [], max_length=16
    )
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    presence_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]] = Field(
        {}, max_length=1024
    )


class _NamedSchema(_Strict):
    name: str = "answer"
    definition: Json = Field({"type": "object"}, alias="schema")


class _ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _NamedSchema | None = None


@dataclass(frozen=True)
class Output:
    """The JSON that a request demands: as its content, or as the arguments of one of some functions."""

    param: str
    schemas: dict[str | None, Schema]
    """By the function's name, or under None for the content."""

    @classmethod
    def of(cls, param: str, given: dict[str | None, Any]) -> Self:
        if len(json.dumps(list(given.values()))) > MOST_CHARACTERS:
            raise ApiError(
                400, f"{param}: larger than {MOST_CHARACTERS:,} characters, which is the limit.", param=param
            )
        try:
            return cls(param, {name: normal_form(own) for name, own in given.items()})
        except SchemaError as error:
            raise ApiError(400, f"{param}: the schema {error}.", "invalid_json_schema", param) from None

    @property
    def is_call(self) -> bool:
        return None not in self.schemas


class ChatRequest(Sampling):
    model: str = Field(max_length=200)
    messages: list[_Message] = Field(min_length=1, max_length=2048, fail_fast=True)
    tools: list[Json] = Field([], max_length=128)
    tool_choice: str | Json = "auto"
    response_format: _ResponseFormat = _ResponseFormat()
    n: int = Field(1, ge=1, le=16)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    user: str | None = Field(None, max_length=512)

    @model_validator(mode="before")
    @classmethod
    def _nothing_is_ignored(cls, given: Any) -> Any:
        """Null stands for the default. An option that would have changed the answer is refused."""
        if not isinstance(given, dict):
            return given
        given = {key: value for key, value in given.items() if value is not None}
        for key in cls.unsupported_in(given):
            how = f", except as {json.dumps(_ONLY_AS[key])}" if key in _ONLY_AS else ""
            raise ApiError(400, f"{excerpt(key)} is not supported{how}.", "unsupported_parameter", excerpt(key))
        if given.get("top_logprobs") and not given.get("logprobs"):
            raise ApiError(400, "top_logprobs needs logprobs: true.", param="top_logprobs")
        return given

    @classmethod
    def unsupported_in(cls, given: Json) -> list[str]:
        others = given.keys() - cls.model_fields.keys() - _WITHOUT_EFFECT
        return sorted(key for key in others if given[key] not in (None, _ONLY_AS.get(key)))

    def chat(self) -> Chat:
        turns = [message.model_dump(exclude_none=True) for message in self.messages]
        try:
            return question(turns, {"tools": self.tools} if self.tools and self.tool_choice != "none" else {})
        except RowError as error:
            raise ApiError(400, f"The conversation cannot be read: {error}.", param="messages") from None

    def output(self) -> Output | None:
        """A forced call has no content, so `response_format` does not apply to it."""
        if self.tool_choice not in ("auto", "none"):
            return Output.of("tools", self._forced_functions())
        form = self.response_format
        if form.type == "text":
            return None
        if form.type == "json_schema" and not form.json_schema:
            raise ApiError(400, "response_format: the key json_schema is missing.", param="response_format")
        return Output.of("response_format", {None: (form.json_schema or _NamedSchema()).definition})

    def _forced_functions(self) -> dict[str | None, Any]:
        functions: dict[str | None, Any] = {}
        for tool in self.tools:
            match tool:
                case {"function": {"name": str(name), **rest}}:
                    functions[name] = rest.get("parameters") or {"type": "object", "additionalProperties": False}
        match self.tool_choice:
            case "required" if functions:
                return functions
            case {"type": "function", "function": {"name": str(name)}} if name in functions:
                return {name: functions[name]}
        problem = 'tool_choice should be "auto" or "none", or else "required" or a function, which tools must list.'
        raise ApiError(400, problem, param="tool_choice")


def tool_call(name: str, arguments: Any) -> Json:
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": {"name": name, "arguments": text}}


@dataclass
class Parts:
    """An answer, or what a step has added to it."""

    content: str = ""
    reasoning: str = ""
    calls: list[Json] = field(default_factory=list)

    def __iadd__(self, more: "Parts") -> Self:
        self.content += more.content
        self.reasoning += more.reasoning
        self.calls += more.calls
        return self

    def fields(self) -> Json:
        named = {"content": self.content, "reasoning_content": self.reasoning, "tool_calls": self.calls}
        return {name: value for name, value in named.items() if value}

    def message(self) -> Json:
        return {"role": "assistant", "content": None if self.calls else ""} | self.fields()


class Feedback(_Strict, extra="forbid"):
    id: str = Field(max_length=200)
    answer: Annotated[str, Field(pattern=r"\S")] | Json | list[Any] | None = None
    score: float | None = Field(None, ge=0, le=1)

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.answer is None and self.score is None:
            raise ValueError("give the right answer, or a score from 0 to 1")
        return self


def parse(kind: type[_Body], body: bytes) -> _Body:
    if body.count(b",") >= _MOST_VALUES and _STRING.sub(b"", body).count(b",") >= _MOST_VALUES:
        raise ApiError(413, f"The body has more than {_MOST_VALUES:,} JSON values, which is the limit.")
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        first = error.errors()[0]
        param = excerpt(".".join(map(str, first["loc"])))
        problem = first["msg"].removeprefix("Value error, ")
        if first["type"] == "extra_forbidden" and len(first["loc"]) == 1:
            problem = f"no such key. The keys are {', '.join(kind.model_fields)}"
        raise ApiError(400, f"{param or 'The body'}: {problem}.", param=param or None) from None


def parse_object(body: bytes) -> Json:
    return parse(RootModel[Json], body).root


def as_event(data: Json) -> bytes:
    return f"data: {json.dumps(data)}\n\n".encode()
