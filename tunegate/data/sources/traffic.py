"""The fallback's logged answers: as rows to train on, and as the random sample that a threshold is proven on.

Once a champion serves, the fallback gets mostly its hard cases. They are the best rows to train on, and no evidence. So
the latest sampled requests are kept out of training. A message that repeats is on the side of its first request, or in
time every common message would be trained on, and none be left as evidence.
"""

import time
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache
from itertools import islice
from json import dumps, loads
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
from pydantic import BaseModel

from tunegate.answers.spelling import json_object
from tunegate.config.schema import Pipeline
from tunegate.data.accounting import CORRECTED, CUT_OFF, DUPLICATE, OUTDATED, REFUSED, SAMPLED, UNREADABLE, RowError
from tunegate.data.calls import Calls, Form, calls_of_the_job
from tunegate.data.columns.layouts import Precedent
from tunegate.data.contradictions import conversation_key
from tunegate.data.formats.sheet import Row, Sheet
from tunegate.data.profile import system_prompt_of
from tunegate.records import Chat, Message, answer_of, key, opening, serialize
from tunegate.store import tables
from tunegate.store.endpoint import Learnt
from tunegate.store.home import Home

if TYPE_CHECKING:
    from tunegate.store.exchanges import Exchange

_MOST_REQUESTS, _MOST_SAMPLED = 200_000, 2000
_MOST_CALLS, _INSPECTED_ROWS = 50, 300
_SAMPLE = tables.schema(
    id=pa.int64(),
    group=pa.int64(),
    record=pa.string(),
    at=pa.float64(),
    call=pa.int64(),
    options=pa.string(),
    is_usable=pa.bool_(),  # otherwise the record's answer is a stand-in, and any answer differs from the fallback's
)
_LEFT_OUT = {
    "cut_off": RowError(CUT_OFF, "the fallback's answer was cut off"),
    "refused": RowError(REFUSED, "the fallback has refused to answer"),
    "empty": RowError(REFUSED, "the fallback's answer is empty"),
    "unreadable": RowError(UNREADABLE, "the request or its answer is more than a conversation of texts"),
}


class TrafficSummary(BaseModel):
    """What a run has read of the fallback's answers."""

    calls: list[int]
    """The kinds of call that make up the pipeline's job."""
    system_prompt: str
    """That of the commonest of them."""
    other_calls: list[int]
    """For each other kind of call, how many of its answers the log has."""
    sample: Path
    """A table of the job's latest sampled requests, oldest first."""
    learnt: Learnt
    models: list[str]
    """Those whose answers are trained on."""


@lru_cache(maxsize=_MOST_CALLS)
def form_of(options: str) -> Form:
    """From the JSON of a request's options, so that a schema is read once."""
    return Form(loads(options))


