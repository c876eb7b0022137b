"""Conversations that are there for their prompt: to be answered by a teacher, or by a model that learns from a reward.

A record that has no answer ends in an empty one.
"""

from collections.abc import Collection
from dataclasses import replace

from tunegate.config.data import FIELD, Columns
from tunegate.data.formats.readers import ROWS
from tunegate.data.kinds.kind import Kind
from tunegate.data.questions import NoPromptError, is_blank, prompt_shape, question_of
from tunegate.data.records import Message, Record
from tunegate.data.shapes.chats import Parts, last_answer_alone, with_request
from tunegate.data.shapes.columns import (
    Cells,
    Shape,
    ShapeError,
    columns_in,
    configured,
    detect,
    is_about_the_row,
    listed,
    locate,
)
from tunegate.data.shapes.content import Remark
from tunegate.data.shapes.turns import listed_turns, role_of
from tunegate.data.shapes.values import as_text
from tunegate.store.attachments import Collector

PROMPTS = Kind(
    "prompts", ROWS, detect, lambda parts, attachments, remark: last_answer_alone(parts, remark), has_answers=True
)


def with_optional_answers(kind: Kind) -> Kind:
    def build(parts: Parts, attachments: Collector, remark: Remark) -> Record:
        if not _awaits_answer(parts):
            return kind.build(parts, attachments, remark)
        chat = question_of(parts, remark)
        chat["messages"].append(Message(role="assistant", content=""))
        return chat

    return replace(kind, name=f"{kind.name} or questions", detect=_detect, build=build, optional=("completion",))


def _detect(cells: Cells, columns: Columns | None, ignore: Collection[str]) -> Shape:
    """A sheet counts as unanswered only if no column may be people's answers under another name."""
    names = list(cells)
    if columns and columns.lacks_answer:
        return configured(names, columns)
    if columns:
        answers = (name for part, name in columns.by_part().items() if part.startswith("completion"))
        if not columns.completion or any(locate(name, names) for name in answers):
            return detect(cells, columns, ignore)
        shape = configured(names, columns.model_copy(update={"completion": None}))
    else:
        try:
            if "text" not in (shape := detect(cells, None, ignore)):
                return shape
        except ShapeError as error:
            if error.readings:
                raise
        try:
            shape = prompt_shape({name: cell for name, cell in cells.items() if name not in ignore})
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
