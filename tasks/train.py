"""The step that trains and registers a candidate, and shows its progress."""

import logging
from contextlib import suppress
from functools import partial

import httpx
from prefect import get_client
from prefect.exceptions import ObjectNotFound
from prefect.runtime import deployment

from tunegate.config.schema import Pipeline
from tunegate.data.accounting import Rows
from tunegate.data.split import Splits
from tunegate.pipeline.fingerprint import RunPlan
from tunegate.pipeline.train import train_candidate
from tunegate.registry.registry import Registry
from tunegate.registry.run import Run, tensorboard_logger
from tunegate.registry.version import Version
from tunegate.store import progress
from tunegate.store.files import remove
from tunegate.tasks.artifacts import ProgressBar, tell
from tunegate.tasks.step import step
from tunegate.training.job import Step
from tunegate.wording import counted, duration

logger = logging.getLogger(__name__)
_CURVES = {"loss", "learning_rate", "tokens_per_second", "peak_memory_bytes", "early_stopping_loss"}


@step
def train(
    pipeline: Pipeline, plan: RunPlan, splits: Splits, rows: Rows, parent: Version | None, run_id: str
) -> Version:
    """Train a candidate and register it. A retry goes on from the last checkpoint, or from the finished candidate."""
    registry = Registry.of(pipeline)
    home, run = registry.home, Run(registry.home, run_id)
    version = registry.made_by(run_id)
    if version is None:
        progress.post(home, "training")
        bar = ProgressBar(pipeline)
        with run.curves() as log_step, tensorboard_logger(pipeline, run_id) as log_to_tensorboard:

            def report(done: Step) -> None:
                bar.show(progress.post(home, "training", **done.model_dump()))
                curves = done.model_dump(include=_CURVES, exclude_none=True) | done.measures
                if not pipeline.train.candidates:  # their steps would mix
                    for log in (log_step, log_to_tensorboard):
                        log(done.step, {f"train/{name}": value for name, value in curves.items()})
                if done.picture:
                    run.log_picture(done.picture)

            folder = train_candidate(pipeline, plan, splits, rows, parent, report, partial(_call_helpers, pipeline))
            if search := folder.search():
                run.log_search(search)
                run.log_curves(folder.curves())
                for number, loss in enumerate(folder.curves().losses, 1):
                    log_to_tensorboard(number, {"train/loss": loss})
                [chosen] = (trial for trial in search.trials if trial.number == search.chosen)
                logger.info("Of %d candidates, the search chose %s.", len(search.trials), chosen.name)
        training = folder.report().training
        bar.finish(f"Trained for {counted(training.steps, 'step')} in {duration(training.seconds)}")
        if training.out_of_time:
            logger.info("train.max_seconds ended training after step %d.", training.steps)
        if training.best_step and training.best_step < training.steps:
            logger.info("Early stopping kept step %d of %d.", training.best_step, training.steps)
        if not any(folder.curves().measures.get("reward_spread", [True])):
            logger.warning(
                "All the rollouts of each prompt got the same reward, so nothing was learnt. "
                "Give partial credit, or start from a model that is sometimes right."
            )
        run.log_metrics({"train/steps": training.steps, "train/seconds": training.seconds})
        run.log_tags({"training": training.model_dump(include={"device", "precision", "quantization", "computation"})})
        with registry.writing() as writer:
            version = writer.register(folder, run_id)
        tell(f"Registered it as version {version.number}.")
    remove(home.work)
    return version


def _call_helpers(pipeline: Pipeline, count: int) -> None:
    """On a work pool, start runs that take a share of the search. It does not depend on them."""
    if not deployment.get_id():
        return
    with suppress(ObjectNotFound, httpx.HTTPError), get_client(sync_client=True) as client:
        helpers = client.read_deployment_by_name(f"search/{pipeline.name}")
        for _ in range(count):
            client.create_flow_run_from_deployment(helpers.id)
