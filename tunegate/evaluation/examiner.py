"""Gets each model's results on each row: from the cache if neither has changed, and otherwise from a worker."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, Self

import numpy as np

from tunegate.config.methods import LIKELIHOODS
from tunegate.config.schema import Pipeline
from tunegate.data.records import RECORDS
from tunegate.evaluation.papers import READINGS, Marked, Paper, Row, record_of
from tunegate.gate.metrics import turns_of
from tunegate.gate.scorer import load_metric
from tunegate.gate.scores import BASE, CANDIDATE
from tunegate.libraries import library_versions
from tunegate.methods import method
from tunegate.methods.assignments import Assignment, Contender, Kind, Reading, ScoreJob
from tunegate.store import tables
from tunegate.store.files import digest, digest_files
from tunegate.store.home import Home
from tunegate.worker.parent import Worker

Task = tuple[str, Kind]
"""A model, and what is asked of it."""
Results = dict[Task, dict[int, Any]]
_LAYOUT = 2  # raise this when a change to tunegate alters any cached result


class Examiner:
    def __init__(
        self, pipeline: Pipeline, contenders: Mapping[str, Contender], attachments: list[Path], worker: Worker
    ) -> None:
        self._pipeline, self._contenders, self._worker = pipeline, contenders, worker
        self._home, self._attachments = Home.of(pipeline), attachments
        self._metric = cache(lambda name: load_metric(name, pipeline.root))
        # Scores from another device or library would differ by more than a candidate may improve.
        setting = [pipeline.method, _LAYOUT, worker.device(), library_versions()]
        self._digests = {name: digest([setting, _digest(contender)]) for name, contender in contenders.items()}

    @classmethod
    @contextmanager
    def start(
        cls, pipeline: Pipeline, contenders: Mapping[str, Contender], attachments: Sequence[Path] = ()
    ) -> Iterator[Self]:
        # Where it was trained, and on several devices only if one cannot hold the model.
        crew = pipeline.train if pipeline.train.fsdp else pipeline.train.model_copy(update={"workers": 1})
        with Worker.start(pipeline.method, Home.of(pipeline), crew=crew) as worker:
            yield cls(pipeline, contenders, list(dict.fromkeys(attachments)), worker)

    def mark(self, papers: Sequence[Paper]) -> list[Marked]:
        wanted: dict[Task, list[Row]] = defaultdict(list)
        for paper in papers:
            for model, metrics in paper.wanted.items():
                wanted[model, "loss"] += paper.rows
                if set(metrics) - set(LIKELIHOODS):
                    wanted[model, "answers"] += paper.rows
        results = self.results(wanted)
        return [self._marked(paper, results) for paper in papers]

    def results(self, wanted: Mapping[Task, list[Row]]) -> Results:
        assignments = []
        for task, rows in wanted.items():
            known = self._cached(task, rows)
            if missing := {row["id"]: row for row in rows if row["id"] not in known}:
                records = tables.store_rows(self._home.tables, RECORDS, missing.values())
                contender = self._contenders[task[0]]
                assignments.append(
                    Assignment(contender=contender, kind=task[1], records=records, output=self._folder(task))
                )
        if assignments:
            limit = self._pipeline.gate.max_new_tokens
            self._worker.score(ScoreJob(assignments=assignments, attachments=self._attachments, max_new_tokens=limit))
        return {task: self._cached(task, rows) for task, rows in wanted.items()}

    def _folder(self, task: Task) -> Path:
        model, kind = task
        limit = self._pipeline.gate.max_new_tokens if kind == "answers" else None
        return self._home.results / digest([self._digests[model], kind, limit])

    def _cached(self, task: Task, rows: list[Row]) -> dict[int, Any]:
        ids, found = [row["id"] for row in rows], {}
        for table in map(tables.read, tables.parts(self._folder(task))):
            for row in tables.rows(table, np.isin(tables.keys(table, "id"), ids)):
                found[row["id"]] = json.loads(row["result"])
        return found

    def _marked(self, paper: Paper, results: Results) -> Marked:
        """A row that a rival cannot read is left out. One that only the candidate cannot read is a missing score."""
        rivals = [results[model, "loss"] for model in paper.wanted if model != CANDIDATE]
        paper = paper.less({row["id"] for row in paper.rows if any(each[row["id"]] is None for each in rivals)})
        columns = [
            (metric, model)
            for model, metrics in paper.wanted.items()
            for metric in dict.fromkeys([*self._pipeline.traits.readings, *metrics])
        ]
        readings = (
            {"metric": metric, "model": model, "id": row["id"], "total": reading[0], "weight": reading[1]}
            for metric, model in columns
            for row in paper.rows
            if (reading := self._reading(metric, model, row, results))
        )
        return Marked(
            title=paper.title,
            rows=tables.store_rows(self._home.tables, RECORDS, paper.rows),
            labels=paper.labels,
            columns=columns,
            readings=tables.store_rows(self._home.tables, READINGS, readings),
        )

    def _reading(self, metric: str, model: str, row: Row, results: Results) -> Reading | None:
        loss = results[model, "loss"][row["id"]]
        if loss is None:
            return None
        if metric in self._pipeline.traits.readings:
            base = results.get((BASE, "loss"), {}).get(row["id"])
            return method(self._pipeline.method).readings(loss, base, self._pipeline.train)[metric]
        answers = results[model, "answers"][row["id"]]
        turns = turns_of(record_of(row), answers) if answers else []
        return float(sum(map(self._metric(metric), turns))), len(turns)


def _digest(contender: Contender) -> str:
    weights = contender.weights and digest_files(contender.weights, ["**/*.safetensors"])
    return digest([contender.base.revision, contender.base.quantization, contender.rendering.digest(), weights])
