"""Measures what serving needs to know of a candidate: its calibration, its scope, and a few known scores."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tunegate.answers import AnyAnswers
from tunegate.answers.calibration import ScopeLimit
from tunegate.config.schema import Pipeline
from tunegate.data.split import Splits
from tunegate.evaluation.confidences import evidenced
from tunegate.gate.improvement import SimpleBaseline
from tunegate.gate.metrics import Answer
from tunegate.methods.scoring import ModelSpec, ScoreJob, ScoreKind, ScoreRequest
from tunegate.pipeline.baseline import simple_baseline
from tunegate.records import RECORDS, Chat, Message, Row, messages_of, record_of, sample_of, serialize
from tunegate.registry.version import KNOWN_SCORES, KnownScores
from tunegate.store import tables
from tunegate.store.files import atomic, scratch
from tunegate.store.home import Home
from tunegate.worker.parent import Worker

_MOST_ROWS, _MOST_TRAINING_ROWS = 2000, 20_000
_PROBES = (
    "Hello, can you help me?",
    "Where is my order? It should have come on Monday.",
    "What is 17 times 23?",
    "Please change the date to the 4th of May.",
    "Write one line about the sea.",
    "Thanks, that is all.",
    "Wie spät ist es?",
    "def add(a, b):",
)


def calibrate(pipeline: Pipeline, candidate: ModelSpec, splits: Splits, worker: Worker) -> SimpleBaseline | None:
    """Fit the confidence calibration and score the probe prompts, and save both beside the weights.

    One job computes both, so that the model is loaded once. A language model's answers to the held-out labels are also
    compared with a simple classifier's, which is the result.
    """
    assert candidate.weights
    folder, answers, is_classifier = Home.of(pipeline).tables, candidate.answers, pipeline.traits.is_classifier
    wanted: dict[ScoreKind, Path] = {}
    if answers.choices or answers.form or is_classifier:
        held_out = tables.read(splits.validation)
        sample = sample_of(tables.keys(held_out, "id"), np.ones(len(held_out), bool), _MOST_ROWS)
        wanted["answers"] = tables.store(folder, RECORDS, tables.select(held_out, sample))
    if not (pipeline.is_full_model or is_classifier):
        wanted["next_token"] = tables.store_rows(folder, RECORDS, _probes())
    with scratch(folder) as output:
        requests = [
            ScoreRequest(spec=candidate, kind=kind, records=rows, output=output / kind) for kind, rows in wanted.items()
        ]
        if requests:
            worker.score(ScoreJob(requests=requests, may_shard=pipeline.train.is_sharded))
        results = {request.kind: _results(request) for request in requests}
    if scored := [result for _, result in results.get("next_token", [])]:
        prompts, likeliest = [prompt for prompt, _ in scored], [dict(tokens) for _, tokens in scored]
        KnownScores(prompts=prompts, likeliest=likeliest).write(candidate.weights / KNOWN_SCORES)
    baseline = None
    if "answers" in results:
        chosen = [(record, last) for record, (*_, last) in results["answers"] if math.isfinite(last["log_probability"])]
        answers, baseline = _calibrated(pipeline, candidate, splits, chosen, worker)
    if answers.file:
        answers.write(candidate.weights / answers.file)
    return baseline


def _calibrated(
    pipeline: Pipeline, candidate: ModelSpec, splits: Splits, chosen: list[tuple[Chat, Answer]], worker: Worker
) -> tuple[AnyAnswers, SimpleBaseline | None]:
    """A classifier has its scope already. A language model gets one here, from the n-grams of its training rows."""
    from tunegate.methods.classify.fitting import TrainingSet, fit_scope, without_encoder  # slow to import
    from tunegate.methods.classify.lexical_scopes import Vocabulary, scope_file
    from tunegate.methods.classify.tunegate_classifier import SCOPE, Scope, text_of

    assert candidate.weights
    answers, trained = candidate.answers, list[Row]()
    scope: Scope | Vocabulary
    if pipeline.traits.is_classifier:
        scope = Scope.read(candidate.weights / SCOPE)
    else:
        table = tables.read(splits.records.table)
        ids = tables.keys(table, "id")
        trained = list(tables.rows(table, sample_of(ids, np.isin(ids, splits.inventory().learnt), _MOST_TRAINING_ROWS)))
        if answers.labels:
            scope = fit_scope(TrainingSet.of(trained, answers, without_encoder))
        else:
            scope = Vocabulary.fit([text_of(messages_of(record_of(row))[:-1]) for row in trained])
        with atomic(scope_file(candidate.weights, scope)) as partial:
            scope.write(partial)
    given = evidenced(candidate.weights, chosen)
    limit = ScopeLimit.fit(np.array([each.familiarity for each in given], float), scope.usual.astype(float))
    baseline = None
    if trained and given and answers.labels:
        held_out = [(text_of(record["messages"][:-1]), answer["expected"]) for record, answer in chosen]
        baseline = simple_baseline(pipeline, answers, trained, held_out, answers.are_right(given), worker)
    return answers.calibrated(given, limit), baseline


def _probes() -> Iterator[dict[str, Any]]:
    for number, text in enumerate(_PROBES):
        chat = Chat(messages=[Message(role="user", content=text), Message(role="assistant", content="a")])
        yield {"id": number, "record": serialize(chat)}


def _results(request: ScoreRequest) -> list[tuple[Any, Any]]:
    """Each record that the model could read, with its result."""
    records, rows = request.read(), tables.rows(tables.read(*tables.parts(request.output)))
    return [(records[row["id"]], result) for row in rows if (result := json.loads(row["result"]))]
