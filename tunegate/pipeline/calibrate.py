"""Measures what serving needs to know of a candidate: its labels, their calibration, and a few known scores."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tunegate.config.schema import Pipeline
from tunegate.data.answers import answer_of, as_label, closed_labels, label_of
from tunegate.data.inventory import Inventory
from tunegate.data.records import RECORDS, Chat, Message, Record, records_of, sample_of, serialize
from tunegate.data.split import Splits
from tunegate.evaluation.plan import StartingPoint
from tunegate.gate.calibration import Calibration
from tunegate.methods.scoring import ModelSpec, ScoreJob, ScoreKind, ScoreRequest
from tunegate.registry.version import KNOWN_SCORES, LABELS, KnownScores, Labels
from tunegate.store import tables
from tunegate.store.files import scratch
from tunegate.store.home import Home
from tunegate.worker.parent import Worker

_MOST_ROWS = 2000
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


def calibrate(pipeline: Pipeline, start: StartingPoint, weights: Path, splits: Splits, worker: Worker) -> None:
    """Write the results into the folder of the weights. One job makes both, so that the model is loaded once."""
    candidate = ModelSpec(base=start.base, rendering=start.rendering, weights=weights)
    folder, answers = Home.of(pipeline).tables, _trained_labels(splits)
    wanted: dict[ScoreKind, Path] = {}
    if answers:
        held_out = tables.read(splits.validation)
        sample = sample_of(tables.keys(held_out, "id"), np.ones(len(held_out), bool), _MOST_ROWS)
        wanted["label"] = tables.store(folder, RECORDS, tables.select(held_out, sample))
    if not pipeline.is_full_model:
        wanted["next_token"] = tables.store_rows(folder, RECORDS, _probes())
    if not wanted:
        return
    with scratch(folder) as output:
        requests = [
            ScoreRequest(spec=candidate, kind=kind, records=rows, labels=answers, output=output / kind)
            for kind, rows in wanted.items()
        ]
        worker.score(ScoreJob(requests=requests, may_shard=pipeline.train.fsdp))
        results = {request.kind: _results(request) for request in requests}
    if answers:
        log_probabilities = np.array([log_probability for _, (_, log_probability) in results["label"]], float)
        right = np.array([as_label(answer) == label_of(record) for record, (answer, _) in results["label"]], bool)
        calibration = Calibration.fit(log_probabilities, right)
        Labels(answers=answers, calibration=calibration, are_repeated=True).write(weights / LABELS)
    if scored := [result for _, result in results.get("next_token", [])]:
        prompts, likeliest = [prompt for prompt, _ in scored], [dict(tokens) for _, tokens in scored]
        KnownScores(prompts=prompts, likeliest=likeliest).write(weights / KNOWN_SCORES)


def _trained_labels(splits: Splits) -> list[str]:
    """Held-out rows count towards a label's repeats, but a label that only they have was not learnt."""
    if not splits.records.has_labels:
        return []
    records = tables.read(splits.records.table)
    ids = tables.keys(records, "id")
    labels = closed_labels(records_of(records, np.isin(ids, Inventory.read(splits.inventory).ids)))
    trained = records_of(records, np.isin(ids, tables.keys(tables.read(splits.trained), "id")))
    return sorted({answer_of(record).strip() for record in trained}.intersection(labels))


def _probes() -> Iterator[dict[str, Any]]:
    for number, text in enumerate(_PROBES):
        chat = Chat(messages=[Message(role="user", content=text), Message(role="assistant", content="a")])
        yield {"id": number, "record": serialize(chat)}


def _results(request: ScoreRequest) -> list[tuple[Record, Any]]:
    """Each record that the model could read, with its result."""
    rows = tables.rows(tables.read(*tables.parts(request.output)))
    results = {row["id"]: json.loads(row["result"]) for row in rows}
    return [(record, results[id_]) for id_, record in request.read().items() if results[id_]]
