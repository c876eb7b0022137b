"""Scores models on eval sets: from the cache where neither model nor row has changed, and otherwise in a worker."""

import json
import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, cached_property
from itertools import product
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from tunegate.config.methods import JUDGE, LIKELIHOODS, needs_generation
from tunegate.config.schema import Pipeline
from tunegate.data.answers import as_label
from tunegate.data.chat_server import ChatServer
from tunegate.data.ingest import Records
from tunegate.data.ledger import Ledger
from tunegate.data.near_duplicates import near_duplicates
from tunegate.data.records import RECORDS, key
from tunegate.evaluation.judging import Judging
from tunegate.gate.classification import Predictions, Texts
from tunegate.gate.judge import Judge, JudgeSummary
from tunegate.gate.metrics import applies, load_metric, turns_of
from tunegate.gate.scores import BASE, CANDIDATE, CHOSEN_LOSS, RowScores, ScoredSet
from tunegate.libraries import library_versions
from tunegate.methods import method
from tunegate.methods.scoring import ModelSpec, RowScore, ScoreJob, ScoreKind, ScoreRequest
from tunegate.store import tables
from tunegate.store.files import digest, digest_files
from tunegate.store.home import Home
from tunegate.wording import counted
from tunegate.worker.parent import Worker

logger = logging.getLogger(__name__)
ROW_SCORES = tables.schema(
    metric=pa.string(), model=pa.string(), id=pa.int64(), total=pa.float64(), weight=pa.float64()
)
PREDICTIONS = tables.schema(model=pa.string(), id=pa.int64(), expected=pa.string(), answer=pa.string())
REASONS = tables.schema(id=pa.int64(), reason=pa.string())
Row = dict[str, Any]
ScoreKey = tuple[str, ScoreKind]
"""A model, and what is asked of it."""
Results = dict[ScoreKey, dict[int, Any]]
_LAYOUT = 2  # raise this when a change to tunegate alters any cached result


class EvalSet(BaseModel):
    """Rows to score, and what to measure of each model on them."""

    title: str
    rows: list[Row]
    slice_by: list[str] = []
    wanted: dict[str, list[str]]
    """The metrics of each model, besides its loss."""

    @classmethod
    def of(
        cls,
        title: str,
        records: Path,
        wanted: dict[str, list[str]],
        *,
        unseen_by: Iterable[Ledger],
        sliced_from: Records | None = None,
    ) -> Self:
        """An eval set of the records that none of the models has trained on. Near-duplicates share a group in it."""
        table = tables.read(records)
        ids, groups = tables.keys(table, "id"), tables.keys(table, "group")
        seen = np.any([ledger.saw(ids, groups) for ledger in unseen_by], axis=0)
        if seen.any():
            logger.warning("%d of the %s have been trained on.", seen.sum(), title)
        rows, slice_by = list(tables.rows(table, ~seen)), sliced_from.slice_by if sliced_from else []
        if sliced_from and slice_by:  # a version's own rows were stored before today's checks were written
            source = tables.read(sliced_from.table).select(["id", "labels"])
            values = {row["id"]: row["labels"] for row in tables.rows(source, np.isin(tables.keys(source, "id"), ids))}
            rows = [row | {"labels": values[row["id"]]} for row in rows]
        # A record that has lost its last turns is another record to score.
        clusters = near_duplicates(table, ~seen).clusters.tolist()
        rows = [row | {"id": key(row["record"]), "group": cluster} for row, cluster in zip(rows, clusters, strict=True)]
        return cls(title=title, rows=rows, slice_by=slice_by, wanted=wanted)

    def less(self, unreadable: set[int]) -> "EvalSet":
        if unreadable:
            logger.warning(
                "Of the %s, %s cannot be read by every model, and will not be scored.",
                self.title,
                counted(len(unreadable), "row"),
            )
        return self.model_copy(update={"rows": [row for row in self.rows if row["id"] not in unreadable]})


