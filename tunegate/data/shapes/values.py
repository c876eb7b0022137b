"""Reads one cell as text or as a structure, without changing what was typed."""

import json
from datetime import date, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

from tunegate.data.accounting import RowError, malformed
from tunegate.data.formats.json_values import Typed, parse_json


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


def as_structure(value: Any, what: str) -> Any:
    """A list or an object. In a spreadsheet or a database it arrives as JSON text."""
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
