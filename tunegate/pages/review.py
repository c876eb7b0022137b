"""The queue of answers that a person confirms or corrects, and how a correction is recorded and undone."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Literal

from rapidfuzz import fuzz
from starlette.responses import Response

from tunegate.answers.base import Answers, Input
from tunegate.answers.spelling import as_words
from tunegate.config.schema import Pipeline
from tunegate.data.accounting import place
from tunegate.data.sources.feedback import reads_feedback
from tunegate.errors import InputError
from tunegate.inspection.audit import Suspect
from tunegate.pages.suspects import auditing, start_audit, suspects_of
from tunegate.pages.visit import StaleError, Visit
from tunegate.serving.labelling import given_answer, served_answers
from tunegate.store.endpoint import begin_log, log_settings
from tunegate.store.exchanges import Exchange
from tunegate.store.home import Home
from tunegate.store.review_queue import Doubt, ReviewQueue
from tunegate.store.traffic import Traffic
from tunegate.wording import excerpt

Kind = Doubt | Literal["suspect"]
KINDS: dict[Kind, str] = {
    "differs": "Champion and fallback differ",
    "suspect": "Suspect rows",
    "out_of_scope": "Out of scope",
    "unsure": "Least confident",
}
_OF_EACH_KIND, _OF_ONE_KIND, _MOST_SKIPPED, _RECENT = 5, 20, 2000, 8
_KEYS, _CHARACTERS = 9, 3000


@dataclass(frozen=True)
class Card:
    id: str
    kind: str
    said: str
    about: str
    answers: dict[str, str]
    """By who has given each. The first is the one to confirm."""
    choices: list[str]
    """The other answers that one key gives."""
    inputs: list[Input]


def show(visit: Visit) -> Response:
    pipeline, kind, skipped = visit.pipeline, visit.option("kind"), min(visit.number("skip", 0), _MOST_SKIPPED)
    answers, queue = served_answers(pipeline), queue_of(pipeline)
    most = skipped + _OF_ONE_KIND if kind in KINDS else _OF_EACH_KIND
    cards = [
        card
        for each in KINDS
        if kind not in KINDS or each == kind
        for card in _cards(pipeline, queue, answers, each, most)
    ]
    return visit.render(
        cards=cards[skipped:],
        kinds=KINDS,
        more=skipped + _OF_ONE_KIND if kind in KINDS and len(cards) == most else None,
        recent=recent(queue, answers, _RECENT),
        is_learnt=reads_feedback(pipeline) or not log_settings(pipeline),
        auditing=auditing(pipeline),
    )


def act(visit: Visit) -> Response:
    pipeline, back = visit.pipeline, {name: visit.option(name) for name in ("kind", "skip")}
    if "audit" in visit.form:
        start_audit(pipeline)
    elif "undo" in visit.form:
        undo(visit)
    else:
        answers = served_answers(pipeline)
        text = answers.correction(visit.field("chosen") or answers.entered(visit.form)).text
        back["last"] = str(correct(pipeline, [visit.field("id")], text))
    return visit.done(**back, at=visit.number("at", 0))


def queue_of(pipeline: Pipeline) -> ReviewQueue | None:
    return ReviewQueue(Traffic.of(pipeline)) if Traffic.is_kept(pipeline) else None


def recent(queue: ReviewQueue | None, answers: Answers, most: int) -> list[tuple[list[Exchange], bool]]:
    """The latest corrections, each with whether it has a label that the champion lacks, which may be a slip."""

    def is_new(text: str | None) -> bool:
        with suppress(InputError):
            return answers.correction(text).is_new_label
        return False

    return [(each, is_new(each[0].correction)) for each in (queue.recent_corrections(most) if queue else [])]


def correct(pipeline: Pipeline, ids: list[str], text: str) -> float | None:
    """Record one correction of these requests, and return its time.

    Sending it twice changes nothing, and it replaces nobody else's.
    """
    with _correcting(pipeline) as traffic:
        traffic.record(*(row for _, row in suspects_of(pipeline) if row.id in ids))
        if not (found := traffic.find(ids)):
            raise StaleError("That is no longer in the queue, so nothing was recorded.")
        queue = ReviewQueue(traffic)
        if open_ids := [each.id for each in found if queue.is_open(each.conversation)]:
            traffic.add_feedback(dict.fromkeys(open_ids, (text, None)), now := time.time())
            return now
        if any(each.correction != text for each in found):
            raise StaleError("That has been corrected since this page was opened. To change it, undo that first.")
        return found[0].corrected_at


def undo(visit: Visit) -> None:
    try:
        given_at = float(visit.field("undo"))
    except ValueError:
        raise InputError("The form does not say what to undo. Reload the page.") from None
    with _correcting(visit.pipeline) as traffic:
        traffic.withdraw_corrections(given_at)


@contextmanager
def _correcting(pipeline: Pipeline) -> Iterator[Traffic]:
    with Home.of(pipeline).lock(f"review-{pipeline.name}"):
        begin_log(pipeline)
        yield Traffic.of(pipeline)


def _cards(pipeline: Pipeline, queue: ReviewQueue | None, answers: Answers, kind: Kind, most: int) -> list[Card]:
    if kind == "suspect":
        rows = [each for each in suspects_of(pipeline) if not queue or queue.is_open(each[1].conversation)]
        return [_suspect_card(answers, *each) for each in rows[:most]]
    return [_request_card(answers, kind, each) for each in queue.requests(kind, most)] if queue else []


def _request_card(answers: Answers, kind: str, exchange: Exchange) -> Card:
    given = {"The fallback" if exchange.fallback else f"Version {exchange.version}": given_answer(exchange, answers)}
    if exchange.tried_answer is not None:
        given[f"Version {exchange.tried}"] = exchange.tried_answer
    about = "" if exchange.confidence is None else f"confidence {exchange.confidence:.0%}"
    return _card(answers, exchange.id, kind, exchange.said(_CHARACTERS), about, given)


def _suspect_card(answers: Answers, suspect: Suspect, row: Exchange) -> Card:
    given = {"The row": suspect.answer} | ({"Suggested": suspect.suggested} if suspect.suggested else {})
    return _card(answers, row.id, "suspect", row.said(_CHARACTERS), place(suspect.file, suspect.line), given)


def _card(answers: Answers, id_: str, kind: str, said: str, about: str, given: dict[str, str]) -> Card:
    given = {who: text for who, text in given.items() if text}
    first, *others = list(given.values()) or [""]
    choices = [
        each
        for each in dict.fromkeys([*others, *_likeliest(answers.choices, f"{as_words(first)} {said}")])
        if each != first
    ]
    return Card(id_, kind, said, about, given, choices[:_KEYS], answers.inputs(first))


def _likeliest(labels: Sequence[str], text: str) -> list[str]:
    """If all labels have a key, they keep their order. Otherwise those come first whose words the text has."""
    if len(labels) <= _KEYS + 1:
        return list(labels)
    words = excerpt(text, 300).lower()
    return sorted(labels, key=lambda label: -fuzz.token_set_ratio(as_words(label).lower(), words))[: _KEYS + 1]
