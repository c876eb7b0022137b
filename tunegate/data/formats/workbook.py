"""Excel workbooks. A cell is read as Excel shows it: 007 is stored as 7, and a date as a number."""

import re
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing
from datetime import date, datetime, time
from decimal import ROUND_HALF_UP, Decimal
from itertools import pairwise
from typing import Any
from xml.etree.ElementTree import ParseError

from tunegate.data.accounting import HIDDEN, RowError, malformed
from tunegate.data.formats.grid import HEADER_WITHIN, ErrorCell, GridRow, rate_headers, sheet_of
from tunegate.data.formats.sheet import File, Sheet, require_modest_inflation
from tunegate.errors import InputError, brief

_LITERAL = r'(?:"[^"]*"|\\.|[_*].|\[\$[^\]]*\]|[$€£¥ ()+%-])*'
_NUMBER = re.compile(rf"({_LITERAL})([#,]*)(0*)(?:\.(0*)(#*))?({_LITERAL})")
_DATE_PART = re.compile(r'"[^"]*"|\\.|\[\$[^\]]*\]|am/pm|y+|m+|d+|h+|s+|.', re.IGNORECASE)
_DATE_CODES = {"yyyy": "%Y", "yy": "%y", "mmmm": "%B", "mmm": "%b", "dddd": "%A", "ddd": "%a", "am/pm": "%p"}
_MERGED = re.compile(rb'<(?:\w+:)?mergeCell ref="([A-Z]{1,3})(\d{1,7}):[A-Z]{1,3}(\d{1,7})"')
_HIDDEN_ROW = re.compile(rb'<(?:\w+:)?row [^<>]*hidden="(?:1|true)"[^<>]*>')
_MOST_ROWS, _MOST_COLUMNS = 1_048_576, 2000
# Excel shows these two in the reader's own locale, which the file does not record.
_LOCAL_DATES = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd hh:mm"}


def read_workbook(file: File) -> Iterator[Sheet]:
    """Every visible worksheet that has known columns, or else the first, so that the error can name its columns."""
    import openpyxl  # slow to import, and most pipelines have no workbook

    with file.path.open("rb") as stream:
        try:
            unpacked = sum(member.file_size for member in zipfile.ZipFile(stream).infolist())
            require_modest_inflation(file.name, file.path.stat().st_size, unpacked)
            with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which hold no data
                book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
        except (zipfile.BadZipFile, KeyError, ValueError, OSError, ParseError) as error:
            raise _damaged(file.name, error) from error
        with closing(book):
            grids = [_Grid(file, sheet) for sheet in book.worksheets if sheet.sheet_state == "visible"]
            grids = [grid for grid in grids if grid.header]
            best = max((grid.known for grid in grids), default=0)
            chosen = [grid for grid in grids if grid.known == best]
            if not best:
                chosen = chosen[:1]
            for title in sorted(set(book.sheetnames) - {grid.title for grid in chosen}):
                why = "lacks the columns" if title in {grid.title for grid in grids} else "is hidden or empty"
                file.note(f"{file.name}: worksheet {title} was skipped. It {why}.")
            yield from (grid.sheet() for grid in chosen)


class _Grid:
    def __init__(self, file: File, sheet: Any) -> None:
        self.title = sheet.title
        self.name = f"{file.name}[{sheet.title}]"
        sheet.reset_dimensions()  # some writers state a size that is too small, which would hide rows
        self._sheet, self._keeps_all = sheet, file.keeps_all
        self._head = [cells for _, cells in self._read(1, HEADER_WITHIN, None)]
        texts = [[cell if isinstance(cell, str) else "" for cell in cells] for cells in self._head] or [[]]
        ratings = list(rate_headers(texts, file.data.columns))
        self._at = ratings.index(max(ratings))
        self.known = ratings[self._at][0]
        self.header = texts[self._at] if any(texts[self._at]) else []

    def sheet(self) -> Sheet:
        # Cells to the right of the header are remarks: unlike in a CSV file, they cannot have shifted there.
        widest = self._head[self._at :] if self._keeps_all else [self.header]
        width = max(at for cells in widest for at, cell in enumerate(cells) if cell) + 1
        if width > _MOST_COLUMNS:
            raise InputError(
                f"{self.name}: its header has {width:,} columns, and the limit is {_MOST_COLUMNS:,}.\n"
                "Delete the cells to the right of the table."
            )
        header = (self.header + [""] * width)[:width]
        rows = self._as_displayed(self._read(self._at + 2, None, width))
        return sheet_of(self.name, header, rows, keeps_all=self._keeps_all)

    def _as_displayed(self, rows: Iterable[tuple[int, list[Any]]]) -> Iterator[GridRow]:
        """A merged cell counts for each of its rows, and a row that a filter hides is left out."""
        merged, hidden = self._layout()
        spanning: dict[int, tuple[int, Any]] = {}  # by column: the last row of a merged cell, and its content
        for number, cells in rows:
            is_filled = any(cells)
            for column, (last, content) in spanning.items():
                if is_filled and number <= last:
                    cells[column] = content
            spanning |= {column: (last, cells[column]) for column, last in merged[number] if column < len(cells)}
            is_left_out = is_filled and number in hidden and not self._keeps_all
            yield number, RowError(HIDDEN, "is hidden in the worksheet") if is_left_out else cells

    def _layout(self) -> tuple[defaultdict[int, list[tuple[int, int]]], set[int]]:
        """The column and last row of each merged cell, by its first row, and the rows that are hidden.

        openpyxl's read-only mode tells neither. A collapsed group of rows is only folded away, and does not count.
        """
        from openpyxl.utils import column_index_from_string

        with self._sheet._get_source() as source:
            xml = source.read()
        merged = defaultdict[int, list[tuple[int, int]]](list)
        for column, first, last in _MERGED.findall(xml):
            merged[int(first)].append((column_index_from_string(column.decode()) - 1, int(last)))
        tags = (tag for tag in _HIDDEN_ROW.findall(xml) if not re.search(rb'outlineLevel="[1-9]', tag))
        return merged, {int(found[1]) for tag in tags if (found := re.search(rb' r="(\d{1,9})"', tag))}

    def _read(self, first: int, last: int | None, width: int | None) -> Iterator[tuple[int, list[Any]]]:
        """The numbered rows. Without `last`, the empty row that openpyxl repeats to fill a gap is skipped."""
        previous = None
        try:
            for number, cells in enumerate(self._sheet.iter_rows(first, last, max_col=width), first):
                if number > _MOST_ROWS:
                    raise _damaged(self.name, ValueError(f"it has a row beyond Excel's last, {_MOST_ROWS:,}."))
                if last or cells is not previous:
                    yield number, [shown(cell) for cell in cells]
                previous = cells
        except (zipfile.BadZipFile, ValueError, ParseError) as error:
            raise _damaged(self.name, error) from error


