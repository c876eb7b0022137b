"""JSON that keeps numbers as they were typed, and refuses what would be read in more than one way."""

import json
from typing import Any, Self

from tunegate.data.accounting import RowError, malformed
from tunegate.data.formats.sheet import MAX_NESTING


class Typed(float):
    """A number in a tool schema, and its own spelling as an answer: 1.10 is not "1.1"."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        raise malformed("an object has the same key twice")
    return found


_DECODER = json.JSONDecoder(parse_float=Typed, object_pairs_hook=_object, strict=False)


def parse_json(text: str) -> Any:
    text = text.strip()
    value, end = parse_json_at(text, 0)
    if end < len(text):
        raise json.JSONDecodeError("Extra data", text, end)
    return value


def parse_json_at(text: str, start: int) -> tuple[Any, int]:
    """The value that starts here, and where it ends."""
    too_deep = RowError("malformed", f"JSON is nested more than {MAX_NESTING} deep, which is the limit.", fatal=True)
    try:
        value, end = _DECODER.raw_decode(text, start)
    except RecursionError:
        raise too_deep from None
    if text.count("{", start, end) + text.count("[", start, end) > MAX_NESTING and _depth(value) > MAX_NESTING:
        raise too_deep
    return value, end


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    return depth
