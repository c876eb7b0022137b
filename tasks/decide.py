"""The steps that judge a candidate, and act on the verdict."""

import logging

from prefect import Task

from tunegate.config.schema import Pipeline
from tunegate.data.ingest import Records
from tunegate.evaluation.comparison import Comparison, compare_models
from tunegate.evaluation.evaluator import scoring_worker
from tunegate.gate.verdict import Verdict, decide
from tunegate.outcome import Outcome
from tunegate.pipeline.fingerprint import RunPlan
from tunegate.pipeline.promote import act_on_verdicts, action_for
from tunegate.pipeline.revisit import Judgement, revisit_undecided
from tunegate.pipeline.takeover import renew_proof
from tunegate.registry.run import Run, tensorboard_logger
from tunegate.registry.tags import metric_key
from tunegate.registry.version import Version
from tunegate.store import progress
from tunegate.store.home import Home
from tunegate.tasks.artifacts import tell
from tunegate.tasks.step import step
from tunegate.wording import capitalised

logger = logging.getLogger(__name__)


@step
def prove(pipeline: Pipeline, records: Records, champion: Version) -> None:
    """Prove the champion's threshold anew, on today's sample of the requests."""
    if proof := renew_proof(pipeline, records, champion):
        logger.info("Version %d, the champion, was judged on today's sample: %s.", champion.number, proof)


@step
def evaluate(pipeline: Pipeline, plan: RunPlan, candidate: Version) -> Comparison:
    """Score the candidate, the champion and the base model on each held-out row."""
    progress.post(Home.of(pipeline), "evaluating")
    with scoring_worker(pipeline) as worker:
        return compare_models(pipeline, plan.eval_plan, plan, candidate, worker)


@step
def gate(pipeline: Pipeline, comparison: Comparison, run_id: str) -> Judgement:
    """Decide whether the candidate is provably better."""
    verdict = decide(comparison.policy, comparison.evidence())
    for finding in verdict.findings:
        tell(f"{capitalised(finding.result)}: {finding.reason}.")
    if verdict.about_takeover:
        tell(f"{capitalised(verdict.about_takeover)}.")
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


@step
def revisit(pipeline: Pipeline, plan: RunPlan, candidate: Judgement) -> list[Judgement]:
    """Judge the undecided versions again, with the rows that have arrived since they were trained."""
    judgements = revisit_undecided(pipeline, plan, candidate)
    for each in judgements:
        tell(f"Version {each.version.number} was judged again: {each.verdict.reasons[0]}.")
    return judgements


@step
def promote(pipeline: Pipeline, plan: RunPlan, judgements: list[Judgement], run_id: str) -> Outcome | None:
    """Record the verdicts, and make the version that passed the champion."""
    outcome = act_on_verdicts(pipeline, plan, judgements, run_id)
    if outcome is None:
        logger.info("The registry has changed meanwhile, so version %d is judged again.", judgements[-1].version.number)
    return outcome


reject, await_approval = (promote.with_options(name=name) for name in ("reject", "await_approval"))


def step_for(pipeline: Pipeline, verdict: Verdict) -> Task[..., Outcome | None]:
    """The task that acts on this verdict: `promote`, `reject` or `await_approval`.

    Prefect shows every task that has ended well in green, so the task's name says what it does.
    """
    return {"promoted": promote, "rejected": reject, "passed": await_approval}[action_for(pipeline.gate, verdict)]
