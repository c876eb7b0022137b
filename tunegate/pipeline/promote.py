"""Acts on the gate's verdicts, unless the champion has changed since."""

import math
from collections.abc import Iterator

from tunegate.config.gate import Gate
from tunegate.config.schema import Pipeline
from tunegate.gate.findings import unscored
from tunegate.gate.scores import ACCURACY, BASE, CANDIDATE, CHAMPION
from tunegate.gate.statistics import compare
from tunegate.gate.verdict import Verdict
from tunegate.outcome import Outcome, TrainingSummary
from tunegate.pipeline.fingerprint import RunPlan
from tunegate.pipeline.revisit import Judgement
from tunegate.registry.history import GATE, Action
from tunegate.registry.mirror import Mirror
from tunegate.registry.promotion import ConflictError, Promoter, is_rolled_back
from tunegate.registry.version import Gain, GateResult
from tunegate.wording import unquoted


def action_for(pipeline: Pipeline, verdict: Verdict) -> Action:
    return "rejected" if not verdict.passed else "passed" if pipeline.gate.approval == "manual" else "promoted"


def decisive(judgements: list[Judgement]) -> Judgement:
    """The judgement that passes, or else the candidate's, which is the last."""
    return next((each for each in judgements if each.verdict.passed), judgements[-1])


def act_on_verdicts(pipeline: Pipeline, plan: RunPlan, judgements: list[Judgement], run_id: str) -> Outcome | None:
    """Record the verdicts on the undecided versions, and then that on the candidate. A retry goes on where it stopped.

    Returns None if a champion has changed, or a version was closed, since the verdicts were reached.
    """
    mirror, candidate, chosen = Mirror(pipeline), judgements[-1].version, decisive(judgements)
    action, reasons = action_for(pipeline, chosen.verdict), chosen.verdict.reasons
    origin = mirror.folder(chosen.version).report().origin
    has_lost_origin = chosen.verdict.passed and origin and is_rolled_back(pipeline, origin)
    with Promoter.open(mirror) as promoter:
        try:
            if promoter.decision_of(run_id, chosen.version.number):
                mirror.champion(repair=True)
            elif promoter.champion == candidate.number:
                chosen, action = judgements[-1], "promoted"
                reasons = ["it was made the champion while this run was judging it"]
                mirror.registry.note_gate_result(candidate, _gate_result(pipeline, plan, chosen, run_id))
                judgements = []
            elif (
                promoter.champion != chosen.verdict.baseline
                or has_lost_origin
                or (chosen.version != candidate and chosen.version.number not in promoter.undecided)
            ):
                return None
            _record(promoter, mirror, plan, judgements, run_id)
        except ConflictError:
            return None
    training = mirror.folder(candidate).report().training if candidate.run_id == run_id else None
    return Outcome.model_validate(
        {
            "outcome": "challenger" if action == "passed" else action,
            "version": chosen.version.number,
            "champion": promoter.champion,
            "path": mirror.folder(chosen.version).path,
            "reasons": reasons,
            "metrics": chosen.verdict.metrics,
            "training": training and TrainingSummary(**dict(training)),
            "mlflow_run_id": run_id,
            "trained": training and candidate.number,
            "undecided": promoter.undecided,
        }
    )


def _record(promoter: Promoter, mirror: Mirror, plan: RunPlan, judgements: list[Judgement], run_id: str) -> None:
    """The history gets an entry for the candidate, and for each other version whose status changes."""
    pipeline = promoter.pipeline
    for judgement in judgements:
        version, verdict, is_candidate = judgement.version, judgement.verdict, judgement is judgements[-1]
        if promoter.decision_of(run_id, version.number) or not (is_candidate or version.number in promoter.undecided):
            continue
        result = _gate_result(pipeline, plan, judgement, run_id)
        if verdict.undecided and not is_candidate:
            mirror.registry.note_gate_result(version, result)
        else:
            promoter.apply_verdict(version, result, action_for(pipeline, verdict), undecided=verdict.undecided)
    for number in promoter.history.beyond(pipeline.gate.wait):
        if number in promoter.undecided:
            promoter.close(number, f"it is still unproven, and gate.wait keeps only {pipeline.gate.wait}", GATE)


def _gate_result(pipeline: Pipeline, plan: RunPlan, judgement: Judgement, run_id: str) -> GateResult:
    verdict = judgement.verdict
    return GateResult(
        gate=plan.eval_plan.fingerprint,
        reasons=list(map(unquoted, verdict.reasons)),  # the history cannot be edited
        metrics=verdict.metrics,
        run_id=run_id,
        looks=verdict.looks,
        baseline=verdict.baseline,
        gains=dict(_gains(pipeline.gate, judgement)),
        rows_needed=verdict.rows_needed,
    )


def _gains(policy: Gate, judgement: Judgement) -> Iterator[tuple[str, Gain]]:
    """The candidate's gains over its baseline, with bounds at the confidence of the verdict's look."""
    scored, looks = judgement.comparison.today.scored(), judgement.verdict.looks
    baseline = CHAMPION if judgement.verdict.baseline else BASE
    confidence = 1 - looks.level if looks else policy.confidence
    for metric in dict.fromkeys(each for each in (policy.metric, ACCURACY) if (each, baseline) in scored.row_scores):
        scores = scored.scores(metric, CANDIDATE, baseline)
        if not unscored(metric, scores, scored.title):
            found = compare(scores, baseline, confidence, always_pad=not looks)
            low, high = (
                each if confidence and math.isfinite(each) else None for each in (found.at_least, found.at_most)
            )
            yield scores.metric, Gain(value=found.value, low=low, high=high, rows=found.rows)
