"""A request to a pipeline that has a fallback. It may be one that only the fallback can read."""

import json
from dataclasses import dataclass
from typing import Any, Self

from tunegate.data.calls import Form, call_key
from tunegate.data.profile import system_prompt_of
from tunegate.data.sources.traffic import form_of
from tunegate.records import Chat
from tunegate.serving.intake import MAX_BODY_BYTES
from tunegate.serving.protocol import ApiError, ChatRequest, Json, parse
from tunegate.serving.relay import Relay
from tunegate.serving.wire import Wire

_NEUTRAL = {"response_format": {"type": "text"}, "tools": [], "tool_choice": "auto"}
_MOST_LOGGED_CHARACTERS = 100_000


@dataclass(frozen=True)
class Incoming:
    wire: Wire
    relay: Relay
    chat: Chat | None
    """None if a version cannot read it."""
    logged: Json
    """As `Exchange.chat`."""
    form: Form
    extras: Json
    """The options that only the fallback knows. A version answers without them, if it is proven on such calls."""
    call: int

    @classmethod
    def read(cls, kind: type[Relay], given: Json, size: int, name: str) -> Self:
        chat, options, extras = None, {}, {}
        try:
            if size > MAX_BODY_BYTES:
                raise ApiError(413, "Only the fallback reads so much.")
            request = kind.as_chat_request(given)
            names = ChatRequest.unsupported_in(request) + (["logit_bias"] if request.get("logit_bias") else [])
            extras = {name: request[name] for name in names}
            asked = parse(ChatRequest, json.dumps({key: request[key] for key in request.keys() - names}).encode())
            chat = asked.chat()
            stated = asked.model_dump(include=set(_NEUTRAL), by_alias=True, exclude_none=True)
            options = {key: value for key, value in stated.items() if value != _NEUTRAL[key]}
        except ApiError:
            user = given["user"][:512] if isinstance(given.get("user"), str) else None
            asked = ChatRequest.model_construct(model=name, messages=[], user=user)
        form, wire = form_of(json.dumps(options)), kind.wire(asked)
        messages: Any = chat["messages"] if chat else _texts_in(given)
        logged = {"messages": messages} | ({"options": options} if options else {})
        if chat and "tools" in chat and not form.function:
            logged["tools"] = chat["tools"]
        call = call_key(system_prompt_of(messages), form, extras)
        return cls(wire, kind(given, wire.id, f"{name}@fallback"), chat, logged, form, extras, call)


def _texts_in(given: Json) -> list[Json]:
    """The texts of a request that cannot be read, for the log."""
    turns = given.get("messages", given.get("input"))
    found = [{"role": "system", "content": given["instructions"]}] if "instructions" in given else []
    found += [each for each in turns if isinstance(each, dict)] if isinstance(turns, list) else [{"content": turns}]

    def text(content: Any) -> str:
        parts = content if isinstance(content, list) else [content]
        texts = (part.get("text") if isinstance(part, dict) else part for part in parts)
        return "\n".join(each for each in texts if isinstance(each, str))[: _MOST_LOGGED_CHARACTERS // len(found)]

    return [{"role": str(each.get("role", "user"))[:20], "content": text(each.get("content"))} for each in found]
