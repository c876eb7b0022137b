"""Compares two versions: their rows, their settings, their scores and their answers."""

import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from tunegate.answers.base import Answers
from tunegate.config.metrics import needs_generation
from tunegate.config.schema import Pipeline
from tunegate.data.accounting import place
from tunegate.data.ledger import RowKeys, seen_by
from tunegate.evaluation.eval_set import EvalSet
from tunegate.evaluation.evaluator import Evaluator
from tunegate.gate.scores import BASE, CANDIDATE, CHAMPION
from tunegate.inspection.changes import Changes
from tunegate.methods import method
from tunegate.pipeline.prepare import todays_records
from tunegate.records import RECORDS, Row, record_of
from tunegate.registry.registry import Registry
from tunegate.registry.version import VersionFolder
from tunegate.store import tables

logger = logging.getLogger(__name__)
_LISTED_ROWS = 100
_ANSWERED_TEXTS = 20


class Disagreement(BaseModel):
    place: str
    prompt: str
    expected: str
    answers: tuple[str, str]


class Diff(BaseModel):
    """Each pair has the first version's value, and then the second's."""

    versions: tuple[int, int]
    rows: Changes
    scored_rows: int = 0
    """The held-out rows that neither version has trained on."""
    scores: dict[str, tuple[float | None, float | None]] = {}
    answered_rows: int = 0
    answers: list[Disagreement] = []


def diff_versions(pipeline: Pipeline, first: int, second: int) -> Diff:
    registry = Registry.of(pipeline)
    earlier, later = (registry.folder(registry.version(number)) for number in (first, second))
    today = todays_records(pipeline, "Only held-out rows are shown")
    found = Diff(
        versions=(first, second), rows=Changes.between(earlier, later, today.table if today else None, _LISTED_ROWS)
    )
    reports = earlier.report(), later.report()
    if {report.method for report in reports} != {pipeline.method} or reports[0].base.scale != reports[1].base.scale:
        logger.warning("The versions are not scored, since their losses cannot be compared under this method.")
        return found

    metrics = pipeline.gate.metrics() + (list(today.answers.reported_metrics) if today else [])
    specs = {CHAMPION: registry.spec(earlier), CANDIDATE: registry.spec(later)}
    wanted = dict.fromkeys(specs, metrics)
    if pipeline.traits.has_relative_scores:
        specs[BASE], wanted[BASE] = registry.starting_spec(later), []
    eval_set = EvalSet.of("rows", _unseen(registry, earlier, later), wanted)
    if not eval_set.rows:
        logger.warning("The versions are not scored, since each has trained on all the other's held-out rows.")
        return found
    with Evaluator.start(pipeline, specs, [*earlier.attachments, *later.attachments]) as evaluator:
        [stored] = evaluator.score_sets([eval_set])
        means = stored.scored().means()
        rows = list(tables.rows(tables.read(stored.rows)))
        found.scored_rows = len(rows)
        found.scores = {metric: (means[CHAMPION][metric], mean) for metric, mean in means[CANDIDATE].items()}
        if pipeline.traits.is_chat:
            rows = rows if needs_generation(metrics) else rows[:_ANSWERED_TEXTS]  # free text is slow to write
            found.answered_rows = len(rows)
            found.answers = list(_disagreements(pipeline.method, later.answers(), evaluator, rows))
    return found


def _unseen(registry: Registry, earlier: VersionFolder, later: VersionFolder) -> Path:
    """The held-out rows that neither version has trained on. Where both have a group, the later one's rows count."""
    old, new = tables.read(earlier.held_out), tables.read(later.held_out)
    table = pa.concat_tables([new, old.filter(~np.isin(tables.keys(old, "group"), tables.keys(new, "group")))])
    seen = seen_by([earlier.ledger(), later.ledger()], RowKeys.of(table))
    return tables.store(registry.home.tables, RECORDS, tables.select(table, ~seen))


def _disagreements(method_name: str, answers: Answers, evaluator: Evaluator, rows: list[Row]) -> Iterator[Disagreement]:
    results = evaluator.results({(model, "answers"): rows for model in (CHAMPION, CANDIDATE)})
    for row in rows:
        first, second = (results[model, "answers"][row["id"]] for model in (CHAMPION, CANDIDATE))
        if first and second:
            pair = method(method_name).answer_pair(record_of(row), first, second)
            if answers.normalise(pair.baseline) != answers.normalise(pair.candidate):
                where, both = place(row["source"], row["line"]), (pair.baseline, pair.candidate)
                yield Disagreement(place=where, prompt=pair.prompt, expected=pair.expected, answers=both)