def _damaged(name: str, error: Exception) -> InputError:
    return InputError(
        f"{name}: not a whole Excel workbook: {brief(error)}\nSave it again as .xlsx, without a password."
    )


class PlainNumber(str):
    """The text of a number that has no format, which can be written as a number again."""


def shown(cell: Any) -> str | RowError:
    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "e":
        return ErrorCell(value, f"cell {cell.coordinate}")
    if isinstance(value, str):
        return re.sub(r"_x(00[01][0-9A-F])_", lambda escape: chr(int(escape[1], 16)), value)
    if isinstance(value, bool):
        return str(value).upper()
    code = cell.number_format or "General"
    text = None
    if isinstance(value, date | time):
        text = _date(value, _LOCAL_DATES.get(code, code).split(";")[0])
    elif isinstance(value, int | float):
        text = _number(value, code)
    return text or malformed(f'cell {cell.coordinate} has the number format "{code}". Store it as text')


def _number(value: float, code: str) -> str | None:
    if code.lower() in ("general", "@"):
        return PlainNumber(value if isinstance(value, int) else f"{value:.15g}")
    sections = re.sub(r"\[[A-Za-z]+\d*\]", "", code).split(";")  # less the colours
    # An Excel number format has up to three sections for numbers: positive;negative;zero.
    own_section = 1 if value < 0 else 2 if value == 0 else 0
    has_own = own_section < len(sections)
    match = _NUMBER.fullmatch(sections[own_section if has_own else 0])
    if not match or not (match[2] or match[3]):
        return None
    before, grouping, zeros, decimals, optional, after = (part or "" for part in match.groups())
    number = abs(Decimal(f"{value:.15g}")) * (100 if "%" in re.sub(r'"[^"]*"|\\.', "", before + after) else 1)
    places = len(decimals + optional)
    rounded = number.scaleb(places).to_integral_value(ROUND_HALF_UP).scaleb(-places)
    thousands = "," if "," in grouping else ""
    whole, _, fraction = format(rounded, f"{thousands}.{places}f").partition(".")
    fraction = fraction.rstrip("0").ljust(len(decimals), "0")
    digits = whole.zfill(len(zeros)) + (f".{fraction}" if fraction else "")
    sign = "-" if value < 0 and not has_own else ""
    return (sign + _literal(before) + digits + _literal(after)).strip()


def _literal(code: str) -> str:
    return re.sub(r'"([^"]*)"|\\(.)|\[\$([^\]-]*)[^\]]*\]|[_*].', lambda m: m[1] or m[2] or m[3] or "", code)


def _date(value: date | time, code: str) -> str | None:
    moment = datetime.combine(date(1900, 1, 1), value) if isinstance(value, time) else value
    parts = _DATE_PART.findall(code)
    codes = [part.lower() for part in parts]
    units = [(at, part[0]) for at, part in enumerate(codes) if part[0] in "ymdhs"]
    # An m is minutes after hours or before seconds, and otherwise the month.
    minutes = {b for (_, u), (b, _) in pairwise(units) if u == "h"}
    minutes |= {a for (a, _), (_, u) in pairwise(units) if u == "s"}
    numbers = {"m": "%m", "d": "%d", "h": "%I" if "am/pm" in codes else "%H", "s": "%S"}
    text = ""
    for at, (part, lower) in enumerate(zip(parts, codes, strict=True)):
        if lower in _DATE_CODES:
            text += moment.strftime(_DATE_CODES[lower])
        elif lower[0] in numbers and len(part) <= 2:
            field = "%M" if lower[0] == "m" and at in minutes else numbers[lower[0]]
            text += str(int(moment.strftime(field))).zfill(len(part))
        elif part.isalnum() or part == "[":
            return None
        else:
            text += _literal(part)
    return text
