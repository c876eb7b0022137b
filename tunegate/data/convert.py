"""Converts the rows of one sheet into records."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any, NamedTuple

from tunegate.config.data import Data
from tunegate.data.accounting import ERASED, FILTERED, MARKED_BAD, RowError, malformed, place
from tunegate.data.exclusion import Exclusion
from tunegate.data.flags import Flag, FlagCounter, question_about, splitting
from tunegate.data.formats.sheet import Sheet
from tunegate.data.kinds.conversations import PAIRS
from tunegate.data.kinds.kind import Kind
from tunegate.data.layouts import NO_PRECEDENT, ColumnLayout, Precedent, matching_layout, require_no_stand_in
from tunegate.data.shapes.advice import advice
from tunegate.data.shapes.columns import BESIDE_A_PROMPT, ShapeError, with_named_parts
from tunegate.data.shapes.content import Remark, TurnFlag
from tunegate.data.shapes.dialects import MARKS
from tunegate.data.shapes.marks import Marks
from tunegate.data.shapes.paths import (
    Cells,
    Shape,
    cell_at,
    columns_in,
    ignored_columns,
    is_covered,
    locate,
    recognised,
)
from tunegate.data.shapes.profiles import Sample, text_at
from tunegate.data.shapes.values import as_text, verdict_of
from tunegate.data.where import Where
from tunegate.errors import InputError
from tunegate.records import Record, messages_of
from tunegate.store.attachments import Collector
from tunegate.wording import printable, quoted

_SAMPLED_ROWS, _MOST_LAYOUTS = 1000, 1024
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


class Converted(NamedTuple):
    record: Record
    group: str | None
    """Its value of `split.group_by`."""
    slices: list[str]
    remarks: list[str]


class ColumnError(InputError):
    """A sheet does not have the columns that it needs."""


class _Detected(NamedTuple):
    """How the rows that have one set of columns are converted."""

    shape: Shape
    marks: Marks | None
    flags: list[Flag]
    condition: dict[str, str] | None
    """The columns of `data.where`, if it applies."""


class Converter:
    """Converts a sheet's rows. Rows of a JSON file may differ in their keys, so each set of keys gets its own shape."""

    def __init__(self, sheet: Sheet, reading: Reading, attachments: Collector) -> None:
        self._sheet, self._reading, self._attachments = sheet, reading, attachments
        self._columns, self._group_by = (None, None) if sheet.is_prose else (reading.data.columns, reading.group_by)
        self._layouts: dict[tuple[str, ...], _Detected | ShapeError] = {}
        self._sample: list[Cells] = []
        self._seen: dict[str, None] = {}
        self._read: set[str] = set()
        self._where = Where(reading.data.where) if reading.data.where and not sheet.is_prose else None
        self._earlier = reading.precedent.layouts if reading.kind.has_answers and not sheet.is_prose else ()
        self.used: Shape = {}
        self.layouts: list[ColumnLayout] = []
        self.is_recalled = False
        """Whether any rows were read by the precedent."""
        self.flags = FlagCounter(printable(sheet.name), reading.data.ignore)

    def __iter__(self) -> Iterator[tuple[int | str, Converted | RowError]]:
        head = list(islice(self._sheet.rows, _SAMPLED_ROWS))
        self._sample = [cells for _, cells in head if not isinstance(cells, RowError)]
        is_text = self._is_plain_text()
        self._require_paths_that_lead_somewhere()
        for line, cells in chain(head, self._sheet.rows):
            try:
                self._refuse_excluded(line, cells, is_text)
                yield line, cells if isinstance(cells, RowError) else self._convert(cells, is_text)
            except RowError as error:
                if error.fatal:
                    raise InputError(f"{place(self._sheet.name, line)}: {error}") from None
                yield line, error.with_traceback(None)
        self._require_named_columns()

    def unused(self) -> list[str]:
        return [name for name in self._seen if name and name not in self._read]

    def names_in_condition(self) -> list[str]:
        """The names in `data.where` that a row has a column for."""
        return list(self._where.columns(self._seen)) if self._where else []

    def _refuse_excluded(self, line: int | str, cells: Cells | RowError, is_text: bool) -> None:
        """Raise if the row matches `data.exclude`, by its content or, for a file or a logged request, by its name."""
        if not (exclusion := self._reading.exclusion).digest:
            return
        content = cells.detail if isinstance(cells, RowError) else cells
        if entry := exclusion.find([content, line if isinstance(line, str) else ""]):
            if exclusion.erased is not None and not isinstance(cells, RowError):
                with suppress(RowError):
                    exclusion.erased.append(self._convert(cells, is_text).record)
            raise RowError(ERASED, f"has {entry}")

    def _is_plain_text(self) -> bool:
        """Refuse a sheet that has no known shape, and say whether it holds plain text."""
        layouts = list(map(self._layout, self._sample))
        if any(isinstance(layout, _Detected) and "text" not in layout.shape for layout in layouts):
            return False
        # Among rows that cannot be read, one that has only `text` is more likely a row that lost its answer.
        refused = [
            (cells, each) for cells, each in zip(self._sample, layouts, strict=True) if isinstance(each, ShapeError)
        ]
        if refused and len(refused) * 2 >= len(layouts):
            cells, problem = refused[0]
            cause = (
                f"\nIt is read as one row. {self._sheet.about_rows}"
                if self._sheet.about_rows and len(layouts) == 1
                else ""
            )
            error = ColumnError(f"{self._sheet.name}: {self._explain(cells, problem)}{cause}")
            if not recognised(list(cells), self._columns):  # there may be no header, and then the names are a row
                error.public = _STRING.sub('"…"', str(error))
            raise error
        return True

    def _layout(self, cells: Cells) -> _Detected | ShapeError:
        if layout := self._layouts.get(names := tuple(cells)):
            return layout
        self._seen.update(dict.fromkeys(names))
        try:
            layout = self._detect(cells)
        except ShapeError as error:
            layout = error.with_traceback(None)
        if len(self._layouts) < _MOST_LAYOUTS:
            self._layouts[names] = layout
        return layout

    def _detect(self, cells: Cells) -> _Detected:
        reading, sample, names = self._reading, self._rows_like(cells), list(cells)
        wanted = {"group": self._group_by} | {f"slice {name}": name for name in reading.slice_by}
        beside = {part: found for part, name in wanted.items() if name and (found := locate(name, names))}
        condition = self._where.columns(names) if self._where else {}
        ignored = ignored_columns(reading.data.ignore, names)
        heeded = sample if self._columns else sample.without(ignored)
        shape = self._shape(heeded, [*beside.values(), *condition.values(), *ignored])
        read = {name for each in shape.values() for name in columns_in(each, names)}
        self._require_single([*read, *beside.values(), *condition.values()])
        unread = [name for name in names if name not in read and name not in ignored]
        marks, flags = None, []
        if reading.kind.has_answers:
            if not self._sheet.is_prose:
                self.layouts.append(
                    ColumnLayout(parts=dict(shape), unread=[name for name in names if name not in read])
                )
            if (masks := MARKS.among(tuple(unread)).get("flags")) and not shape.keys() & {"text", "chosen"}:
                shape["flags"] = masks[0]
            unsettled = [name for name in unread if name not in condition.values() or MARKS(name) != "label"]
            marks = Marks(unsettled, shape, sample, is_configured=bool(self._columns), is_training=reading.is_training)
            settled = [*shape.values(), *beside.values(), *condition.values(), *marks.honoured]
            flags = [] if self._sheet.is_prose else self._watched(sample, settled, is_pair="chosen" in shape)
        if not (self._sheet.is_prose and "continues" in shape):
            self.used = shape | self.used
        self._read.update(read, beside.values(), shape.values(), condition.values())
        # Rows that are only scored need not have the condition's columns.
        is_filtered = self._where and (reading.is_training or self._has_any(self._where))
        return _Detected(shape | beside, marks or None, flags, condition if is_filtered else None)

    def _shape(self, sample: Sample, explained: list[str]) -> Shape:
        """The reading in `data.columns`, or else the version's own, or else the one that the rows show."""
        if not self._columns and (layout := matching_layout(self._earlier, sample.names)):
            self.is_recalled = True
            return with_named_parts(layout.parts, sample.without(layout.unread).first, _MAY_COME_AND_GO)
        shape = self._reading.kind.detect(sample, self._columns, explained)
        if not self._columns:
            require_no_stand_in(shape, self._earlier, sample.names)
        return shape

    def _watched(self, sample: Sample, settled: list[str], *, is_pair: bool) -> list[Flag]:
        """The flags to count among the places that no setting or part explains. A pair needs no rating."""
        settled = [*settled, *(locate(each, sample.names) or each for each in self._reading.data.ignore)]
        unread = [place for place in sample.places if not any(is_covered(place, each) for each in settled)]
        return self.flags.watch(sample, unread, with_ratings=not is_pair)

    def _has_any(self, where: Where) -> bool:
        return any(where.columns(cells) for cells in self._sample)

    def _require_single(self, read: list[str]) -> None:
        header = self._sheet.header
        for name in (header[each] for each in read if header.get(each)):
            if list(header.values()).count(name) > 1:
                raise InputError(f"{self._sheet.name}: two columns are called {quoted(name)}. Rename one.")

    def _rows_like(self, cells: Cells) -> Sample:
        """The sampled rows that have the same columns, or else this row alone."""
        return Sample([each for each in self._sample if each.keys() == cells.keys()] or [cells])

    def _explain(self, cells: Cells, error: ShapeError) -> str:
        """The error with advice on the columns, and on the flags that the first reading would leave unread."""
        if not error.needs_advice:
            return str(error)
        alike = self._rows_like(cells)
        sample = alike.without(ignored_columns(self._reading.data.ignore, alike.names))
        lines, offered = advice(
            error, sample, lambda shape, row: self._build(shape, row, lambda _: None), pairs=self._reading.kind is PAIRS
        )
        if offered and "completion" in offered[0]:
            settled = [*offered[0].values(), *(self._where.columns(cells).values() if self._where else ())]
            marks = MARKS.among(tuple(sample.names))
            settled += [name for meaning in marks if meaning != "rating" for name in marks[meaning]]
            watched = self._watched(sample, settled, is_pair=False)
            for row in sample.rows:
                self.flags.count(
                    watched, row, [], [{"role": "assistant", "content": text_at(offered[0]["completion"], row)}]
                )
            if flags := splitting(self.flags.flags()):
                lines += f"\nWith the first reading: {question_about(flags, self._reading.data)}"
        return f"{error}\n{lines}"

    def _build(self, shape: Shape, cells: Cells, remark: Remark) -> Record:
        parts = {part: cell_at(each, cells) for part, each in shape.items()}
        if "label" in parts and (verdict := verdict_of(parts["label"])) is not True:
            said = f'"{shape["label"]}" is {quoted(as_text(parts["label"]), 40)}'
            raise malformed(f"{said}, and not true or false") if verdict is None else RowError(MARKED_BAD, said)
        return self._reading.kind.build(parts, self._attachments, remark)

    def _convert(self, cells: Cells, is_text: bool) -> Converted:
        layout = self._layout(cells)
        if isinstance(layout, ShapeError):
            message = self._explain(cells, layout) if layout.ambiguous else str(layout).partition("\n")[0].rstrip(".")
            raise RowError("malformed", message, fatal=layout.ambiguous)
        shape, marks, flags, condition = layout
        remarks = list[Any]()
        if self._where and condition is not None and not self._where.holds(cells, condition):
            raise RowError(FILTERED, "data.where leaves it out")
        if "text" in shape and not is_text:
            raise malformed("has only text, among rows that have answers")
        if marks:
            marks.require_usable(cells)
        record = self._build(shape, cells, remarks.append)
        if marks:
            marks.require_complete(cells, record, remarks.append)

        def value(part: str) -> str:
            return as_text(cell_at(shape[part], cells)).strip() if part in shape else ""

        if (group := value("group") if self._group_by else None) == "":
            raise RowError("empty", f'has no value in "{self._group_by}", which split.group_by names')
        of_turns = [each for each in remarks if isinstance(each, TurnFlag)] if remarks else []
        if of_turns:
            remarks = [each for each in remarks if isinstance(each, str)]
        self.flags.count(flags, cells, of_turns, messages_of(record))
        return Converted(record, group, [value(f"slice {name}") for name in self._reading.slice_by], remarks)

    def _require_paths_that_lead_somewhere(self) -> None:
        def finds(path: str, cells: Cells) -> bool:
            try:
                return cell_at(path, cells) is not None
            except RowError:
                return True  # the row's own error says more

        for part, path in self.used.items():
            if path not in self._seen and not any(finds(path, cells) for cells in self._sample):
                raise ColumnError(
                    f"{self._sheet.name}: there is no column {path}, and as a path it finds nothing in the first "
                    f"{len(self._sample):,} rows.\nCorrect data.columns.{part.partition('.')[0]}."
                )

    def _require_named_columns(self) -> None:
        named = self._columns.by_part() if self._columns else {}
        named = {part: name for part, name in named.items() if not part.startswith(self._reading.kind.optional)}
        if layout := matching_layout(
            self._earlier, self._seen
        ):  # an earlier export may lack a part that a later one has added
            named = {part: name for part, name in named.items() if part in layout.parts or part not in BESIDE_A_PROMPT}
        keys = {f"data.columns.{part}": name for part, name in named.items()} | {"split.group_by": self._group_by}
        sliced = [] if self._sheet.is_prose else [("the check's `by`", name) for name in self._reading.slice_by]
        for setting, name in [*keys.items(), *sliced]:
            if name and self._seen and not any(locate(name, [seen]) for seen in self._seen):
                raise ColumnError(f'{self._sheet.name}: no row has a column "{name}".\nCorrect {setting}.')
