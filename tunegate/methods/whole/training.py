"""The training loop."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tunegate.methods.whole.course import Batch, Course
from tunegate.methods.whole.fitting import fit
from tunegate.methods.whole.stepping import Stepper
from tunegate.models.hardware import Device, training_device
from tunegate.store.files import reserving
from tunegate.training.crew import Crew
from tunegate.training.job import CURVES, Step, Training, TrainJob
from tunegate.training.pacing import Pacer
from tunegate.training.schedule import Schedule

_REPORTS_BYTES = 2**23


def train_whole(
    job: TrainJob, make: Callable[[TrainJob, Device, Crew], Course], report: Callable[[Step], None]
) -> Training:
    settings, crew, device = job.settings, Crew.current(sharded=False), training_device(job.settings.precision)
    course = make(job, device, crew)
    model = course.model.train()

    def losses(batch: Batch, model: Any = model) -> Tensor:
        with device.autocast():
            return course.losses(model, batch)

    plan = fit(course, losses, settings, free=crew.free_bytes(device), squeeze=job.squeeze)
    schedule = Schedule.of(settings, epoch_steps=course.epoch_steps, width=course.width, rate_factor=course.rate_factor)
    stepper, pacer = Stepper(model, settings, device, crew), Pacer(job, schedule, device, crew, report)
    if pacer.checkpoint:
        stepper.load(pacer.checkpoint)

    @torch.no_grad()
    def watched_loss() -> float:
        model.eval()
        passes = (piece for batch in course.watched() for piece in plan.pieces(batch, 1))
        own = [x for at, piece in enumerate(passes) if at % crew.size == crew.rank for x in losses(piece).tolist()]
        model.train()
        everyones = [loss for found in crew.gather(own) for loss in found]
        return float(sum(everyones) / len(everyones))

    if settings.early_stopping:
        pacer.watch(model, watched_loss)
    running = torch.compile(model) if settings.compile else model
    room = sum(weight.nbytes for weight in model.parameters()) + course.frozen_bytes + _REPORTS_BYTES
    with reserving(job.checkpoints / "room for the result", room) if crew.writes else nullcontext():
        while not pacer.is_done:
            pacer.begin(stepper.optimizer)
            batch = course.heaviest() if job.heaviest else course.batch(pacer.tally.steps)
            torch.manual_seed(hash((settings.seed, pacer.tally.steps, crew.rank)))  # for dropout
            total = torch.zeros((), device=device.kind)
            for piece, _ in crew.share(plan.pieces(batch, crew.size)):
                stepper.backward(loss := losses(piece, running).sum() / len(batch))
                total += loss.detach()
            pacer.observe(sum(crew.gather(total.item())), tokens=len(batch) * batch.tokens_each)
            stepper.step()
            pacer.end(partial(course.illustrate, steps=schedule.steps))
            if pacer.should_save:
                with pacer.checkpointing() as checkpoint:
                    stepper.save(checkpoint)

    training = pacer.finish(
        epoch_tokens=course.epoch_tokens,
        longest=plan.longest,
        quantization="none",
        computation="compiled" if settings.compile else "plain",
        pass_tokens=plan.pass_tokens,
        activation_checkpointing=plan.recomputes,
    )
    if crew.writes:
        model.to(torch.bfloat16 if settings.saved_precision == "bf16" else torch.float32)
        course.save(job.output)
        pacer.tally.curves.write(job.output / CURVES)
    return training
