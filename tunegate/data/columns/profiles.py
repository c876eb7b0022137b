"""Column profiles: what each column of a sample holds, whatever it is called, and what its name hints at."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, pairwise
from statistics import median
from typing import Any, Literal

from tunegate.data.accounting import RowError
from tunegate.data.columns.paths import Cells, as_step, cell_at
from tunegate.data.shapes.dialects import (
    COLUMNS,
    HINTS,
    MARKS,
    RARER_COLUMNS,
    SPLITS,
    is_about_the_row,
    words_in,
)
from tunegate.data.shapes.turns import is_turn, parsed
from tunegate.data.shapes.values import as_switch, as_text, is_verdict
from tunegate.records import UNSPACED

Holds = Literal["nothing", "id", "date", "flag", "verdict", "labels", "words", "prose", "list"]
"""`labels` are a few short values that repeat, and `words` are short values that mostly differ."""
NUMBER = re.compile(r"[-+]?\d[\d.,]*")
DATE = re.compile(r"\d{1,4}([-/.])\d{1,2}\1\d{2,4}([T ]\d[\d:.+-]* ?[A-Za-z]{0,3})?")
CODE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w#.:-]+|\S*(@|://)\S+", re.ASCII)
"""An id, a handle or an address."""
FEWEST_ROWS = 8
"""Fewer tell too little about a column, so its name decides."""
USABLE_SHARE = 0.8
_PROFILED_ROWS, _DEEPEST, _MOST_PLACES = 300, 7, 300
_UNSPACED = re.compile(f"[{UNSPACED}]")


def holds(values: Sequence[str]) -> Holds:
    """What a column with these filled cells holds."""
    if not (distinct := set(values)):
        return "nothing"
    if all(as_switch(value) is not None for value in distinct):
        return "flag"
    if all(map(is_verdict, distinct)):
        return "verdict"
    if all(map(DATE.fullmatch, distinct)):
        return "date"
    if all(value.startswith("[") and value.endswith("]") for value in distinct):
        return "list"
    words = median(len(value[:200].split()) + len(_UNSPACED.findall(value[:200])) / 3 for value in values)
    if 2 * len(distinct) <= len(values):
        return "labels" if words <= 4 else "prose"
    if all(map(CODE.fullmatch, distinct)) or _are_serial_numbers(values):
        return "id"
    return "prose" if words >= 3 else "words"


def _are_serial_numbers(values: Sequence[str]) -> bool:
    if len(set(values)) < len(values) or not all(re.fullmatch(r"-?[0-9]{1,30}", value) for value in values):
        return False
    steps = [after - before for before, after in pairwise(sorted(map(int, values)))]
    return min(map(len, values)) >= 6 or median(steps or [0]) == 1


@dataclass(frozen=True)
class Column:
    """A column of a sample, or a path into one."""

    place: str
    name: str
    """The keys on the way to it."""
    cells: list[str]
    """Its text in each row."""

    @cached_property
    def values(self) -> list[str]:
        return list(filter(None, self.cells))

    @cached_property
    def holds(self) -> Holds:
        return holds(self.values)

    @property
    def is_usable(self) -> bool:
        """Whether most rows fill it, and not all alike."""
        return len(self.values) >= USABLE_SHARE * len(self.cells) and len(set(self.values)) > 1

    @property
    def is_varied(self) -> bool:
        return 5 * len(set(self.values)) > len(self.cells) and self.holds in ("prose", "words", "list")

    @cached_property
    def hint(self) -> str | None:
        """The part that its name suggests: by the whole name, or else by the last word that says anything."""
        words = [word for word in reversed(words_in(self.name)) if len(word) > 1]
        names = (table(name) for name in (self.name, *words) for table in (HINTS, COLUMNS, RARER_COLUMNS))
        hints = list(filter(None, names))
        strong = sorted({"guess", "reasoning"}.intersection(hints))
        return next(iter(strong or [hint for hint in hints if hint != "text"] or hints), None)

    @property
    def is_metadata(self) -> bool:
        """Whether it is an id or a date, or is called like metadata."""
        if COLUMNS(self.name) == "prompt" and self.holds == "prose":  # as "user" may be
            return False
        is_answer = self.hint in ("completion", "label") and len(words_in(self.name)) == 1
        return (self.holds in ("id", "date") and not is_answer) or is_about_the_row(self.name)

    @property
    def is_split(self) -> bool:
        """Whether it says which rows are test data: by its name, or since it has only words such as train and test."""
        meaning, splits = MARKS(self.name.rpartition(".")[2]), set(map(split_of, set(self.values)))
        if meaning in ("is_test", "is_train"):
            return self.holds in ("flag", "nothing")
        if meaning == "split":
            return splits != {None}
        return None not in splits and ("train" in splits or meaning == "subset")

    def is_twin_of(self, other: "Column") -> bool:
        """Whether the two have the same classes under other names, as a label and its number do."""
        pairs = set(zip(self.cells, other.cells, strict=True))
        return 1 < len(pairs) == len(set(self.cells)) == len(set(other.cells)) <= len(self.cells) / 2

    def contains(self, other: "Column") -> bool:
        """Whether its text has the other's in most rows."""
        pairs = zip(self.cells, other.cells, strict=True)
        return 2 * sum(bool(theirs) and theirs in ours for ours, theirs in pairs) > len(self.cells)


