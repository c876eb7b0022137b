"""The forms in which a conversation can be handed to a template, and a stand-in that shows what a form loses."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

from tunegate.records import Chat, Message, tool_call


class MessageOutline(NamedTuple):
    role: str
    has_content: bool = True
    has_reasoning: bool = False
    calls: int = 0
    is_untrained: bool = False


class Outline(NamedTuple):
    """A conversation's roles and parts without its words. A template's behaviour depends on little else."""

    messages: tuple[MessageOutline, ...]
    has_tools: bool = False


TOOL_CALL = MessageOutline("assistant", has_content=False, calls=1)


@dataclass(frozen=True)
class Dialect:
    fold_system: bool
    text_arguments: bool
    content_parts: bool

    def translate(self, messages: list[Message]) -> list[dict[str, Any]]:
        return [self._translate(message) for message in (_fold(messages) if self.fold_system else messages)]

    def _translate(self, message: Message) -> dict[str, Any]:
        spoken: dict[str, Any] = dict(message)
        if self.text_arguments and "tool_calls" in message:
            spoken["tool_calls"] = [
                {**call, "function": {**call["function"], "arguments": _json(call["function"]["arguments"])}}
                for call in message["tool_calls"]
            ]
        # gpt-oss and LFM2 know reasoning by this name. gpt-oss refuses it beside both text and a call.
        if "reasoning_content" in message and not (message["content"] and "tool_calls" in message):
            spoken["thinking"] = message["reasoning_content"]
        if self.content_parts:
            spoken["content"] = [{"type": "text", "text": message["content"]}]
        return spoken


def dialects() -> Iterator[Dialect]:
    """Every dialect, starting with those that change the conversation least."""
    return (Dialect(*choice) for choice in product((False, True), repeat=3))


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _fold(messages: list[Message]) -> list[Message]:
    """Move each system message to the start of the user turn after it."""
    folded: list[Message] = []
    waiting: list[str] = []
    for message in messages:
        if message["role"] == "system":
            waiting.append(message["content"])
        elif waiting and message["role"] == "user":
            folded.append({**message, "content": "\n\n".join([*waiting, message["content"]])})
            waiting = []
        else:
            folded.append(message)
    return folded


def outline_of(chat: Chat) -> Outline:
    def outlined(message: Message) -> MessageOutline:
        return MessageOutline(
            message["role"],
            has_content=bool(message["content"]),
            has_reasoning="reasoning_content" in message,
            calls=len(message.get("tool_calls", ())),
            is_untrained="weight" in message,
        )

    return Outline(tuple(map(outlined, chat["messages"])), has_tools="tools" in chat)


def marker(kind: str, position: int, number: int = 0) -> str:
    return f"zq{kind}{position}n{number}qz"


def stand_in(outline: Outline) -> Chat:
    """A conversation of this outline, with a marker in place of each text."""
    messages: list[Message] = []
    unanswered: list[Any] = []
    for at, (role, has_content, has_reasoning, calls, untrained) in enumerate(outline.messages):
        message = Message(role=role, content=marker("content", at) if has_content else "")
        if has_reasoning:
            message["reasoning_content"] = marker("reasoning", at)
        if calls:
            message["tool_calls"] = [
                tool_call(at * 100 + n, marker("name", at, n), {"key": marker("argument", at, n)}) for n in range(calls)
            ]
            unanswered = list(message["tool_calls"])
        if role == "tool" and unanswered:
            call = unanswered.pop(0)
            message.update({"tool_call_id": call["id"], "name": call["function"]["name"]})
        if untrained:
            message["weight"] = 0
        messages.append(message)
    chat = Chat(messages=messages)
    if outline.has_tools:
        parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
        function = {"name": marker("tool", 0), "description": "A tool.", "parameters": parameters | {"required": []}}
        chat["tools"] = [{"type": "function", "function": function}]
    return chat
