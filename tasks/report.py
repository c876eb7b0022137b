from tunegate.config.schema import Pipeline
from tunegate.outcome import Outcome
from tunegate.pipeline.fingerprint import RunPlan
from tunegate.pipeline.promote import decisive
from tunegate.pipeline.revisit import Judgement
from tunegate.registry.run import Run
from tunegate.report.content import ReportContent
from tunegate.report.html import as_html
from tunegate.report.markdown import as_markdown
from tunegate.store.files import atomic, remove
from tunegate.store.home import Home
from tunegate.tasks.artifacts import publish, publish_link
from tunegate.tasks.step import step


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
            partial.write_text(page := as_html(content), encoding="utf-8")
        run.log_text("report.html", page)
    finally:
        run.finish()
    pages = run.pages()
    report_url, version_url = pages.report(run.id), pages.version(outcome.version)
    publish(pipeline, "verdict", as_markdown(content, report_url))
    if report_url and version_url:
        publish_link(pipeline, "report", report_url, "The report")
        publish_link(pipeline, "version", version_url, f"Version {outcome.version} in MLflow")
