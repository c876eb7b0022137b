"""Incrementally parses a streamed answer into its text, its reasoning and its tool calls."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from typing import Any, Self

from transformers.utils.chat_parsing.response_parser import ResponseParser
from transformers.utils.chat_parsing.response_templates import ResponseTemplate, load_response_template

from tunegate.data.templates.chat import ChatFormat
from tunegate.gate.metrics import calls_in
from tunegate.serving.protocol import Json, Parts, tool_call

_THINK = r"<think>|<seed:think>|\[THINK\]|<\|START_THINKING\|>|<\|channel>thought"
_THOUGHT = r"</think>|</seed:think>|\[/THINK\]|<\|END_THINKING\|>|<channel\|>"
_ANY_FAMILY = {
    "start_anchor": "\0",
    "fields": {
        "reasoning_content": {"open_pattern": _THINK, "close_pattern": _THOUGHT, "content": "text"},
        "content": {"content": "text"},
    },
}
_STILL_THINKING = re.compile(rf"(?:{_THINK})\s*\Z")
_MAY_OPEN_A_CALL = re.compile(r"[{\[<`]")


@dataclass(frozen=True)
class ResponseFormat:
    chat: ChatFormat
    template: ResponseTemplate
    is_known: bool
    """Whether the template is the family's own. Otherwise, only calls that are written as JSON are recognised."""

    @classmethod
    def of(cls, chat: ChatFormat) -> Self:
        tokenizer = copy(chat.template.tokenizer)
        if not tokenizer.response_template and re.search("tool|think", str(tokenizer.chat_template)):
            from trl.chat_template_utils import add_response_schema  # slow to import

            with suppress(ValueError):  # TRL does not know this family
                add_response_schema(tokenizer)
        own = tokenizer.response_template
        return cls(chat, load_response_template(own or _ANY_FAMILY), bool(own))


class AnswerParser:
    def __init__(self, form: ResponseFormat, prompt: str, tools: list[Json], stops: Sequence[str]) -> None:
        self._chat = form.chat
        self._content = _Text(stops)
        self._reasoning = _Text(())
        prefix = prompt if form.is_known else "".join(_STILL_THINKING.findall(prompt[-100:]))
        self._parser: ResponseParser | None = ResponseParser(form.template, prefix=prefix, tools=[*tools])
        self._names = [] if form.is_known else [each["function"].get("name") for each in tools]
        self._unparsed = ""
        """Text that may yet prove to be a call."""

    @property
    def is_stopped(self) -> bool:
        return self._content.is_stopped

    def take_as_content(self) -> None:
        """For JSON under a grammar, in whose strings no tag or brace means anything."""
        self._parser = None

    def feed(self, text: str) -> Parts:
        if self._parser:
            try:
                return self._parts_of(self._parser.feed(text))
            except (ValueError, TypeError):  # a malformed call, which the client gets as text
                self._parser = None
        text = self._unparsed + text
        self._unparsed = ""
        return self._as_content(text)

    def finish(self) -> Parts:
        parts = Parts()
        with suppress(ValueError, TypeError):  # a call that is cut short
            parts = self._parts_of(self._parser.finalize()[1] if self._parser else [])
        found = map(json.loads, calls_in(self._unparsed).elements())
        if calls := [tool_call(name, arguments) for name, arguments in found if name in self._names]:
            parts.calls += calls
        else:
            parts += self._as_content(self._unparsed)
        parts += Parts(self._content.finish(), self._reasoning.finish())
        return parts

    def _parts_of(self, events: list[Json]) -> Parts:
        parts = Parts()
        for event in events:
            match event:
                case {"type": "region_chunk", "field": "reasoning_content" | "thinking", "text": text}:
                    parts.reasoning += self._reasoning.add(self._chat.control_token.sub("", text))
                case {"type": "region_chunk", "field": "tool_calls", "text": text}:
                    self._unparsed += text
                case {"type": "region_chunk", "field": "content", "text": text}:
                    if self._names and (self._unparsed or _MAY_OPEN_A_CALL.search(text)):
                        start = 0 if self._unparsed else len(_MAY_OPEN_A_CALL.split(text)[0])
                        text, self._unparsed = text[:start], self._unparsed + text[start:]
                    parts += self._as_content(text)
                case {"type": "region_close", "field": "tool_calls", "value": value}:
                    parts.calls += map(_parsed_call, value if isinstance(value, list) else [value])
                    self._unparsed = ""
        return parts

    def _as_content(self, text: str) -> Parts:
        return Parts(self._content.add(self._chat.control_token.sub("", text)))


def _parsed_call(value: Any) -> Json:
    match value:
        case {"function": {"name": str(name), **rest}}:
            return tool_call(name, rest.get("arguments") or {})
    raise ValueError("the call has no name")


class _Text:
    """Streams text up to the first stop string, stripped of surrounding whitespace as the gate reads it.

    Text that may turn out to be trailing whitespace or the start of a stop string is held back.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self._has_begun = False
        self.is_stopped = False

    def add(self, text: str) -> str:
        text = self._held + text if self._has_begun else text.lstrip()
        if self.is_stopped or not text:
            return ""
        self._has_begun = True
        if ends := [text.index(stop) for stop in self._stops if stop in text]:
            self._held, self.is_stopped = "", True
            return text[: min(ends)]
        may_stop = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        sure = min(next(may_stop, len(text)), len(text.rstrip()))
        self._held = text[sure:]
        return text[:sure]

    def finish(self) -> str:
        return self._held.rstrip()
