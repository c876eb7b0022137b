"""Reads the rows of one file as they are, and writes rows in the format that a file's name asks for."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tunegate.config.data import Data
from tunegate.data.accounting import RowError, place
from tunegate.data.formats.grid import ErrorCell
from tunegate.data.formats.prose import table_reader
from tunegate.data.formats.readers import ROWS, read_file
from tunegate.data.formats.sheet import File, Sheet
from tunegate.data.formats.text import Decoded
from tunegate.data.formats.workbook import PlainNumber
from tunegate.errors import InputError, brief
from tunegate.store.files import atomic
from tunegate.store.spreadsheet import SPREADSHEETS, Cell, write_spreadsheet
from tunegate.store.tables import chunks

logger = logging.getLogger(__name__)
Cells = dict[str, Any]
Rows = Callable[[], Iterable[Cells]]
"""A function that returns the same rows at each call, so that a writer can make two passes."""


def read_sheets(path: Path, data: Data, temporary: Path) -> Iterator[Sheet]:
    """The file's sheets, with all their rows and cells. In a text file that is no table, each line is a row."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name one file.")
    file = File(str(path), path, data, lambda note: logger.warning("%s", note), keeps_all=True)
    return read_file(file, ROWS.adding({".txt": lambda text: (table_reader(text) or _read_lines)(text)}), temporary)


def read_rows(path: Path, data: Data, temporary: Path) -> Iterator[tuple[str, Cells | RowError]]:
    """Each row with its place."""
    for sheet in read_sheets(path, data, temporary):
        yield from ((place(sheet.name, line), cells) for line, cells in sheet.rows)


def _read_lines(file: File) -> Iterator[Sheet]:
    lines = enumerate(Decoded(file).lines(), 1)
    yield Sheet(file.name, ((number, {"prompt": line.strip()}) for number, line in lines if line.strip()))


def as_written(cell: Any) -> Any:
    """Convert an input cell for writing. An unreadable cell becomes its error message."""
    if isinstance(cell, RowError):
        return cell.text if isinstance(cell, ErrorCell) else f"({cell})"
    return json.loads(cell) if isinstance(cell, PlainNumber) else cell


def require_writable_format(path: Path) -> None:
    if path.suffix.lower() not in (known := (*SPREADSHEETS, *_WRITERS)):
        raise InputError(f"{path}: the output's name ends in one of {', '.join(known)}.")


def write_rows(path: Path, columns: Mapping[str, str], rows: Rows, delimiter: str | None = None) -> None:
    """`columns` has each key of the rows, with its heading in a spreadsheet. `delimiter` is for a .csv file."""
    if path.suffix.lower() in SPREADSHEETS:
        cells = ([_flat(row.get(name)) for name in columns] for row in chain([dict(columns)], rows()))
        write_spreadsheet(path, cells, delimiter or ",")
        return
    with atomic(path) as partial:
        _WRITERS[path.suffix.lower()](partial, list(columns), rows)


def _flat(value: Any) -> Cell:
    """A value as a spreadsheet's cell. A long number may be an id, so it becomes text, which is not rounded."""
    if isinstance(value, dict | list | tuple):
        return _json(value)
    if value != value:  # NaN
        return ""
    is_exact = not isinstance(value, int) or abs(value) < 10**15
    return value if isinstance(value, Cell) and is_exact else str(value)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _write_json_lines(path: Path, columns: list[str], rows: Rows) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(f"{_json(row)}\n" for row in rows())


def _write_json(path: Path, columns: list[str], rows: Rows) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.write("[")
        for at, row in enumerate(rows()):
            separator = "," if at else ""
            file.write(f"{separator}\n{_json(row)}")
        file.write("\n]\n")


def _write_parquet(path: Path, columns: list[str], rows: Rows) -> None:
    """The rows are read twice, since the last of them may still widen a column's type."""

    def batches(schema: pa.Schema | None) -> Iterator[pa.Table]:
        for some in chunks(rows()):
            yield pa.table({name: [row.get(name) for row in some] for name in columns}, schema)

    try:
        schema = pa.unify_schemas([batch.schema for batch in batches(None)], promote_options="permissive")
        with pq.ParquetWriter(path, schema) as writer:
            for batch in batches(schema):
                writer.write_table(batch)
    except (pa.ArrowException, OverflowError) as error:
        raise InputError(f"Parquet takes one type for each column: {brief(error)}\nWrite a .jsonl file.") from error


_WRITERS = {".jsonl": _write_json_lines, ".ndjson": _write_json_lines, ".json": _write_json, ".parquet": _write_parquet}
