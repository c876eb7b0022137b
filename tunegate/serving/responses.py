"""OpenAI's Responses API, without stored state: its request as a chat request, and its replies and events."""

import json
import uuid
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

from tunegate.serving.protocol import ApiError, ChatRequest, Json, Parts, as_event, parse, parse_object
from tunegate.serving.wire import Sent, Wire
from tunegate.wording import excerpt

_STATEFUL = ("previous_response_id", "conversation", "prompt", "background")
_NO_STATE = "needs stored state, and this endpoint keeps none. Send the whole conversation, with store: false"
_ONLY_AS = {"truncation": "disabled", "reasoning": {}, "stream_options": {}}
_LOGPROBS = "message.output_text.logprobs"


def read_request(body: bytes) -> ChatRequest:
    return parse(ChatRequest, json.dumps(as_chat_request(parse_object(body))).encode())


def as_chat_request(request: Json) -> Json:
    """A key that this does not know goes on to the chat request, which takes or refuses it."""
    given = {key: value for key, value in request.items() if value is not None}
    for key in _STATEFUL:
        if given.pop(key, None):
            raise ApiError(400, f"{key} {_NO_STATE}.", "unsupported_parameter", key)
    for key in ("n", "messages", "response_format"):
        if key in given:
            raise ApiError(400, f"{key} belongs to /v1/chat/completions.", "unsupported_parameter", key)
    if "input" not in given:
        raise ApiError(400, "input is missing.", param="input")
    given = {key: value for key, value in given.items() if _ONLY_AS.get(key) != value}
    try:
        form = given.pop("text", {}).get("format") or {"type": "text"}
        choice = given.pop("tool_choice", "auto")
        chat = {
            "messages": _messages(given.pop("instructions", None), given.pop("input")),
            "max_completion_tokens": given.pop("max_output_tokens", None),
            "logprobs": _LOGPROBS in given.pop("include", ()),
            "response_format": {"type": form["type"], "json_schema": form if "schema" in form else None},
            "tools": list(map(_function, given.pop("tools", ()))),
            "tool_choice": choice if isinstance(choice, str) else _function(choice),
        }
    except (TypeError, AttributeError, KeyError):
        raise ApiError(400, "input, text, tools or tool_choice has another form than the Responses API's.") from None
    return given | chat


def _function(tool: Json) -> Json:
    if tool["type"] != "function":
        raise ApiError(400, f"Tools of the type {excerpt(str(tool['type']))} are not supported.", param="tools")
    return {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}


def _messages(instructions: Any, items: Any) -> list[Json]:
    found: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
        match item.get("type", "message" if "role" in item else "item_reference"):
            case "message":
                found.append({"role": item["role"], "content": _content(item["content"])})
            case "function_call":
                if not found or found[-1]["role"] != "assistant":
                    found.append({"role": "assistant"})
                function = {"name": item["name"], "arguments": item["arguments"]}
                found[-1].setdefault("tool_calls", []).append(
                    {"id": item["call_id"], "type": "function", "function": function}
                )
            case "function_call_output":
                found.append({"role": "tool", "tool_call_id": item["call_id"], "content": _content(item["output"])})
            case "reasoning":
                pass
            case "item_reference":
                raise ApiError(400, f"A reference to an earlier item {_NO_STATE}.", param="input")
            case other:
                raise ApiError(400, f"Items of the type {excerpt(str(other))} are not supported.", param="input")
    return found


def _content(content: Any) -> Any:
    if isinstance(content, str):
        return content
    for part in content:
        if part["type"] not in ("input_text", "output_text", "text"):
            raise ApiError(400, f"The model reads only text, and not {excerpt(str(part['type']))}.", param="input")
    return [{"type": "text", "text": part["text"]} for part in content]


