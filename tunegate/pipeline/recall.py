"""Decides whether an earlier run has done the work of this one."""

from pydantic import BaseModel

from tunegate.config.schema import Pipeline
from tunegate.errors import InputError
from tunegate.evaluation.plan import require_comparable
from tunegate.models.base import Base
from tunegate.outcome import Outcome
from tunegate.pipeline.fingerprint import RunPlan
from tunegate.registry.mirror import Mirror, model_spec
from tunegate.registry.promotion import Promoter
from tunegate.registry.version import Version, VersionFolder


class PreviousRuns(BaseModel):
    """What earlier runs mean for this run: skip it, judge their candidate again, or train."""

    champion: Version | None
    skip: Outcome | None = None
    candidate: Version | None = None
    """A version that is trained as this run would train it, but not judged by today's gate against today's champion."""


def find_previous_runs(mirror: Mirror, plan: RunPlan, *, force: bool) -> PreviousRuns:
    with Promoter.open(mirror) as promoter:
        champion = mirror.champion(repair=True)
        if not force:
            _refuse_deleted_champion(promoter)
        previous = PreviousRuns(champion=champion) if force else _previous_runs(mirror, promoter, plan, champion)
        if champion and not previous.skip:  # one that cannot be scored stops the run before it trains
            require_scorable(mirror.pipeline, plan.base, mirror.folder(champion))
        return previous


def require_scorable(pipeline: Pipeline, base: Base, champion: VersionFolder) -> None:
    require_comparable(base, champion)
    model_spec(pipeline, champion, base)


def _refuse_deleted_champion(promoter: Promoter) -> None:
    """Refuse to run after the champion was deleted in MLflow, since a candidate would have only the base to beat."""
    name, targets = promoter.pipeline.name, promoter.rollback_targets()
    last = promoter.history.decisions[-1] if targets else None
    if last and last.action == "withdrawn" and last.version not in promoter.versions:
        raise InputError(
            f"Version {last.version}, the champion of {name}, was deleted in MLflow.\n"
            f"Restore version {targets[0]} with: tunegate rollback {name} --reason TEXT. Or start afresh with --force."
        )


def _previous_runs(mirror: Mirror, promoter: Promoter, plan: RunPlan, champion: Version | None) -> PreviousRuns:
    def skip(number: int, since: str) -> PreviousRuns:
        reason = f"nothing has changed since version {number}{since}"
        return PreviousRuns(champion=champion, skip=_skipped(mirror, promoter, number, reason))

    if champion and champion.fingerprint == plan.training_fingerprint and not champion.knows_erased_rows:
        return skip(champion.number, ", the champion")
    if decision := promoter.history.rollback_of(plan.training_fingerprint):  # a person's decision stands
        return skip(decision.version, " was rolled back")
    last = promoter.versions.get(max(promoter.versions, default=0))
    if last is None or last.fingerprint != plan.training_fingerprint or last.knows_erased_rows:
        return PreviousRuns(champion=champion)
    if promoter.history.is_closed(last.number):
        return skip(last.number, " was closed")
    is_judged = _is_judged(promoter, last, plan)
    if last.verdict in ("promoted", "rolled_back") or (last.verdict == "rejected" and is_judged):
        return skip(last.number, f" was {last.verdict.replace('_', ' ')}")
    if last.verdict == "passed" and is_judged:
        return skip(last.number, ", which awaits approval")
    if last.verdict == "undecided" and is_judged:
        return skip(last.number, ", which awaits later rows")
    is_usable = not last.is_removed and not promoter.continues_rolled_back(last)
    return PreviousRuns(champion=champion, candidate=last if is_usable else None)


def _is_judged(promoter: Promoter, version: Version, plan: RunPlan) -> bool:
    """Whether the version's last verdict came from today's gate, against today's champion."""
    if not version.gate_result or version.gate_result.gate != plan.eval_plan.fingerprint:
        return False
    decision = promoter.decision_of(version.gate_result.run_id, version.number)
    return decision is not None and decision.previous == promoter.champion


def _skipped(mirror: Mirror, promoter: Promoter, number: int, reason: str) -> Outcome:
    version = promoter.versions.get(number)
    judged = [
        decision for decision in promoter.history.decisions if decision.version == number and decision.mlflow_run_id
    ]
    return Outcome(
        outcome="skipped",
        version=number,
        champion=promoter.champion,
        path=mirror.folder(version, repair=True).path if version and not version.is_removed else None,
        reasons=[reason],
        metrics=(judged[-1].metrics if judged else None) or {},
        training=None,
        undecided=promoter.undecided,
        mlflow_run_id=(judged[-1].mlflow_run_id if judged else version and version.run_id) or "",
    )
