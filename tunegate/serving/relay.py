"""Reads the fallback's reply as it passes through, whole or as events, and gives it this endpoint's id and model name.

There is a class for each of OpenAI's two routes. All else in a reply stays as it is.
"""

import json
import re
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from tunegate.serving.protocol import ApiError, Json
from tunegate.serving.responses import ResponsesWire, as_chat_request
from tunegate.serving.wire import ChatWire, Wire

_ENDS_OUR_ID = "."
_LOCAL_ID = re.compile("resp_[0-9a-f]{12}4[0-9a-f]{19}")


def own_id(reply_id: str) -> str:
    """The id under which a reply is logged."""
    return reply_id.partition(_ENDS_OUR_ID)[0]


class Relay(ABC):
    path: ClassVar[str]
    wire: ClassVar[type[Wire]]

    def __init__(self, given: Json, id_: str, model: str) -> None:
        self._given, self._id, self._model = given, id_, model
        self.message: Json = {"role": "assistant", "content": ""}
        """The first choice so far, in the form of a chat completion's."""
        self.ending: str | None = None
        """Its finish_reason."""
        self.tokens: tuple[Any, Any] = None, None
        """Of the prompt and of the answer."""
        self.is_finished = self.has_failed = self.is_unreadable = False

    @staticmethod
    def as_chat_request(given: Json) -> Json:
        return given

    @property
    def may_be_continued(self) -> bool:
        """Whether a later request may refer to this one by its id, which only the fallback could resolve."""
        return False

    def request(self, model: str) -> Json:
        """What the fallback gets."""
        return self._given | {"model": model}

    @abstractmethod
    def read(self, part: Json, *, is_whole: bool) -> Json:
        """Take in a whole reply or one event, and return it for the client."""

    def _add(self, name: str, text: Any) -> None:
        if isinstance(text, list):  # some servers give parts, among them their reasoning
            text = "".join(part["text"] for part in text if part.get("type") == "text")
        if text:
            self.message[name] = self.message.get(name, "") + text

    def _add_to_call(self, at: int, id_: str | None, function: Json) -> None:
        calls = self.message.setdefault("tool_calls", [])
        if at >= len(calls):
            calls.append({"id": id_, "type": "function", "function": {"name": "", "arguments": ""}})
        own = calls[min(at, len(calls) - 1)]["function"]
        for name in own:
            added = function.get(name) or ""
            own[name] += added if isinstance(added, str) else json.dumps(added, ensure_ascii=False)


class ChatRelay(Relay):
    path, wire = "chat/completions", ChatWire

    def __init__(self, given: Json, id_: str, model: str) -> None:
        super().__init__(given, id_, model)
        self._ended = 0

    def read(self, part: Json, *, is_whole: bool) -> Json:
        if "choices" not in part:
            return part
        for choice in part["choices"] or ():
            self._ended += bool(choice.get("finish_reason"))
            if not choice.get("index"):
                self._read_choice(choice.get("message" if is_whole else "delta") or {})
                self.ending = choice.get("finish_reason") or self.ending
        if usage := part.get("usage"):
            self.tokens = usage.get("prompt_tokens"), usage.get("completion_tokens")
        self.is_finished = is_whole or self._ended >= (self._given.get("n") or 1)
        return part | {"id": self._id, "model": self._model}

    def _read_choice(self, said: Json) -> None:
        for name in ("content", "refusal"):
            self._add(name, said.get(name))
        for at, call in enumerate(said.get("tool_calls") or ()):
            self._add_to_call(
                at if call.get("index") is None else call["index"], call.get("id"), call.get("function") or {}
            )


class ResponsesRelay(Relay):
    """The fallback may store a response, so its own id stays behind ours, and is what a later request hands back."""

    path, wire = "responses", ResponsesWire

    @staticmethod
    def as_chat_request(given: Json) -> Json:
        return as_chat_request(given)

    @property
    def may_be_continued(self) -> bool:
        return self._given.get("store") is not False

    def request(self, model: str) -> Json:
        earlier = self._given.get("previous_response_id")
        theirs = earlier.partition(_ENDS_OUR_ID)[2] if isinstance(earlier, str) else None
        if isinstance(earlier, str) and not theirs and _LOCAL_ID.fullmatch(earlier):
            problem = "That response was given here, and the fallback does not know it. Send the whole conversation."
            raise ApiError(400, problem, "previous_response_not_found", "previous_response_id")
        return super().request(model) | ({"previous_response_id": theirs} if theirs else {})

    def read(self, part: Json, *, is_whole: bool) -> Json:
        response = part if is_whole else part.get("response")
        if not (response and "id" in response):
            return part
        if is_whole or response.get("status") not in (None, "queued", "in_progress"):
            self._read_response(response)
        stamped = response | {"id": f"{self._id}{_ENDS_OUR_ID}{response['id']}", "model": self._model}
        return stamped if is_whole else part | {"response": stamped}

    def _read_response(self, response: Json) -> None:
        for at, item in enumerate(response.get("output") or ()):
            if item["type"] == "function_call":
                self._add_to_call(at, item.get("call_id"), item)
            for part in item["content"] if item["type"] == "message" else ():
                self._add("content", part.get("text"))
                self._add("refusal", part.get("refusal"))
        is_filtered = (response.get("incomplete_details") or {}).get("reason") == "content_filter"
        is_complete = response.get("status", "completed") == "completed"
        self.ending = "stop" if is_complete else "content_filter" if is_filtered else "length"
        usage = response.get("usage") or {}
        self.tokens, self.is_finished = (usage.get("input_tokens"), usage.get("output_tokens")), True
