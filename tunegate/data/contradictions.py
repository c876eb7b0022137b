"""Finds the rows that a correction contradicts. The correction wins, or training would undo it."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tunegate.answers.base import Answers
from tunegate.records import Message, has_one_right_answer, is_pair, is_unanswered, key, records_of, with_system_prompt
from tunegate.store.tables import Mask


class _Claim(NamedTuple):
    """What a record says of one answer to one conversation."""

    conversation: str
    answer: str
    is_good: bool


def contradicted(table: pa.Table, rows: Mask, corrections: Mask, system_prompt: str | None, answers: Answers) -> Mask:
    """A mask of the `rows` that a correction contradicts. Of two corrections of a conversation, the later counts.

    A plain row is contradicted if the correction has another answer. Preference pairs and marked rows allow several
    good answers, so they are contradicted only if they call the correction bad, or the answer that it replaced good.
    """
    right = dict[str, str]()
    wrong = defaultdict[str, set[str]](set)
    for claim in (
        claim for record in records_of(table, corrections) for claim in _claims(record, system_prompt, answers)
    ):
        if claim.is_good:
            right[claim.conversation] = claim.answer
        else:
            wrong[claim.conversation].add(claim.answer)

    def is_contradicted(record: Any) -> bool:
        allows_others = not has_one_right_answer(record)
        for conversation, answer, is_good in _claims(record, system_prompt, answers):
            if conversation not in right:
                continue
            is_right = answer == right[conversation]
            is_wrong = not is_right and (answer in wrong[conversation] or not allows_others)
            disagrees = is_wrong if is_good else is_right
            if disagrees:
                return True
        return False

    found = np.zeros_like(rows)
    if right:
        found[rows] = np.fromiter(map(is_contradicted, records_of(table, rows)), bool)
    return found


def conversation_key(asked: Iterable[Message]) -> int:
    """The same for two prompts that differ only in their system prompt, case, spacing or final mark."""
    return key(json.dumps([_wording(message) for message in asked if message["role"] != "system"]))


def _claims(record: Any, system_prompt: str | None, answers: Answers) -> Iterator[_Claim]:
    if "messages" not in record or is_unanswered(record):
        return
    sides = [(record["messages"], record.get("is_good", True))]
    if is_pair(record):
        sides.append((record["rejected"], False))
    for (*asked, answer), is_good in sides:
        conversation = [*map(_wording, with_system_prompt(asked, system_prompt)), record.get("tools")]
        yield _Claim(json.dumps(conversation), answers.normalise(answer["content"]) + _calls(answer), is_good)


def _wording(message: Message) -> str:
    """A message normalised for comparison.

    Case, spacing and a final mark do not count. Other punctuation does, as in 2*3 and 2/3.
    """
    return " ".join(message["content"].casefold().split()).rstrip(".!? ") + _calls(message)


def _calls(message: Message) -> str:
    return "".join(json.dumps(call["function"]) for call in message.get("tool_calls", []))
