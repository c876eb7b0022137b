"""Has `data.teacher` answer the rows that have no answer."""

import json
import logging
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from tunegate.chat_server import ChatServer, Reply, Request, is_stock_refusal, wire_messages
from tunegate.config.data import Data
from tunegate.config.schema import Pipeline
from tunegate.data.accounting import DUPLICATE, ERASED, NOT_ASKED, RowError
from tunegate.data.exclusion import Exclusion
from tunegate.data.reading import forbidden_in
from tunegate.data.shapes.messages import convert_turns
from tunegate.records import (
    RECORDS,
    Chat,
    by_id,
    is_unanswered,
    key,
    masked,
    record_at,
    records_of,
    serialize,
    with_system_prompt,
)
from tunegate.store import tables
from tunegate.store.home import Home
from tunegate.store.tables import Mask
from tunegate.wording import counted

logger = logging.getLogger(__name__)
Unanswered = Literal["ask", "keep", "drop"]
"""What to do about the rows that the teacher has not answered yet. Keeping them shows what a run would make of them."""
_PROBLEMS = {
    "cut_off": "the teacher's answer was cut off",
    "empty": "the teacher's answer is empty",
    "refused": "the teacher refuses to answer",
    "rejected": "the teacher's server rejects it",
    "failed": "the teacher did not answer, and is asked again by the next run",
}


@dataclass(frozen=True)
class Taught:
    table: pa.Table
    """All the rows, in their places, with the teacher's answers."""
    answered: Mask
    drops: dict[int, RowError]
    """By the row's index."""
    requests: int
    """The requests that a run would still make."""


def teach(pipeline: Pipeline, table: pa.Table, rows: Mask, exclusion: Exclusion, unanswered: Unanswered) -> Taught:
    """Fill in the teacher's answers. If the request cap is too low, the lowest ids go first and the rest wait."""
    data, settings = pipeline.data, pipeline.data.teacher
    home = Home.of(pipeline)
    assert settings
    server = ChatServer(settings, "data.teacher", home.replies)
    questions, drops = _questions(table, rows)
    requests = {at: _request(chat, data) for at, chat in questions.items()}
    replies = dict(zip(requests, server.cached([*requests.values()]), strict=True))
    due = [at for at, reply in replies.items() if reply is None][: server.allowance()]
    if due and unanswered == "ask":
        logger.info("Asking the teacher for %s.", counted(len(due), "answer"))
        replies |= zip(due, server.ask([requests[at] for at in due]), strict=True)
        due = []

    answered = {at: questions[at] for at in due} if unanswered == "keep" else {}
    for at in sorted(replies.keys() - answered.keys()):
        if (reply := replies[at]) and exclusion.find([reply.text, reply.tool_calls]):
            server.withdraw(requests[at])
            reply = Reply(problem="erased")
        try:
            answered[at] = masked(_answered(questions[at], reply, data.forbid), data.redact, data.system_prompt)[0]
        except RowError as error:
            drops[at] = error.with_traceback(None)

    def with_answer(at: int, row: dict[str, Any]) -> dict[str, Any]:
        return row | {"id": key(text := serialize(answered[at])), "record": text} if at in answered else row

    stored = tables.store_rows(home.tables, RECORDS, (with_answer(*each) for each in enumerate(tables.rows(table))))
    return Taught(tables.read(stored), np.isin(np.arange(len(table)), list(answered)), drops, len(due))


def without_answer(table: pa.Table, rows: Mask) -> Mask:
    found = np.zeros_like(rows)
    found[rows] = np.fromiter(map(is_unanswered, records_of(table, rows)), bool)
    return found


def _questions(table: pa.Table, rows: Mask) -> tuple[dict[int, Chat], dict[int, RowError]]:
    """The unanswered rows in id order, and separately those dropped because another row answers their prompt."""
    unanswered = without_answer(table, rows)
    known = {_prompt_key(record) for record in records_of(table, rows & ~unanswered) if "messages" in record}
    found = {at: record_at(table, at) for at in by_id(table, unanswered)}
    repeats = {at: RowError(DUPLICATE, "another row answers it") for at in found if _prompt_key(found[at]) in known}
    return {at: chat for at, chat in found.items() if at not in repeats}, repeats


def _prompt_key(chat: Chat) -> int:
    return key(json.dumps([wire_messages(chat["messages"][:-1]), chat.get("tools")]))


def _request(chat: Chat, data: Data) -> Request:
    """The teacher's instructions replace `data.system_prompt`, and go before a row's own system prompt."""
    assert data.teacher
    asked = chat["messages"][:-1]
    instructions = data.teacher.system_prompt
    messages = wire_messages(with_system_prompt(asked, instructions or data.system_prompt))
    if instructions and asked[0]["role"] == "system":
        messages[0]["content"] = f"{instructions}\n\n{messages[0]['content']}"
    return {"messages": messages} | ({"tools": chat["tools"]} if "tools" in chat else {})


def _answered(chat: Chat, reply: Reply | None, forbid: list[str]) -> Chat:
    """The conversation with the teacher's answer. Raises RowError if there is no usable one."""
    if reply is None:
        raise RowError(NOT_ASKED, "awaits the teacher's answer, which a later run asks for")
    if is_stock_refusal(reply.text):
        reply = Reply(problem="refused", detail=reply.text)
    if reply.problem == "erased":
        raise RowError(ERASED, "the teacher's answer has an entry of data.exclude")
    if reply.problem:
        raise RowError(f"teacher_{reply.problem}", f"{_PROBLEMS[reply.problem]}. {reply.detail}".rstrip(". "))
    answer = {"role": "assistant", "content": reply.text, "tool_calls": reply.tool_calls}
    record: Chat = {**chat, "messages": convert_turns([*chat["messages"][:-1], answer], lambda remark: None)}
    if error := forbidden_in(record, forbid):
        raise error
    return record
