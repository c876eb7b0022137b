"""Finds the header of a grid that may have title rows above it."""

from collections.abc import Iterator, Sequence
from statistics import median_low

from tunegate.config.data import Columns
from tunegate.data.shapes.detect import recognised

HEADER_WITHIN = 30


def rate_headers(head: Sequence[Sequence[str]], columns: Columns | None) -> Iterator[tuple[int, ...]]:
    """Higher is likelier: known column names, then more than one cell, then about as wide as the table, then nearer the
    top, then more cells.

    A row of data can hold a word such as "question" too, so one of those counts only in the first row.
    """
    rows = [[cell.strip() for cell in cells if cell.strip()] for cells in head]
    usual = median_low([len(names) for names in rows if names] or [0])
    for position, names in enumerate(rows):
        known = recognised(names, columns)
        is_known = known > 1 or known == len(names) == 1 or (known == 1 and position == 0)
        yield min(known, 2) * is_known, min(len(names), 2), 2 * len(names) > usual, -position, len(names)
