"""Compares two versions: their rows, their settings, their scores and their answers."""

import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from tunegate.config.methods import needs_generation
from tunegate.config.schema import Pipeline
from tunegate.data.accounting import place
from tunegate.data.answers import as_label
from tunegate.data.ingest import Records, ingest
from tunegate.data.records import RECORDS
from tunegate.errors import InputError, brief
from tunegate.evaluation.evaluator import EvalSet, Evaluator, Row, record_of
from tunegate.evaluation.plan import reported_metrics
from tunegate.gate.scores import BASE, CANDIDATE, CHAMPION
from tunegate.methods import method
from tunegate.pipeline.changes import Changes
from tunegate.registry.mirror import Mirror, model_spec, starting_model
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
    mirror = Mirror(pipeline)
    earlier, later = (mirror.folder(mirror.registry.version(number)) for number in (first, second))
    today = _todays_records(pipeline)
    found = Diff(
        versions=(first, second), rows=Changes.between(earlier, later, today.table if today else None, _LISTED_ROWS)
    )
    reports = earlier.report(), later.report()
    if {report.method for report in reports} != {pipeline.method} or reports[0].base.scale != reports[1].base.scale:
        logger.warning("The versions are not scored, since their losses cannot be compared under this method.")
        return found

    metrics = pipeline.gate.metrics() + (reported_metrics(today) if today else [])
    specs = {CHAMPION: model_spec(pipeline, earlier), CANDIDATE: model_spec(pipeline, later)}
    wanted = dict.fromkeys(specs, metrics)
    if pipeline.traits.has_relative_scores:
        specs[BASE], wanted[BASE] = starting_model(pipeline, later), []
    eval_set = EvalSet.of("rows", _unseen(mirror, earlier, later), wanted, unseen_by=[earlier.ledger(), later.ledger()])
    if not eval_set.rows:
        logger.warning("The versions are not scored, since each has trained on all the other's held-out rows.")
        return found
    with Evaluator.start(pipeline, specs, [*earlier.attachments, *later.attachments]) as evaluator:
        [stored] = evaluator.score_sets([eval_set])
        means, rows = stored.scored().means(), list(tables.rows(tables.read(stored.rows)))
        found.scored_rows = len(rows)
        found.scores = {metric: (means[CHAMPION][metric], mean) for metric, mean in means[CANDIDATE].items()}
        if pipeline.traits.is_chat:
            rows = rows if needs_generation(metrics) else rows[:_ANSWERED_TEXTS]  # free text is slow to write
            found.answered_rows, found.answers = len(rows), list(_disagreements(pipeline, evaluator, rows))
    return found


def _todays_records(pipeline: Pipeline) -> Records | None:
    try:
        return ingest(pipeline)
    except InputError as error:
        logger.warning("Only held-out rows are shown, since today's data cannot be read: %s", brief(error))
        return None


def _unseen(mirror: Mirror, earlier: VersionFolder, later: VersionFolder) -> Path:
    """The held-out rows that neither version has trained on. Where both have a group, the later one's rows count."""
    old, new = tables.read(earlier.held_out), tables.read(later.held_out)
    table = pa.concat_tables([new, old.filter(~np.isin(tables.keys(old, "group"), tables.keys(new, "group")))])
    ids, groups = tables.keys(table, "id"), tables.keys(table, "group")
    seen = earlier.ledger().saw(ids, groups) | later.ledger().saw(ids, groups)
    return tables.store(mirror.home.tables, RECORDS, tables.select(table, ~seen))


def _disagreements(pipeline: Pipeline, evaluator: Evaluator, rows: list[Row]) -> Iterator[Disagreement]:
    results = evaluator.results({(model, "answers"): rows for model in (CHAMPION, CANDIDATE)})
    for row in rows:
        first, second = (results[model, "answers"][row["id"]] for model in (CHAMPION, CANDIDATE))
        if first and second:
            pair = method(pipeline.method).answer_pair(record_of(row), first, second)
            if as_label(pair.baseline) != as_label(pair.candidate):
                where, answers = place(row["source"], row["line"]), (pair.baseline, pair.candidate)
                yield Disagreement(place=where, prompt=pair.prompt, expected=pair.expected, answers=answers)
