from tunegate.champion.mirror import Mirror
from tunegate.champion.succession import enact
from tunegate.champion.version import Version
from tunegate.config.schema import Pipeline
from tunegate.gate.report import as_markdown
from tunegate.gate.verdict import Verdict
from tunegate.identity import Identity
from tunegate.outcome import Outcome
from tunegate.tasks.artifacts import publish
from tunegate.tasks.step import step
from tunegate.tracking.run import Run


@step
def promote(pipeline: Pipeline, identity: Identity, candidate: Version, verdict: Verdict, run_id: str) -> Outcome:
    """Record the verdict on the candidate, and make it the champion if it passed."""
    mirror = Mirror(pipeline)
    outcome = enact(mirror, candidate, verdict, gate=identity.gate, run_id=run_id)
    run, report = Run(mirror.home, run_id), as_markdown(outcome.sentence(), verdict, pipeline.gate)
    run.log_text("report.md", report)
    run.log_text("verdict.json", verdict.model_dump_json(indent=2))
    run.log_tags({"verdict": outcome.outcome, "version": outcome.version, "mlflow.note.content": outcome.sentence()})
    run.close("FINISHED")
    publish(pipeline, "verdict", report)
    return outcome
