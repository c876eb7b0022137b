"""Has `data.teacher` answer the rows that have no answer."""

import json
import logging
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from tunegate.config.schema import Pipeline
from tunegate.data.accounting import DUPLICATE, ERASED, NOT_ASKED, RowError
from tunegate.data.answers import is_unanswered
from tunegate.data.chat_server import ChatServer, Reply, Request, wire_messages
from tunegate.data.exclusion import Exclusion
from tunegate.data.reading import forbidden_in
from tunegate.data.records import RECORDS, Chat, by_id, key, record_at, records_of, serialize, with_system_prompt
from tunegate.data.shapes.messages import convert_turns
from tunegate.store import tables
from tunegate.store.home import Home
from tunegate.store.tables import Mask
from tunegate.wording import counted

logger = logging.getLogger(__name__)
_STOCK_REFUSAL = re.compile(
    r"(?i)((i'?m |i am )?sorry,? (but )?)?i (can'?t|cannot|won't) (help|assist|comply) with (that|this)( request)?\.?"
)
_PROBLEMS = {
    "cut_off": "the teacher's answer was cut off",
    "empty": "the teacher's answer is empty",
    "refused": "the teacher refuses to answer",
    "rejected": "the teacher's server rejects it",
    "failed": "the teacher did not answer, and is asked again by the next run",
}


@dataclass(frozen=True)
class Asking:
    """What to do about the rows that the teacher has not answered yet. By default they are left out."""

    run_started: float | None = None
    """Ask for them. The cap counts from this time, so that a step that is retried gets no new allowance."""
    is_preview: bool = False
    """Keep them with an empty answer, to show what a run would make of the data."""


@dataclass(frozen=True)
class Taught:
    table: pa.Table
    """All the rows, in their places, with the teacher's answers."""
    answered: Mask
    drops: dict[int, RowError]
    """By the row's index."""
    requests: int
    """The requests that a run would still make."""


def teach(pipeline: Pipeline, table: pa.Table, rows: Mask, exclusion: Exclusion, asking: Asking) -> Taught:
    """Beyond the cap, the rows with the lowest ids go first, and the others wait for the next run."""
    settings, home = pipeline.data.teacher, Home.of(pipeline)
    assert settings
    server, (questions, drops) = ChatServer(settings, "data.teacher", home.replies), _questions(table, rows)
    requests = {at: _request(chat, pipeline) for at, chat in questions.items()}
    replies = dict(zip(requests, server.cached([*requests.values()]), strict=True))
    spent = server.answered_since(asking.run_started) if asking.run_started else 0
    due = [at for at, reply in replies.items() if reply is None][: max(0, settings.max_requests - spent)]
    if due and asking.run_started:
        logger.warning("Asking the teacher for %s.", counted(len(due), "answer"))
        replies |= zip(due, server.ask([requests[at] for at in due]), strict=True)
        due = []

    answered = {at: questions[at] for at in due} if asking.is_preview else {}
    for at in sorted(replies.keys() - answered.keys()):
        try:
            answered[at] = _answered(questions[at], replies[at], pipeline.data.forbid, exclusion)
        except RowError as error:
            drops[at] = error.with_traceback(None)

    def with_answer(at: int, row: dict[str, Any]) -> dict[str, Any]:
        return row | {"id": key(text := serialize(answered[at])), "record": text} if at in answered else row

    stored = tables.store_rows(home.tables, RECORDS, (with_answer(*each) for each in enumerate(tables.rows(table))))
    return Taught(tables.read(stored), np.isin(np.arange(len(table)), list(answered)), drops, len(due))


def _questions(table: pa.Table, rows: Mask) -> tuple[dict[int, Chat], dict[int, RowError]]:
    """The unanswered rows in the order of their ids, and apart from them those whose prompt another row answers."""
    unanswered, known = np.zeros(len(table), bool), set[int]()
    for at, record in zip(np.flatnonzero(rows), records_of(table, rows), strict=True):
        unanswered[at] = is_unanswered(record)
        if "messages" in record and not unanswered[at]:
            known.add(_prompt_key(record))
    found = {at: record_at(table, at) for at in by_id(table, unanswered)}
    repeats = {at: RowError(DUPLICATE, "another row answers it") for at in found if _prompt_key(found[at]) in known}
    return {at: chat for at, chat in found.items() if at not in repeats}, repeats


def _prompt_key(chat: Chat) -> int:
    return key(json.dumps([wire_messages(chat["messages"][:-1]), chat.get("tools")]))


def _request(chat: Chat, pipeline: Pipeline) -> Request:
    """The teacher's instructions replace `data.system_prompt`, and go before a row's own system prompt."""
    assert pipeline.data.teacher
    asked, instructions = chat["messages"][:-1], pipeline.data.teacher.system_prompt
    messages = wire_messages(with_system_prompt(asked, instructions or pipeline.data.system_prompt))
    if instructions and asked[0]["role"] == "system":
        messages[0]["content"] = f"{instructions}\n\n{messages[0]['content']}"
    return {"messages": messages} | ({"tools": chat["tools"]} if "tools" in chat else {})


def _answered(chat: Chat, reply: Reply | None, forbid: list[str], exclusion: Exclusion) -> Chat:
    """Raises RowError."""
    if reply is None:
        raise RowError(NOT_ASKED, "awaits the teacher's answer, which a later run asks for")
    if _STOCK_REFUSAL.fullmatch(reply.text.replace("’", "'")):
        reply = Reply(problem="refused", detail=reply.text)
    if reply.problem:
        raise RowError(f"teacher_{reply.problem}", f"{_PROBLEMS[reply.problem]}. {reply.detail}".rstrip(". "))
    if entry := exclusion.find([reply.text, reply.tool_calls]):
        raise RowError(ERASED, f"the teacher's answer has {entry}")
    answer = {"role": "assistant", "content": reply.text, "tool_calls": reply.tool_calls}
    record: Chat = {**chat, "messages": convert_turns([*chat["messages"][:-1], answer], lambda remark: None)}
    if error := forbidden_in(record, forbid):
        raise error
    return record