class ResponsesWire(Wire):
    id_prefix = "resp_"

    def __init__(self, asked: ChatRequest) -> None:
        super().__init__(asked)
        self._numbers = count()
        self._items = list[Json]()
        """The output so far. Only the last one may still grow."""
        self._has_begun = False

    def whole(self, replies: Sequence[Sent]) -> Json:
        self.step(0, replies[0], replies[0].sent)
        list(self._finishing(replies[0]))
        return self._response(replies[0], is_done=True)

    def step(self, index: int, reply: Sent, parts: Parts) -> bytes:
        return b"".join(self._growing(reply, parts))

    def ending(self, replies: Sequence[Sent]) -> bytes:
        events = b"".join(self._finishing(replies[0]))
        response = self._response(replies[0], is_done=True)
        return events + self._event(f"response.{response['status']}", response=response)

    def failure(self, error: ApiError) -> bytes:
        return self._event("error", **error.body(), code=error.code, message=str(error), param=error.param)

    def _growing(self, reply: Sent, parts: Parts) -> Iterator[bytes]:
        if not self._has_begun:
            self._has_begun = True
            for name in ("created", "in_progress"):
                yield self._event(f"response.{name}", response=self._response(reply, is_done=False))
        if parts.reasoning:
            yield from self._text("reasoning", parts.reasoning, [])
        if parts.content:
            yield from self._text("message", parts.content, reply.logprobs() if self.asked.logprobs else [])
        for call in parts.calls:
            yield from self._open("function_call", call_id=call["id"], name=call["function"]["name"], arguments="")
            self._items[-1]["arguments"] = call["function"]["arguments"]
            yield self._about_item("function_call_arguments.delta", delta=call["function"]["arguments"])

    def _finishing(self, reply: Sent) -> Iterator[bytes]:
        if not self._items:
            yield from self._text("message", "", [])
        yield from self._close("incomplete" if reply.finish_reason == "length" else "completed")

    def _text(self, kind: str, text: str, logprobs: list[Json]) -> Iterator[bytes]:
        name = "output_text" if kind == "message" else "reasoning_text"
        if not self._items or self._items[-1]["type"] != kind:
            own: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
            yield from self._open(kind, content=[], **own)
            self._items[-1]["content"].append({"type": name, "text": "", "annotations": [], "logprobs": []})
            yield self._about_item("content_part.added", content_index=0, part=self._items[-1]["content"][0])
        part = self._items[-1]["content"][0]
        part["text"] += text
        part["logprobs"] += logprobs
        yield self._about_item(f"{name}.delta", content_index=0, delta=text, logprobs=logprobs)

    def _open(self, kind: str, **fields: Any) -> Iterator[bytes]:
        if self._items:
            yield from self._close("completed")
        prefix = {"message": "msg", "reasoning": "rs", "function_call": "fc"}[kind]
        self._items.append({"id": f"{prefix}_{uuid.uuid4().hex}", "type": kind, "status": "in_progress"} | fields)
        yield self._about_item("output_item.added", item=self._items[-1])

    def _close(self, status: str) -> Iterator[bytes]:
        item = self._items[-1]
        item["status"] = status
        if item["type"] == "function_call":
            yield self._about_item("function_call_arguments.done", name=item["name"], arguments=item["arguments"])
        for part in item.get("content", ()):
            yield self._about_item(
                f"{part['type']}.done", content_index=0, text=part["text"], logprobs=part["logprobs"]
            )
            yield self._about_item("content_part.done", content_index=0, part=part)
        yield self._about_item("output_item.done", item=item)

    def _about_item(self, name: str, /, **fields: Any) -> bytes:
        place = {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1}
        return self._event(f"response.{name}", **place, **fields)

    def _event(self, name: str, /, **fields: Any) -> bytes:
        return f"event: {name}\n".encode() + as_event({"type": name, "sequence_number": next(self._numbers)} | fields)

    def _response(self, reply: Sent, *, is_done: bool) -> Json:
        asked, choice, form = self.asked, self.asked.tool_choice, self.asked.response_format
        found = {
            "id": self.id,
            "object": "response",
            "created_at": int(self.at),
            "model": reply.model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._items,
            "store": False,
            "parallel_tool_calls": True,
            "tools": [{"type": "function"} | tool["function"] for tool in asked.tools],
            "tool_choice": choice if isinstance(choice, str) else {"type": "function"} | choice["function"],
            "text": {
                "format": {"type": form.type} | (form.json_schema.model_dump(by_alias=True) if form.json_schema else {})
            },
            "temperature": asked.temperature,
            "top_p": asked.top_p,
        }
        if not is_done:
            return found
        prompt, answer = reply.token_counts()
        usage = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": answer,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": prompt + answer,
        }
        cut = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return (
            found
            | (cut if reply.finish_reason == "length" else {"status": "completed"})
            | {"usage": usage}
            | reply.judgement()
        )
