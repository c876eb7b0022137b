from tunegate.config.schema import Pipeline
from tunegate.data import ingest as data
from tunegate.tasks.artifacts import publishing_refusal, tell
from tunegate.tasks.step import step
from tunegate.wording import counted


@step
def ingest(pipeline: Pipeline) -> data.Records:
    """Read the sources into distinct records, and have the teacher answer those that lack an answer."""
    with publishing_refusal(pipeline):
        records = data.ingest(pipeline, unanswered="ask")
    rows, sources = records.account.rows, counted(len(records.sheets), "source")
    tell(f"Read {counted(rows.read, 'row')} from {sources}, and kept {rows.kept:,}.")
    return records