class StoredScores(BaseModel):
    """The scores of an eval set, on disk."""

    title: str
    rows: Path
    slice_by: list[str]
    columns: list[tuple[str, str]]
    """Each metric and model that was to be measured."""
    row_scores: Path
    predictions: Path
    """The last answer to each row, by each model that was asked for answers."""
    judge: JudgeSummary | None = None
    reasons: Path | None = None
    """The judge's reasons on each row, against the baseline to beat."""

    def scored(self) -> ScoredSet:
        rows = list(tables.rows(tables.read(self.rows)))
        found = {
            (each["metric"], each["model"], each["id"]): (each["total"], each["weight"])
            for each in tables.rows(tables.read(self.row_scores))
        }

        def row_scores(metric: str, model: str) -> RowScores:
            pairs = [found.get((metric, model, row["id"]), (np.nan, np.nan)) for row in rows]
            return RowScores(*np.array(pairs, float).reshape(-1, 2).T)

        values = {name: np.array([row["labels"][at] for row in rows], object) for at, name in enumerate(self.slice_by)}
        groups = np.array([row["group"] for row in rows], np.int64)
        columns = {column: row_scores(*column) for column in self.columns}
        return ScoredSet(self.title, groups, columns, values, self._predictions([row["id"] for row in rows]))

    def _predictions(self, ids: list[int]) -> Predictions | None:
        expected, answers = dict[int, str](), defaultdict[str, dict[int, str]](dict)
        for each in tables.rows(tables.read(self.predictions)):
            expected.setdefault(each["id"], each["expected"])
            answers[each["model"]][each["id"]] = each["answer"]

        def in_order(texts: dict[int, str]) -> Texts:
            return np.array([texts.get(id_, "") for id_ in ids], object)

        return Predictions(in_order(expected), {m: in_order(own) for m, own in answers.items()}) if answers else None


def record_of(row: Row) -> Any:
    return json.loads(row["record"])


def scoring_worker(pipeline: Pipeline) -> AbstractContextManager[Worker]:
    """A worker where the pipeline trains, and on several devices only if one cannot hold the model."""
    parallel = pipeline.train if pipeline.train.fsdp else pipeline.train.model_copy(update={"workers": 1})
    return Worker.start(pipeline.method, Home.of(pipeline), parallel=parallel)


