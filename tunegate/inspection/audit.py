"""Finds the rows whose answers are probably wrong, with models that have not been trained on them."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
from pydantic import BaseModel, Field

from tunegate.answers.leave_one_out import Embeddings, label_probabilities, membership_probabilities
from tunegate.answers.spelling import as_set, as_words
from tunegate.config.schema import Pipeline
from tunegate.data.ingest import Records, ingest
from tunegate.errors import InputError
from tunegate.evaluation.evaluator import Evaluator
from tunegate.gate.scores import BASE
from tunegate.methods import method
from tunegate.methods.scoring import ModelSpec
from tunegate.pipeline.baseline import embeddings_of
from tunegate.pipeline.prepare import with_its_model
from tunegate.records import Row, answer_of, gist, has_expected_answer, messages_of, prompt_of, record_of
from tunegate.registry.pointer import mirrored_precedent
from tunegate.store import tables
from tunegate.store.files import Stored
from tunegate.store.home import Home
from tunegate.wording import counted

_WRONG_SHARE = 0.05
"""The prior: the share of labels that are taken to be wrong before any row is looked at."""
_LOWEST_SCORE = 0.05
_MOST_ROWS, _MOST_CELLS = 200_000, 5 * 10**7
_FEWEST_LISTED, _LISTED_SHARE, _MOST_QUEUED = 50, 0.1, 1000
_ALL_ALIKE = "All the rows have the same answer, so there is none to compare it with."


class Suspect(BaseModel):
    file: str
    line: int
    prompt: str
    answer: str
    suggested: str | None
    """None for free text."""
    score: float
    """The chance that the label is wrong. For free text, the base model's loss a token."""
    chat: dict[str, Any] = Field({}, exclude=True)
    """The row's conversation, less its answer."""


class Suspects(Stored):
    """The last audit's likeliest suspects, for the review's queue. It is in the cache, which erasing empties."""

    rows: list[tuple[Suspect, dict[str, Any]]]


class Audit(BaseModel):
    suspects: list[Suspect]
    rows: int
    has_labels: bool
    notes: list[str]


def audit(pipeline: Pipeline) -> Audit:
    if not pipeline.traits.is_chat:
        raise InputError(f"audit judges answers, and the rows of the method {pipeline.method} have none.")
    records = ingest(pipeline, precedent=mirrored_precedent(pipeline))
    if records.account.rows.kept > _MOST_ROWS:
        raise _too_many(records, _MOST_ROWS)
    table = tables.read(records.table)
    rows = sorted(tables.rows(table), key=lambda row: row["id"])  # their order has no effect
    rows = [row for row in rows if has_expected_answer(record_of(row))]
    notes: list[str] = []
    if has_labels := records.answers.has_classes or records.answers.are_sets:
        answered = [row for row in rows if answer_of(record_of(row))]
        found = (_by_set if records.answers.are_sets else _by_label)(pipeline, records, answered, notes)
    else:
        found = _by_loss(pipeline, rows, notes)
    suspects = sorted(found, key=lambda suspect: -suspect.score)
    # A correction never changes `data.validation_source`, whose rows have to be fixed in their file.
    given = {(row["source"], row["line"]) for row in islice(tables.rows(table), records.given or 0)}
    listed = [(each, each.chat) for each in suspects if (each.file, each.line) not in given][:_MOST_QUEUED]
    Suspects(rows=listed).write(Home.of(pipeline).suspects)
    return Audit(suspects=suspects, rows=len(rows), has_labels=has_labels, notes=notes)


