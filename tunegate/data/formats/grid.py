"""What CSV files and worksheets share: finding the header, naming the cells, and telling footers from rows."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count, islice, repeat, takewhile, zip_longest
from statistics import median_low
from typing import Any

from tunegate.config.data import Columns
from tunegate.data.accounting import MARGIN, RowError, malformed
from tunegate.data.columns.paths import recognised
from tunegate.data.columns.profiles import CODE, DATE, FEWEST_ROWS, NUMBER, holds
from tunegate.data.formats.sheet import MAX_RECORD_CHARACTERS, Row, Sheet, too_large
from tunegate.data.shapes.dialects import plain
from tunegate.data.shapes.values import is_placeholder

HEADER_WITHIN = 30
GridRow = tuple[int, Sequence[Any] | RowError]
_MOST_FURTHER_HEADERS, _MOST_FOOTERS, _COMPARED_ROWS = 3, 8, 100
_TOTAL = re.compile(r"(?i)(grand |sub-?)?totals?( \w+)?:?|sum:?|count:?")
_FORMS = (DATE, NUMBER, CODE)


class ErrorCell(RowError):
    """A cell that shows a spreadsheet's error. Its row is dropped if the cell is read."""

    def __init__(self, text: str, where: str) -> None:
        super().__init__("malformed", f"{where} shows the error {text}")
        self.text = text


def rate_headers(head: Sequence[Sequence[str]], columns: Columns | None) -> Iterator[tuple[int, ...]]:
    """A rating of each row as the header, to be compared as a tuple.

    Known column names count most, then having several cells, being about as wide as the table, being near the top, and
    the number of cells. A row of data can hold a word such as "question" too, so one known name counts only in the
    first row.
    """
    rows = [[cell.strip() for cell in cells if cell.strip()] for cells in head]
    usual = median_low([len(names) for names in rows if names] or [0])
    for position, names in enumerate(rows):
        is_indexed = len(head[position]) == len(names) + 1 == usual and not head[position][0]  # as pandas writes it
        width = len(names) + is_indexed
        known = recognised(names, columns)
        is_known = known > 1 or known == len(names) == 1 or (known == 1 and position == 0)
        known_names = min(known, 2) if is_known else 0
        is_wide_enough = 2 * width > usual
        yield known_names, min(width, 2), is_wide_enough, -position, width


def sheet_of(name: str, header: Sequence[str], rows: Iterator[GridRow], *, keeps_all: bool) -> Sheet:
    """The rows under a header. Unnamed columns at the right count if most rows fill them.

    Where only a few rows reach that far, an unquoted comma has shifted their cells.
    """
    head = list(islice(rows, _COMPARED_ROWS))
    written = [cell.strip() for cell in header]
    widths = [_width(cells) for _, cells in head if not isinstance(cells, RowError)]
    filled = len(written) if keeps_all else median_low([*filter(None, widths)] or [0])
    keys: dict[str, str] = {}
    for at, own in enumerate(written[: max(_width(written), filled)]):
        candidates = chain([own], (f"{own} ({n})" if own else f"Unnamed: {at + n - 2}" for n in count(2)))
        keys[next(key for key in candidates if key not in keys and (key == own or key not in written))] = own
    below = chain(head, rows) if keeps_all else _marking_margins(written, head, rows)
    return Sheet(name, _named(name, list(keys), header, below), header=keys)


def _named(name: str, keys: list[str], header: Sequence[str], rows: Iterable[GridRow]) -> Iterator[Row]:
    """Blank rows are no rows."""
    fewest = max((at + 1 for at, cell in enumerate(header) if cell.strip()), default=0)
    for line, cells in rows:
        if isinstance(cells, RowError):
            yield line, cells
        elif all(map(_is_blank, cells)):
            continue
        elif len(cells) < fewest or not all(map(_is_blank, cells[len(keys) :])):
            yield line, malformed(f"has {len(cells)} fields where the header has {len(keys)}")
        elif list(cells) == list(header):
            yield line, malformed("repeats the header")
        elif sum(len(cell) for cell in cells if isinstance(cell, str)) > MAX_RECORD_CHARACTERS:
            raise too_large(name, line)
        else:
            yield line, dict(zip(keys, cells if len(cells) >= len(keys) else chain(cells, repeat("")), strict=False))


