"""Reads what one turn holds: its text, reasoning, tool calls and results, and whether it is trained."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tunegate.data.accounting import CUT_OFF, RowError, malformed, unsure
from tunegate.data.shapes.dialects import (
    ABOUT_THE_LOSS,
    ENDINGS,
    PART_KEYS,
    PARTS,
    TURN_KEYS,
    VERDICTS,
    is_numbering,
    is_rating,
)
from tunegate.data.shapes.turns import Turn, fields
from tunegate.data.shapes.values import as_flag, as_object, as_switch, as_text, is_verdict
from tunegate.wording import quoted


class TurnFlag(NamedTuple):
    """A key of an answer that is not read, and whose value may be a flag, a verdict or a rating."""

    keys: tuple[str, ...]
    """The key, or that of an object and one inside it."""
    value: str


Remark = Callable[[str | TurnFlag], None]
"""A callback that collects a note for the user on how a row was read, or a flag to be counted."""
ANSWER = "an answer"
_PYTHON = re.compile(r"\[?\[?\{'|\[\[?'|\[\w+Message\(")
_KEYS_OF_TEXT = {"type", "text", "value", "content", "annotations", "logprobs", "citations", "cache_control"}


def is_typed_parts(value: Any) -> bool:
    """Whether a cell is a list of parts that say their type, with text among them. JSON may look much the same."""

    def is_part(part: Any) -> bool:
        kind = PARTS(part.get("type")) if isinstance(part, dict) else None
        return kind is not None and (kind != "text" or part.keys() <= _KEYS_OF_TEXT)

    return isinstance(value, list) and all(map(is_part, value)) and "text" in map(kind_of_part, value)


def has_parts(content: Any) -> bool:
    parts = content.get("parts", [content]) if isinstance(content, dict) else content
    return isinstance(parts, list) and any(isinstance(part, dict) and kind_of_part(part) for part in parts)


def text_of_content(content: Any, what: str, remark: Remark) -> str:
    return Content.of(content, what, remark).text


def said_as_json(value: Any, what: str, remark: Remark) -> str:
    """A cell as text. A list or an object becomes JSON, with a remark to the user."""
    if isinstance(value, list | dict) and value:
        remark(f"{what} is {'a list' if isinstance(value, list) else 'an object'}, and is trained as JSON text")
    elif isinstance(value, str) and _PYTHON.match(value) and value.rstrip()[-1] in "]}":
        remark(f"{what} looks like a list or an object as Python prints it, and is trained as that text")
    return as_text(value)


@dataclass
class Content:
    """All that the parts of one turn hold."""

    text: str = ""
    reasoning: str = ""
    calls: list[Any] = field(default_factory=list)
    results: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def of(cls, content: Any, what: str, remark: Remark) -> "Content":
        if isinstance(content, dict) and isinstance(content.get("parts"), list):
            content = [{"text": part} if isinstance(part, str) else part for part in content["parts"]]
        parts = [content] if isinstance(content, dict) and kind_of_part(content) else content
        if not isinstance(parts, list) or not any(
            isinstance(p, dict) and ("type" in p or kind_of_part(p)) for p in parts
        ):
            return cls(said_as_json(content, what, remark))
        found = cls()
        for part in parts:
            found._add(part if isinstance(part, dict) else {"text": part}, what, remark)
        return found

    def _add(self, part: dict[str, Any], what: str, remark: Remark) -> None:
        kind = kind_of_part(part)
        body = part if "type" in part or kind == "text" else next((part[key] for key in part if PARTS(key)), None)
        if kind == "text" and not part.get("thought"):
            if not is_trained(part) and what == ANSWER:
                raise unsure(
                    "a part of an answer is marked as not trained, and only whole turns can be.\nSplit or remove it."
                )
            self.text += said_as_json(fields(part, PART_KEYS).get("text", part.get("content")), what, remark)
        elif kind in ("text", "reasoning"):
            while isinstance(body, dict):
                body = fields(body, PART_KEYS).get("text")
            self.reasoning += as_text(body)
        elif kind == "call":
            self.calls.append(part.get("value") or body)
        elif kind == "result":
            self.results.append(fields(as_object(body, "a tool result"), PART_KEYS))
        elif kind != "nothing":
            spelt = as_text(part.get("type") or next(iter(part), ""))
            raise RowError("not_text", f"a message has a part of type {quoted(spelt, 40)}, and only text is trained")


def as_one_part(content: Any) -> Any:
    """A list of one object without a type is a text part, also if it has other keys or has lost its text."""
    part = content[0] if isinstance(content, list) and len(content) == 1 else None
    if isinstance(part, dict) and "type" not in part and not kind_of_part(part) and ("text" in part or not part):
        return [{**part, "type": "text"}]
    return content


def kind_of_part(part: dict[str, Any]) -> str | None:
    """A part without a type has one key that says what it is, and perhaps some about a model's thinking."""
    if "type" in part:
        return PARTS(part["type"])
    keys = [key for key in part if not key.startswith("thought") and part[key] is not None]
    return PARTS(keys[0]) if len(keys) == 1 else None


