from tunegate.config.schema import Pipeline
from tunegate.evaluation.comparison import Comparison
from tunegate.gate.verdict import decide
from tunegate.pipeline.revisit import Judgement
from tunegate.registry.run import Run, tensorboard_logger
from tunegate.registry.tags import metric_key
from tunegate.store.home import Home
from tunegate.tasks.artifacts import tell
from tunegate.tasks.step import step
from tunegate.wording import capitalised


@step
def gate(pipeline: Pipeline, comparison: Comparison, run_id: str) -> Judgement:
    """Decide whether the candidate is provably better."""
    verdict = decide(pipeline.gate, comparison.evidence())
    for finding in verdict.findings:
        tell(f"{capitalised(finding.result)}: {finding.reason}.")
    scores = {
        f"{model}/{metric_key(name)}": value
        for model, found in verdict.metrics.items()
        for name, value in found.items()
        if value is not None
    }
    Run(Home.of(pipeline), run_id).log_metrics(scores)
    with tensorboard_logger(pipeline, run_id) as log_to_tensorboard:
        log_to_tensorboard(0, scores)
    return Judgement(comparison=comparison, verdict=verdict)