def _marking_margins(header: list[str], head: list[GridRow], rest: Iterator[GridRow]) -> Iterator[GridRow]:
    """The rows, with an error in place of each further header row and each footer."""
    top = _Pattern(head[_MOST_FURTHER_HEADERS:-_MOST_FOOTERS])
    start = top.headers(head[:_MOST_FURTHER_HEADERS], header)
    yield from _marked(head[:start], "a further header row")
    held = head[start:]
    while len(more := list(islice(rest, _COMPARED_ROWS))) == _COMPARED_ROWS:
        yield from held
        held = more
    held += more
    end = _Pattern(held[:-_MOST_FOOTERS]).footer_at(held)
    yield from held[:end]
    yield from _marked(held[end:], "a footer")


def _marked(rows: list[GridRow], what: str) -> Iterator[GridRow]:
    error = RowError(MARGIN, f"is unlike the other rows, and is taken for {what}")
    return ((line, error) for line, cells in rows if isinstance(cells, RowError) or _width(cells))


class _Pattern:
    """What the columns hold in the body of a table, against which its first and last rows are held."""

    def __init__(self, body: Sequence[GridRow]) -> None:
        rows = [_texts(cells) for _, cells in body if not isinstance(cells, RowError) and _width(cells)]
        self._columns = list(zip_longest(*rows, fillvalue="")) if len(rows) >= FEWEST_ROWS else []

    def headers(self, rows: list[GridRow], header: list[str]) -> int:
        """How many of these first rows are headers too. A header has no number, and its words break the pattern."""
        if not self._columns or any(isinstance(cells, RowError) for _, cells in rows):
            return 0
        grid = [_texts(cells) for _, cells in rows if not isinstance(cells, RowError)]
        has_json = any(column[0].startswith("{") for column in self._columns)
        for at, texts in enumerate(grid):
            if len(texts) > 1 and all(text.startswith("{") for text in texts) and not has_json:
                return at + 1  # Qualtrics ends its header so

        def is_header(texts: list[str]) -> bool:
            has_numbers = any(NUMBER.fullmatch(text) or DATE.fullmatch(text) for text in texts)
            repeats = any(texts) and list(map(plain, texts)) == list(map(plain, header))
            return repeats or (not has_numbers and self._is_alien(texts))

        return sum(1 for _ in takewhile(is_header, grid))

    def footer_at(self, rows: list[GridRow]) -> int:
        """Where the footers start: rows that break the pattern, and below a blank row also remarks in one cell."""
        end = len(rows)
        is_wide = sum(map(all, self._columns)) > 1
        has_remarks = False
        for at in reversed(range(len(rows))[-_MOST_FOOTERS:]):
            if isinstance(cells := rows[at][1], RowError) or not self._columns:
                break
            texts = _texts(cells)
            if not any(texts):
                end, has_remarks = at, False
            elif self._is_alien(texts) and not self._is_whole(texts):
                end = end if has_remarks else at
            elif is_wide and sum(map(bool, texts)) == 1:
                has_remarks = True
            else:
                break
        return end

    def _is_whole(self, texts: list[str]) -> bool:
        """Whether a row has a sentence where the others have prose, and something to go with it."""
        cells = list(zip(chain(texts, repeat("")), self._columns, strict=False))
        has_prose = any(
            len(text.split()) > 2 and holds(list(filter(None, column))) == "prose" for text, column in cells
        )
        return has_prose and sum(bool(text) for text, _ in cells) > 1

    def _is_alien(self, texts: list[str]) -> bool:
        """Whether a row has words in place of its number, or a cell of another form and a second unusual one.

        For a row that calls itself a total, one unusual cell will do.
        """
        other_forms = unusual = 0
        for at, (text, column) in enumerate(zip(chain(texts, repeat("")), self._columns, strict=False)):
            values = list(filter(None, column))
            content, forms = holds(values), set(map(_form, values))
            if is_placeholder(text):
                unusual += not text and all(column)
            elif len(forms) == 1 and _form(text) not in forms:
                if at == 0 and content == "id" and forms == {NUMBER} and _form(text) is None:
                    return True
                other_forms += 1
            else:
                unusual += text not in values if content == "labels" else content == "prose" and " " not in text
        is_total = _TOTAL.fullmatch(next(filter(None, texts), ""))
        return other_forms + unusual > 0 if is_total else other_forms > 0 and other_forms + unusual > 1


def _form(text: str) -> re.Pattern[str] | None:
    return next((form for form in _FORMS if form.fullmatch(text)), None)


def _texts(cells: Sequence[Any]) -> list[str]:
    return [cell.strip() if isinstance(cell, str) else "" for cell in cells]


def _width(cells: Sequence[Any]) -> int:
    """The number of cells up to the last that is filled."""
    return max((at + 1 for at, cell in enumerate(cells) if not _is_blank(cell)), default=0)


def _is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())
