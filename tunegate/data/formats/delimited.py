"""CSV and TSV. Every cell stays text."""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from operator import itemgetter
from typing import Literal

from tunegate.data.accounting import RowError, malformed
from tunegate.data.formats.grid import HEADER_WITHIN, ErrorCell, GridRow, rate_headers, sheet_of
from tunegate.data.formats.sheet import MAX_RECORD_CHARACTERS, File, Sheet, cut_short, too_large
from tunegate.data.formats.text import Decoded

_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*', re.DOTALL)
# As Excel and Google Sheets save them, in English, German, French and Spanish.
_ERRORS = frozenset(
    "#N/A #REF! #VALUE! #DIV/0! #NAME? #NUM! #NULL! #SPILL! #CALC! #ERROR! #NV #BEZUG! #WERT! #ZAHL! "
    "#VALEUR! #NOM? #NOMBRE! #N/D #¡REF! #¡VALOR! #¡DIV/0! #¿NOMBRE?".split()
)
_NO_DELIMITER = "\x1f"  # a control character, since the csv module needs some delimiter


@dataclass(frozen=True)
class _Dialect:
    delimiter: str
    spaced: bool = False
    quoted: bool = True

    def reader(self, lines: Iterable[str], *, strict: bool = True) -> Iterator[list[str]]:
        quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
        return csv.reader(lines, delimiter=self.delimiter, skipinitialspace=self.spaced, quoting=quoting, strict=strict)


def read_delimited(file: File) -> Iterator[Sheet]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    text = Decoded(file)
    head = list(islice(text.lines(), HEADER_WITHIN))
    if not any(line.strip() for line in head):
        yield Sheet(file.name, iter(()))
        return
    dialect, skipped = _find_header(head, file)
    if dialect.delimiter == "\t" and _quotes_are_text(islice(text.lines(), skipped, None), dialect):
        dialect = replace(dialect, quoted=False)
    rows = _rows(file.name, islice(text.lines(), skipped, None), dialect, skipped)
    header = next(rows)[1]
    if isinstance(header, RowError):
        raise cut_short(file.name, f"its header {header}")
    sheet = sheet_of(file.name, header, rows, keeps_all=file.keeps_all)
    yield replace(sheet, delimiter=None if dialect.delimiter == _NO_DELIMITER else dialect.delimiter)


def _find_header(head: list[str], file: File) -> tuple[_Dialect, int]:
    """The dialect, and the number of title lines above the header."""
    hint = _EXCEL_HINT.fullmatch(head[0])
    by_likelihood = "\t,;|" if ".tsv" in file.name.lower() else ",;\t|"
    delimiters = hint[1] if hint else by_likelihood
    skipped = 1 if hint else 0
    candidates = []
    for dialect in map(_Dialect, delimiters):
        rows = [next(dialect.reader([line], strict=False), []) for line in head[skipped:]]
        ratings = enumerate(rate_headers(rows, file.data.columns), skipped)
        candidates += [(rating, dialect, at) for at, rating in ratings]
    _, dialect, at = max(candidates, key=itemgetter(0), default=((), _Dialect(","), 0))
    # A header without any delimiter means a single column. Its cells may hold unquoted commas, because Excel does not
    # quote them in locales whose delimiter is the semicolon.
    if dialect.delimiter == "," and not hint and "," not in head[at]:
        return _Dialect(_NO_DELIMITER), at
    return replace(dialect, spaced=f"{dialect.delimiter} " in head[at]), at


def _quotes_are_text(lines: Iterable[str], dialect: _Dialect) -> bool:
    """Many TSV files quote nothing. Such a file has the same number of tabs on each line, and breaks CSV's rules."""
    tabs = set()
    breaks_rules = False
    for line in lines:
        if line.strip():
            tabs.add(line.count("\t"))
        if len(tabs) > 1:
            return False
        if '"' in line and not breaks_rules:
            try:
                list(dialect.reader([line]))
            except csv.Error:
                breaks_rules = True
    return breaks_rules


def _rows(name: str, lines: Iterable[str], dialect: _Dialect, skipped: int) -> Iterator[GridRow]:
    taken: list[str] = []

    def watched() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    reader = dialect.reader(watched())
    start = skipped + 1
    width = 0
    while True:
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_large(name, start) from None
            if "end of data" in str(error):
                raise cut_short(name, f"the quote that opens on line {start} is never closed") from None
            # A stray quote swallows the lines after it, and each of those may have been a row.
            for offset in range(len(taken)):
                yield start + offset, malformed(f"is lost to a stray quote on line {start}")
        else:
            if cells is None:
                return
            width = width or len(cells)
            if len(cells) < width and taken[-1].strip() and not taken[-1].endswith("\n"):
                raise cut_short(name, f"line {start} ends in the middle of a row")
            has_errors = start > skipped + 1 and not _ERRORS.isdisjoint(cells)
            yield (
                start,
                [ErrorCell(each, "a cell") if each in _ERRORS else each for each in cells] if has_errors else cells,
            )
        start += len(taken)
        taken.clear()