class LoggedTraffic:
    def __init__(self, pipeline: Pipeline, files: Iterable[Any], champion: Precedent) -> None:
        """`files` are the records of all other sources."""
        from tunegate.store.traffic import Traffic  # slow to import

        self._pipeline, self._champion = pipeline, champion
        self._log, self._until = Traffic.of(pipeline), time.time()
        inspected = Calls.of([each for each in islice(files, 10 * _INSPECTED_ROWS) if answer_of(each)])
        self._has_objects = any(map(json_object, (*map(answer_of, inspected.records), *champion.labels)))
        self._calls = {
            call: Calls.of(
                list(map(self._record, self._log.passed_on(_INSPECTED_ROWS, [call], only_usable=True))), rows
            )
            for call, rows in self._log.commonest_calls(_MOST_CALLS).items()
        }
        self.job = calls_of_the_job(self._calls, inspected, champion, pipeline.data)
        self._models, self._since = dict[str, None](), 0.0

    def sheet(self, people: Iterable[Any]) -> Sheet:
        """`people` are the records that win over the fallback's answers."""
        return Sheet("traffic", self._rows(people), is_prose=True)

    def summary(self) -> TrafficSummary:
        """Call it once the sheet has been read, if that is trained on."""
        main = self._calls[self.job[0]].records[0]["messages"] if self.job else []
        is_settled = bool(self._champion.calls)  # until then, another call may yet become the job
        return TrafficSummary(
            calls=self.job,
            system_prompt=system_prompt_of(main),
            other_calls=[each.rows for call, each in self._calls.items() if call not in self.job],
            sample=tables.store_rows(Home.of(self._pipeline).tables, _SAMPLE, map(self._sample_row, self._sample)),
            learnt=Learnt([*self.job, *self._champion.calls], self._since) if is_settled else Learnt(),
            models=list(self._models),
        )

    @cached_property
    def _sample(self) -> list["Exchange"]:
        fallback = self._pipeline.endpoint.fallback
        found = self._log.sample(_MOST_SAMPLED, fallback.model, self.job) if fallback else []
        return [each for each in found if each.at <= self._until]

    def _rows(self, people: Iterable[Any]) -> Iterator[Row]:
        """Of a conversation's usable answers, the latest is trained on.

        Answers from before a change of the large model, or a breach, may contradict today's. They are a head start, and
        are left out once there are as many later ones.
        """
        latest, was_first_sampled, outdated = dict[int, str](), dict[int, bool](), set[str]()
        for count, each in enumerate(self._requests(), 1):
            self._since = each.at if count == _MOST_REQUESTS else 0
            if not each.problem:
                if (conversation := _key_of(each)) not in latest and self._is_from_before_a_change(each):
                    outdated.add(each.id)
                latest.setdefault(conversation, each.id)
                was_first_sampled[conversation] = each.sampled_at is not None
        withheld = {own for own in map(_key_of, self._sample) if was_first_sampled.get(own)}
        answered = {conversation_key(each["messages"][:-1]) for each in people if answer_of(each)}
        are_replaced = 2 * len(outdated) <= len(latest) - len(withheld)
        for each in self._requests():
            if each.problem:
                yield each.id, _LEFT_OUT[each.problem]
            elif (conversation := _key_of(each)) in withheld:
                yield each.id, RowError(SAMPLED, "it is in the random sample")
            elif latest.get(conversation) != each.id:
                yield each.id, RowError(DUPLICATE, "a later request has the same conversation")
            elif conversation in answered or each.correction is not None:
                yield each.id, RowError(CORRECTED, "a person has answered this conversation")
            elif are_replaced and each.id in outdated:
                yield each.id, RowError(OUTDATED, "the large model or the traffic has changed since")
            else:
                self._models[str(each.fallback)] = None
                yield each.id, {"tools": None, "user_id": each.user} | self._record(each)

    def _requests(self) -> Iterator["Exchange"]:
        return self._log.passed_on(_MOST_REQUESTS, self.job, until=self._until)

    def _is_from_before_a_change(self, exchange: "Exchange") -> bool:
        fallback = self._pipeline.endpoint.fallback
        return exchange.at < self._champion.changed_at or bool(fallback and exchange.fallback != fallback.model)

    def _record(self, exchange: "Exchange") -> Chat:
        """The conversation with its answer as a version learns it. A schema around a label is no part of that."""
        form = form_of(dumps(exchange.chat.get("options", {})))
        content = form.content(exchange.answer)
        if (self._pipeline.traits.is_classifier or form.wraps_a_label) and not self._has_objects:
            content = form.bare(content)
        answer: Any = Message(role="assistant", content=content) if content else exchange.answer | {"content": ""}
        return _chat(exchange, answer)

    def _sample_row(self, exchange: "Exchange") -> dict[str, Any]:
        options = dumps(exchange.chat.get("options", {}))
        content = "" if exchange.problem else form_of(options).content(exchange.answer)
        text = serialize(chat := _chat(exchange, Message(role="assistant", content=content or "…")))
        about = {"at": exchange.at, "call": exchange.call, "options": options, "is_usable": bool(content)}
        return {"id": key(text), "group": key(opening(chat)), "record": text} | about


def _chat(exchange: "Exchange", answer: Message) -> Chat:
    chat = Chat(messages=[*exchange.chat["messages"], answer])
    return {**chat, "tools": exchange.chat["tools"]} if "tools" in exchange.chat else chat


def _key_of(exchange: "Exchange") -> int:
    return conversation_key(exchange.chat["messages"])
