from tunegate.config.schema import Pipeline
from tunegate.data.ingest import Records
from tunegate.pipeline.erase import mark_descendants
from tunegate.pipeline.fingerprint import RunPlan
from tunegate.registry.mirror import Mirror
from tunegate.tasks.step import step


@step
def fingerprint(pipeline: Pipeline, records: Records) -> RunPlan:
    """Pin the base model, read what the gate will need, and digest everything that shapes the result."""
    if pipeline.upstream:
        mark_descendants(Mirror(pipeline))
    return RunPlan.of(pipeline, records)
