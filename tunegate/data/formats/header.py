"""Finds the header of a grid that may have title rows above it."""

from collections.abc import Sequence

from tunegate.config.data import Columns
from tunegate.data.shapes.detect import recognised

HEADER_WITHIN = 30


def rate_header(cells: Sequence[str], position: int, columns: Columns | None) -> tuple[int, ...]:
    """Higher is likelier: known column names, then more than one cell, then nearer the top, then more cells.

    A row of data can hold a word such as "question" too, so one known name counts only in the first row.
    """
    names = [cell.strip() for cell in cells if cell.strip()]
    known = recognised(names, columns)
    is_known = known > 1 or known == len(names) == 1 or (known == 1 and position == 0)
    return min(known, 2) * is_known, min(len(names), 2), -position, len(names)
