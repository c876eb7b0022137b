"""JSON Lines, and JSON files that hold a list of rows. The content decides which, not the extension."""

import json
import re
from collections.abc import Iterator
from typing import Any

from tunegate.data.accounting import RowError, malformed, place
from tunegate.data.formats.sheet import MAX_RECORD_CHARACTERS, File, Row, Sheet, cut_short, too_large
from tunegate.data.formats.text import Decoded
from tunegate.data.shapes.turns import is_turn
from tunegate.data.shapes.values import parse_json, parse_json_at
from tunegate.errors import InputError

MAX_DOCUMENT_BYTES = 512 * 2**20
_SPACE = re.compile(r"\s*")
_SEPARATOR = re.compile(r"\s*(,\s*)?")
# An opening bracket alone on its line, a list of anything but messages, or an object around such a list.
_NOT_MESSAGES = r'\[(?!\s*\{\s*"(?:role|from|speaker|content|value|parts)"\s*:)'
_DOCUMENT = re.compile(rf"\s*(?:[\[{{][ \t]*\n|{_NOT_MESSAGES})")


def read_json(file: File) -> Iterator[Sheet]:
    text = Decoded(file)
    head = text.start(MAX_RECORD_CHARACTERS + 1).strip()
    is_document = _DOCUMENT.match(head) or (".jsonl" not in file.name.lower() and "\n" not in head)
    yield Sheet(file.name, _document_rows(file, text) if is_document else _line_rows(file.name, text))


def _is_conversation(value: Any) -> bool:
    first = value[0] if value and isinstance(value, list) else None
    return isinstance(first, dict) and bool({"role", "from"} & first.keys() or is_turn(first))


def _row(value: Any) -> dict[str, Any] | RowError:
    if _is_conversation(value):
        return {"messages": value}
    return value if isinstance(value, dict) else malformed("is not a JSON object")


def _line_rows(name: str, text: Decoded) -> Iterator[Row]:
    for number, line in enumerate(text.lines(), 1):
        if not line.strip():
            continue
        try:
            row = _row(parse_json(line))
        except RowError as error:
            if error.fatal:
                raise InputError(f"{place(name, number)}: {error}") from None
            row = error
        except ValueError as error:
            if not line.endswith("\n") and line.lstrip()[0] in "{[" and _ran_out(error):
                raise cut_short(name, f"line {number} ends in the middle of a record") from None
            row = malformed(f"not valid JSON: {_explain(error)}")
        yield number, row


def _document_rows(file: File, text: Decoded) -> Iterator[Row]:
    """A list of rows, an object around one such list, or objects one after another."""
    if file.path.stat().st_size > MAX_DOCUMENT_BYTES:
        raise InputError(f"{file.name}: the limit for one JSON document is 512 MiB. Save it as JSON Lines.")
    document = text.start(-1)
    line, counted = 1, 0
    try:
        for start, end, value in _values(document):
            line += document.count("\n", counted, start)
            counted = start
            if rows := _wrapped_rows(value):
                file.note(f"{file.name}: its rows are inside an object, so they are numbered by place, not by line.")
                yield from ((number, _sized(file.name, number, row)) for number, row in enumerate(rows, 1))
            elif end - start > MAX_RECORD_CHARACTERS:
                raise too_large(file.name, line)
            else:
                yield line, _row(value)
    except RowError as error:
        raise InputError(f"{file.name}, after line {line}: {error}") from None
    except ValueError as error:
        if _ran_out(error):
            raise cut_short(file.name, "its JSON is never closed") from None
        line = getattr(error, "lineno", line)
        raise InputError(f"{place(file.name, line)}: not valid JSON: {_explain(error)}") from None


def _values(document: str) -> Iterator[tuple[int, int, Any]]:
    """The items of each top-level list, and each other top-level value, with where they stand."""
    at = _skip(_SPACE, document, 0)
    in_list = False
    while at < len(document) or in_list:
        if document.startswith("]" if in_list else "[", at):
            at = _skip(_SPACE, document, at + 1)
            in_list = not in_list
            continue
        value, end = parse_json_at(document, at)
        yield at, end, value
        at = _skip(_SEPARATOR, document, end)


def _skip(pattern: re.Pattern[str], document: str, at: int) -> int:
    match = pattern.match(document, at)
    return match.end() if match else at


def _wrapped_rows(value: Any) -> list[Any] | None:
    if not isinstance(value, dict):
        return None
    lists = [
        value[key] for key in ("data", "rows", "records", "examples", "items", "instances", "train") if key in value
    ]
    is_wrapper = len(lists) == 1 and isinstance(lists[0], list) and all(isinstance(row, dict) for row in lists[0])
    return lists[0] if is_wrapper and not _is_conversation(lists[0]) else None


def _sized(name: str, number: int, row: dict[str, Any]) -> dict[str, Any]:
    if len(json.dumps(row, ensure_ascii=False)) > MAX_RECORD_CHARACTERS:
        raise too_large(name, number)
    return row


def _ran_out(error: ValueError) -> bool:
    return isinstance(error, json.JSONDecodeError) and (
        error.msg.startswith("Unterminated") or error.pos >= len(error.doc.rstrip()) - len("\\u0000")
    )


def _explain(error: ValueError) -> str:
    return (
        f"{error.msg.removesuffix(' at')} at column {error.colno}"
        if isinstance(error, json.JSONDecodeError)
        else str(error)
    )
