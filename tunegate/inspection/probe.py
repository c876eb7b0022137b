"""A few real steps, to learn what fits and how long a run will take."""

import logging
import math
import statistics

from pydantic import BaseModel

from tunegate.config.metrics import JUDGE
from tunegate.errors import InputError
from tunegate.methods import method
from tunegate.pipeline.prepare import Prepared
from tunegate.pipeline.replay import ReplayPlan
from tunegate.registry.version import Replay
from tunegate.store.files import scratch
from tunegate.store.home import Home
from tunegate.training.job import Step, Training, TrainJob
from tunegate.training.schedule import planned_steps
from tunegate.worker.trainer import Trainer

logger = logging.getLogger(__name__)
_HEAVIEST_STEPS = 2  # the optimizer takes its memory at the end of the first


class Cost(BaseModel):
    seconds_per_step: float
    tokens_per_second: float
    steps: int
    expected_seconds: float


class Probe(Cost):
    """The cost is that of the next run."""

    device: str
    precision: str
    quantization: str
    computation: str
    workers: int
    pass_tokens: int
    activation_checkpointing: bool
    longest_tokens: int
    peak_memory_bytes: int
    """One worker's peak, in the heaviest steps."""
    estimated_memory_bytes: int | None = None
    """The peak that a chat model's plan allowed for."""
    replay: Replay | None = None
    without_replay: Cost | None = None
    """The cost of training on all rows, if the next run is a replay."""


def probe(prepared: Prepared, timed_steps: int) -> Probe:
    """Time a few steps, and keep nothing.

    Training starts from the base model, which costs what continuing a version does.
    """
    pipeline, replay = prepared.pipeline, prepared.replay()
    if pipeline.traits.is_classifier and not pipeline.train.adapter:
        raise InputError(
            f"probe times training steps, and a frozen encoder takes none. Try: tunegate run {pipeline.name}"
        )
    base = method(pipeline.method).pin(pipeline, prepared.rendering)

    def train(steps: int, *, heaviest: bool = False, rows: ReplayPlan | None = None) -> tuple[Training, list[Step]]:
        brief = {"max_steps": steps, "epochs": steps, "max_seconds": None, "early_stopping": None, "samples": None}
        done: list[Step] = []
        with scratch(Home.of(pipeline).tables) as folder:
            job = TrainJob.of(
                pipeline, base, prepared.rendering, prepared.splits, folder / "checkpoints", folder / "model"
            )
            job = job.model_copy(update={"settings": pipeline.train.model_copy(update=brief), "heaviest": heaviest})
            with Trainer(pipeline) as trainer:
                return trainer.train(rows.applied_to(job) if rows else job, done.append), done

    def cost(rows: ReplayPlan | None) -> Cost:
        usual, (_, *timed) = train(1 + timed_steps, rows=rows)  # the first step warms up
        tokens_per_second = statistics.harmonic_mean([step.tokens_per_second for step in timed])
        steps = planned_steps(pipeline.train, usual.epoch_steps)
        seconds_per_step = usual.epoch_tokens / usual.epoch_steps / tokens_per_second
        return Cost(
            seconds_per_step=seconds_per_step,
            tokens_per_second=tokens_per_second,
            steps=steps,
            expected_seconds=min(steps * seconds_per_step, pipeline.train.max_seconds or math.inf),
        )

    if replay:
        logger.info("%s", replay)
    if pipeline.train.candidates:
        logger.info("This is one training under the pipeline's own settings. The search takes about two, or more.")
    if prepared.examples.records.teacher_requests:
        logger.warning("The teacher has yet to answer some rows, so a run's examples will be longer than these.")
    if pipeline.train.reward_metric == JUDGE:
        logger.info("The timed steps ask the judge, as those of a run do.")
    heaviest, _ = train(_HEAVIEST_STEPS, heaviest=True)
    found = heaviest.model_dump(include=set(Probe.model_fields) - {"steps"}) | {"longest_tokens": heaviest.longest}
    if isinstance(replay, ReplayPlan):
        return Probe(**found, **dict(cost(replay)), replay=replay.counts, without_replay=cost(None))
    return Probe(**found, **dict(cost(None)))
