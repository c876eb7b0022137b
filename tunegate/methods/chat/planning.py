"""What training and scoring a chat model will ask of the memory. A run plans with this, and so does a forecast."""

from dataclasses import dataclass, replace
from typing import Self

from tunegate.config.training import DpoTrain, GrpoTrain, Train
from tunegate.fastpath.choice import expected_path
from tunegate.methods.chat.examples import answer_limit
from tunegate.models.base import Base
from tunegate.models.hardware import Device, choose_device, training_device
from tunegate.models.loading import budget_for, load_config
from tunegate.models.memory import MOST_ANSWERS, Budget, LossPath, largest
from tunegate.models.precision import expected_precision
from tunegate.training.distributed import ProcessGroup
from tunegate.training.job import SizingJob


def plain_obstacle(settings: Train) -> str | None:
    """Why training under these settings cannot pack its examples, whatever the model."""
    if isinstance(settings, DpoTrain) and settings.loss != "sigmoid":
        return "TRL computes this loss"
    if settings.adapter and settings.adapter.dropout:
        return "examples that share a prefix would share its dropout"
    return None


@dataclass(frozen=True)
class Work:
    """A budget, and the path that its losses are expected to take."""

    budget: Budget
    path: LossPath

    @classmethod
    def of_scoring(cls, base: Base, device: Device, *, free: int, shards: int) -> Self:
        path = expected_path(load_config(base), device, may_fuse=shards == 1)
        return cls(budget_for(base, device, longest=1, free=free, shards=shards), path)

    @classmethod
    def of_training(cls, base: Base, settings: Train, device: Device, *, free: int, shards: int) -> Self:
        budget = budget_for(base, device, longest=1, free=free, shards=shards).for_training(settings)
        path = expected_path(load_config(base), device, may_fuse=bool(settings.adapter) and shards == 1)
        work = cls(budget, "plain" if plain_obstacle(settings) else path)
        return work.changed(examples_at_once=2) if isinstance(settings, DpoTrain) else work

    def changed(self, **changes: int) -> Self:
        return replace(self, budget=replace(self.budget, **changes))  # type: ignore[arg-type]

    def training_on(self, settings: Train, *, longest: int, longest_answer: int, context: int) -> Self:
        """For examples of these lengths. GRPO trains on its own answers, which may be longer than the rows' are."""
        if not isinstance(settings, GrpoTrain):
            return self.changed(longest=longest)
        limit = min(answer_limit(settings.max_new_tokens, longest_answer), context)
        rollouts = settings.batch_size * settings.rollouts
        return self.changed(longest=min(longest + limit, context), answers=rollouts, answer_tokens=limit)

    def in_steps_of(self, tokens: int) -> Self:
        """For batches of rows with up to this many tokens. GRPO's steps are made of its rollouts instead."""
        return self.changed(step_tokens=self.budget.answers * self.budget.longest or tokens)

    @property
    def fits(self) -> bool:
        return self.budget.fitting(self.path) is not None


@dataclass(frozen=True)
class RunWork:
    """A run's training and its scoring, which never hold the memory together."""

    job: SizingJob
    training: Work
    scoring: Work

    @classmethod
    def of(cls, job: SizingJob, trains_on: Device, scores_on: Device, *, free: int) -> Self:
        base, settings = job.base, job.settings
        config = load_config(base)
        shards = settings.workers if settings.is_sharded else 1
        training = Work.of_training(base, settings, expected_precision(trains_on, config), free=free, shards=shards)
        scoring = Work.of_scoring(base, expected_precision(scores_on, config), free=free, shards=shards)
        adapter_parameters = training.budget.size.adapter_parameters * (training.budget.rank or 0)
        return cls(job, training, scoring.changed(adapter_bytes=4 * adapter_parameters, answers=MOST_ANSWERS))

    def up_to(self, longest: int) -> Self:
        """For the job's examples, if none has more than this many tokens."""
        job, answer = self.job, min(longest, self.job.longest_answer)
        training = self.training.training_on(job.settings, longest=longest, longest_answer=answer, context=job.context)
        limit = min(answer_limit(job.max_new_tokens, answer), job.context)
        return replace(self, training=training, scoring=self.scoring.changed(longest=longest, answer_tokens=limit))

    @property
    def fits(self) -> bool:
        return self.training.fits and self.scoring.fits

    def longest_fitting(self) -> int:
        """The most tokens that an example may have, or 0 if none fits."""
        return largest(lambda tokens: self.up_to(tokens).fits, 0, self.job.context)


def longest_fitting_here(job: SizingJob) -> int:
    """In the memory that this worker's device has free."""
    device, group = training_device(job.settings.precision), ProcessGroup.current(sharded=job.settings.is_sharded)
    return min(group.gather(RunWork.of(job, device, choose_device(), free=group.free_bytes(device)).longest_fitting()))
