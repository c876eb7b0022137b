"""Measures what serving needs to know of a candidate: its confidence's calibration, and a few known scores."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tunegate.answers.calibration import Calibration
from tunegate.config.schema import Pipeline
from tunegate.data.split import Splits
from tunegate.methods.scoring import ModelSpec, ScoreJob, ScoreKind, ScoreRequest
from tunegate.records import RECORDS, Chat, Message, sample_of, serialize
from tunegate.registry.version import KNOWN_SCORES, KnownScores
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


def calibrate(pipeline: Pipeline, candidate: ModelSpec, splits: Splits, worker: Worker) -> None:
    """Fit the confidence calibration and score the probe prompts, and save both beside the weights.

    One job computes both, so that the model is loaded once.
    """
    assert candidate.weights
    folder, answers = Home.of(pipeline).tables, candidate.answers
    wanted: dict[ScoreKind, Path] = {}
    if answers.choices:
        held_out = tables.read(splits.validation)
        sample = sample_of(tables.keys(held_out, "id"), np.ones(len(held_out), bool), _MOST_ROWS)
        wanted["answers"] = tables.store(folder, RECORDS, tables.select(held_out, sample))
    if not pipeline.is_full_model:
        wanted["next_token"] = tables.store_rows(folder, RECORDS, _probes())
    with scratch(folder) as output:
        requests = [
            ScoreRequest(spec=candidate, kind=kind, records=rows, output=output / kind) for kind, rows in wanted.items()
        ]
        if requests:
            worker.score(ScoreJob(requests=requests, may_shard=pipeline.train.is_sharded))
        results = {request.kind: _results(request) for request in requests}
    if answers.choices:
        chosen = [last for *_, last in results["answers"] if math.isfinite(last["log_probability"])]
        log_probabilities = np.array([each["log_probability"] for each in chosen], float)
        right = np.array(
            [answers.normalise(each["text"]) == answers.normalise(each["expected"]) for each in chosen], bool
        )
        answers = answers.model_copy(update={"calibration": Calibration.fit(log_probabilities, right)})
    if answers.file:
        answers.write(candidate.weights / answers.file)
    if scored := results.get("next_token"):
        prompts, likeliest = [prompt for prompt, _ in scored], [dict(tokens) for _, tokens in scored]
        KnownScores(prompts=prompts, likeliest=likeliest).write(candidate.weights / KNOWN_SCORES)


def _probes() -> Iterator[dict[str, Any]]:
    for number, text in enumerate(_PROBES):
        chat = Chat(messages=[Message(role="user", content=text), Message(role="assistant", content="a")])
        yield {"id": number, "record": serialize(chat)}


def _results(request: ScoreRequest) -> list[Any]:
    """The result of each record that the model could read."""
    rows = tables.rows(tables.read(*tables.parts(request.output)))
    return [result for row in rows if (result := json.loads(row["result"]))]
