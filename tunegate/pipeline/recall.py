"""Decides whether an earlier run has done the work of this one."""

from pydantic import BaseModel

from tunegate.errors import InputError
from tunegate.evaluation.plan import require_comparable
from tunegate.models.base import Base
from tunegate.outcome import Outcome
from tunegate.pipeline.fingerprint import RunPlan
from tunegate.registry.registry import Registry
from tunegate.registry.snapshot import Snapshot
from tunegate.registry.version import Version, VersionFolder

_FINAL = {"declined": " was closed", "promoted": " was promoted", "rolled_back": " was rolled back"}
_UNDER_THE_SAME_GATE = {
    "rejected": " was rejected",
    "superseded": " was superseded",
    "passed": ", which awaits approval",
    "undecided": ", which awaits later rows",
}
"""The statuses of an equal version that skip a run, and how the run's reason ends."""


class PreviousRuns(BaseModel):
    """What earlier runs mean for this run: skip it, judge their candidate again, or train."""

    champion: Version | None
    skip: Outcome | None = None
    candidate: Version | None = None
    """A version that is trained as this run would train it, but not judged by today's gate against today's champion."""


def find_previous_runs(registry: Registry, plan: RunPlan, *, force: bool) -> PreviousRuns:
    with registry.writing() as writer:  # so that the champion and the history are of one moment
        now, champion = writer.now, registry.champion(repair=True)
        if not force:
            _refuse_deleted_champion(now, registry.home.name)
        previous = PreviousRuns(champion=champion) if force else _previous_runs(registry, now, plan, champion)
        if champion and not previous.skip:  # one that cannot be scored stops the run before it trains
            require_scorable(registry, plan.base, registry.folder(champion))
        return previous


def require_scorable(registry: Registry, base: Base, champion: VersionFolder) -> None:
    require_comparable(base, champion)
    registry.spec(champion, base)


def _refuse_deleted_champion(now: Snapshot, name: str) -> None:
    """Refuse to run after the champion was deleted in MLflow, since a candidate would have only the base to beat."""
    targets = now.rollback_targets()
    last = now.history.decisions[-1] if targets else None
    if last and last.action == "withdrawn" and last.version not in now.versions:
        raise InputError(
            f"Version {last.version}, the champion of {name}, was deleted in MLflow.\n"
            f"Restore version {targets[0]} with: tunegate rollback {name} --reason TEXT. Or start afresh with --force."
        )


def _previous_runs(registry: Registry, now: Snapshot, plan: RunPlan, champion: Version | None) -> PreviousRuns:
    def skip(number: int, since: str) -> PreviousRuns:
        reason = f"nothing has changed since version {number}{since}"
        return PreviousRuns(champion=champion, skip=_skipped(registry, now, number, reason))

    if champion and champion.fingerprint == plan.training_fingerprint and not champion.knows_erased_rows:
        return skip(champion.number, ", the champion")
    if decision := now.history.rollback_of(plan.training_fingerprint):  # a person's decision stands
        return skip(decision.version, " was rolled back")
    last = now.versions.get(max(now.versions, default=0))
    if last is None or last.fingerprint != plan.training_fingerprint or last.knows_erased_rows:
        return PreviousRuns(champion=champion)
    status = now.history.statuses.get(last.number)  # a challenger that only lost its alias is judged or trained again
    if status in _FINAL:
        return skip(last.number, _FINAL[status])
    if status in _UNDER_THE_SAME_GATE and _is_judged(now, last, plan):
        return skip(last.number, _UNDER_THE_SAME_GATE[status])
    is_usable = not last.is_removed and not now.continues_rolled_back(last)
    return PreviousRuns(champion=champion, candidate=last if is_usable else None)


def _is_judged(now: Snapshot, version: Version, plan: RunPlan) -> bool:
    """Whether the version's last verdict came from today's gate, against today's champion."""
    if not version.gate_result or version.gate_result.gate != plan.eval_plan.fingerprint:
        return False
    decision = now.decision_of(version.gate_result.run_id, version.number)
    return decision is not None and decision.previous == now.champion


def _skipped(registry: Registry, now: Snapshot, number: int, reason: str) -> Outcome:
    version = now.versions.get(number)
    judged = [decision for decision in now.history.decisions if decision.version == number and decision.mlflow_run_id]
    return Outcome(
        outcome="skipped",
        version=number,
        champion=now.champion,
        path=registry.folder(version, repair=True).path if version and not version.is_removed else None,
        reasons=[reason],
        metrics=(judged[-1].metrics if judged else None) or {},
        training=None,
        undecided=now.undecided,
        mlflow_run_id=(judged[-1].mlflow_run_id if judged else version and version.run_id) or "",
    )
