"""The kinds of record that are conversations: answered ones, preference pairs, marked answers, and prompts.

A prompt is there to be answered by a teacher, or by a model that learns from a reward. It ends in an empty answer.
"""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

from tunegate.config.data import FIELD, Columns
from tunegate.data.accounting import UNMARKED, RowError, malformed, unsure
from tunegate.data.columns.detection import ShapeError, by_name, configured, detect, listed
from tunegate.data.columns.marks import BAD_MARK, MARK
from tunegate.data.columns.paths import Shape, columns_in, locate
from tunegate.data.columns.profiles import Sample
from tunegate.data.formats.readers import ROWS
from tunegate.data.kinds.kind import Kind
from tunegate.data.questions import NoPromptError, is_blank, prompt_shape, question_of
from tunegate.data.shapes.chats import Parts, chat_or_text, last_answer_alone, with_request
from tunegate.data.shapes.content import Remark
from tunegate.data.shapes.dialects import MARKS, is_about_the_row
from tunegate.data.shapes.pairs import pair_of
from tunegate.data.shapes.turns import listed_turns, role_of
from tunegate.data.shapes.values import as_text, verdict_of
from tunegate.records import Chat, Message, Record
from tunegate.store.attachments import Collector
from tunegate.wording import quoted

CHATS = Kind("chats", ROWS, detect, lambda parts, attachments, remark: chat_or_text(parts, remark), has_answers=True)
PAIRS = Kind(
    "pairs",
    ROWS,
    partial(detect, pairs=True),
    lambda parts, attachments, remark: pair_of(parts, remark),
    has_answers=True,
)
PROMPTS = Kind(
    "prompts", ROWS, detect, lambda parts, attachments, remark: last_answer_alone(parts, remark), has_answers=True
)
_NAME_IT = "Name the column that marks an answer as good or bad as label in data.columns."


def with_optional_answers(kind: Kind) -> Kind:
    def build(parts: Parts, attachments: Collector, remark: Remark) -> Record:
        if not _awaits_answer(parts):
            return kind.build(parts, attachments, remark)
        chat = question_of(parts, remark)
        chat["messages"].append(Message(role="assistant", content=""))
        return chat

    return replace(
        kind, name=f"{kind.name} or questions", detect=_detect_questions, build=build, optional=("completion",)
    )


def _detect_questions(sample: Sample, columns: Columns | None, ignore: Collection[str]) -> Shape:
    """Detect a shape that may lack answers. An unrecognised column is an error, since it might hold the answers."""
    names = sample.names
    if columns and columns.lacks_answer:
        return configured(names, columns)
    if columns:
        answers = (name for part, name in columns.by_part().items() if part.startswith("completion"))
        if not columns.completion or any(locate(name, names) for name in answers):
            return detect(sample, columns, ignore)
        shape = configured(names, columns.model_copy(update={"completion": None}))
    else:
        try:
            shape = detect(sample, None, ignore)
            # A column of labels may as well sort the prompts that are to be answered.
            is_labelled = "completion" in shape and shape["completion"] not in by_name(sample.first)["completion"]
            if "text" not in shape and not (is_labelled and sample.column(shape["completion"]).hint == "label"):
                return shape
        except ShapeError as error:
            if error.readings:
                raise
        try:
            shape = prompt_shape(sample.without(ignore))
        except NoPromptError as error:
            raise ShapeError(str(error)) from None
    read = {name for place in shape.values() for name in columns_in(place, names)}
    if others := [name for name in names if name not in (*read, *ignore) and not is_about_the_row(name)]:
        raise ShapeError(
            f"{listed(others)} may or may not hold the answers.\n"
            f"Name their column as completion in data.columns, or else set data.ignore: [{', '.join(others[:20])}]"
        )
    return shape


def _awaits_answer(parts: Parts) -> bool:
    if "messages" in parts:
        turns = listed_turns(with_request(parts, "messages")["messages"], "the messages")
        if not (turns and isinstance(last := turns[-1], dict)):
            return False
        return role_of(last) in ("user", "tool") or is_blank(last)
    answers = (cell for part, cell in parts.items() if part == "completion" or part.startswith(FIELD))
    return "prompt" in parts and not any(as_text(cell).strip() for cell in answers)


def _detect_marks(sample: Sample, columns: Columns | None, ignore: Collection[str]) -> Shape:
    if columns and columns.label:
        return {MARK if part == "label" else part: place for part, place in detect(sample, columns, ignore).items()}
    named = {*ignore, *(columns.by_part().values() if columns else ())}
    found = MARKS.among(
        tuple(name for name in sample.names if name not in named and not name.lower().endswith("weight"))
    )
    marks = [name for meaning in ("is_good", "label", "is_bad", "rating") for name in found.get(meaning, ())]
    if len(marks) > 1:
        raise ShapeError(f"any of {listed(marks)} could be the mark.\n{_NAME_IT}")
    shape = detect(sample.without(marks), columns, ignore)
    return shape | {BAD_MARK if MARKS(name) == "is_bad" else MARK: name for name in marks}


def _build_marked(parts: Parts, attachments: Collector, remark: Remark) -> Chat:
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
    """A row without a good/bad column counts as good, so its answer is the expected one."""
    return _build_marked(parts if parts.keys() & {MARK, BAD_MARK} else parts | {MARK: True}, attachments, remark)


_ALL_MARKED = Kind("marks", ROWS, _detect_marks, _build_marked, has_answers=True, about_rows=_NAME_IT)
MARKED = replace(
    _ALL_MARKED, scored_as=replace(_ALL_MARKED, name="marks or answers", build=_build_for_scoring, optional=("label",))
)
