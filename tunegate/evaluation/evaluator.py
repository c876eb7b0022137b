"""Scores models on eval sets: from the cache where neither model nor row has changed, and otherwise in a worker."""

import json
import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import product
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from tunegate.answers import AnyAnswers
from tunegate.answers.base import FreeText
from tunegate.answers.renaming import Renaming
from tunegate.chat_server import ChatServer
from tunegate.config.methods import METHODS
from tunegate.config.metrics import JUDGE, LIKELIHOODS, needs_generation
from tunegate.config.schema import Pipeline
from tunegate.evaluation.eval_set import EvalSet
from tunegate.gate.judge import Judge, JudgedPair, JudgeSummary, Pair
from tunegate.gate.metrics import Answer, applies, load_metric, turns_of
from tunegate.gate.scores import BASE, CANDIDATE, CHAMPION, CHOSEN_LOSS, Predictions, RowScores, ScoredSet
from tunegate.methods import method
from tunegate.methods.scoring import ModelSpec, RowScore, ScoreJob, ScoreKind, ScoreRequest
from tunegate.records import RECORDS, Row, answer_of, has_one_right_answer, key, record_of, serialize
from tunegate.store import tables
from tunegate.store.cache import cache_key
from tunegate.store.files import digest, digest_files
from tunegate.store.home import Home
from tunegate.store.tables import Texts
from tunegate.worker.parent import Worker

logger = logging.getLogger(__name__)
ROW_SCORES = tables.schema(
    metric=pa.string(), model=pa.string(), id=pa.int64(), total=pa.float64(), weight=pa.float64()
)
PREDICTIONS = tables.schema(model=pa.string(), id=pa.int64(), expected=pa.string(), answer=pa.string())
REASONS = tables.schema(id=pa.int64(), reason=pa.string())
ScoreKey = tuple[str, ScoreKind]
"""A model, and what is asked of it."""
Results = dict[ScoreKey, dict[int, Any]]
AnswersByRow = Mapping[int, list[Answer] | None]
"""A model's answers, by row."""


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
    answers: AnyAnswers = FreeText()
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
        expected = dict[int, str]()
        answers = defaultdict[str, dict[int, str]](dict)
        for each in tables.rows(tables.read(self.predictions)):
            expected.setdefault(each["id"], each["expected"])
            answers[each["model"]][each["id"]] = each["answer"]

        def in_order(texts: dict[int, str]) -> Texts:
            return np.array([texts.get(id_, "") for id_ in ids], object)

        given = {model: in_order(own) for model, own in answers.items()}
        return Predictions(in_order(expected), given, self.answers.compared) if answers else None


def scoring_worker(pipeline: Pipeline) -> AbstractContextManager[Worker]:
    """A worker where the pipeline trains, and on several devices only if one cannot hold the model."""
    parallel = pipeline.train if pipeline.train.is_sharded else pipeline.train.model_copy(update={"workers": 1})
    return Worker.start(pipeline.method, Home.of(pipeline), parallel=parallel)


@dataclass(frozen=True)
class Judging:
    by_baseline: dict[str, dict[int, JudgedPair]]
    """The first baseline is the one to beat."""

    @classmethod
    def of(
        cls, judge: Judge, server: ChatServer, records: Mapping[int, Any], answers: Mapping[str, AnswersByRow]
    ) -> Self:
        def pairs(baseline: str) -> Iterator[tuple[tuple[str, int], Pair]]:
            for id_, record in records.items():
                if (ours := answers[CANDIDATE][id_]) and (theirs := answers[baseline][id_]):
                    last = turns_of(record, ours)[-1]
                    yield (baseline, id_), Pair(last.chat["messages"][:-1], last.text, theirs[-1]["text"])

        found: dict[str, dict[int, JudgedPair]] = {model: {} for model in (CHAMPION, BASE) if model in answers}
        asked = dict(each for baseline in found for each in pairs(baseline))
        for (baseline, id_), judged in zip(asked, judge.compare([*asked.values()], server), strict=True):
            found[baseline][id_] = judged
        return cls(found)

    @property
    def decisive(self) -> dict[int, JudgedPair]:
        return next(iter(self.by_baseline.values()))

    def row_score(self, model: str, id_: int) -> RowScore:
        """A model's share of the win on one row, and the row's weight.

        Plain text has no answer to judge, and so no weight.
        """
        if not (judged := self.by_baseline.get(model, self.decisive).get(id_)):
            return 0.0, 0
        return judged.share if model == CANDIDATE else 1 - judged.share, 1

    def summary(self) -> JudgeSummary:
        return JudgeSummary.of([*self.decisive.values()])