class Sample:
    """The first rows of a sheet that have one set of columns."""

    def __init__(self, rows: Sequence[Cells]) -> None:
        self.rows, self._all = rows[:_PROFILED_ROWS], rows
        self.first, self.names = rows[0], list(rows[0])
        self._profiles: dict[str, Column] = {}

    def without(self, names: Collection[str]) -> "Sample":
        rows = ({name: cell for name, cell in row.items() if name not in names} for row in self._all)
        return Sample(list(rows)) if names else self

    def column(self, place: str, name: str | None = None) -> Column:
        if place not in self._profiles:
            self._profiles[place] = Column(
                place, name or self.places.get(place, place), [text_at(place, cells) for cells in self.rows]
            )
        return self._profiles[place]

    @cached_property
    def places(self) -> dict[str, str]:
        """The name of each column, and of each path into one, that leads to text, a number or a list of those."""
        cells = ((name, parsed(cell)) for row in self._all for name, cell in row.items())
        found: dict[str, str] = {}
        for name, cell in cells:
            if len(found) < _MOST_PLACES:
                found.update(islice(_leaves(cell, name, name, 0), _MOST_PLACES))
        # An empty list or a null in one row may be an object in the others.
        inner = {
            place[: step.start()] for place in found if place not in self.first for step in re.finditer(r"[.[]", place)
        }
        return {place: name for place, name in found.items() if place not in inner}

    def path_of(self, column: Column) -> str:
        return as_step(column.place) if column.place in self.names else column.place

    def columns(self) -> list[Column]:
        return list(map(self.column, self.places))


def text_at(place: str, cells: Cells) -> str:
    """The text in a column or at the end of a path. Empty if it cannot be read."""
    try:
        return as_text(cell_at(place, cells)).strip()
    except RowError:
        return ""


def split_of(text: str) -> str | None:
    """`train` or `test`, if a cell says so, or starts so as in test_sft."""
    return SPLITS(text) or SPLITS(text.partition("_")[0])


def _leaves(value: Any, path: str, name: str, depth: int) -> Iterator[tuple[str, str]]:
    """A list of objects stands for its first item. The turns of a conversation are not entered."""
    is_nested = isinstance(value, dict) or (isinstance(value, list) and value and isinstance(value[0], dict | list))
    if not is_nested:
        yield path, name
    elif depth < _DEEPEST and not is_turn(value):
        start = path if depth else as_step(path)
        if isinstance(value, list):
            yield from _leaves(value[0], f"{start}[0]", name, depth + 1) if not is_turn(value[0]) else ()
        else:
            for key, inner in value.items():
                yield from _leaves(inner, f"{start}.{as_step(key)}", f"{name}.{key}", depth + 1)
