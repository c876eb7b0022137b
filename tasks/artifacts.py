"""What steps show in Prefect's UI. It names rows by file and line and quotes none, since Prefect keeps copies."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import cast
from uuid import UUID

import httpx
from prefect import get_run_logger
from prefect.artifacts import (
    create_link_artifact,
    create_markdown_artifact,
    create_progress_artifact,
    update_progress_artifact,
)
from prefect.runtime import flow_run
from prefect.utilities.urls import url_for

from tunegate.config.schema import Pipeline
from tunegate.data.accounting import Account, UnusableDataError
from tunegate.store.progress import Progress
from tunegate.wording import fenced, printable, redacted, unquoted

_LISTED_ROWS = 1000
_SHOW_EVERY_SECONDS = 15


def flow_run_url(run_id: UUID | None = None) -> str | None:
    """The page of a flow run, by default the current one."""
    url = url_for("flow-run", run_id or flow_run.get_id())
    return url and redacted(url)


def publish_markdown(pipeline: Pipeline, subject: str, markdown: str) -> None:
    create_markdown_artifact(unquoted(markdown), key=artifact_key(pipeline, subject))


def tell(sentence: str) -> None:
    """Write a sentence to the run's log in Prefect, without any quoted row text."""
    get_run_logger().info("%s", printable(unquoted(sentence)))


def publish_link(pipeline: Pipeline, subject: str, url: str, text: str) -> None:
    create_link_artifact(url, text, key=artifact_key(pipeline, subject))
    tell(f"{text}: {url}")


def publish_dropped(pipeline: Pipeline, account: Account) -> None:
    if lines := [str(drop) for drop in account.faults(_LISTED_ROWS)]:
        title = f"The first {_LISTED_ROWS:,} dropped rows" if len(lines) == _LISTED_ROWS else "Dropped rows"
        publish_markdown(pipeline, "dropped", f"# {title}\n\n" + fenced("\n".join(lines)))


@contextmanager
def publishing_refusal(pipeline: Pipeline) -> Iterator[None]:
    """If the block refuses the data, show the dropped rows in Prefect."""
    try:
        yield
    except UnusableDataError as error:
        if error.account:
            publish_dropped(pipeline, error.account)
        raise


class ProgressBar:
    """A bar among the run's artifacts, and a line in its log at the start and at each quarter."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._id = cast(UUID, create_progress_artifact(0, artifact_key(pipeline, "training"), "Loading the model"))
        self._due, self._quarter = 0.0, -1

    def show(self, now: Progress) -> None:
        assert now.step
        assert now.max_steps
        if self._quarter < (quarter := 4 * now.step // now.max_steps) < 4:
            self._quarter = quarter
            tell(str(now))
        if time.monotonic() >= self._due:
            self._update(100 * now.step / now.max_steps, str(now))
            self._due = time.monotonic() + _SHOW_EVERY_SECONDS

    def finish(self, text: str) -> None:
        self._update(100, text)
        tell(f"{text}.")

    def _update(self, percent: float, text: str) -> None:
        with suppress(httpx.HTTPError):  # a bar is not worth a training
            update_progress_artifact(self._id, percent, text)


def artifact_key(pipeline: Pipeline, subject: str) -> str:
    return f"{pipeline.name}-{subject}".lower().replace("_", "-")


def pipeline_tag(name: str) -> str:
    return f"pipeline:{name}"
