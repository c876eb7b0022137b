"""Reads a conversation that awaits its answer, by the same rules as the rows that were trained on."""

import logging
import re
from typing import Any

from tunegate.config.data import Data
from tunegate.data.shapes.chats import Parts, prompt_turns, untrained, with_request, with_turns
from tunegate.data.shapes.columns import (
    BESIDE_A_PROMPT,
    Cells,
    Shape,
    by_name,
    cell_at,
    ignored_columns,
    listed,
    locate,
    plain,
)
from tunegate.data.shapes.content import Remark
from tunegate.data.shapes.dialects import TURN_KEYS
from tunegate.data.shapes.options import OPTION_PART
from tunegate.data.shapes.turns import fields, listed_turns, role_of, unnested
from tunegate.data.shapes.values import as_text
from tunegate.errors import InputError
from tunegate.records import Chat, Message

logger = logging.getLogger(__name__)
_NEVER_A_PROMPT = re.compile(r"(.*_)?(id|index|uuid|date|time|timestamp|at)|unnamed_\d+|")
_ANSWER = {"role": "assistant", "content": "a"}


def _ignore(remark: str) -> None:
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
        parts = with_request(parts, "prompt")
        return question(prompt_turns(parts, remark), parts, remark)
    parts = with_request(parts, "messages")
    turns = list(listed_turns(parts["messages"], "the messages"))
    while turns and role_of(turns[-1]) in ("assistant", "call"):
        turns.pop()
    return question(turns, parts, remark)


class NoPromptError(InputError):
    """No column is known to hold the prompt."""


class QuestionReader:
    """Finds the prompt in rows that may or may not have an answer too."""

    def __init__(self, data: Data) -> None:
        self._named = data.columns.by_part() if data.columns else {}
        self._ignored = data.ignore
        self._shapes: dict[tuple[str, ...], Shape] = {}

    def __call__(self, cells: Cells) -> Chat:
        """The row's conversation, less its last answer. Raises RowError or NoPromptError."""
        if (shape := self._shapes.get(tuple(cells))) is None:
            ignored = ignored_columns(self._ignored, cells)
            heeded = {name: cell for name, cell in cells.items() if name not in ignored}
            shape = self._shapes[tuple(cells)] = self._configured(cells) or prompt_shape(heeded)
        return question_of({part: cell_at(place, cells) for part, place in shape.items()})

    def _configured(self, cells: Cells) -> Shape | None:
        wanted = {part: name for part, name in self._named.items() if part in ("prompt", "messages", *BESIDE_A_PROMPT)}
        shape = {part: place for part, name in wanted.items() if (place := locate(name, cells))}
        if not shape.keys() & {"prompt", "messages"}:
            return None
        if missing := [name for part, name in wanted.items() if part not in shape]:
            logger.warning("Some rows lack %s, which the prompts had in training.", listed(missing))
        return shape


def prompt_shape(cells: Cells) -> Shape:
    found = by_name(cells)
    if found["messages"]:
        found["prompt"] = []
    elif not found["prompt"] and found["input"] and found["text"]:
        found["prompt"] = found["text"] + found["input"]
    elif not found["prompt"]:
        found["prompt"] = found["input"] or found["text"] or _unknown_columns(cells, found)
        found["input"] = []
    if len(candidates := found["messages"] or found["prompt"]) != 1:
        raise NoPromptError(
            f"cannot tell which of {listed(candidates or list(cells))} is the prompt.\n"
            'Call that column "prompt", or name it in data.columns.'
        )
    read = ("prompt", "messages", *BESIDE_A_PROMPT)
    return {part: names[0] for part, names in found.items() if names and (part in read or part.startswith(OPTION_PART))}


def _unknown_columns(cells: Cells, found: dict[str, list[str]]) -> list[str]:
    known = {name for names in found.values() for name in names}
    others = [name for name in cells if name not in known and not _NEVER_A_PROMPT.fullmatch(plain(name))]
    if len(cells) == 1 and others and len(others[0].split()) > 2:  # the first message of a file that has no header
        return []
    others = [name for name in others if plain(name) in ("message", "utterance")] or others
    if len(others) == 1:
        logger.info("The column %s is taken as the prompt.", listed(others))
    return others
