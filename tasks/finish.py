"""The steps that follow a verdict: telling people, publishing the champion and cleaning up."""

import logging

from tunegate import notify
from tunegate.config.schema import Pipeline
from tunegate.data.sources.traffic import TrafficSummary
from tunegate.errors import brief
from tunegate.export.preflight import require_publishable
from tunegate.export.publish import publish_champion
from tunegate.outcome import Outcome
from tunegate.pipeline.cleanup import clean_up
from tunegate.pipeline.fingerprint import RunPlan
from tunegate.pipeline.promote import decisive
from tunegate.pipeline.revisit import Judgement
from tunegate.registry.registry import Registry
from tunegate.registry.run import Run
from tunegate.report.changed_answers import CHANGED_ANSWERS, ChangedAnswers
from tunegate.report.content import ReportContent
from tunegate.report.html import as_html
from tunegate.report.markdown import as_markdown
from tunegate.store.files import atomic, remove
from tunegate.store.home import Home
from tunegate.store.process import Addresses
from tunegate.store.traffic import expire_requests
from tunegate.tasks.artifacts import flow_run_url, publish_link, publish_markdown, tell
from tunegate.tasks.step import step
from tunegate.wording import capitalised

logger = logging.getLogger(__name__)


@step
def announce(pipeline: Pipeline, outcome: Outcome) -> None:
    """Send the verdict to those who have asked for it."""
    if outcome.outcome != "skipped":
        text = " ".join([outcome.sentence(), *(f"{capitalised(reason)}." for reason in outcome.reasons[1:])])
        notify.send(pipeline.notify, pipeline.name, outcome.outcome, text, flow_run_url())


@step
def report(pipeline: Pipeline, plan: RunPlan, judgements: list[Judgement], outcome: Outcome) -> None:
    """Show the verdict and its evidence in MLflow and in Prefect, and close the MLflow run."""
    home = Home.of(pipeline)
    run = Run(home, outcome.mlflow_run_id)
    remove(home.report)  # or an earlier run's would pass for this one's
    try:
        run.log_tags({"verdict": outcome.outcome, "version": outcome.version})
        run.describe(outcome.sentence())
        run.log_text("verdict.json", decisive(judgements).verdict.model_dump_json(indent=2))
        content = ReportContent.of(pipeline, plan, judgements, outcome)
        with atomic(home.report) as partial:
            partial.write_text(page := as_html(content, _links(home, run, outcome.version)), encoding="utf-8")
        run.log_text("report.html", page)
        run.log_text(CHANGED_ANSWERS, ChangedAnswers.of(decisive(judgements).comparison).model_dump_json())
        if (source := decisive(judgements).version.run_id) != run.id:  # which MLflow shows as the version's own
            Run(home, source).replace_report(page)
        with Registry.of(pipeline).writing() as writer:
            writer.note_report(outcome.version, run.id)
    finally:
        run.finish()
    pages = run.pages()
    report_url = pages.report(run.id)
    version_url = pages.version(outcome.version)
    publish_markdown(pipeline, "verdict", as_markdown(content, report_url))
    if report_url and version_url:
        publish_link(pipeline, "report", report_url, "The report")
        publish_link(pipeline, "version", version_url, f"Version {outcome.version} in MLflow")


def _links(home: Home, run: Run, version: int) -> dict[str, str | None]:
    overview = Addresses.of(home).overview
    return {"Overview": overview, "Version in MLflow": run.pages().version(version), "Run in Prefect": flow_run_url()}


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


@step
def tidy(pipeline: Pipeline, traffic: TrafficSummary | None = None) -> None:
    """Remove the files of versions beyond `gc.keep` and `gc.rollbacks`, unused caches and expired requests."""
    try:
        clean_up(pipeline, keep=pipeline.gc.keep)
        expire_requests(pipeline, traffic.learnt if traffic else None)
    except Exception as error:  # the run has been decided, and this must not turn it into a failure
        logger.warning("The clean-up failed, and the next run tries again: %s", brief(error))
