"""The training loop of every method. It owns the steps, the schedule, checkpoints, early stopping and the workers."""

import logging
import math
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean
from time import perf_counter

import torch

from tunegate.errors import TunegateError
from tunegate.models.hardware import CPU, Device, training_device
from tunegate.models.precision import Fp16OverflowError, within_range
from tunegate.store.files import reserving
from tunegate.training import checkpoints
from tunegate.training.distributed import ProcessGroup
from tunegate.training.early_stopping import EarlyStopper
from tunegate.training.job import CURVES, Step, Training, TrainJob
from tunegate.training.optimizer import Optimizer
from tunegate.training.recipe import Recipe
from tunegate.training.schedule import RateSchedule, watching_interval
from tunegate.training.weights import trainable

logger = logging.getLogger(__name__)
CHECKPOINT_SECONDS = 300
_REPORTS_BYTES = 2**21


def train(
    job: TrainJob,
    make_recipe: Callable[[TrainJob, Device, ProcessGroup], Recipe | Training],
    report: Callable[[Step], None],
) -> Training:
    """Train from the last complete checkpoint, if there is one, and save the version into `job.output`."""
    group = ProcessGroup.current(sharded=job.settings.is_sharded)
    checkpoint, state = group.on_main(lambda: checkpoints.latest(job.checkpoints))
    device = training_device(job.settings.precision, state.precision)
    if device.kind == "cpu" and len(set(group.gather(device))) > 1:  # each has measured its own bf16
        device = CPU

    def run(device: Device) -> Training:
        state.precision = device.precision
        device.reset_peak()
        made = make_recipe(job, device, group)
        return made if isinstance(made, Training) else _Loop(job, made, device, group, checkpoint, state).run(report)

    return within_range(device, job.base, run)


