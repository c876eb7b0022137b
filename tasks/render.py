from tunegate.config.schema import Pipeline
from tunegate.data import render as data
from tunegate.data.ingest import Records
from tunegate.identity import Identity
from tunegate.methods import method
from tunegate.tasks.artifacts import publish_dropped, publishing_refusal
from tunegate.tasks.step import step


@step
def render(pipeline: Pipeline, records: Records, identity: Identity) -> data.Examples:
    """Turn records into examples, as with the model's chat template."""
    with publishing_refusal(pipeline):
        examples = data.render(pipeline, records, identity.rendering, method(pipeline.method).renderer)
    publish_dropped(pipeline, examples.account)
    return examples
