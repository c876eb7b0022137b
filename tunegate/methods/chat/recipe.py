"""The recipe for a chat model: any objective on any weights, by the fastest exact path that fits in memory."""

import logging
from collections.abc import Iterator
from contextlib import nullcontext
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig

from tunegate.data.examples import DESCRIPTION_FILES, longest_answer, record_tokens
from tunegate.data.templates.chat import ChatFormat
from tunegate.data.templates.dialect import Dialect
from tunegate.data.templates.template import STOPPED_CLOCK
from tunegate.errors import TunegateError
from tunegate.fastpath.choice import choose_losses, plain, with_row_tokens
from tunegate.fastpath.fused import Fused
from tunegate.fastpath.losses import Losses, Model
from tunegate.methods.chat.objectives import ChatBatch, ChatObjective, TokenizedRecord
from tunegate.methods.chat.planning import Work, plain_obstacle
from tunegate.models.base import REVISION_FILES, Base, context_length
from tunegate.models.hardware import Device
from tunegate.models.memory import FUSED, Plan
from tunegate.models.precision import require_no_overflow
from tunegate.store import tables
from tunegate.store.files import Stored
from tunegate.training.distributed import ProcessGroup
from tunegate.training.job import MAX_OOM_RETRIES, TrainJob
from tunegate.training.recipe import Passes, Recipe, Reference
from tunegate.training.weights import AllWeights, LoraWeights, Weights

logger = logging.getLogger(__name__)
_ALL_WEIGHTS_RATE_FACTOR = 0.1


class Serving(Stored):
    """serving.json, for tunegate_chat.py, which runs without tunegate."""

    base: Base
    revision_files: tuple[str, ...] = REVISION_FILES
    context_length: int | None
    system_prompt: str | None
    dialect: Dialect
    stopped_clock: str = STOPPED_CLOCK
    control_token: str


def chat_recipe(
    job: TrainJob,
    device: Device,
    group: ProcessGroup,
    *,
    objective: type[ChatObjective[Any]],
    reference: type[Reference] | None = None,
    **own: Any,
) -> Recipe:
    """Load the model and assemble its recipe. `own` has further keyword arguments for the objective."""
    weights = LoraWeights(job.settings) if job.settings.adapter else AllWeights(job.settings)
    batches, used = ChatBatches(job), device.used_bytes()
    work = _work(job, batches, device, group)
    model, path, plan = _load(job, device, group, weights, work)
    estimate = used + work.budget.peak_bytes(path.path, plan)
    chat = ChatFormat.load(job.rendering)
    quantization = device.quantization(job.base.added_quantization) if weights.is_adapter else "none"
    as_trained = job.base.model_copy(update={"quantization": quantization, "avoids_fp16": device.avoids_fp16})
    autocast = nullcontext if isinstance(path, Fused) else device.autocast  # the fused path casts by itself
    descriptions = {file for pattern in DESCRIPTION_FILES for file in job.rendering.tokenizer.glob(pattern)}
    return Recipe(
        model=model,
        objective=objective(
            model,
            path,
            job.settings,
            reference(model) if reference else None,
            group,
            autocast,
            chat.template.tokenizer,
            max_length=job.rendering.max_length,
            plan=plan,
            watched_beta=job.watched_beta,
            **own,
        ),
        weights=weights,
        batches=batches,
        passes=Passes(work.budget.longest, str(path), path.row_tokens, plan.recompute, quantization, estimate),
        width=model.config.get_text_config().hidden_size,
        rate_factor=objective.rate_factor * (1 if weights.is_adapter else _ALL_WEIGHTS_RATE_FACTOR),
        save=partial(_save, model, weights, chat, job, as_trained),
        other_bytes=3 * sum(file.stat().st_size for file in descriptions),  # a tokenizer may be saved less compactly
    )


