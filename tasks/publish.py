from tunegate.config.schema import Pipeline
from tunegate.export.preflight import require_publishable
from tunegate.export.publish import publish_champion
from tunegate.pipeline.fingerprint import RunPlan
from tunegate.tasks.artifacts import tell
from tunegate.tasks.step import step


@step
def preflight(pipeline: Pipeline, plan: RunPlan) -> None:
    """Refuse, before any training, a model that could not be published afterwards."""
    require_publishable(pipeline, plan.rendering)


@step
def publish(pipeline: Pipeline) -> list[str]:
    """Bring the exports and the Hub up to date with the champion."""
    if places := publish_champion(pipeline):
        tell(f"Published the champion to {', '.join(places)}")
    return places
