"""Acts on a verdict, and remembers earlier ones."""

from pydantic import BaseModel

from tunegate.champion.mirror import Mirror
from tunegate.champion.version import Decision, Version
from tunegate.errors import TunegateError
from tunegate.gate.verdict import Verdict
from tunegate.identity import Identity
from tunegate.outcome import Outcome, TrainingSummary


class Precedent(BaseModel):
    """What earlier runs mean for this one."""

    skip: Outcome | None = None
    candidate: Version | None = None
    """Already trained as this run would train it, but not judged by today's gate."""


def find_precedent(mirror: Mirror, identity: Identity) -> Precedent:
    champion, latest = mirror.champion(repair=True), mirror.registry.latest()
    if champion and champion.verdict == "promoting":  # its run died right after moving the alias
        mirror.registry.mark(champion, "promoted")
    if champion and champion.fingerprint == identity.training:
        return _skip(mirror, champion, champion, f"nothing has changed since version {champion.number}, the champion")
    if latest is None or latest.fingerprint != identity.training:
        return Precedent()
    if latest.verdict in ("promoted", "rejected") and latest.decision and latest.decision.gate == identity.gate:
        reason = f"nothing has changed since version {latest.number} was {latest.verdict}"
        return _skip(mirror, latest, champion, reason)
    return Precedent(candidate=latest)


def enact(mirror: Mirror, candidate: Version, verdict: Verdict, *, gate: str, run_id: str) -> Outcome:
    """The alias moves between two marks, so a crash anywhere leaves a state that the next run completes."""
    registry = mirror.registry
    decision = Decision(gate=gate, reasons=verdict.reasons, metrics=verdict.metrics, run_id=run_id)
    folder = mirror.folder(candidate)
    reigning = registry.champion()
    if (reigning.number if reigning else None) not in (verdict.rival, candidate.number):
        raise TunegateError(
            f"The champion changed while version {candidate.number} was being judged.\n"
            "Run again to judge it against the new one. It will not be trained again."
        )
    registry.mark(candidate, "promoting" if verdict.passed else "pending", decision)
    if verdict.passed:
        registry.crown(candidate)
    champion = mirror.champion(repair=True)
    outcome = Outcome(
        outcome="promoted" if verdict.passed else "rejected",
        version=candidate.number,
        champion=champion.number if champion else None,
        path=folder.path,
        reasons=verdict.reasons,
        metrics=verdict.metrics,
        training=TrainingSummary(**dict(folder.report().training)) if candidate.run_id == run_id else None,
        mlflow_run_id=run_id,
    )
    registry.describe(candidate, outcome.sentence())
    registry.mark(candidate, "promoted" if verdict.passed else "rejected")
    return outcome


def _skip(mirror: Mirror, version: Version, champion: Version | None, reason: str) -> Precedent:
    decision = version.decision
    outcome = Outcome(
        outcome="skipped",
        version=version.number,
        champion=champion.number if champion else None,
        path=mirror.folder(version, repair=True).path,
        reasons=[reason],
        metrics=decision.metrics if decision else {},
        training=None,
        mlflow_run_id=decision.run_id if decision else version.run_id,
    )
    return Precedent(skip=outcome)
