"""Conversations whose last answer is marked as good or as bad."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from tunegate.config.data import Columns
from tunegate.data.accounting import UNMARKED, RowError, malformed, unsure
from tunegate.data.formats.readers import ROWS
from tunegate.data.kinds.kind import Kind
from tunegate.data.records import Chat
from tunegate.data.shapes.chats import Parts, last_answer_alone
from tunegate.data.shapes.columns import Cells, Shape, ShapeError, detect, listed
from tunegate.data.shapes.content import Remark
from tunegate.data.shapes.dialects import MARKS
from tunegate.data.shapes.marks import BAD_MARK, MARK, verdict_of
from tunegate.data.shapes.values import as_text
from tunegate.store.attachments import Collector
from tunegate.wording import quoted

_NAME_IT = "Name the column that marks an answer as good or bad as label in data.columns."


def _detect(cells: Cells, columns: Columns | None, ignore: Collection[str]) -> Shape:
    if columns and columns.label:
        return {MARK if part == "label" else part: place for part, place in detect(cells, columns, ignore).items()}
    named = {*ignore, *(columns.by_part().values() if columns else ())}
    found = MARKS.among(tuple(name for name in cells if name not in named and not name.lower().endswith("weight")))
    marks = [name for meaning in ("is_good", "label", "is_bad", "rating") for name in found.get(meaning, ())]
    if len(marks) > 1:
        raise ShapeError(f"any of {listed(marks)} could be the mark.\n{_NAME_IT}")
    shape = detect({name: cell for name, cell in cells.items() if name not in marks}, columns, ignore)
    return shape | {BAD_MARK if MARKS(name) == "is_bad" else MARK: name for name in marks}


def _build(parts: Parts, attachments: Collector, remark: Remark) -> Chat:
    is_good = _is_good(parts.get(MARK, parts.get(BAD_MARK))) != (BAD_MARK in parts)
    return {**last_answer_alone(parts, remark), "is_good": is_good}


def _is_good(cell: Any) -> bool:
    """A verdict in any spelling, or a score from 0 to 1."""
    if (verdict := verdict_of(cell)) is not None:
        return verdict
    text = as_text(cell).strip()
    try:
        score = float(text.replace(",", ".") or 0.5)
    except ValueError:
        raise malformed(f"its mark {quoted(text, 40)} is neither good nor bad") from None
    if score == 0.5:
        raise RowError(UNMARKED, "its answer is marked neither as good nor as bad")
    if not 0 <= score <= 1:
        raise unsure(
            f"its mark is {quoted(text, 40)}, on a scale that is not known.\nGive true or false, or a score up to 1."
        )
    return score > 0.5


def _build_for_scoring(parts: Parts, attachments: Collector, remark: Remark) -> Chat:
    """Rows that have no column of marks give the expected answers."""
    return _build(parts if parts.keys() & {MARK, BAD_MARK} else parts | {MARK: True}, attachments, remark)


_ALL_MARKED = Kind("marks", ROWS, _detect, _build, has_answers=True, about_rows=_NAME_IT)
MARKED = replace(
    _ALL_MARKED, scored_as=replace(_ALL_MARKED, name="marks or answers", build=_build_for_scoring, optional=("label",))
)
