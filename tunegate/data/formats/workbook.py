"""Excel workbooks."""

import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from itertools import chain, islice
from typing import Any
from xml.etree.ElementTree import ParseError

from tunegate.data.formats.cells import shown
from tunegate.data.formats.header import HEADER_WITHIN, rate_headers
from tunegate.data.formats.sheet import File, Row, Sheet, insist_on_modest_inflation, under_header
from tunegate.errors import InputError, brief


def read_workbook(file: File) -> Iterator[Sheet]:
    """Every visible worksheet that has known columns, or else the first, so that the error can name its columns."""
    import openpyxl  # slow to import, and most pipelines have no workbook

    with file.path.open("rb") as stream:
        try:
            unpacked = sum(member.file_size for member in zipfile.ZipFile(stream).infolist())
            insist_on_modest_inflation(file.name, file.path.stat().st_size, unpacked)
            with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which hold no data
                book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
        except (zipfile.BadZipFile, KeyError, ValueError, OSError, ParseError) as error:
            raise _damaged(file.name, error) from error
        with closing(book):
            grids = [_Grid(file, sheet) for sheet in book.worksheets if sheet.sheet_state == "visible"]
            grids = [grid for grid in grids if grid.header]
            best = max((grid.known for grid in grids), default=0)
            chosen = [grid for grid in grids if grid.known == best][: None if best else 1]
            for title in sorted(set(book.sheetnames) - {grid.title for grid in chosen}):
                why = "lacks the columns" if title in {grid.title for grid in grids} else "is hidden or empty"
                file.note(f"{file.name}: worksheet {title} was skipped. It {why}.")
            yield from (Sheet(grid.name, grid.rows()) for grid in chosen)


class _Grid:
    def __init__(self, file: File, sheet: Any) -> None:
        self.title = sheet.title
        self.name = f"{file.name}[{sheet.title}]"
        sheet.reset_dimensions()  # some writers state a size that is too small, which would hide rows
        self._cells = self._read(sheet)
        self._head = list(islice(self._cells, HEADER_WITHIN))
        texts = [[cell if isinstance(cell, str) else "" for cell in cells] for cells in self._head] or [[]]
        ratings = list(rate_headers(texts, file.data.columns))
        self._at = ratings.index(max(ratings))
        self.known = ratings[self._at][0]
        self.header = texts[self._at] if any(texts[self._at]) else []

    def rows(self) -> Iterator[Row]:
        width = max(at for at, cell in enumerate(self.header) if cell) + 1
        below = enumerate(chain(self._head[self._at + 1 :], self._cells), self._at + 2)
        # Cells to the right of the header are remarks: unlike in a CSV file, they cannot have shifted there.
        return under_header(self.name, self.header[:width], ((n, (cells + [""] * width)[:width]) for n, cells in below))

    def _read(self, sheet: Any) -> Iterator[list[Any]]:
        try:
            for cells in sheet.iter_rows():
                yield [shown(cell) for cell in cells]
        except (zipfile.BadZipFile, ValueError, ParseError) as error:
            raise _damaged(self.name, error) from error


def _damaged(name: str, error: Exception) -> InputError:
    return InputError(
        f"{name}: not a whole Excel workbook: {brief(error)}\nSave it again as .xlsx, without a password."
    )