def is_trained(turn: Turn) -> bool:
    """Whether an answer, or a part of it, counts in the loss. It does unless one of its flags masks it."""
    trained = True
    metadata = turn.get("metadata")
    nested = [each for each in metadata.items() if TURN_KEYS(each[0])] if isinstance(metadata, dict) else []
    for key, value in [*turn.items(), *nested]:
        meaning = TURN_KEYS(key)
        if value is None:
            continue
        if meaning in ("trained", "untrained"):
            if (flag := as_flag(value)) is None:
                raise malformed(f"a message has the {key} {quoted(as_text(value), 20)}, and only 0 and 1 are known")
            trained &= flag == (meaning == "trained")
        elif meaning == "label":
            trained &= VERDICTS(value) != "bad" and (key != "label" or as_flag(value) is not False)
        elif meaning is None and ABOUT_THE_LOSS.search(key):
            raise unsure(
                f'an answer has the key "{key[:40]}", which may say what is trained.\n'
                "Remove it, and give the answers that are only context weight: 0."
            )
    return trained


def is_private(turn: Turn) -> bool:
    """Whether a turn is a help desk's note, which the customer never saw."""
    metadata = turn.get("metadata")
    has = fields(metadata | turn if isinstance(metadata, dict) else turn, TURN_KEYS)
    return bool(as_switch(has.get("private"))) or as_switch(has.get("public")) is False


def flags_of(turn: Turn) -> Iterator[TurnFlag]:
    """The flags of an answer that is trained. Raises if one of them says that it was cut off."""
    objects = {
        key: inner for key, inner in turn.items() if isinstance(inner, dict) and TURN_KEYS(key) in (None, "label")
    }
    nested = [((key, name), value) for key, inner in objects.items() for name, value in inner.items()]
    for keys, value in [*(((key,), value) for key, value in turn.items()), *nested]:
        key, meaning = keys[-1], TURN_KEYS(keys[-1])
        if ENDINGS(key) == "why" and ENDINGS(value) == "cut":
            raise RowError(CUT_OFF, f'"{key}" is {quoted(value)}')
        if not isinstance(value, str | int | float) or is_numbering(key):
            continue
        text = as_text(value).strip()
        is_honoured = meaning not in (None, "role") and (len(keys) == 1 or keys[0] == "metadata")
        # Any small number is counted, so that a position which starts with 0 and 1 proves to be no flag.
        is_flag = as_switch(text) is not None or is_verdict(text) or (text.isdecimal() and len(text) < 3)
        if (is_flag and not is_honoured) or (is_rating(key) and not VERDICTS(value) and 0 < len(text) < 20):
            yield TurnFlag(keys, text)
