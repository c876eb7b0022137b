"""Plans a run for a GPU that is not here, from the data and the model's configuration. No weights are read."""

from contextlib import suppress
from dataclasses import replace
from typing import Self

import numpy as np
from pydantic import BaseModel

from tunegate.config.schema import Pipeline
from tunegate.data.examples import record_tokens
from tunegate.data.ingest import ingest
from tunegate.errors import InputError
from tunegate.fastpath.fused import path_name
from tunegate.methods import chat
from tunegate.methods.chat.planning import RunWork, Work
from tunegate.models.gpus import CONTEXT_BYTES, Gpu
from tunegate.models.hardware import Device
from tunegate.models.memory import SHARE_FOR_CACHES, Budget
from tunegate.pipeline.prepare import render_records, sizing_job, with_its_model
from tunegate.registry.pointer import mirrored_precedent
from tunegate.training.job import SizingJob

_ENDPOINT_PASS_TOKENS = 512


class Stage(BaseModel):
    """Training or scoring. If it does not fit, these are the figures of its smallest plan."""

    fits: bool
    precision: str
    path: str
    peak_bytes: int
    pass_tokens: int
    activation_checkpointing: bool
    generated_tokens: int
    """How many tokens of answers are generated together: GRPO's rollouts, or those that the gate scores."""

    @classmethod
    def of(cls, work: Work) -> Self:
        budget = work.budget
        plan = budget.fitting(work.path) or budget.smallest_plan
        return cls(
            fits=work.fits,
            precision=budget.device.precision,
            path=path_name(work.path),
            peak_bytes=budget.peak_bytes(work.path, plan),
            pass_tokens=plan.row_tokens,
            activation_checkpointing=plan.recompute,
            generated_tokens=plan.cached_tokens,
        )


class Serving(BaseModel):
    peak_bytes: int
    """With its KV cache full."""
    cached_tokens: int

    @classmethod
    def of(cls, scoring: Budget) -> Self:
        budget = replace(scoring, shards=1, longest=_ENDPOINT_PASS_TOKENS, answers=0)
        for_caches = int(max(0, budget.free - budget.held_bytes()) * SHARE_FOR_CACHES)
        one_pass = budget.peak_bytes("packed", budget.smallest_plan)
        return cls(peak_bytes=one_pass + for_caches, cached_tokens=budget.served_tokens(for_caches))


class Forecast(BaseModel):
    device: str
    free_bytes: int
    fits: bool
    """Whether a run can train and score there."""
    precision: str
    quantization: str
    path: str
    peak_bytes: int
    """Of a run: the higher of its training's and its scoring's."""
    longest_tokens: int
    longest_fitting_tokens: int
    training: Stage
    scoring: Stage
    """Calibration scores too."""
    serving: Serving
    fits_beside_endpoint: bool
    refusal: str | None
    """What a run would say, if it does not fit."""

    @classmethod
    def of(cls, job: SizingJob, gpu: Gpu, *, longest: int, step_tokens: int) -> Self:
        work = work_on(gpu, job).up_to(longest)
        training, scoring = Stage.of(work.training.in_steps_of(step_tokens)), Stage.of(work.scoring)
        serving = Serving.of(work.scoring.budget)
        return cls(
            device=gpu.name,
            free_bytes=work.training.budget.free,
            fits=work.fits,
            precision=training.precision,
            quantization="nf4" if work.training.budget.nf4 else "none",
            path=training.path,
            peak_bytes=max(training.peak_bytes, scoring.peak_bytes),
            longest_tokens=longest,
            longest_fitting_tokens=work.longest_fitting(),
            training=training,
            scoring=scoring,
            serving=serving,
            fits_beside_endpoint=work_on(gpu, job, taken=serving.peak_bytes + CONTEXT_BYTES).up_to(longest).fits,
            refusal=_refusal(work),
        )


def work_on(gpu: Gpu, job: SizingJob, taken: int = 0) -> RunWork:
    """`taken` is the memory of other processes."""
    device = Device.gpu(has_bf16=gpu.has_bf16, shared_memory=gpu.shared_memory)
    return RunWork.of(job, device.in_precision(job.settings.precision), device, free=gpu.memory - CONTEXT_BYTES - taken)


def forecast(pipeline: Pipeline, gpu: Gpu) -> Forecast:
    if not pipeline.traits.writes_answers:
        raise InputError(
            f"--device plans for chat models, and the memory of {pipeline.method} is measured as it starts.\n"
            "Run tunegate probe on the machine itself."
        )
    records = ingest(pipeline, unanswered="keep", precedent=mirrored_precedent(pipeline))
    pipeline = with_its_model(pipeline)
    rendering = chat.describe(pipeline, needs_weights=False)
    examples = render_records(pipeline, records, rendering, None)
    job = sizing_job(pipeline, rendering, examples)
    with suppress(InputError):  # too many rows would have to go, so the whole data is shown not to fit
        examples = render_records(pipeline, records, rendering, lambda job: work_on(gpu, job).longest_fitting())
    heaviest = np.sort(record_tokens(examples.table())[examples.usable()])[-pipeline.train.batch_size :]
    return Forecast.of(job, gpu, longest=examples.longest(), step_tokens=int(heaviest.sum()))


def _refusal(work: RunWork) -> str | None:
    for stage in (work.training, work.scoring):
        if not stage.fits:
            return stage.budget.refusal(stage.path)
    return None
