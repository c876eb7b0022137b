"""Finds a cell by its column's name, or by a JMESPath expression into the row."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import Any

import jmespath
from jmespath.exceptions import JMESPathError

from tunegate.config.data import Columns
from tunegate.data.accounting import RowError, malformed
from tunegate.data.shapes.dialects import COLUMNS, plain
from tunegate.data.shapes.turns import structure

Cells = Mapping[str, Any]
Shape = dict[str, str]
"""The column, or the path into the row, for each part of a record."""


def find(wanted: str, names: Collection[str]) -> str | None:
    """The column of this name. Case and spacing only count where they tell two columns apart."""
    if wanted in names:
        return wanted
    matches = [name for name in names if plain(name) == plain(wanted) != ""]
    return matches[0] if len(matches) == 1 else None


def locate(wanted: str, names: Collection[str]) -> str | None:
    """The column of this name, or else `wanted` as a JMESPath expression, if it starts from one of the columns."""
    is_path = _path(wanted) and columns_in(wanted, names)
    return wanted if wanted in names or is_path else find(wanted, names)


def columns_in(place: str, names: Collection[str]) -> list[str]:
    """The columns that a column's name, or a path, reads."""
    if place in names:
        return [place]
    return [name for name in names if name and re.search(rf"(?<![\w.]){re.escape(name)}(?!\w)", place)]


def ignored_columns(ignore: Collection[str], names: Collection[str]) -> set[str]:
    """The columns that `data.ignore` names, or that its paths read."""
    return {name for each in ignore for name in columns_in(locate(each, names) or "", names)}


def cell_at(place: str, cells: Cells) -> Any:
    """The value in a column, or at the end of a path. A path also leads into a cell that has JSON as text."""
    if place in cells:
        return cells[place]
    row = {name: opened(cells[name]) for name in columns_in(place, cells)}
    try:
        return _path(place).search(row)
    except (JMESPathError, TypeError) as error:
        raise malformed(f"the path {place[:200]} fails on it: {str(error).partition(',')[0]}") from None


def opened(cell: Any) -> Any:
    is_structure = isinstance(cell, RowError) or (isinstance(cell, str) and cell.lstrip()[:1] in ("[", "{"))
    return structure(cell, "a cell that a path leads into") if is_structure else cell


@lru_cache(maxsize=256)
def _path(text: str) -> Any:
    """The compiled expression. None for a bare name, and for text that is no expression."""
    try:
        path = jmespath.compile(text)
    except (JMESPathError, RecursionError):
        return None
    return None if re.fullmatch(r"\w+", text) else path


def recognised(names: Sequence[str], columns: Columns | None) -> int:
    """How many of these cells look like the names of columns to read."""
    if columns:
        return sum(bool(find(wanted, names) or _root(wanted) in names) for wanted in columns.by_part().values())
    return len(COLUMNS.among(tuple(names)))


def _root(place: str) -> str | None:
    start = re.match(r'"([^"]+)"|\w+', place) if _path(place) else None
    return start and (start[1] or start[0])


def as_step(key: str) -> str:
    """A key as a path spells it."""
    return key if re.fullmatch(r"[A-Za-z_]\w*", key, re.ASCII) else json.dumps(key, ensure_ascii=False)


def is_covered(place: str, by: str) -> bool:
    """Whether a column or path reads this place: as a whole, as a part of it, or in a condition."""
    steps = [each for path in (by, as_step(by)) for each in (f"{path}.", f"{path}[")]
    last = place.rpartition(".")[2]
    is_mentioned = _path(by) and re.search(rf"(?<![\w.]){re.escape(last)}(?!\w)", by)
    return place == by or place.startswith(tuple(steps)) or bool(is_mentioned) or by.startswith(f"{place}[")
