"""Reads one cell as text, as JSON or as a structure, without changing what was typed."""

import json
from datetime import date, time, timedelta
from decimal import Decimal
from typing import Any, Self
from uuid import UUID

from tunegate.data.accounting import RowError, malformed
from tunegate.data.shapes.dialects import REVIEWS, VERDICTS

MAX_NESTING = 64
_SWITCHES = dict.fromkeys("yes y t x checked ✓ ✔ ✔️ ✅ ja wahr oui vrai sí".split(), True)
_SWITCHES |= dict.fromkeys("no n f unchecked ✗ ❌ nein falsch non faux".split(), False)
_PLACEHOLDERS = {"", "-", "?", "n/a", "na", "nan", "null", "none", "unknown"}
_THUMBS = {"👍": True, "👎": False, "-1": False, "-1.0": False}


class Typed(float):
    """A float that remembers its spelling. It is a number in a tool schema, but as an answer 1.10 stays "1.10"."""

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
    depth = 0
    level = [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    return depth


def as_text(value: Any) -> str:
    match value:
        case str():
            return value.replace("\r\n", "\n").replace("\r", "\n")
        case None:
            return ""
        case RowError():  # a cell that its file's reader could not read
            raise value
        case Typed():
            return value.text
        case float() if value != value:  # how pandas writes a missing value
            return ""
        case bool():
            return json.dumps(value)
        case int() | float() | Decimal() | date() | time() | timedelta() | UUID():
            return str(value)
        case dict():
            return "{" + ", ".join(f"{_as_json(str(k))}: {_as_json(v)}" for k, v in value.items()) + "}"
        case list() | tuple():
            return "[" + ", ".join(map(_as_json, value)) + "]"
    raise malformed(f"holds {type(value).__name__} where text is expected")


def _as_json(value: Any) -> str:
    if value is None or isinstance(value, str | date | time | timedelta | UUID):
        return json.dumps(value, ensure_ascii=False, default=str)
    return as_text(value) or "null"


def as_json_object(cells: dict[str, Any]) -> str:
    """Cells as the text of one JSON object.

    A spreadsheet has only text for true, false and null, so those are recognised. Other text stays text.
    """

    def value(cell: Any) -> Any:
        text = as_text(cell).strip()
        literals = {"true": True, "false": False, "": None}
        return literals.get(text.lower(), text if isinstance(cell, str) else cell)

    return as_text({name: value(cell) for name, cell in cells.items()})


def as_flag(value: Any) -> bool | None:
    """True or false, as any format spells them. None for all else."""
    spelt = str(value).strip().lower() if isinstance(value, str | int | float) else ""
    return {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}.get(spelt)


def as_switch(value: Any) -> bool | None:
    """A flag, also as people type one."""
    return _SWITCHES.get(value.strip().lower(), as_flag(value)) if isinstance(value, str) else as_flag(value)


def is_placeholder(text: str) -> bool:
    """Whether a cell of metadata says that it has no value."""
    return text.lower() in _PLACEHOLDERS


def verdict_of(cell: Any) -> bool | None:
    """Whether a cell says good or bad, if it says either."""
    if word := VERDICTS(cell):
        return word == "good"
    return _THUMBS.get(str(cell).strip(), as_flag(cell))


def is_verdict(text: str) -> bool:
    """Whether a text is what a review says of a row. Positive and negative are usual labels, and do not count."""
    is_word = REVIEWS(text) or VERDICTS(text) or (text in _THUMBS and not text.startswith("-"))
    return bool(is_word) and text.lower() not in ("positive", "negative")


def as_structure(value: Any, what: str) -> Any:
    """A cell as a list or an object. Spreadsheets and databases deliver those as JSON text."""
    if isinstance(value, RowError):
        raise value
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value) if value.strip() else None
    except ValueError as error:
        raise malformed(f"{what}: not valid JSON ({error})") from None


def as_list(value: Any, what: str) -> list[Any]:
    items = as_structure(value, what)
    if items is not None and not isinstance(items, list):
        raise malformed(f"{what}: not a list")
    return items or []


def as_object(value: Any, what: str) -> dict[str, Any]:
    found = as_structure(value, what)
    if not isinstance(found, dict):
        raise malformed(f"{what}: not an object")
    return found