class Evaluator:
    def __init__(
        self, pipeline: Pipeline, specs: Mapping[str, ModelSpec], attachments: Sequence[Path], worker: Worker
    ) -> None:
        self._pipeline, self._specs, self._worker = pipeline, specs, worker
        self._home = Home.of(pipeline)
        self._attachments = list(dict.fromkeys(attachments))
        self._metric = cache(lambda name: load_metric(name, pipeline.root))
        # Scores from another device would differ by more than a candidate may improve.
        device = worker.device()
        self._methods = {name: _scoring_method(pipeline, spec) for name, spec in specs.items()}
        self._digests = {name: cache_key(self._methods[name], device, _digest(spec)) for name, spec in specs.items()}
        self._answers = next(iter(specs.values())).answers
        self._normalise = self._answers.normalise
        self._rename = Renaming(pipeline.data.rename)

    @classmethod
    @contextmanager
    def start(
        cls, pipeline: Pipeline, specs: Mapping[str, ModelSpec], attachments: Sequence[Path] = ()
    ) -> Iterator[Self]:
        with scoring_worker(pipeline) as worker:
            yield cls(pipeline, specs, attachments, worker)

    def score_sets(self, eval_sets: Sequence[EvalSet]) -> list[StoredScores]:
        if self._rename:  # a version's held-out rows have the names of their time
            eval_sets = [each.with_answers(self._rename) for each in eval_sets]
        if (data := self._pipeline.data).redact:  # and may be from before that was set
            eval_sets = [each.masked(data) for each in eval_sets]
        wanted: dict[ScoreKey, list[Row]] = defaultdict(list)
        for eval_set in eval_sets:
            for model, metrics in eval_set.wanted.items():
                wanted[model, "loss"] += eval_set.rows
                if needs_generation(metrics):
                    wanted[model, "answers"] += eval_set.rows
        results = self.results(wanted)
        return [self._stored_scores(eval_set, results) for eval_set in eval_sets]

    def results(self, wanted: Mapping[ScoreKey, list[Row]]) -> Results:
        """Each model's results, under today's names for the answers, whatever names it was trained on.

        Its loss is that of writing the answer under any name that it has for it, so that a rename or a merge neither
        flatters the candidate nor counts as forgetting. Only `confidences` stay as the model has written them.
        """
        aliases = {
            (model, row["id"]): self._aliases(model, row)
            for (model, kind), rows in wanted.items()
            for row in (rows if kind == "loss" else ())
        }
        extended = {score_key: list(rows) for score_key, rows in wanted.items()}
        for (model, _), rows in aliases.items():
            extended[model, "loss"] += rows
        own = self._own_results(extended)

        def translated(model: str, kind: ScoreKind, row: Row) -> Any:
            results = own[model, kind]
            if not (result := results[row["id"]]):
                return result
            if kind == "answers" and self._pipeline.traits.is_chat:
                judged = self._specs[model].answers.as_judged
                return [each | {"text": judged(each["text"], each["expected"], self._rename)} for each in result]
            if kind == "loss" and (others := [results[each["id"]] for each in aliases[model, row["id"]]]):
                totals = np.array([loss["total"] for loss in (result, *others) if loss])
                return result | {"total": float(np.maximum(0, -np.logaddexp.reduce(-totals)))}
            return result

        return {each: {row["id"]: translated(*each, row) for row in rows} for each, rows in wanted.items()}

    def _aliases(self, model: str, row: Row) -> list[Row]:
        """The row with its last answer in each other spelling that the model has for it."""
        record = record_of(row)
        if not (answer_of(record) and has_one_right_answer(record)):
            return []
        *before, last = record["messages"]
        spellings = self._specs[model].answers.own_spellings(last["content"], self._rename)
        texts = [serialize(record | {"messages": [*before, last | {"content": each}]}) for each in spellings]
        return [row | {"id": key(text), "record": text} for text in texts]

    def _own_results(self, wanted: Mapping[ScoreKey, list[Row]]) -> Results:
        by_method = defaultdict[str, list[ScoreRequest]](list)
        for (model, kind), rows in wanted.items():
            known = self._cached((model, kind), rows)
            if missing := {row["id"]: row for row in rows if row["id"] not in known}:
                records = tables.store_rows(self._home.tables, RECORDS, missing.values())
                by_method[self._methods[model]].append(
                    ScoreRequest(
                        spec=self._specs[model], kind=kind, records=records, output=self._folder((model, kind))
                    )
                )
        for name, requests in by_method.items():
            limit = self._pipeline.gate.max_new_tokens
            job = ScoreJob(requests=requests, attachments=self._attachments, max_new_tokens=limit)
            replace(self._worker, method=name).score(job)
        return {score_key: self._cached(score_key, rows) for score_key, rows in wanted.items()}

    def _folder(self, score_key: ScoreKey) -> Path:
        model, kind = score_key
        answers = self._specs[model].answers
        is_chosen = kind != "loss" or METHODS[self._methods[model]].is_classifier
        decoding = [self._pipeline.gate.max_new_tokens, answers.labels, json.dumps(answers.form)] if is_chosen else None
        return self._home.results / digest([self._digests[model], kind, decoding])

    def _cached(self, score_key: ScoreKey, rows: list[Row]) -> dict[int, Any]:
        ids, found = [row["id"] for row in rows], {}
        for table in map(tables.read, tables.parts(self._folder(score_key))):
            for row in tables.rows(table, np.isin(tables.keys(table, "id"), ids)):
                found[row["id"]] = json.loads(row["result"])
        return found

    def _stored_scores(self, eval_set: EvalSet, results: Results) -> StoredScores:
        """Compute each metric on each row from the models' results, and store the tables.

        A row that a baseline cannot read is left out.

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
        judging = self._judging(eval_set, results)
        balance = _balancing_weights(eval_set.rows)

        def row_scores() -> Iterator[Row]:
            for (metric, model), row in product(columns, eval_set.rows):
                if score := self._row_score(metric, model, row, results, judging):
                    factor = balance.get(row["id"], 1) if metric in LIKELIHOODS and metric != CHOSEN_LOSS else 1
                    total, weight = (factor * each for each in score)
                    yield {"metric": metric, "model": model, "id": row["id"], "total": total, "weight": weight}

        reasons = ({"id": id_, "reason": each.reason} for id_, each in (judging.decisive if judging else {}).items())
        predictions = (
            {
                "model": model,
                "id": row["id"],
                "expected": self._normalise(last["expected"]),
                "answer": self._normalise(last["text"]),
            }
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
            answers=self._answers,
            judge=judging.summary() if judging else None,
            reasons=tables.store_rows(self._home.tables, REASONS, reasons) if judging else None,
        )

    def _judging(self, eval_set: EvalSet, results: Results) -> Judging | None:
        answers = {model: results[model, "answers"] for model, metrics in eval_set.wanted.items() if JUDGE in metrics}
        if not answers:
            return None
        return Judging.of(*self.judge, {row["id"]: record_of(row) for row in eval_set.rows}, answers)

    @cached_property
    def judge(self) -> tuple[Judge, ChatServer]:
        """The judge and its client. All eval sets use one client, so that they share its cap on requests."""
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
        answers = results[model, "answers"][row["id"]]
        record = record_of(row)
        turns = turns_of(record, answers, self._normalise) if answers and applies(metric, record) else []
        return float(sum(map(self._metric(metric), turns))), len(turns)


def _scoring_method(pipeline: Pipeline, spec: ModelSpec) -> str:
    """Language models are all scored by the pipeline's method. After a change to or from a classifier, by their own."""
    is_foreign = spec.method and METHODS[spec.method].is_classifier != pipeline.traits.is_classifier
    return spec.method if spec.method and is_foreign else pipeline.method


def _balancing_weights(rows: list[Row]) -> dict[int, float]:
    """Class-balancing weights by row id, so that good and bad answers have the same total weight.

    Otherwise a model would gain by making every answer likelier.
    """
    marks = {row["id"]: record["is_good"] for row in rows if "is_good" in (record := record_of(row))}
    counts = Counter(marks.values())
    return {id_: len(marks) / (len(counts) * counts[mark]) for id_, mark in marks.items()}


def _digest(spec: ModelSpec) -> str:
    weights = spec.weights and digest_files(spec.weights, ["**/*.safetensors"])
    return digest(
        [
            spec.base.revision,
            spec.base.quantization,
            spec.base.avoids_fp16,
            spec.rendering.digest(),
            spec.sets_aside_system_prompt,
            weights,
        ]
    )
