"""What every reader produces, and what the readers share: limits, and finding the header of a grid."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median_low
from typing import Any

from tunegate.config.data import Columns, Data
from tunegate.data.accounting import RowError, malformed, place
from tunegate.data.shapes.columns import recognised
from tunegate.errors import InputError
from tunegate.wording import quoted

MAX_RECORD_CHARACTERS = 2**20
MAX_INFLATION = 200
ALWAYS_INFLATED_BYTES = 64 * 2**20
_ALWAYS_COUNTED_BYTES = 50_000
Row = tuple[int | str, dict[str, Any] | RowError]
"""The line that a row starts on, or its file in a folder of them, and its cells by column."""
HEADER_WITHIN = 30


@dataclass(frozen=True)
class Sheet:
    """Rows that belong together: a file, a worksheet or the result of a query."""

    name: str
    rows: Iterator[Row]
    is_prose: bool = False
    """Prose and feedback have none of the user's columns, so the settings that name columns do not apply."""
    file: Path | None = None
    """The local file that decides the rows, if there is one."""


@dataclass(frozen=True)
class File:
    name: str
    """The path or URL as the user wrote it."""
    path: Path
    """A local, uncompressed copy."""
    data: Data
    note: Callable[[str], None]


def is_hidden(name: str) -> bool:
    return name.startswith((".", "~$", "__"))  # Excel keeps a ~$ file beside a workbook that is open


def too_large(name: str, line: int) -> InputError:
    return InputError(
        f"{place(name, line)}: this record has more than {MAX_RECORD_CHARACTERS:,} characters, which is the limit.\n"
        "Split it or remove it. In a CSV file, look for a quote that is never closed."
    )


def cut_short(name: str, sign: str) -> InputError:
    return InputError(f"{name}: the file seems to be cut short: {sign}.\nExport it again, or mend its end.")


def require_modest_inflation(name: str, packed: int, unpacked: int) -> None:
    if unpacked > max(ALWAYS_INFLATED_BYTES, packed * MAX_INFLATION):
        raise InputError(
            f"{name}: it unpacks to more than {MAX_INFLATION} times its size, which is the limit.\n"
            "If you trust it, save it uncompressed."
        )


def require_modest_count(name: str, packed: int, count: int, what: str, *, for_each_byte: int) -> None:
    """Guard against a small file that expands to very many rows or values, which cost far more than their bytes."""
    if count > (most := for_each_byte * max(packed, _ALWAYS_COUNTED_BYTES)):
        raise InputError(
            f"{name}: it unpacks to more than {most:,} {what}, which is the limit for a file of its size.\n"
            "If you trust it, save it as JSON Lines or CSV, uncompressed."
        )


def under_header(
    name: str, header: Sequence[str], rows: Iterable[tuple[int, Sequence[Any] | RowError]]
) -> Iterator[Row]:
    """Name the cells of a grid's rows. Blank rows are no rows."""
    names = [cell.strip() for cell in header]
    while names and not names[-1]:
        names.pop()
    if twice := sorted({column for column in names if column and names.count(column) > 1}):
        raise InputError(f"{name}: two columns are called {quoted(twice[0])}. Rename one.")
    for line, cells in rows:
        if isinstance(cells, RowError):
            yield line, cells
        elif all(map(_is_blank, cells)):
            continue
        elif len(cells) < len(names) or not all(map(_is_blank, cells[len(names) :])):
            yield line, malformed(f"has {len(cells)} fields where the header has {len(names)}")
        elif list(cells) == list(header):
            yield line, malformed("repeats the header")
        elif sum(len(cell) for cell in cells if isinstance(cell, str)) > MAX_RECORD_CHARACTERS:
            raise too_large(name, line)
        else:
            yield line, dict(zip(names, cells, strict=False))


def _is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def rate_headers(head: Sequence[Sequence[str]], columns: Columns | None) -> Iterator[tuple[int, ...]]:
    """A rating of each row as the header, to be compared as a tuple.

    Known column names count most, then having several cells, being about as wide as the table, being near the top, and
    the number of cells. A row of data can hold a word such as "question" too, so one known name counts only in the
    first row.
    """
    rows = [[cell.strip() for cell in cells if cell.strip()] for cells in head]
    usual = median_low([len(names) for names in rows if names] or [0])
    for position, names in enumerate(rows):
        known = recognised(names, columns)
        is_known = known > 1 or known == len(names) == 1 or (known == 1 and position == 0)
        known_names = min(known, 2) if is_known else 0
        is_wide_enough = 2 * len(names) > usual
        yield known_names, min(len(names), 2), is_wide_enough, -position, len(names)
