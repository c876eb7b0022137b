"""Converts the rows of one sheet into records."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any, NamedTuple

from tunegate.data.accounting import ERASED, FILTERED, MARKED_BAD, RowError, malformed, place
from tunegate.data.columns.detection import ShapeError
from tunegate.data.columns.paths import Cells, Shape, cell_at
from tunegate.data.formats.sheet import Sheet
from tunegate.data.shapes.content import Remark, TurnFlag
from tunegate.data.shapes.dialects import ENDINGS, TURN_KEYS
from tunegate.data.shapes.turns import parsed, turns_in
from tunegate.data.shapes.values import as_text, verdict_of
from tunegate.data.sheet_plan import Reading, SheetPlan
from tunegate.errors import InputError
from tunegate.records import Record, answer_of, messages_of, serialize
from tunegate.store.attachments import Collector
from tunegate.wording import quoted

_SAMPLED_ROWS = 1000


class Converted(NamedTuple):
    record: Record
    group: str | None
    """Its value of `split.group_by`."""
    slices: list[str]
    remarks: list[str]


class Converter:
    def __init__(self, sheet: Sheet, reading: Reading, attachments: Collector) -> None:
        self._sheet, self._reading, self._attachments = sheet, reading, attachments
        self._head = list(islice(sheet.rows, _SAMPLED_ROWS))
        readable = [cells for _, cells in self._head if not isinstance(cells, RowError)]
        self.plan = SheetPlan(sheet, reading, readable, lambda shape, cells: self._build(shape, cells, lambda _: None))
        # These keys of a turn are acted on unless they are listed. Others in the list may be meant for a column.
        self._ignored_keys = {
            key for key in reading.data.ignore if ENDINGS(key) or TURN_KEYS(key) in ("private", "public")
        }
        self._is_text = self.plan.is_plain_text()
        self.plan.require_paths_that_lead_somewhere()

    def __iter__(self) -> Iterator[tuple[int | str, Converted | RowError]]:
        for line, cells in chain(self._head, self._sheet.rows):
            try:
                self._refuse_excluded(line, cells)
                yield line, cells if isinstance(cells, RowError) else self._convert(cells)
            except RowError as error:
                if error.fatal:
                    raise InputError(f"{place(self._sheet.name, line)}: {error}") from None
                yield line, error.with_traceback(None)
        self.plan.require_named_columns()

    def _refuse_excluded(self, line: int | str, cells: Cells | RowError) -> None:
        """Raise if the row matches `data.exclude`, by its content or, for a file or a logged request, by its name."""
        if not (exclusion := self._reading.exclusion).digest:
            return
        content = cells.detail if isinstance(cells, RowError) else cells
        if entry := exclusion.find([content, line if isinstance(line, str) else ""]):
            if exclusion.erased is not None and not isinstance(cells, RowError):
                with suppress(RowError):
                    exclusion.erased.append(self._convert(cells).record)
            raise RowError(ERASED, f"has {entry}")

    def _convert(self, cells: Cells) -> Converted:
        plan, where, group_by = self.plan.of(cells), self.plan.where, self.plan.group_by
        if isinstance(plan, ShapeError):
            message = self.plan.explain(cells, plan) if plan.ambiguous else str(plan).partition("\n")[0].rstrip(".")
            raise RowError("malformed", message, fatal=plan.ambiguous)
        shape, marks = plan.shape, plan.marks
        if where and plan.condition is not None and not where.holds(cells, plan.condition):
            raise RowError(FILTERED, "data.where leaves it out")
        if "text" in shape and not self._is_text:
            raise malformed("has only text, among rows that have answers")
        remarks = list[Any]()
        if marks:
            marks.require_usable(cells)
        record = self._build(shape, cells, remarks.append)
        if marks:
            marks.require_complete(cells, record, remarks.append)

        def value(part: str) -> str:
            return as_text(cell_at(shape[part], cells)).strip() if part in shape else ""

        if (group := value("group") if group_by else None) == "":
            raise RowError("empty", f'has no value in "{group_by}", which split.group_by names')
        self.plan.flags.count(plan.flags, cells, answer_of(record) or (serialize(record) if plan.flags else ""))
        if remarks and (of_turns := [each for each in remarks if isinstance(each, TurnFlag)]):
            self.plan.flags.count_turns(of_turns, messages_of(record), plan.turns)
            remarks = [each for each in remarks if isinstance(each, str)]
        return Converted(record, group, [value(f"slice {name}") for name in self._reading.slice_by], remarks)

    def _build(self, shape: Shape, cells: Cells, remark: Remark) -> Record:
        parts = {part: cell_at(each, cells) for part, each in shape.items()}
        if self._ignored_keys:
            parts = {
                part: _without_keys(parsed(cell), self._ignored_keys) if turns_in(cell) else cell
                for part, cell in parts.items()
            }
        if "label" in parts and (verdict := verdict_of(parts["label"])) is not True:
            said = f'"{shape["label"]}" is {quoted(as_text(parts["label"]), 40)}'
            raise malformed(f"{said}, and not true or false") if verdict is None else RowError(MARKED_BAD, said)
        return self._reading.kind.build(parts, self._attachments, remark)


def _without_keys(turns: Any, keys: set[str]) -> Any:
    if isinstance(turns, list):
        return [_without_keys(turn, keys) for turn in turns]
    return {key: value for key, value in turns.items() if key not in keys} if isinstance(turns, dict) else turns
