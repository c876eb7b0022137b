"""Reads a conversation that awaits its answer, by the same rules as the rows that were trained on."""

import logging
from collections.abc import Sequence
from typing import Any

from tunegate.config.data import Data
from tunegate.data.columns.detection import BESIDE_A_PROMPT, by_name, listed, with_named_parts
from tunegate.data.columns.layouts import NO_PRECEDENT, ColumnLayout, Precedent, closest
from tunegate.data.columns.paths import Cells, Shape, cell_at, ignored_columns
from tunegate.data.columns.profiles import FEWEST_ROWS, Sample
from tunegate.data.shapes.chats import Parts, prompt_turns, untrained, with_request, with_turns, without_separators
from tunegate.data.shapes.content import Remark
from tunegate.data.shapes.dialects import COLUMNS, TURN_KEYS, is_about_the_row, plain, words_in
from tunegate.data.shapes.options import OPTION_PART
from tunegate.data.shapes.turns import fields, listed_turns, role_of, unnested
from tunegate.data.shapes.values import as_text
from tunegate.errors import InputError
from tunegate.records import Chat, Message

logger = logging.getLogger(__name__)
_ANSWER = {"role": "assistant", "content": "a"}


def _ignore(remark: object) -> None:
    pass


def question(turns: list[Any], parts: Parts, remark: Remark = _ignore) -> Chat:
    """Build a prompt from these turns and the system prompt and tools in `parts`. Earlier answers get weight 0.

    A chat UI keeps an aborted reply as an empty turn. Empty turns are dropped, except for the user's last one.
    """
    last_asked = max((at for at, turn in enumerate(turns) if role_of(turn) == "user"), default=None)
    said = [turn for at, turn in enumerate(turns) if at == last_asked or not is_blank(turn)]
    chat = with_turns(parts, [*untrained(said), _ANSWER], remark)
    chat["messages"].pop()
    return chat if len(said) == len(turns) else {**chat, "messages": _joined(chat["messages"])}


def is_blank(turn: Any) -> bool:
    """Whether it is a turn of the user or the assistant that says and does nothing."""
    if role_of(turn) not in ("user", "assistant"):
        return False
    has = fields(unnested(turn), TURN_KEYS)
    parts = content if isinstance(content := has.get("content"), list) else [content]
    texts = (part.get("text", part) if isinstance(part, dict) else part for part in parts)
    return not (any(as_text(text).strip() for text in texts) or any(map(has.get, ("calls", "refusal", "media"))))


def _joined(messages: list[Message]) -> list[Message]:
    """Adjacent texts of one role become one message, since many templates need the roles to alternate."""
    joined = messages[:1]
    for message in messages[1:]:
        if message["role"] == joined[-1]["role"] != "tool" and "tool_calls" not in joined[-1]:
            joined[-1] = {**message, "content": f"{joined[-1]['content']}\n\n{message['content']}"}
        else:
            joined.append(message)
    return joined


def question_of(parts: Parts, remark: Remark = _ignore) -> Chat:
    """A row's conversation, without its last answer if it has one."""
    if "prompt" in parts:
        parts = without_separators(with_request(parts, "prompt"), remark)
        return question(prompt_turns(parts, remark), parts, remark)
    parts = with_request(parts, "messages")
    turns = list(listed_turns(parts["messages"], "the messages"))
    while turns and role_of(turns[-1]) in ("assistant", "call"):
        turns.pop()
    return question(turns, parts, remark)


class NoPromptError(InputError):
    """No column is known to hold the prompt."""


