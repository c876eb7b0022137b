from tunegate.config.schema import Pipeline
from tunegate.pipeline.fingerprint import RunPlan
from tunegate.pipeline.revisit import Judgement, revisit_undecided
from tunegate.tasks.artifacts import tell
from tunegate.tasks.step import step


@step
def revisit(pipeline: Pipeline, plan: RunPlan, candidate: Judgement) -> list[Judgement]:
    """Judge the undecided versions again, with the rows that have arrived since they were trained."""
    judgements = revisit_undecided(pipeline, plan, candidate)
    for each in judgements:
        tell(f"Version {each.version.number} was judged again: {each.verdict.reasons[0]}.")
    return judgements
