"""What a run comes to: skipped because of an earlier one, or decided by the gate."""

from pydantic import BaseModel

from tunegate.champion import chain
from tunegate.champion.bases import as_served
from tunegate.champion.heritage import insist_on_comparable
from tunegate.champion.history import Action
from tunegate.champion.mirror import Mirror
from tunegate.champion.succession import OvertakenError, Succession
from tunegate.champion.version import Decision, Version
from tunegate.config.schema import Pipeline
from tunegate.gate.verdict import Verdict
from tunegate.identity import Identity
from tunegate.outcome import Outcome, TrainingSummary


class Precedent(BaseModel):
    """What earlier runs mean for this one."""

    champion: Version | None
    skip: Outcome | None = None
    candidate: Version | None = None
    """Already trained as this run would train it, but not judged by today's gate."""


def find_precedent(mirror: Mirror, identity: Identity, *, force: bool) -> Precedent:
    with Succession.open(mirror) as succession:
        champion = mirror.champion(repair=True)
        precedent = Precedent(champion=champion) if force else _precedent(mirror, succession, identity, champion)
        if champion and not precedent.skip:  # one that cannot be scored stops the run before it trains
            insist_on_comparable(identity.base, mirror.folder(champion))
            as_served(mirror.pipeline, mirror.folder(champion), identity.base)
        return precedent


def _precedent(mirror: Mirror, succession: Succession, identity: Identity, champion: Version | None) -> Precedent:
    def skip(number: int, since: str) -> Precedent:
        reason = f"nothing has changed since version {number}{since}"
        return Precedent(champion=champion, skip=_skipped(mirror, succession, number, reason))

    if champion and champion.fingerprint == identity.training:
        return skip(champion.number, ", the champion")
    if event := succession.history.deposed_with(identity.training):  # a person's decision stands
        return skip(event.version, " was rolled back")
    last = succession.versions.get(max(succession.versions, default=0))
    if last is None or last.fingerprint != identity.training:
        return Precedent(champion=champion)
    same_gate = last.decision and last.decision.gate == identity.syllabus.fingerprint
    if last.verdict == "promoted" or (last.verdict == "rejected" and same_gate):
        return skip(last.number, f" was {last.verdict}")
    if last.verdict == "passed" and same_gate:
        return skip(last.number, ", which awaits approval")
    is_usable = not last.is_removed and not succession.continues_deposed(last)
    return Precedent(champion=champion, candidate=last if is_usable else None)


def conclude(
    pipeline: Pipeline, identity: Identity, candidate: Version, verdict: Verdict, run_id: str
) -> Outcome | None:
    """None if a champion has changed since the candidate was judged, so that the verdict no longer holds."""
    mirror = Mirror(pipeline)
    decision = Decision(
        gate=identity.syllabus.fingerprint, reasons=verdict.reasons, metrics=verdict.metrics, run_id=run_id
    )
    action: Action = (
        "rejected" if not verdict.passed else "passed" if pipeline.gate.approval == "manual" else "promoted"
    )
    reasons = verdict.reasons
    has_lost_origin = verdict.passed and identity.origin and chain.is_deposed(pipeline, identity.origin)
    with Succession.open(mirror) as succession:
        if succession.event_of(run_id):
            mirror.champion(repair=True)
        elif succession.champion == candidate.number:
            action, reasons = "promoted", ["it was made the champion while this run was judging it"]
            mirror.registry.note_decision(candidate, decision)
        elif succession.champion != verdict.rival or has_lost_origin:
            return None
        else:
            try:
                succession.enact(candidate, decision, action)
            except OvertakenError:
                return None
    folder = mirror.folder(candidate)
    return Outcome.model_validate(
        {
            "outcome": "challenger" if action == "passed" else action,
            "version": candidate.number,
            "champion": succession.champion,
            "path": folder.path,
            "reasons": reasons,
            "metrics": verdict.metrics,
            "training": TrainingSummary(**dict(folder.report().training)) if candidate.run_id == run_id else None,
            "mlflow_run_id": run_id,
        }
    )


def _skipped(mirror: Mirror, succession: Succession, number: int, reason: str) -> Outcome:
    version = succession.versions.get(number)
    judged = [event for event in succession.history.events if event.version == number and event.mlflow_run_id]
    return Outcome(
        outcome="skipped",
        version=number,
        champion=succession.champion,
        path=mirror.folder(version, repair=True).path if version and not version.is_removed else None,
        reasons=[reason],
        metrics=(judged[-1].metrics if judged else None) or {},
        training=None,
        mlflow_run_id=(judged[-1].mlflow_run_id if judged else version and version.run_id) or "",
    )
