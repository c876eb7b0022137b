"""Builds a preference pair from the parts of a row."""

import re
from contextlib import suppress
from typing import Any

from tunegate.data.accounting import IDENTICAL_PAIR, RowError, malformed, unsure
from tunegate.data.shapes.chats import (
    Parts,
    answer_turns,
    cell_text,
    prompt_turns,
    untrained,
    with_context,
    with_request,
    with_turns,
)
from tunegate.data.shapes.content import Remark, is_typed_parts
from tunegate.data.shapes.turns import (
    role_of,
    structure,
    sure_turns_in,
    turns_in_markup,
)
from tunegate.data.shapes.values import as_text
from tunegate.records import Chat, Message, Record, Text, shared_length

_SHORTEST_PROMPT = 8  # characters. Two answers without a prompt may well both start with "The".
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):[ ]?")


def pair_of(parts: Parts, remark: Remark) -> Record:
    parts = with_request(parts, "prompt") if "prompt" in parts else parts
    parts = parts | {part: _unpacked(parts[part]) for part in ("prompt", "chosen", "rejected") if part in parts}
    sides = [parts["chosen"], parts["rejected"]]
    chosen_turns, rejected_turns = map(sure_turns_in, sides)
    lists = list(map(_is_list_of_answers, sides))
    if lists[0] != lists[1] and not all(str(side).startswith("[") and isinstance(side, str) for side in sides):
        side = "rejected" if lists[1] else "chosen"
        raise unsure(
            f"its {side} answer is a list, and a pair has one.\n"
            f"Give each a row of its own, or take the first with a path in data.columns, as in {side}: {side}[0]"
        )
    if chosen_turns and _has_own_prompt(chosen_turns) and not (rejected_turns and _has_own_prompt(rejected_turns)):
        last = max(at for at, turn in enumerate(chosen_turns) if role_of(turn) == "user")
        prompt = chosen_turns[: last + 1]
        rejected_turns = prompt + answer_turns(sides[1], prompt, remark)
    if chosen_turns and rejected_turns and _has_own_prompt(chosen_turns):
        chosen, rejected = (
            with_turns(parts, with_context(parts, side, remark), remark) for side in (chosen_turns, rejected_turns)
        )
        _require_whole_prompt(parts, chosen, remark)
    elif "prompt" in parts:
        prompt = untrained(prompt_turns(parts, remark))
        chosen, rejected = (
            with_turns(parts, prompt + answer_turns(side, prompt, remark), remark)
            for side in _without_echo(parts, sides)
        )
    elif chosen_turns or rejected_turns:
        raise RowError("empty", "has no prompt")
    else:
        return _texts(*(cell_text(side, "an answer", remark) for side in sides))
    return _forked(chosen, rejected["messages"])


def _is_list_of_answers(cell: Any) -> bool:
    with suppress(RowError):
        value = structure(cell, "an answer") if isinstance(cell, str) and cell.startswith(('["', "['")) else cell
        return isinstance(value, list) and not (sure_turns_in(value) or is_typed_parts(value))
    return False


def _unpacked(value: Any) -> Any:
    """Turns may also come as templated text, or as a transcript of Human: and Assistant:."""
    if not isinstance(value, str):
        return value
    before, *spoken = _SPEAKER.split(as_text(value))
    if before or spoken[:1] != ["Human"] or "Assistant" not in spoken[::2]:
        return turns_in_markup(value) or value
    turns = [{"role": role, "content": text} for role, text in zip(spoken[::2], spoken[1::2], strict=True)]
    return turns if turns[-1]["content"].strip() else turns[:-1]  # a prompt ends with a bare "Assistant:"


def _has_own_prompt(turns: list[Any]) -> bool:
    return next((role for role in map(role_of, turns) if role != "system"), None) == "user"


def _require_whole_prompt(parts: Parts, chosen: Chat, remark: Remark) -> None:
    """Refuse a prompt column that has turns which the chosen and rejected conversations lack, since it is not read."""
    asked = [turn for turn in prompt_turns({"prompt": ""} | parts, remark) if role_of(turn) in ("system", "user")]
    if len(asked) > sum(message["role"] in ("system", "user") for message in chosen["messages"]):
        raise malformed("its prompt or history has turns that the chosen conversation lacks")


def _without_echo(parts: Parts, sides: list[Any]) -> list[Any]:
    """Some exports start both answers with the prompt."""
    prompt = parts["prompt"]
    if isinstance(prompt, str) and all(isinstance(side, str) and side.startswith(prompt) for side in sides):
        rests = [side.removeprefix(prompt) for side in sides]
        if all(rest.strip() and (rest[0].isspace() or prompt[-1:].isspace()) for rest in rests):
            return [rest.lstrip() for rest in rests]
    return sides


def _forked(chosen: Chat, rejected: list[Message]) -> Chat:
    """A pair from two whole conversations. The turns that they share are the prompt."""
    messages = chosen["messages"]
    for message in (*messages, *rejected):
        # Many exports put one space before the answers of one side. A model would learn that, and nothing else.
        if message["role"] == "assistant":
            message["content"] = re.sub(r"\A (?=\S)", "", message["content"])
    fork = shared_length(messages, rejected)
    if messages == rejected:
        raise RowError(IDENTICAL_PAIR, "the chosen and the rejected answer are the same")
    if any(fork == len(side) or side[fork]["role"] != "assistant" for side in (messages, rejected)):
        raise malformed("the chosen and the rejected conversation do not part at an answer")
    if messages[fork - 1]["role"] == "assistant":
        raise malformed("its prompt ends with an answer already")
    for message in (*messages[:fork], *rejected[:fork]):
        if message["role"] == "assistant":
            message["weight"] = 0
    return {**chosen, "rejected": rejected}


def _texts(chosen: str, rejected: str) -> Text:
    if not (chosen.strip() and rejected.strip()):
        raise RowError("empty", "an answer is empty")
    if chosen == rejected:
        raise RowError(IDENTICAL_PAIR, "the chosen and the rejected text are the same")
    if shared_length(chosen, rejected) < _SHORTEST_PROMPT:
        raise RowError("empty", "has no prompt column, and its two texts do not start alike")
    return Text(text=chosen, rejected=rejected)
