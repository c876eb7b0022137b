"""Gives a candidate that answers with labels its list of them, and calibrates its confidence on the held-out rows."""

import json
from pathlib import Path

import numpy as np

from tunegate.config.schema import Pipeline
from tunegate.data.answers import as_label, closed_labels, label_of
from tunegate.data.records import RECORDS, records_of, sample_of
from tunegate.data.split import Splits
from tunegate.evaluation.plan import StartingPoint
from tunegate.gate.calibration import Calibration
from tunegate.methods.scoring import ModelSpec, ScoreJob, ScoreRequest
from tunegate.registry.version import Labels
from tunegate.store import tables
from tunegate.store.files import scratch
from tunegate.store.home import Home
from tunegate.worker.parent import Worker

_MOST_ROWS = 2000


def calibrate(pipeline: Pipeline, start: StartingPoint, adapter: Path, splits: Splits, worker: Worker) -> Labels | None:
    if not splits.records.has_labels:
        return None
    records, held_out = tables.read(splits.records.table), tables.read(splits.validation)
    is_trained = np.isin(tables.keys(records, "id"), tables.keys(tables.read(splits.train), "id"))
    if not (answers := closed_labels(records_of(records, is_trained))):
        return None
    folder = Home.of(pipeline).tables
    sample = sample_of(tables.keys(held_out, "id"), np.ones(len(held_out), bool), _MOST_ROWS)
    rows = tables.store(folder, RECORDS, tables.select(held_out, sample))
    candidate = ModelSpec(base=start.base, rendering=start.rendering, weights=adapter)
    with scratch(folder) as output:
        request = ScoreRequest(spec=candidate, kind="label", records=rows, labels=answers, output=output)
        worker.score(ScoreJob(requests=[request], may_shard=pipeline.train.fsdp))
        results = {row["id"]: json.loads(row["result"]) for row in tables.rows(tables.read(*tables.parts(output)))}
    chosen = [(results[id_], label_of(record)) for id_, record in request.read().items() if results[id_]]
    log_probabilities = np.array([log_probability for (_, log_probability), _ in chosen], float)
    right = np.array([as_label(answer) == expected for (answer, _), expected in chosen], bool)
    return Labels(answers=answers, calibration=Calibration.fit(log_probabilities, right))