class _Loop:
    def __init__(
        self,
        job: TrainJob,
        recipe: Recipe,
        device: Device,
        group: ProcessGroup,
        checkpoint: Path | None,
        state: checkpoints.TrainerState,
    ) -> None:
        self._job = job
        self._recipe = recipe
        self._device = device
        self._group = group
        self._state = state
        settings = job.settings
        self._weights = trainable(recipe.model)
        schedule = RateSchedule.of(
            settings, epoch_steps=recipe.batches.epoch_steps, width=recipe.width, rate_factor=recipe.rate_factor
        )
        self._schedule = replace(schedule, peak=schedule.peak * job.rate_factor)
        self._optimizer = Optimizer([*self._weights.values()], recipe.weights.betas, settings, device, group)
        self._stopper = None
        if stopping := settings.early_stopping:
            often = watching_interval(schedule.steps, schedule.epoch_steps)
            # The watched rows are mostly old, so in a replay they may favour a step before the new ones have come up.
            every = stopping.every_steps or (schedule.epoch_steps if job.replayed else often)
            self._stopper = EarlyStopper(self._weights, every, stopping.patience, self._state.curves.watched)
        self._checkpointed = [part for part in (self._optimizer, recipe.objective, self._stopper) if part]
        self._resumed_from = state.steps if checkpoint and not state.is_paused else None
        if self._resumed_from:
            logger.info("Resuming from the checkpoint at step %d.", state.steps)
        if checkpoint:
            recipe.weights.load_checkpoint(recipe.model, checkpoint)
            for part in self._checkpointed:
                part.load(checkpoint)
        self._saved_at = self._state.seconds
        self._recent_seconds = deque[float](maxlen=20)

    def run(self, report: Callable[[Step], None]) -> Training:
        job, recipe, is_main = self._job, self._recipe, self._group.is_main
        room = sum(weight.nbytes for weight in self._weights.values()) + recipe.other_bytes + _REPORTS_BYTES
        with reserving(job.checkpoints / "room for the result", room) if is_main else nullcontext():
            is_last = False
            while not self._is_due_to_pause():
                step = self._step()
                is_last = step.step >= step.max_steps or self._schedule.out_of_time(step.step, self._state.seconds)
                if self._stopper and (is_last or step.step % self._stopper.every_steps == 0):
                    step.early_stopping_loss = self._watched_loss()
                    self._stopper.record(step.step, step.early_stopping_loss)
                    is_last = is_last or self._stopper.should_stop()
                step.picture = recipe.draw_samples(step.step, step.max_steps, is_last) if is_main else None
                report(step)
                if is_last:  # and no checkpoint: the result is saved next, and a resumed run must have a step to do
                    break
                self._state.is_paused = self._is_due_to_pause()
                if is_main and (self._state.is_paused or self._is_checkpoint_due()):
                    self._save_checkpoint()
        training = self._summary(best_step=self._stopper.restore_best() if self._stopper and is_last else None)
        if job.pause_at:
            training.watched_loss = self._watched_loss()
            training.is_paused = not is_last
        if is_main:
            if is_last:
                recipe.save(job.output)
            self._state.curves.write(job.output / CURVES)
        return training

    def _step(self) -> Step:
        recipe = self._recipe
        state = self._state
        group = self._group
        started = perf_counter()
        batch = recipe.batches.heaviest() if self._job.heaviest else recipe.batches.at(state.steps)
        group.reshard(recipe.model.train())
        # Dropout then differs between the workers, and a resumed run repeats it.
        torch.manual_seed(hash((self._job.settings.seed, state.steps, group.rank)))
        total = torch.zeros((), device=self._device.kind)
        for part in recipe.objective.losses(batch):
            self._optimizer.backward(part)
            total += part.detach()
        loss = self._finite(sum(group.gather(total.item())), f"at step {state.steps + 1}")
        rate = self._schedule.rate(state.steps, state.seconds)
        self._optimizer.step(rate)
        self._device.wait()

        # The workers share one clock, since time decides the rate and the end.
        own = (perf_counter() - started, self._device.peak_bytes())
        seconds, peak_bytes = map(max, zip(*group.gather(own), strict=True))
        tokens = recipe.batches.tokens(batch)
        state.steps += 1
        state.seconds += seconds
        state.tokens += tokens
        state.curves.losses.append(loss)
        for name, value in (measures := recipe.objective.measures()).items():
            state.curves.measures.setdefault(name, []).append(value)
        self._recent_seconds.append(seconds)
        return Step(
            step=state.steps,
            max_steps=self._schedule.steps,
            loss=loss,
            learning_rate=rate,
            tokens_per_second=tokens / seconds,
            peak_memory_bytes=peak_bytes,
            measures=measures,
            seconds_left=self._schedule.seconds_left(state.steps, state.seconds, fmean(self._recent_seconds)),
        )

    @torch.no_grad()
    def _watched_loss(self) -> float:
        self._recipe.model.eval()
        total, count = 0.0, 0
        for batch in self._recipe.batches.watched():
            total += len(batch) * self._recipe.objective.watched_loss(batch)
            count += len(batch)
        return self._finite(sum(self._group.gather(total)) / count, f"after step {self._state.steps}")

    def _finite(self, loss: float, when: str) -> float:
        if not math.isfinite(loss):
            if self._device.dtype == torch.float16 and not self._state.steps:  # no rate has been applied yet
                raise Fp16OverflowError
            raise TunegateError(
                f"Training diverged: the loss was {loss} {when}.\n"
                f"Lower train.learning_rate, which is {self._schedule.peak / self._job.rate_factor:g}."
            )
        return loss

    def _is_due_to_pause(self) -> bool:
        share = self._job.pause_at or 1
        return share < 1 and self._schedule.progress(self._state.steps, self._state.seconds) >= share

    def _is_checkpoint_due(self) -> bool:
        if every := self._job.settings.checkpoint_steps:
            return self._state.steps % every == 0
        return self._state.seconds - self._saved_at >= CHECKPOINT_SECONDS

    def _save_checkpoint(self) -> None:
        self._saved_at = self._state.seconds
        with checkpoints.writing(self._job.checkpoints, self._state, self._job.settings.checkpoints_kept) as checkpoint:
            self._recipe.weights.save_checkpoint(self._recipe.model, checkpoint)
            for part in self._checkpointed:
                part.save(checkpoint)

    def _summary(self, best_step: int | None) -> Training:
        state, schedule = self._state, self._schedule
        return Training(
            **state.model_dump(include={"steps", "seconds", "tokens"}),
            **asdict(self._recipe.passes),
            resumed_from=self._resumed_from,
            epoch_steps=schedule.epoch_steps,
            epoch_tokens=self._recipe.batches.epoch_tokens,
            learning_rate=schedule.peak,
            out_of_time=state.steps < schedule.steps and schedule.out_of_time(state.steps, state.seconds),
            best_step=best_step,
            device=self._device.kind,
            precision=self._device.precision,
            avoids_fp16=self._device.avoids_fp16,
            workers=self._group.size,
            peak_memory_bytes=max(self._group.gather(self._device.peak_bytes())),
        )