class ChatBatches:
    """The training batches of a chat model, with any replayed rows.

    Records are shuffled from the order of their ids, so the order of a file's rows has no effect on the weights.
    """

    def __init__(self, job: TrainJob) -> None:
        self._job = job
        self._table = tables.read(job.examples, *job.replayed)
        self._size = job.settings.batch_size
        by_id = tables.keys(self._table, "id").argsort()
        always = len(tables.read(job.examples))
        turns = np.split(np.arange(always, len(by_id)), len(job.replayed) or 1)
        self._epochs = [by_id[(by_id < always) | np.isin(by_id, turn)] for turn in turns]
        self._lengths = record_tokens(self._table)
        self.epoch_steps = -(-len(self._epochs[0]) // self._size)
        self.epoch_tokens = int(self._lengths[self._epochs[0]].sum())
        self._order = lru_cache(maxsize=1)(self._shuffled)

    def at(self, step: int) -> ChatBatch:
        epoch, at = divmod(step, self.epoch_steps)
        return self._records(self._order(epoch)[at * self._size : (at + 1) * self._size])

    def heaviest(self) -> ChatBatch:
        return self._records(self._lengths.argsort()[-self._size :])

    def watched(self) -> Iterator[ChatBatch]:
        assert self._job.watched
        yield list(map(TokenizedRecord.of, tables.rows(tables.read(self._job.watched))))

    def tokens(self, batch: ChatBatch) -> int:
        return sum(len(example.tokens) for record in batch for example in record.examples)

    def _shuffled(self, epoch: int) -> Any:
        generator = torch.Generator().manual_seed(self._job.settings.seed + epoch)
        rows = self._epochs[epoch % len(self._epochs)]
        return rows[torch.randperm(len(rows), generator=generator).numpy()]

    def _records(self, rows: Any) -> ChatBatch:
        return [TokenizedRecord.of(self._table.slice(row, 1).to_pylist()[0]) for row in rows]


def _work(job: TrainJob, batches: ChatBatches, device: Device, group: ProcessGroup) -> Work:
    settings = job.settings
    work = Work.of_training(job.base, settings, device, free=group.free_bytes(device), shards=group.shards)
    answer = longest_answer(tables.read(*filter(None, [job.examples, job.watched])))
    work = work.training_on(settings, longest=job.longest, longest_answer=answer, context=job.rendering.max_length)
    return work.in_steps_of(batches.tokens(batches.heaviest()))


def _load(
    job: TrainJob, device: Device, group: ProcessGroup, weights: Weights, work: Work
) -> tuple[Model, Losses, Plan]:
    """Load the model, choose how its losses are computed, and plan the memory.

    The memory is planned before any weights are downloaded, and again for the path that proves exact.
    """
    settings, budget = job.settings, work.budget
    plan = _reduced(budget.plan(work.path), job.oom_retries)
    model = weights.load_language_model(job.base, job.start, device, group.shards).train()
    if not group.sharded:
        require_no_overflow(model)
    _set_recomputation(model, plan)
    path: Losses
    if obstacle := plain_obstacle(settings):
        path = plain(obstacle)
    else:
        path = choose_losses(
            model,
            longest=budget.longest,
            row_tokens=plan.row_tokens,
            compiled=settings.compile,
            may_fuse=work.path in FUSED,
        )
    if len(ways := set(group.gather(f"{path} in {device.precision}"))) > 1:  # each would cut a step its own way
        raise TunegateError(
            f"The workers compute in different ways: {' and '.join(sorted(ways))}.\n"
            "Use machines that are alike, or set train.precision: fp32."
        )
    planned = _reduced(budget.plan(path.path), job.oom_retries)
    _set_recomputation(model, planned)
    if settings.compile and not isinstance(path, Fused):
        logger.warning("train.compile has no effect, since the model does not take the fused path.")
    return model, with_row_tokens(path, planned.row_tokens), planned


def _reduced(plan: Plan, oom_retries: int) -> Plan:
    """A smaller plan, after training ran out of memory. The last resort is one example a pass."""
    row_tokens = 1 if oom_retries >= MAX_OOM_RETRIES else max(1, plan.row_tokens >> oom_retries)
    recompute = plan.recompute or oom_retries > 1
    return Plan(row_tokens, recompute, plan.prompt_tokens >> oom_retries, plan.cached_tokens >> oom_retries)


def _set_recomputation(model: Model, plan: Plan) -> None:
    if plan.recompute:
        model.activation_checkpointing_enable({"use_reentrant": False})
    elif model.is_activation_checkpointing:
        model.activation_checkpointing_disable()


def _save(model: Model, weights: Weights, chat: ChatFormat, job: TrainJob, base: Base, folder: Path) -> None:
    """The weights, with all that it takes to serve them as they were trained."""
    weights.save(model, folder)
    chat.template.tokenizer.save_pretrained(folder)
    GenerationConfig(eos_token_id=chat.stop_ids, pad_token_id=chat.stop_ids[0]).save_pretrained(folder)
    Serving(
        base=base,
        context_length=context_length(job.rendering.tokenizer),
        system_prompt=job.rendering.system_prompt,
        dialect=chat.dialect(),
        control_token=chat.control_token.pattern,
    ).write(folder / "serving.json")
