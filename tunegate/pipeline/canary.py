"""Acts on the verdict about a canary, through the same history as any other decision."""

from tunegate import notify
from tunegate.config.schema import Pipeline
from tunegate.gate.canary import CanaryResult
from tunegate.registry.history import CANARY, Decision
from tunegate.registry.mirror import Mirror
from tunegate.registry.promotion import Promoter, is_rolled_back


def settle_canary(pipeline: Pipeline, champion: int, canary: int, result: CanaryResult) -> Decision | None:
    """Returns None if the champion has changed, or the canary was decided on, since the scores were read."""
    mirror, reason = Mirror(pipeline), result.reason(champion)
    origin = mirror.folder(mirror.registry.version(canary), repair=True).report().origin
    has_lost_origin = origin and is_rolled_back(pipeline, origin)
    with Promoter.open(mirror) as promoter:
        if promoter.champion != champion or canary not in promoter.undecided:
            return None
        if result.verdict == "worse":
            decision = promoter.close(canary, reason, CANARY)
        elif has_lost_origin:
            decision = promoter.close(canary, f"it continues the weights of {origin}, which was rolled back", CANARY)
        elif pipeline.gate.approval == "manual":
            decision = promoter.await_approval(canary, reason, CANARY)
        else:
            decision = promoter.promote(canary, reason, CANARY)
    notify.send(pipeline.notify, pipeline.name, decision.news, decision.sentence())
    return decision
