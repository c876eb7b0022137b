from tunegate.config.schema import Pipeline
from tunegate.pipeline.fingerprint import RunPlan
from tunegate.pipeline.recall import PreviousRuns, find_previous_runs
from tunegate.registry.mirror import Mirror
from tunegate.tasks.artifacts import tell
from tunegate.tasks.step import step


@step
def recall(pipeline: Pipeline, plan: RunPlan, force: bool) -> PreviousRuns:
    """Ask the registry whether this run has been done before."""
    found = find_previous_runs(Mirror(pipeline), plan, force=force)
    if found.candidate:
        tell(f"Version {found.candidate.number} was trained like this already, and only has to be judged.")
    elif not found.skip:
        champion = f"Version {found.champion.number} is the champion" if found.champion else "There is no champion yet"
        tell(f"{champion}. A candidate is trained by {pipeline.method}, on {plan.base.name}.")
    return found
