from tunegate.config.schema import Pipeline
from tunegate.data import ingest as data
from tunegate.tasks.artifacts import publishing_refusal
from tunegate.tasks.step import step


@step
def ingest(pipeline: Pipeline) -> data.Records:
    """Read the sources into distinct records, and have the teacher answer those that lack an answer."""
    with publishing_refusal(pipeline):
        return data.ingest(pipeline, unanswered="ask")
