"""Settles how a sheet is read, from the settings, the champion's precedent and its first rows.

Rows of a JSON file may differ in their keys, so each set of keys gets its own `RowPlan`.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tunegate.config.data import Data
from tunegate.data.accounting import RowError
from tunegate.data.columns.advice import advice
from tunegate.data.columns.detection import BESIDE_A_PROMPT, ShapeError, with_named_parts
from tunegate.data.columns.flags import Flag, FlagCounter, question_about, splitting
from tunegate.data.columns.layouts import (
    NO_PRECEDENT,
    ColumnLayout,
    Precedent,
    matching_layout,
    require_no_stand_in,
    require_same_content,
)
from tunegate.data.columns.marks import Marks
from tunegate.data.columns.paths import (
    Cells,
    Shape,
    as_step,
    cell_at,
    columns_in,
    ignored_columns,
    is_covered,
    locate,
    recognised,
)
from tunegate.data.columns.profiles import FEWEST_ROWS, Sample, text_at
from tunegate.data.columns.where import Where
from tunegate.data.exclusion import Exclusion
from tunegate.data.formats.sheet import Sheet
from tunegate.data.kinds.conversations import PAIRS
from tunegate.data.kinds.kind import Kind
from tunegate.data.shapes.dialects import MARKS, is_rating
from tunegate.errors import InputError
from tunegate.records import Record
from tunegate.wording import printable, quoted

_MOST_PLANS = 1024
_MAY_COME_AND_GO = ("system", "history", "tools", "reasoning")
_STRING = re.compile(r'"(?:[^"\\\n]|\\.)*"')


@dataclass(frozen=True)
class Reading:
    """The settings that decide how a sheet's rows become records."""

    data: Data
    kind: Kind
    group_by: str | None
    slice_by: Sequence[str]
    exclusion: Exclusion
    is_training: bool = True
    """Rows that are only scored may well be marked as test data."""
    precedent: Precedent = NO_PRECEDENT

    def for_scoring(self) -> "Reading":
        return replace(self, kind=self.kind.scored_as or self.kind, is_training=False)


class ColumnError(InputError):
    """A sheet does not have the columns that it needs."""


class RowPlan(NamedTuple):
    """How the rows that have one set of columns are converted."""

    shape: Shape
    marks: Marks | None
    flags: list[Flag]
    condition: dict[str, str] | None
    """The columns of `data.where`, if it applies."""
    turns: str | None
    """The path to the conversation, if one column has it."""


