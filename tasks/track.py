"""Opens and closes the MLflow run."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from prefect.runtime import flow_run

from tunegate.config.schema import Pipeline
from tunegate.data.render import Examples
from tunegate.data.split import Splits
from tunegate.data.summary import as_markdown
from tunegate.errors import brief, explained
from tunegate.libraries import library_versions
from tunegate.pipeline.fingerprint import RunPlan
from tunegate.pipeline.prepare import summarise_data
from tunegate.registry.registry import Registry
from tunegate.registry.run import Owner, Run
from tunegate.store.home import Home
from tunegate.store.process import Process
from tunegate.tasks.artifacts import flow_run_url, publish_link, publish_markdown
from tunegate.tasks.step import step

logger = logging.getLogger(__name__)


@step
def open_run(pipeline: Pipeline, plan: RunPlan) -> str:
    """Record the settings and the libraries in a new MLflow run."""
    Registry.of(pipeline).require_writable(with_challenger=pipeline.gate.approval == "manual")
    owner = Owner(flow_run_id=str(flow_run.get_id()), process=Process.this())
    run = Run.open(Home.of(pipeline), owner, name=str(flow_run.get_name()), flow_run_url=flow_run_url())
    run.describe("Not judged yet.")
    if url := run.url():
        publish_link(pipeline, "mlflow", url, "The run in MLflow")
    run.log_params(pipeline.settings() | {"model.resolved_revision": plan.base.revision})
    run.log_params({"library": library_versions()})
    run.log_tags({"fingerprint": plan.training_fingerprint, "data_fingerprint": plan.data_fingerprint})
    if plan.origin:
        run.log_tags({"origin": plan.origin.uri})
    return run.id


@step
def describe_data(pipeline: Pipeline, plan: RunPlan, examples: Examples, splits: Splits, run_id: str) -> None:
    """Show in MLflow what `tunegate check` shows, and in Prefect the same without the text of rows."""
    home = Home.of(pipeline)
    summary = summarise_data(pipeline, plan.rendering, examples, splits, show=3)
    run = Run(home, run_id)
    run.log_dataset(pipeline.name, plan.data_fingerprint, [source.name for source in summary.sources])
    run.log_metrics({f"rows/{name}": count for name, count in (summary.split | summary.rows.dropped).items()})
    run.log_text("data.md", as_markdown(summary))
    run.log_text("dropped.jsonl", "".join(examples.account.listing()))
    publish_markdown(pipeline, "data", as_markdown(summary.without_rows()))
    if summary.faults:
        dropped = f"{summary.rows.read - summary.rows.kept:,} of {summary.rows.read:,}"
        logger.warning("Dropped %s rows, such as %s. See %s", dropped, summary.faults[0], home.dropped)
    for note in summary.notes:
        logger.warning("%s", note)


@contextmanager
def tracked(pipeline: Pipeline, plan: RunPlan) -> Iterator[str]:
    """The id of an MLflow run that is marked as failed if the block fails."""
    run = Run(Home.of(pipeline), open_run(pipeline, plan))
    try:
        yield run.id
    except BaseException as error:
        try:
            was_killed = not isinstance(error, Exception)
            run.fail("It was cancelled or interrupted." if was_killed else explained(error), was_killed=was_killed)
        except Exception as second:  # it must not hide the first
            logger.warning("The MLflow run could not be marked as failed: %s", brief(second))
        raise
