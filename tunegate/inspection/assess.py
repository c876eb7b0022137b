"""Scores a version without training, and without any effect on the registry."""

import math
from collections.abc import Iterator
from itertools import product

from pydantic import BaseModel, Field

from tunegate.config.gate import Gate
from tunegate.config.metrics import LIKELIHOODS
from tunegate.config.schema import Pipeline
from tunegate.data.columns.layouts import Precedent
from tunegate.data.ingest import Records, ingest_check_data
from tunegate.data.sheet_plan import ColumnError
from tunegate.errors import InputError
from tunegate.evaluation.comparison import check_sets
from tunegate.evaluation.eval_set import EvalSet
from tunegate.evaluation.evaluator import Evaluator
from tunegate.evaluation.plan import read_check_data, require_measurable, title_of
from tunegate.gate.checks import apply_check
from tunegate.gate.improvement import Evidence
from tunegate.gate.scores import ACCURACY, BASE, CANDIDATE, CHAMPION, CHOSEN_LOSS
from tunegate.gate.statistics import measure
from tunegate.inspection.against import THE_FALLBACK, Against, Rival, compare_with_rival, passed_on_rows, with_rival
from tunegate.pipeline.prepare import on_its_device, prepare, todays_records
from tunegate.registry.registry import Registry
from tunegate.store import tables


class CheckResult(BaseModel):
    name: str
    passed: bool
    reason: str


class Assessment(BaseModel):
    version: int
    champion: int | None
    origin: str | None
    """The version of another pipeline that training started from, which stands in for the base."""
    data: str
    rows: int
    left_out: int
    """Rows that a model was trained on, or cannot read."""
    metrics: dict[str, dict[str, float | None]]
    """The scores of the version as `candidate`, of its `base`, and of the `champion` if that is another version."""
    bounds: dict[str, dict[str, tuple[float | None, float | None]]]
    """The interval of each score. A bound is None where there are too few rows."""
    confidence: float
    checks: list[CheckResult]
    """The findings of `gate.checks`. A check that has no data of its own is held against these rows."""
    against: Against | None = Field(None, exclude_if=lambda against: against is None)
    """With `--against`, whose scores are in `metrics` under that name."""