def _by_label(pipeline: Pipeline, records: Records, rows: list[Row], notes: list[str]) -> Iterator[Suspect]:
    labels = np.array([records.answers.normalise(answer_of(record_of(row))) for row in rows], object)
    names, first, classes, sizes = np.unique(labels, return_index=True, return_inverse=True, return_counts=True)
    if len(names) < 2:
        notes.append(_ALL_ALIKE)
        return
    texts, embeddings = _features(pipeline, records, rows, names.tolist())
    probabilities = label_probabilities(texts, classes, embeddings)
    best = probabilities.argmax(axis=1)
    own = probabilities[np.arange(len(classes)), classes].astype(float)
    if (best == classes).mean() < sizes.max() / len(classes) + 0.02:
        notes.append("The prompts' words say little about their labels, so these scores are weak evidence.")
    if_wrong = _WRONG_SHARE * (1 - own) / (len(names) - 1)
    scores = if_wrong / (if_wrong + (1 - _WRONG_SHARE) * own)
    for at in np.flatnonzero((best != classes) & (scores >= _LOWEST_SCORE)):
        yield _suspect(rows[at], answer_of(record_of(rows[first[best[at]]])), scores[at])


def _by_set(pipeline: Pipeline, records: Records, rows: list[Row], notes: list[str]) -> Iterator[Suspect]:
    """A row's score is that of its most doubtful label, be that given or missing."""
    sets = [set(records.answers.members(answer_of(record_of(row)))) for row in rows]
    if len(set(map(frozenset, sets))) < 2:
        notes.append(_ALL_ALIKE)
        return
    names = np.array(sorted(set[str]().union(*sets)), object)
    texts, embeddings = _features(pipeline, records, rows, names.tolist())
    given = np.array([[name in own for name in names] for own in sets])
    present = membership_probabilities(texts, given, embeddings)
    own = np.where(given, present, 1 - present)
    if_wrong = _WRONG_SHARE / len(names) * (1 - own)
    scores = if_wrong / (if_wrong + own)
    for at in np.flatnonzero((is_doubted := (own < 0.5) & (scores >= _LOWEST_SCORE)).any(axis=1)):
        yield _suspect(rows[at], as_set(names[given[at] ^ is_doubted[at]]), scores[at].max())


def _features(
    pipeline: Pipeline, records: Records, rows: list[Row], labels: list[str]
) -> tuple[list[str], Embeddings | None]:
    """The prompts and then the labels' names, and the embeddings of both."""
    if len(rows) * len(labels) > _MOST_CELLS:
        raise _too_many(records, _MOST_CELLS // len(labels))
    texts = [*(prompt_of(record_of(row)) for row in rows), *map(as_words, labels)]
    return texts, embeddings_of(pipeline, texts)


def _by_loss(pipeline: Pipeline, rows: list[Row], notes: list[str]) -> Iterator[Suspect]:
    pipeline = with_its_model(pipeline)
    rendering = method(pipeline.method).describe(pipeline)
    base = ModelSpec(base=method(pipeline.method).pin(pipeline, rendering), rendering=rendering, weights=None)
    with Evaluator.start(pipeline, {BASE: base}) as evaluator:
        results = evaluator.results({(BASE, "loss"): rows})[BASE, "loss"]
    losses = [(found["total"] / found["tokens"], row) for row in rows if (found := results[row["id"]])]
    if unread := len(rows) - len(losses):
        notes.append(f"The model cannot read {counted(unread, 'row')} whole. See: tunegate check {pipeline.name}")
    losses.sort(key=lambda each: -each[0])
    for loss, row in losses[: max(_FEWEST_LISTED, round(_LISTED_SHARE * len(rows)))]:
        yield _suspect(row, None, loss)


def _suspect(row: Row, suggested: str | None, score: float) -> Suspect:
    prompt, answer = gist(record := record_of(row))
    chat = {name: record[name] for name in ("tools",) if name in record} | {"messages": messages_of(record)[:-1]}
    about = {"file": row["source"], "line": row["line"], "prompt": prompt, "answer": answer}
    return Suspect(**about, suggested=suggested, score=score, chat=chat)


def _too_many(records: Records, most: int) -> InputError:
    return InputError(
        f"There are {records.account.rows.kept:,} rows, and audit takes at most {most:,} of this kind.\n"
        f"Audit a sample with --set data.max_examples={most}"
    )
