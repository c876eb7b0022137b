"""Plain text, where a row is a paragraph unless the file is a table, and Markdown, where a row is a section."""

import csv
import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from tunegate.data.columns.paths import recognised
from tunegate.data.columns.profiles import FEWEST_ROWS, USABLE_SHARE
from tunegate.data.formats.delimited import read_delimited
from tunegate.data.formats.json_rows import read_json
from tunegate.data.formats.sheet import MAX_RECORD_CHARACTERS, File, Row, Sheet, too_large
from tunegate.data.formats.text import Decoded
from tunegate.data.shapes.dialects import HINTS

_ABOUT_PARAGRAPHS = "In a .txt file, a row is a paragraph of plain text, up to a blank line. Save a table as .csv."
_INSPECTED_LINES, _INSPECTED_CHARACTERS = 200, 100_000
_FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)(?: ,(?= ))?\s*")
_HEADING = re.compile(r"#{1,6}\s")
_FENCE = re.compile(r" {0,3}(`{3,}|~{3,})")


def read_text(file: File) -> Iterator[Sheet]:
    if reader := table_reader(file):
        yield from reader(file)
    else:
        rows = _blocks(file, lambda line, block: not block[-1].strip())
        yield Sheet(file.name, rows, is_prose=True, about_rows=_ABOUT_PARAGRAPHS)


def table_reader(file: File) -> Callable[[File], Iterator[Sheet]] | None:
    """The reader for a .txt file whose lines are rows: of fastText, of JSON, or of cells with a delimiter."""
    head = [line.rstrip("\n") for line in islice(Decoded(file).lines(), _INSPECTED_LINES)]
    lines = [line for line in head if line.strip()]
    if len(lines) < 2:
        return None
    if all(map(_FASTTEXT_LABEL.search, lines)):
        return _read_fasttext
    if all(line.startswith('{"') and line.rstrip().endswith("}") for line in lines):
        return read_json
    if len(lines) < USABLE_SHARE * len(head):  # blank lines part paragraphs
        return None
    for delimiter in "\t,;|":
        header, *rows = (next(csv.reader([line[:_INSPECTED_CHARACTERS]], delimiter=delimiter)) for line in lines)
        if len(header) < 2 or sum(len(row) == len(header) for row in rows) < USABLE_SHARE * len(rows):
            continue
        are_names = all(len(name.split()) <= 3 for name in header)
        if are_names and any(HINTS(name) or recognised([name], file.data.columns) for name in header):
            return read_delimited
        lacks_header = (
            len(lines) >= max(FEWEST_ROWS, len(head) - 1) and delimiter in "\t;" and all(map(str.strip, header))
        )
        if lacks_header and not file.keeps_all:
            return read_delimited
    return None


def _read_fasttext(file: File) -> Iterator[Sheet]:
    def row(line: str) -> dict[str, Any]:
        labels = sorted(_FASTTEXT_LABEL.findall(line))
        label = labels if len(labels) > 1 else "".join(labels)
        return {"prompt": _FASTTEXT_LABEL.sub("", line).strip(), "completion": label}

    lines = enumerate(Decoded(file).lines(), 1)
    yield Sheet(file.name, ((number, row(line)) for number, line in lines if line.strip()), is_prose=True)


def read_markdown(file: File) -> Iterator[Sheet]:
    fence, has_body = "", False

    def starts_section(line: str, block: list[str]) -> bool:
        """A heading starts a section, unless it is in a code block or directly below another heading."""
        nonlocal fence, has_body
        previous = block[-1]
        has_body = has_body or bool(previous.strip() and not _HEADING.match(previous))
        if (mark := _FENCE.match(previous)) and mark[1].startswith(fence):
            fence = "" if fence else mark[1]
        starts = has_body and not fence and bool(_HEADING.match(line))
        has_body = has_body and not starts
        return starts

    yield Sheet(file.name, _blocks(file, starts_section), is_prose=True, about_rows="In Markdown, a row is a section.")


def _blocks(file: File, starts_block: Callable[[str, list[str]], bool]) -> Iterator[Row]:
    block: list[str] = []
    start = size = 0
    for number, line in enumerate(Decoded(file).lines(), 1):
        if block and starts_block(line, block):
            yield start, {"text": "".join(block).rstrip()}
            block = []
        if block or line.strip():
            start, size = (start, size + len(line)) if block else (number, len(line))
            block.append(line)
            if size > MAX_RECORD_CHARACTERS:
                raise too_large(file.name, start)
    if block:
        yield start, {"text": "".join(block).rstrip()}