class Evaluator:
    def __init__(
        self, pipeline: Pipeline, specs: Mapping[str, ModelSpec], attachments: Sequence[Path], worker: Worker
    ) -> None:
        self._pipeline, self._specs, self._worker = pipeline, specs, worker
        self._home, self._attachments = Home.of(pipeline), list(dict.fromkeys(attachments))
        self._metric = cache(lambda name: load_metric(name, pipeline.root))
        # Scores from another device or library would differ by more than a candidate may improve.
        setting = [pipeline.method, _LAYOUT, worker.device(), library_versions()]
        self._digests = {name: digest([setting, _digest(spec)]) for name, spec in specs.items()}

    @classmethod
    @contextmanager
    def start(
        cls, pipeline: Pipeline, specs: Mapping[str, ModelSpec], attachments: Sequence[Path] = ()
    ) -> Iterator[Self]:
        with scoring_worker(pipeline) as worker:
            yield cls(pipeline, specs, attachments, worker)

    def score_sets(self, eval_sets: Sequence[EvalSet]) -> list[StoredScores]:
        wanted: dict[ScoreKey, list[Row]] = defaultdict(list)
        for eval_set in eval_sets:
            for model, metrics in eval_set.wanted.items():
                wanted[model, "loss"] += eval_set.rows
                if needs_generation(metrics):
                    wanted[model, "answers"] += eval_set.rows
        results = self.results(wanted)
        return [self._stored_scores(eval_set, results) for eval_set in eval_sets]

    def results(self, wanted: Mapping[ScoreKey, list[Row]]) -> Results:
        requests = []
        for score_key, rows in wanted.items():
            known = self._cached(score_key, rows)
            if missing := {row["id"]: row for row in rows if row["id"] not in known}:
                records = tables.store_rows(self._home.tables, RECORDS, missing.values())
                spec = self._specs[score_key[0]]
                requests.append(
                    ScoreRequest(spec=spec, kind=score_key[1], records=records, output=self._folder(score_key))
                )
        if requests:
            limit = self._pipeline.gate.max_new_tokens
            self._worker.score(ScoreJob(requests=requests, attachments=self._attachments, max_new_tokens=limit))
        return {score_key: self._cached(score_key, rows) for score_key, rows in wanted.items()}

    def _folder(self, score_key: ScoreKey) -> Path:
        model, kind = score_key
        limit = self._pipeline.gate.max_new_tokens if kind == "answers" else None
        return self._home.results / digest([self._digests[model], kind, limit])

    def _cached(self, score_key: ScoreKey, rows: list[Row]) -> dict[int, Any]:
        ids, found = [row["id"] for row in rows], {}
        for table in map(tables.read, tables.parts(self._folder(score_key))):
            for row in tables.rows(table, np.isin(tables.keys(table, "id"), ids)):
                found[row["id"]] = json.loads(row["result"])
        return found

    def _stored_scores(self, eval_set: EvalSet, results: Results) -> StoredScores:
        """A row that a baseline cannot read is left out.

        A row that only the candidate cannot read is a missing score.
        """
        baselines = [results[model, "loss"] for model in eval_set.wanted if model != CANDIDATE]
        eval_set = eval_set.less(
            {row["id"] for row in eval_set.rows if any(each[row["id"]] is None for each in baselines)}
        )
        columns = [
            (metric, model)
            for model, metrics in eval_set.wanted.items()
            for metric in dict.fromkeys([*self._pipeline.traits.row_scores, *metrics])
        ]
        judging, balance = self._judging(eval_set, results), _balancing_weights(eval_set.rows)

        def row_scores() -> Iterator[Row]:
            for (metric, model), row in product(columns, eval_set.rows):
                if score := self._row_score(metric, model, row, results, judging):
                    factor = balance.get(row["id"], 1) if metric in LIKELIHOODS and metric != CHOSEN_LOSS else 1
                    total, weight = (factor * each for each in score)
                    yield {"metric": metric, "model": model, "id": row["id"], "total": total, "weight": weight}

        reasons = ({"id": id_, "reason": each.reason} for id_, each in (judging.decisive if judging else {}).items())
        predictions = (
            {"model": model, "id": row["id"], "expected": as_label(last["expected"]), "answer": as_label(last["text"])}
            for model, metrics in eval_set.wanted.items()
            if needs_generation(metrics)
            for row in eval_set.rows
            for last in (results[model, "answers"][row["id"]] or [])[-1:]
        )
        return StoredScores(
            title=eval_set.title,
            rows=tables.store_rows(self._home.tables, RECORDS, eval_set.rows),
            slice_by=eval_set.slice_by,
            columns=columns,
            row_scores=tables.store_rows(self._home.tables, ROW_SCORES, row_scores()),
            predictions=tables.store_rows(self._home.tables, PREDICTIONS, predictions),
            judge=judging.summary() if judging else None,
            reasons=tables.store_rows(self._home.tables, REASONS, reasons) if judging else None,
        )

    def _judging(self, eval_set: EvalSet, results: Results) -> Judging | None:
        answers = {model: results[model, "answers"] for model, metrics in eval_set.wanted.items() if JUDGE in metrics}
        if not answers:
            return None
        return Judging.of(*self._judge, {row["id"]: record_of(row) for row in eval_set.rows}, answers)

    @cached_property
    def _judge(self) -> tuple[Judge, ChatServer]:
        """One server for all eval sets, so that they share its cap."""
        judge = Judge.of(self._pipeline)
        return judge, judge.server()

    def _row_score(
        self, metric: str, model: str, row: Row, results: Results, judging: Judging | None
    ) -> RowScore | None:
        loss = results[model, "loss"][row["id"]]
        if loss is None:
            return None
        if metric in self._pipeline.traits.row_scores:
            base = results.get((BASE, "loss"), {}).get(row["id"])
            return method(self._pipeline.method).row_scores(loss, base, self._pipeline.train)[metric]
        if judging and metric == JUDGE:
            return judging.row_score(model, row["id"])
        answers, record = results[model, "answers"][row["id"]], record_of(row)
        turns = turns_of(record, answers) if answers and applies(metric, record) else []
        return float(sum(map(self._metric(metric), turns))), len(turns)


def _balancing_weights(rows: list[Row]) -> dict[int, float]:
    """Good and bad answers weigh the same in all, or a model would gain by making every answer likelier."""
    marks = {row["id"]: record["is_good"] for row in rows if "is_good" in (record := record_of(row))}
    counts = Counter(marks.values())
    return {id_: len(marks) / (len(counts) * counts[mark]) for id_, mark in marks.items()}


def _digest(spec: ModelSpec) -> str:
    weights = spec.weights and digest_files(spec.weights, ["**/*.safetensors"])
    return digest([spec.base.revision, spec.base.quantization, spec.rendering.digest(), weights])
