"""What a run comes to: skipped because of an earlier one, or decided by the gate."""

from pydantic import BaseModel

from tunegate.champion.history import Action
from tunegate.champion.mirror import Mirror
from tunegate.champion.succession import Succession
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
        champion, versions = mirror.champion(repair=True), succession.versions
        equals = [] if force else [version for version in versions.values() if version.fingerprint == identity.training]

        def skip(version: Version, since: str) -> Precedent:
            reason = f"nothing has changed since version {version.number}{since}"
            return Precedent(champion=champion, skip=_skipped(mirror, version, champion, reason))

        if champion in equals:
            return skip(champion, ", the champion")
        if not equals:
            return Precedent(champion=champion)
        last = equals[-1]
        if last.verdict == "rolled_back":  # a person's decision stands, whatever has happened since
            return skip(last, " was rolled back")
        if last.number != max(versions) or last.is_removed:
            return Precedent(champion=champion)
        same_gate = last.decision and last.decision.gate == identity.syllabus.fingerprint
        if last.verdict == "promoted" or (last.verdict == "rejected" and same_gate):
            return skip(last, f" was {last.verdict}")
        if last.verdict == "passed" and same_gate:
            return skip(last, ", which awaits approval")
        return Precedent(champion=champion, candidate=last)


def conclude(
    pipeline: Pipeline, identity: Identity, candidate: Version, verdict: Verdict, run_id: str
) -> Outcome | None:
    """None if the champion has changed since the candidate was judged, so that the verdict no longer holds."""
    mirror = Mirror(pipeline)
    decision = Decision(
        gate=identity.syllabus.fingerprint, reasons=verdict.reasons, metrics=verdict.metrics, run_id=run_id
    )
    action: Action = (
        "rejected" if not verdict.passed else "passed" if pipeline.gate.approval == "manual" else "promoted"
    )
    reasons = verdict.reasons
    with Succession.open(mirror) as succession:
        if succession.event_of(run_id):
            mirror.champion(repair=True)
        elif succession.champion == candidate.number:
            action, reasons = "promoted", ["a person promoted it while it was being judged"]
            mirror.registry.note_decision(candidate, decision)
        elif succession.champion != verdict.rival:
            return None
        else:
            succession.enact(candidate, decision, action)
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


def _skipped(mirror: Mirror, version: Version, champion: Version | None, reason: str) -> Outcome:
    decision = version.decision
    return Outcome(
        outcome="skipped",
        version=version.number,
        champion=champion.number if champion else None,
        path=None if version.is_removed else mirror.folder(version, repair=True).path,
        reasons=[reason],
        metrics=decision.metrics if decision else {},
        training=None,
        mlflow_run_id=decision.run_id if decision else version.run_id,
    )