class SheetPlan:
    def __init__(
        self, sheet: Sheet, reading: Reading, head: Sequence[Cells], build: Callable[[Shape, Cells], Record]
    ) -> None:
        """`head` has the first rows. `build` converts one, so that advice can be tried before it is given."""
        self._sheet, self._reading, self._head, self._build = sheet, reading, head, build
        data, is_table = reading.data, not sheet.is_prose
        self._columns, self.group_by = (data.columns, reading.group_by) if is_table else (None, None)
        self.where = Where(data.where) if data.where and is_table else None
        self._earlier = reading.precedent.layouts if reading.kind.has_answers and is_table else ()
        self._plans: dict[tuple[str, ...], RowPlan | ShapeError] = {}
        self._seen: dict[str, None] = {}
        self._read: set[str] = set()
        self.used: Shape = {}
        self.layouts: list[ColumnLayout] = []
        self.is_recalled = False
        """Whether any rows were read by the precedent."""
        self.flags = FlagCounter(printable(sheet.name), self._is_settled)

    def of(self, cells: Cells) -> RowPlan | ShapeError:
        if plan := self._plans.get(names := tuple(cells)):
            return plan
        self._seen.update(dict.fromkeys(names))
        try:
            plan = self._planned(self._rows_like(cells))
        except ShapeError as error:
            plan = error.with_traceback(None)
        if len(self._plans) < _MOST_PLANS:
            self._plans[names] = plan
        return plan

    def unused(self) -> list[str]:
        return [name for name in self._seen if name and name not in self._read]

    def names_in_condition(self) -> list[str]:
        """The names in `data.where` that a row has a column for."""
        return list(self.where.columns(self._seen)) if self.where else []

    def is_plain_text(self) -> bool:
        """Refuse a sheet that has no known shape, and say whether it holds plain text."""
        plans = list(map(self.of, self._head))
        if any(isinstance(plan, RowPlan) and "text" not in plan.shape for plan in plans):
            return False
        # Among rows that cannot be read, one that has only `text` is more likely a row that lost its answer.
        refused = [(cells, each) for cells, each in zip(self._head, plans, strict=True) if isinstance(each, ShapeError)]
        if refused and len(refused) * 2 >= len(plans):
            cells, problem = refused[0]
            about_rows = self._sheet.about_rows
            cause = f"\nIt is read as one row. {about_rows}" if about_rows and len(plans) == 1 else ""
            error = ColumnError(f"{self._sheet.name}: {self.explain(cells, problem)}{cause}")
            if not recognised(list(cells), self._columns):  # there may be no header, and then the names are a row
                error.public = _STRING.sub('"…"', str(error))
            raise error
        return True

    def explain(self, cells: Cells, error: ShapeError) -> str:
        """The error with advice on the columns, and on the flags that the first reading would leave unread."""
        if not error.needs_advice:
            return str(error)
        sample = self._rows_like(cells).without(ignored_columns(self._reading.data.ignore, cells))
        lines, offered = advice(error, sample, self._build, pairs=self._reading.kind is PAIRS)
        if offered and "completion" in offered[0]:
            marks = [name for name in sample.names if MARKS(name) not in (None, "rating")]
            watched = self.flags.watch(sample, self._unsettled(sample, [*offered[0].values(), *marks]))
            for row in sample.rows:
                self.flags.count(watched, row, text_at(offered[0]["completion"], row))
            if flags := splitting(self.flags.flags()):
                lines += f"\nWith the first reading: {question_about(flags, self._reading.data)}"
        return f"{error}\n{lines}"

    def require_paths_that_lead_somewhere(self) -> None:
        def finds(path: str, cells: Cells) -> bool:
            try:
                return cell_at(path, cells) is not None
            except RowError:
                return True  # the row's own error says more

        for part, path in self.used.items():
            if path not in self._seen and not any(finds(path, cells) for cells in self._head):
                raise ColumnError(
                    f"{self._sheet.name}: there is no column {path}, and as a path it finds nothing in the first "
                    f"{len(self._head):,} rows.\nCorrect data.columns.{part.partition('.')[0]}."
                )

    def require_named_columns(self) -> None:
        named = self._columns.by_part() if self._columns else {}
        named = {part: name for part, name in named.items() if not part.startswith(self._reading.kind.optional)}
        if layout := matching_layout(self._earlier, self._seen):  # a later export may have added a part
            named = {part: name for part, name in named.items() if part in layout.parts or part not in BESIDE_A_PROMPT}
        keys = {f"data.columns.{part}": name for part, name in named.items()} | {"split.group_by": self.group_by}
        sliced = [] if self._sheet.is_prose else [("the check's `by`", name) for name in self._reading.slice_by]
        for setting, name in [*keys.items(), *sliced]:
            if name and self._seen and not any(locate(name, [seen]) for seen in self._seen):
                raise ColumnError(f'{self._sheet.name}: no row has a column "{name}".\nCorrect {setting}.')

    def _planned(self, sample: Sample) -> RowPlan:
        reading, names = self._reading, sample.names
        wanted = {"group": self.group_by} | {f"slice {name}": name for name in reading.slice_by}
        beside = {part: found for part, name in wanted.items() if name and (found := locate(name, names))}
        condition = self.where.columns(names) if self.where else {}
        explained = [*beside.values(), *condition.values()]
        ignored = ignored_columns(reading.data.ignore, names)
        shape = self._shape(sample if self._columns else sample.without(ignored), [*explained, *ignored])
        read = {name for each in shape.values() for name in columns_in(each, names)}
        self._require_single([*read, *explained])
        marks, flags = None, []
        if reading.kind.has_answers:
            self._remember(shape, sample, read)
            # A label that the condition tests is no longer of unsure meaning.
            tested = [name for name in condition.values() if MARKS(name) == "label"]
            unread = [name for name in names if name not in (*read, *ignored, *tested)]
            if (masks := MARKS.among(tuple(unread)).get("flags")) and not shape.keys() & {"text", "chosen"}:
                shape = shape | {"flags": masks[0]}
            is_configured = bool(self._columns)
            marks = Marks(
                unread, shape, sample, reading.data.ignore, is_configured=is_configured, is_training=reading.is_training
            )
            if not self._sheet.is_prose:
                flags = self.flags.watch(
                    sample, self._unsettled(sample, [*shape.values(), *beside.values(), *marks.honoured])
                )
        if not (self._sheet.is_prose and "continues" in shape):
            self.used = shape | self.used
        self._read.update(read, explained, shape.values())
        # Rows that are only scored need not have the condition's columns.
        is_filtered = self.where and (reading.is_training or any(map(self.where.columns, self._head)))
        turns = as_step(shape["messages"]) if isinstance(sample.first.get(shape.get("messages", "")), list) else None
        return RowPlan(shape | beside, marks or None, flags, condition if is_filtered else None, turns)

    def _shape(self, sample: Sample, explained: list[str]) -> Shape:
        """The reading in `data.columns`, or else the version's own, or else the one that the rows show."""
        if not self._columns and (layout := matching_layout(self._earlier, sample.names)):
            self.is_recalled = True
            require_same_content(layout, sample)
            return with_named_parts(layout.parts, sample.without(layout.unread).first, _MAY_COME_AND_GO)
        shape = self._reading.kind.detect(sample, self._columns, explained)
        if not self._columns:
            require_no_stand_in(shape, self._earlier, sample.names)
        return shape

    def _remember(self, shape: Shape, sample: Sample, read: set[str]) -> None:
        if not self._sheet.is_prose:
            has_prose = (
                "prompt" in shape
                and len(sample.rows) >= FEWEST_ROWS
                and sample.column(shape["prompt"]).holds == "prose"
            )
            unread = [name for name in sample.names if name not in read]
            self.layouts.append(ColumnLayout(parts=shape, unread=unread, has_prose=has_prose))

    def _unsettled(self, sample: Sample, read: list[str]) -> list[str]:
        """The places that neither a setting nor one of these columns or paths accounts for."""
        covering = [*read, *(locate(each, sample.names) or each for each in self._reading.data.ignore)]

        def keys(place: str, name: str) -> tuple[str, ...]:
            return (name,) if place in sample.names else tuple(name.split("."))

        unread = (place for place, name in sample.places.items() if not self._is_settled(keys(place, name)))
        return [place for place in unread if not any(is_covered(place, each) for each in covering)]

    def _is_settled(self, keys: tuple[str, ...]) -> bool:
        """Whether a setting explains the flag under these keys. A pair says by itself how its answers rate."""
        is_of_a_pair = self._reading.kind is PAIRS and is_rating(keys[-1])
        selection = self._columns.messages if self._columns and self._columns.messages else ""
        is_tested = (self.where and self.where.mentions(keys)) or ("[?" in selection and keys[-1] in selection)
        return bool(is_of_a_pair or is_tested or not set(keys).isdisjoint(self._reading.data.ignore))

    def _require_single(self, read: list[str]) -> None:
        header = self._sheet.header
        for name in (header[each] for each in read if header.get(each)):
            if list(header.values()).count(name) > 1:
                raise InputError(f"{self._sheet.name}: two columns are called {quoted(name)}. Rename one.")

    def _rows_like(self, cells: Cells) -> Sample:
        """The first rows that have the same columns, or else this row alone."""
        return Sample([each for each in self._head if each.keys() == cells.keys()] or [cells])
