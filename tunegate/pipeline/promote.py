"""Acts on the gate's verdicts and on a canary's, unless the champion has changed since."""

import math
from collections.abc import Iterator

from tunegate.config.gate import Gate
from tunegate.config.schema import Pipeline
from tunegate.gate.canary import CanaryResult
from tunegate.gate.findings import unscored
from tunegate.gate.scores import ACCURACY, BASE, CANDIDATE, CHAMPION, TAKEOVER
from tunegate.gate.statistics import compare
from tunegate.gate.takeover import as_scores
from tunegate.gate.verdict import Verdict
from tunegate.outcome import Outcome, TrainingSummary
from tunegate.pipeline.by_hand import announce
from tunegate.pipeline.fingerprint import RunPlan
from tunegate.pipeline.revisit import Judgement
from tunegate.registry.history import CANARY, GATE, Action, Decision
from tunegate.registry.registry import Registry
from tunegate.registry.version import Gain, GateResult
from tunegate.registry.writer import ConflictError, Writer
from tunegate.wording import unquoted


def action_for(policy: Gate, verdict: Verdict) -> Action:
    if not verdict.passed:
        return "rejected"
    return "passed" if policy.approval == "manual" else "promoted"


def decisive(judgements: list[Judgement]) -> Judgement:
    """The judgement that passes, or else the candidate's, which is the last."""
    return next((each for each in judgements if each.verdict.passed), judgements[-1])


def act_on_verdicts(pipeline: Pipeline, plan: RunPlan, judgements: list[Judgement], run_id: str) -> Outcome | None:
    """Record the verdicts on the undecided versions, and then that on the candidate. A retry goes on where it stopped.

    Returns None if a champion has changed, or a version was closed, since the verdicts were reached.
    """
    registry = Registry.of(pipeline)
    candidate = judgements[-1].version
    chosen = decisive(judgements)
    action = action_for(pipeline.gate, chosen.verdict)
    reasons = chosen.verdict.reasons
    origin = registry.folder(chosen.version).report().origin
    has_lost_origin = chosen.verdict.passed and origin and registry.is_rolled_back(origin)
    with registry.writing() as writer:
        try:
            if writer.now.decision_of(run_id, chosen.version.number):
                registry.champion(repair=True)
            elif writer.now.champion == candidate.number:
                chosen, action = judgements[-1], "promoted"
                reasons = ["it was made the champion while this run was judging it"]
                writer.note_gate_result(candidate, _gate_result(plan, chosen, run_id))
                judgements = []
            elif (
                writer.now.champion != chosen.verdict.baseline
                or has_lost_origin
                or (chosen.version != candidate and chosen.version.number not in writer.now.undecided)
            ):
                return None
            _record(writer, pipeline, plan, judgements, run_id)
        except ConflictError:
            return None
    training = registry.folder(candidate).report().training if candidate.run_id == run_id else None
    return Outcome.model_validate(
        {
            "outcome": "challenger" if action == "passed" else action,
            "version": chosen.version.number,
            "champion": writer.now.champion,
            "path": registry.folder(chosen.version).path,
            "reasons": reasons,
            "metrics": chosen.verdict.metrics,
            "training": training and TrainingSummary(**dict(training)),
            "mlflow_run_id": run_id,
            "trained": training and candidate.number,
            "undecided": writer.now.undecided,
        }
    )


def _record(writer: Writer, pipeline: Pipeline, plan: RunPlan, judgements: list[Judgement], run_id: str) -> None:
    """The history gets an entry for the candidate, and for each other version whose status changes."""
    for judgement in judgements:
        version = judgement.version
        verdict = judgement.verdict
        is_candidate = judgement is judgements[-1]
        if writer.now.decision_of(run_id, version.number) or not (
            is_candidate or version.number in writer.now.undecided
        ):
            continue
        result = _gate_result(plan, judgement, run_id)
        if sampled := judgement.comparison.sampled:
            writer.note_takeover(version.number, proof=sampled[CANDIDATE].proof)
        if verdict.undecided and not is_candidate:
            writer.note_gate_result(version, result)
        else:
            writer.apply_verdict(
                version,
                result,
                action_for(pipeline.gate, verdict),
                undecided=verdict.undecided,
                occasion=pipeline.occasion,
            )
    for number in writer.now.history.beyond(pipeline.gate.wait):
        if number in writer.now.undecided:
            writer.close(number, f"it is still unproven, and gate.wait keeps only {pipeline.gate.wait}", GATE)


def _gate_result(plan: RunPlan, judgement: Judgement, run_id: str) -> GateResult:
    verdict = judgement.verdict
    return GateResult(
        gate=plan.eval_plan.fingerprint,
        reasons=list(map(unquoted, verdict.reasons)),  # the history cannot be edited
        metrics=verdict.metrics,
        run_id=run_id,
        looks=verdict.looks,
        baseline=verdict.baseline,
        gains=dict(_gains(judgement)),
        rows_needed=verdict.rows_needed,
    )


def _gains(judgement: Judgement) -> Iterator[tuple[str, Gain]]:
    """The candidate's gains over its baseline, with bounds at the confidence of the verdict's look."""
    policy, scored = judgement.comparison.policy, judgement.comparison.today.scored()
    looks = judgement.verdict.looks
    baseline = CHAMPION if judgement.verdict.baseline else BASE
    confidence = 1 - looks.level if looks else policy.confidence
    measured = dict.fromkeys((policy.metric, ACCURACY), scored)
    if TAKEOVER in judgement.verdict.metrics[CANDIDATE]:
        measured[TAKEOVER] = as_scores(judgement.comparison.sampled)
    for metric, own in measured.items():
        if (metric, baseline) not in own.row_scores:
            continue
        if not unscored(metric, scores := own.scores(metric, CANDIDATE, baseline), own.title):
            found = compare(scores, baseline, confidence, always_pad=not looks)
            low, high = (
                each if confidence and math.isfinite(each) else None for each in (found.at_least, found.at_most)
            )
            yield scores.metric, Gain(value=found.value, low=low, high=high, rows=found.rows)


def settle_canary(pipeline: Pipeline, champion: int, canary: int, result: CanaryResult) -> Decision | None:
    """Act on the canary's test: close the version, promote it, or have it await approval.

    Returns None if the champion has changed, or the canary was decided on, since the scores were read.
    """
    registry = Registry.of(pipeline)
    reason = result.reason(champion)
    origin = registry.folder(registry.version(canary), repair=True).report().origin
    has_lost_origin = origin and registry.is_rolled_back(origin)
    with registry.writing() as writer:
        if writer.now.champion != champion or canary not in writer.now.undecided:
            return None
        if result.verdict == "worse":
            decision = writer.close(canary, reason, CANARY)
        elif has_lost_origin:
            decision = writer.close(canary, f"it continues the weights of {origin}, which was rolled back", CANARY)
        elif pipeline.gate.approval == "manual":
            decision = writer.await_approval(canary, reason, CANARY)
        else:
            decision = writer.promote(canary, reason, CANARY)
    announce(pipeline, decision)
    return decision