class QuestionReader:
    """Finds the prompt in rows that may or may not have an answer too.

    The version's own reading comes first, then `data.columns`, and only then what the rows show.
    """

    def __init__(self, data: Data, precedent: Precedent = NO_PRECEDENT, head: Sequence[Cells] = ()) -> None:
        """`head` has the first rows, by which the columns are profiled."""
        named = (ColumnLayout(parts=each.by_part(), unread=[]) for each in (precedent.columns, data.columns) if each)
        self._known = [precedent.layouts, *([layout] for layout in named)]
        self._ignored, self._head = data.ignore, head
        self._shapes: dict[tuple[str, ...], Shape] = {}

    def __call__(self, cells: Cells) -> Chat:
        """The row's conversation, less its last answer. Raises RowError or NoPromptError."""
        return question_of({part: cell_at(place, cells) for part, place in self.shape(cells).items()})

    def shape(self, cells: Cells) -> Shape:
        if (names := tuple(cells)) not in self._shapes:
            recalled = (self._recalled(layouts, cells) for layouts in self._known)
            self._shapes[names] = next(filter(None, recalled), {}) or self._detected(cells)
        return self._shapes[names]

    def _recalled(self, layouts: Sequence[ColumnLayout], cells: Cells) -> Shape | None:
        fitting = {
            at: ColumnLayout(parts=shape, unread=sorted(layout.unread_among(cells)))
            for at, layout in enumerate(layouts)
            if (shape := layout.within(cells, _asking(layout.parts))).keys() & {"prompt", "messages"}
        }
        if (best := closest([*fitting.values()])) is None:
            return None
        wanted = (layouts[at].parts for at, each in fitting.items() if each.parts == best.parts)
        if missing := min(([own[part] for part in _asking(own) if part not in best.parts] for own in wanted), key=len):
            logger.warning("Some rows lack %s, which the prompts had in training.", listed(missing))
        heeded = {name: cell for name, cell in cells.items() if name not in (*best.unread, *self._ignored)}
        return with_named_parts(best.parts, heeded, ("system", "history", "tools"))

    def _detected(self, cells: Cells) -> Shape:
        """A column that the version has left unread does not stand in for its prompt."""
        sample = Sample([each for each in self._head if each.keys() == cells.keys()] or [cells])
        unread = {
            name
            for layout in self._known[0]
            for name in layout.unread_among(cells)
            if COLUMNS(name) != "prompt" or is_about_the_row(name)
        }
        return prompt_shape(sample.without(ignored_columns(self._ignored, cells) | unread))


def _asking(shape: Shape) -> list[str]:
    """The parts that go into a prompt."""
    return [part for part in shape if part in ("prompt", "messages", *BESIDE_A_PROMPT) or part.startswith(OPTION_PART)]


def prompt_shape(sample: Sample) -> Shape:
    """The reading of rows that need no answer. A column of handles or ids is no prompt beside one of prose."""
    found = by_name(sample.first)
    unknown = _unknown_texts(sample, {name for names in found.values() for name in names})
    has_prose = any(sample.column(name).holds == "prose" for name in (*found["text"], *unknown))
    if has_prose:
        found["prompt"] = [name for name in found["prompt"] if not sample.column(name).is_metadata]
    if found["messages"]:
        found["prompt"] = []
    elif not found["prompt"] and found["input"] and found["text"]:
        found["prompt"] = found["text"] + found["input"]
    elif not found["prompt"]:
        found["prompt"] = found["input"] or found["text"] or unknown
        found["input"] = []
    if len(candidates := found["messages"] or found["prompt"]) != 1:
        raise NoPromptError(
            f"cannot tell which of {listed(candidates or sample.names)} is the prompt.\n"
            'Call that column "prompt", or name it in data.columns.'
        )
    if candidates == unknown:
        logger.info("The column %s is taken as the prompt.", listed(candidates))
    shape = {part: names[0] for part, names in found.items() if names}
    return {part: shape[part] for part in _asking(shape)}


def _unknown_texts(sample: Sample, known: set[str]) -> list[str]:
    """The columns that may be the prompt, although their names do not say so."""
    if len(sample.names) == 1 and len(sample.names[0].split()) > 2:  # the first message of a file that has no header
        return []
    columns = (sample.column(name) for name in sample.names if name not in known)
    others = [each for each in columns if not each.is_metadata or "title" in words_in(each.name)]
    if len(sample.rows) >= FEWEST_ROWS:
        others = [each for each in others if each.is_varied or each.holds == "prose"]
    names = [each.place for each in others]
    return [name for name in names if plain(name) in ("message", "utterance")] or names
