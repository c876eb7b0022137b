"""What steps show in Prefect's UI."""

from collections.abc import Iterator
from contextlib import contextmanager

from prefect.artifacts import create_markdown_artifact

from tunegate.config.schema import Pipeline
from tunegate.data.accounting import Account, UnusableDataError
from tunegate.wording import fenced

_LISTED_ROWS = 1000


def publish(pipeline: Pipeline, subject: str, markdown: str) -> None:
    create_markdown_artifact(markdown, key=f"{pipeline.name}-{subject}".lower().replace("_", "-"))


def publish_dropped(pipeline: Pipeline, account: Account) -> None:
    if lines := [str(drop) for drop in account.faults(_LISTED_ROWS)]:
        title = f"The first {_LISTED_ROWS:,} dropped rows" if len(lines) == _LISTED_ROWS else "Dropped rows"
        publish(pipeline, "dropped", f"# {title}\n\n" + fenced("\n".join(lines)))


@contextmanager
def publishing_refusal(pipeline: Pipeline) -> Iterator[None]:
    """Data that is refused is the data whose faults someone has to see."""
    try:
        yield
    except UnusableDataError as error:
        if error.account:
            publish_dropped(pipeline, error.account)
        raise
