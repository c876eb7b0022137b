"""What every reader produces, and the limits that they share."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tunegate.config.data import Data
from tunegate.data.accounting import RowError, place
from tunegate.errors import InputError

MAX_RECORD_CHARACTERS = 2**20
MAX_INFLATION = 200
ALWAYS_INFLATED_BYTES = 64 * 2**20
_ALWAYS_COUNTED_BYTES = 50_000
Row = tuple[int | str, dict[str, Any] | RowError]
"""The line that a row starts on, or its file in a folder of them, and its cells by column."""


@dataclass(frozen=True)
class Sheet:
    """Rows that belong together: a file, a worksheet or the result of a query."""

    name: str
    rows: Iterator[Row]
    is_prose: bool = False
    """Prose and feedback have none of the user's columns, so the settings that name columns do not apply."""
    file: Path | None = None
    """The local file that decides the rows, if there is one."""
    header: Mapping[str, str] = field(default_factory=dict)
    """For a grid, each column's name as the file has it. In the rows, blank and repeated names are made unique."""
    delimiter: str | None = None
    about_rows: str = ""
    """What counts as a row here, if that may explain why there are too few."""


@dataclass(frozen=True)
class File:
    name: str
    """The path or URL as the user wrote it."""
    path: Path
    """A local, uncompressed copy."""
    data: Data
    note: Callable[[str], None]
    keeps_all: bool = False
    """Whether the rows will be written out again, so that hidden rows, footers and unnamed columns have to stay."""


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