def assess(
    pipeline: Pipeline, number: int | None, source: str | None, metrics: list[str], against: str | None = None
) -> Assessment:
    """Score a version on `source`, or else on today's held-out rows. `against` is a column, or the fallback."""
    if against and not (pipeline.traits.is_chat and source):
        raise InputError("--against compares answers on people's labels, so it needs a chat pipeline and --data FILE.")
    registry = Registry.of(pipeline)
    version = registry.find(number)
    champion = registry.current_champion()
    folders = {CANDIDATE: registry.folder(version)}
    own = folders[CANDIDATE].report()
    if own.method != pipeline.method and not (own.is_chat and pipeline.traits.is_chat):
        raise InputError(f"Version {version.number} was made by the method {own.method}, so set that to score it.")
    if (
        champion
        and champion.number != version.number
        and registry.folder(champion).report().base.scale == own.base.scale
    ):
        folders[CHAMPION] = registry.folder(champion)
    ledgers = [folder.ledger() for folder in folders.values()]
    if source:
        columns = [against] if against and against != THE_FALLBACK else []
        records = _read_with_slices(pipeline, source, folders[CANDIDATE].precedent(pipeline.method), columns)
        title = title_of([sheet.name for sheet in records.sheets])
        rows = records.table
        training_data = todays_records(pipeline, "Near-duplicates of training rows are found only by their wording")
    else:
        prepared = prepare(pipeline, folders.get(CHAMPION, folders[CANDIDATE]), longest_fitting=on_its_device(pipeline))
        records, title, rows = prepared.examples.records, "held-out rows", prepared.splits.validation
        training_data = records
    metrics = list(dict.fromkeys([*pipeline.gate.metrics(), *metrics]))
    if pipeline.traits.pairs and not records.are_pairs:
        metrics = [CHOSEN_LOSS, *(metric for metric in metrics if metric not in LIKELIHOODS)]
    judged = folders[CANDIDATE].answers()
    decisive = judged.value_metric or judged.gate_metric or (ACCURACY if judged.is_structured else "token_f1")
    require_measurable(pipeline, metrics, records)

    specs = {name: registry.spec(folder) for name, folder in folders.items()}
    specs[BASE] = registry.starting_spec(folders[CANDIDATE])
    judged_on = version.gate_result.metrics[CANDIDATE] if version.gate_result else {}
    wanted = dict.fromkeys(
        folders, metrics + [each for each in list(records.answers.reported_metrics) if each in judged_on]
    )
    if against:
        wanted = {model: list(dict.fromkeys([*own, decisive])) for model, own in wanted.items()}
    wanted[BASE] = metrics
    if source:
        eval_set = EvalSet.of_other_data(
            title, records, wanted, unseen_by=ledgers, pipeline=pipeline, training_data=training_data
        )
    else:
        eval_set = EvalSet.of(title, rows, wanted, unseen_by=ledgers, sliced_from=records)
    if not eval_set.rows:
        raise InputError(f"Nearly all the {title} were trained on, so a score on them would mislead. Give other rows.")
    offered = len(eval_set.rows)
    if rival := against and Rival.of(pipeline, against, eval_set, version, folders[CANDIDATE]):
        eval_set.rows = [row for row in eval_set.rows if row["id"] in rival.answers]
    check_data = read_check_data(pipeline)
    own_sets = check_sets(pipeline, check_data, list(specs), ledgers, training_data)
    attachments = [path for each in (records, *check_data.values()) for path in each.attachments]
    with Evaluator.start(pipeline, specs, attachments) as evaluator:
        stored, *of_checks = evaluator.score_sets([eval_set, *own_sets.values()])
        passed_on = passed_on_rows(evaluator, stored, version, folders[CANDIDATE]) if rival else None
    scored = with_rival(pipeline, stored, rival) if rival else stored.scored()
    if not len(scored.groups):
        raise InputError(f"The model can read none of the {title}: they are too long, or hold control tokens.")

    evidence = Evidence(
        today=scored,
        champion=champion.number if champion and CHAMPION in folders else None,
        check_sets={place: each.scored() for place, each in zip(own_sets, of_checks, strict=True)},
        base_name=own.base_name,
    )
    means = scored.means()
    confidence = pipeline.gate.confidence or 0.95

    def bounds(metric: str, model: str) -> tuple[float | None, float | None]:
        found = measure(scored.scores(metric, model), (1 + confidence) / 2, model)
        low, high = (bound if math.isfinite(bound) else None for bound in (found.at_least, found.at_most))
        return low, high

    return Assessment(
        version=version.number,
        champion=champion.number if champion else None,
        origin=str(own.origin) if own.origin else None,
        data=title,
        rows=len(scored.groups),
        left_out=len(tables.read(rows)) - len(scored.groups),
        metrics=means,
        bounds={
            m: {name: bounds(name, m) for name, mean in own.items() if mean is not None} for m, own in means.items()
        },
        confidence=confidence,
        checks=list(_checked(pipeline.gate, evidence)),
        against=compare_with_rival(scored, decisive, rival, passed_on, confidence, offered - len(eval_set.rows))
        if rival
        else None,
    )


def _read_with_slices(pipeline: Pipeline, source: str, precedent: Precedent, needed: list[str]) -> Records:
    """The file's rows as the version read its own, with the `needed` columns, and any that checks slice by."""
    as_trained = pipeline.model_copy(update={"data": pipeline.data.model_copy(update={"columns": precedent.columns})})
    for settings, slice_by in product([as_trained, pipeline], [pipeline.gate.slice_by(), []]):
        try:
            return ingest_check_data(settings, [source], None, list(dict.fromkeys(slice_by + needed)), precedent)
        except ColumnError as error:
            problem = error
    raise ColumnError(str(problem).replace("the check's `by`", "--against")) if needed else problem


def _checked(policy: Gate, evidence: Evidence) -> Iterator[CheckResult]:
    """Apply each of `gate.checks`. A check that cannot be measured on these rows fails."""
    for place, check in enumerate(policy.checks):
        scored = evidence.check_sets.get(place, evidence.today)
        if (check.metric, CANDIDATE) not in scored.row_scores:
            yield CheckResult(name=check.metric, passed=False, reason=f"it cannot be measured on the {scored.title}")
        elif check.by and check.by not in scored.slice_values:
            yield CheckResult(name=check.metric, passed=False, reason=f"the {scored.title} have no column {check.by}")
        else:
            for finding in apply_check(check, scored, evidence.baselines(), policy.confidence):
                yield CheckResult(name=finding.name, passed=finding.passed, reason=finding.reason)
