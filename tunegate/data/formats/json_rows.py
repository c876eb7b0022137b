"""JSON Lines, and JSON files that hold a list of rows. The content decides which, not the extension."""

import json
import re
from collections.abc import Iterator
from typing import Any

from tunegate.data.accounting import MIN_ROWS, RowError, malformed, place
from tunegate.data.columns.detection import listed
from tunegate.data.columns.paths import recognised
from tunegate.data.formats.sheet import MAX_RECORD_CHARACTERS, File, Row, Sheet, cut_short, too_large
from tunegate.data.formats.text import Decoded
from tunegate.data.shapes.turns import is_turn, turns_in
from tunegate.data.shapes.values import parse_json, parse_json_at
from tunegate.errors import InputError

MAX_DOCUMENT_BYTES = 512 * 2**20
_LISTS_OF_ROWS = ("data", "rows", "records", "examples", "items", "instances", "train")
_ABOUT_ROWS = "In JSON, a row is an object, in a list or on a line of its own."
_SPACE = re.compile(r"\s*")
_SEPARATOR = re.compile(r"\s*(,\s*)?")
# An opening bracket alone on its line, a list of anything but messages, or an object around such a list.
_NOT_MESSAGES = r'\[(?!\s*\{\s*"(?:role|from|speaker|content|value|parts)"\s*:)'
_DOCUMENT = re.compile(rf"\s*(?:[\[{{][ \t]*\n|{_NOT_MESSAGES})")


def read_json(file: File) -> Iterator[Sheet]:
    text = Decoded(file)
    head = text.start(MAX_RECORD_CHARACTERS + 1).strip()
    is_document = _DOCUMENT.match(head) or (".jsonl" not in file.name.lower() and "\n" not in head)
    if is_document:
        yield Sheet(file.name, _document_rows(file, text), about_rows=_ABOUT_ROWS)
    else:
        yield Sheet(file.name, _line_rows(file.name, text))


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
    """A list of rows, an object that holds the rows, or objects one after another."""
    if file.path.stat().st_size > MAX_DOCUMENT_BYTES:
        raise InputError(f"{file.name}: the limit for one JSON document is 512 MiB. Save it as JSON Lines.")
    document = text.start(-1)
    line, counted = 1, 0
    try:
        for start, end, value in _values(document):
            line += document.count("\n", counted, start)
            counted = start
            is_alone = start == _skip(_SPACE, document, 0) and not document[end:].strip()
            if rows := _named_rows(value) or (is_alone and _rows_inside(file, value)):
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


def _is_list_of_rows(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(row, dict) for row in value) and not _is_conversation(value)


def _named_rows(value: Any) -> list[Any] | None:
    lists = [value[key] for key in _LISTS_OF_ROWS if key in value] if isinstance(value, dict) else []
    return lists[0] if len(lists) == 1 and _is_list_of_rows(lists[0]) else None


def _rows_inside(file: File, value: Any) -> list[Any] | None:
    """The rows of a file that is a single object, unless that is one row itself."""
    if not isinstance(value, dict) or turns_in(value):
        return None
    if rows := _data_frame_rows(value):
        return rows
    if recognised(list(value), file.data.columns) or any(map(_is_conversation, value.values())):
        return None
    lists = dict(_lists_of_rows(value, ""))
    longest = max(lists.values(), key=len, default=[])
    # A short list with other keys only describes the rows, as that of the labels does.
    rivals = [
        path for path, rows in lists.items() if 5 * len(rows) > len(longest) or rows[0].keys() == longest[0].keys()
    ]
    if len(rivals) > 1:
        raise InputError(
            f"{file.name}: any of {listed(rivals)} could be its rows.\nSave the one to train on as a file of its own."
        )
    return longest


def _lists_of_rows(value: dict[str, Any], above: str) -> Iterator[tuple[str, list[Any]]]:
    if rows := _named_rows(value):
        yield above.rstrip("."), rows
        return
    for key, inner in value.items():
        if isinstance(inner, dict):
            yield from _lists_of_rows(inner, f"{above}{key}.")
        elif inner and _is_list_of_rows(inner):
            yield f"{above}{key}", inner


def _data_frame_rows(value: dict[str, Any]) -> list[Any] | None:
    """The rows of a table as pandas saves it: split, by column or by index. Rows may also have their ids as keys."""
    names, data, parts = value.get("columns"), value.get("data"), list(value.values())
    if isinstance(names, list) and isinstance(data, list):
        is_table = all(isinstance(row, list) and len(row) == len(names) for row in data)
        return [dict(zip(map(str, names), row, strict=True)) for row in data] if is_table else None
    if parts and all(isinstance(part, list) and len(part) == len(parts[0]) > 1 for part in parts):
        is_table = not any(isinstance(part[0], dict) or is_turn(part[0]) for part in parts)
        return [dict(zip(value, row, strict=True)) for row in zip(*parts, strict=True)] if is_table else None
    if not (parts and all(isinstance(part, dict) and part for part in parts)):
        return None
    index = parts[0].keys()
    is_numbered = all(map(str.isdecimal, index))
    if all(part.keys() == index for part in parts) and (is_numbered or len(index) >= max(MIN_ROWS, len(parts))):
        return [{name: part[at] for name, part in value.items()} for at in index]
    return parts if len(parts) >= MIN_ROWS or all(map(str.isdecimal, value)) else None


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
