from tunegate.champion.contest import Contest
from tunegate.config.schema import Pipeline
from tunegate.gate.verdict import Verdict
from tunegate.store.home import Home
from tunegate.tasks.step import step
from tunegate.tracking.run import Run


@step
def gate(pipeline: Pipeline, contest: Contest, run_id: str) -> Verdict:
    """Decide whether the candidate is provably better."""
    verdict = contest.verdict(pipeline.gate)
    scores = {f"{model}/{name}": value for model, found in verdict.metrics.items() for name, value in found.items()}
    Run(Home.of(pipeline), run_id).log_metrics({name: value for name, value in scores.items() if value is not None})
    return verdict
