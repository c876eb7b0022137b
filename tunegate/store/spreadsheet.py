"""Writes rows as an Excel workbook or a CSV file, in which no text can turn into a formula."""

import csv
import re
from collections.abc import Iterable, Sequence
from datetime import date, time, timedelta
from itertools import chain, islice
from pathlib import Path
from typing import Any

from tunegate.errors import InputError
from tunegate.store.files import atomic
from tunegate.wording import printable

Cell = str | int | float | date | time | timedelta | None
SPREADSHEETS = (".xlsx", ".csv", ".tsv")
_FORMULA = re.compile(r"\s*(?!-\d+([.,]\d+)?\Z)[=+@-]")
_MOST_ROWS, _MOST_CHARACTERS = 1_048_576, 32_767  # Excel's


def require_new_spreadsheet(path: Path) -> None:
    if path.suffix.lower() not in SPREADSHEETS:
        raise InputError(f"{path}: the name of a spreadsheet ends in .xlsx, .csv or .tsv.")
    if path.exists():
        raise InputError(f"{path} already exists, and may hold your corrections. Remove it, or choose another name.")


def write_spreadsheet(path: Path, rows: Iterable[Sequence[Cell]], csv_delimiter: str = ",") -> None:
    """The first row is the header."""
    delimiter = {".csv": csv_delimiter, ".tsv": "\t"}.get(path.suffix.lower())
    try:
        with atomic(path) as partial:
            if delimiter:
                _write_csv(partial, rows, delimiter)
            else:
                _write_workbook(partial, rows)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error


def as_typed(text: str) -> str:
    """Remove the apostrophe that `_write_csv` adds against formula injection."""
    return text[1:] if text.startswith("'") and _FORMULA.match(text, 1) else text


def _write_csv(path: Path, rows: Iterable[Sequence[Cell]], delimiter: str) -> None:
    """CSV has no types, so text that a spreadsheet would compute gets an apostrophe before it."""

    def inert(cell: Cell) -> Cell:
        return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell

    # Without the byte order mark, Excel takes another encoding.
    with path.open("w", newline="", encoding="utf-8-sig", errors="backslashreplace") as file:
        csv.writer(file, delimiter=delimiter).writerows(map(inert, row) for row in rows)


def _write_workbook(path: Path, rows: Iterable[Sequence[Cell]]) -> None:
    from openpyxl import Workbook  # slow to import
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.styles import Alignment
    from openpyxl.utils import get_column_letter

    book = Workbook(write_only=True)
    rows = iter(rows)
    wrapped = Alignment(vertical="top", wrap_text=True)
    sheet = book.create_sheet()
    head = list(islice(rows, 200))
    sheet.freeze_panes = "A2"
    for place, column in enumerate(zip(*head, strict=True), 1):
        longest = max(len(value) for value in ("", *column) if isinstance(value, str))
        sheet.column_dimensions[get_column_letter(place)].width = min(max(longest + 2, 13), 70)

    def cell_of(value: Any) -> object:
        if isinstance(value, str) or getattr(value, "tzinfo", None):  # Excel knows no time zones
            value = printable(str(value).replace("\r\n", "\n"))
            if len(value) > _MOST_CHARACTERS:
                raise InputError(f"Excel holds {_MOST_CHARACTERS:,} characters in a cell. Write a .csv file instead.")
        cell = WriteOnlyCell(sheet, value)
        cell.alignment = wrapped
        if isinstance(value, str):
            cell.data_type, cell.number_format = "s", "@"  # also once it is edited
        return cell

    for number, row in enumerate(chain(head, rows), 1):
        if number > _MOST_ROWS:
            raise InputError(f"Excel holds {_MOST_ROWS:,} rows. Write a .csv file instead.")
        sheet.append(list(map(cell_of, row)))
    book.save(path)
