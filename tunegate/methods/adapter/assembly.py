"""Puts a model, its adapter and the way to compute its losses together, within the memory that is free."""

import logging
from dataclasses import dataclass, replace
from typing import Any, Self

from peft import LoraConfig, get_peft_model, load_peft_weights, set_peft_model_state_dict
from transformers import set_seed

from tunegate.errors import InputError, TunegateError, brief
from tunegate.fastpath.choice import can_fuse, choose_losses, plain
from tunegate.fastpath.fused import Fused
from tunegate.fastpath.losses import Losses, Model
from tunegate.models.hardware import Device, training_device
from tunegate.models.loading import budget_for, load_base, load_config
from tunegate.models.memory import Plan
from tunegate.training.crew import Crew
from tunegate.training.job import TrainJob

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Assembly:
    device: Device
    plan: Plan
    model: Model
    losses: Losses

    @classmethod
    def of(cls, job: TrainJob, crew: Crew, examples_at_once: int) -> Self:
        settings, device = job.settings, training_device(job.settings.precision)
        budget = budget_for(job.base, device, longest=job.longest, crew=crew)
        budget = replace(budget, rank=settings.lora.rank, examples_at_once=examples_at_once)
        hopeful = can_fuse(load_config(job.base)) and not crew.sharded and not settings.lora.dropout
        plan = budget.plan(fused=hopeful).squeezed(job.squeeze)
        model = _add_adapter(load_base(job.base, device, shards=crew.shards), job).train()
        _apply(plan, model)
        losses: Any = _choose_losses(model, job, plan)
        if len(ways := set(crew.gather(f"{losses} in {device.precision}"))) > 1:  # each would cut a step its own way
            raise TunegateError(
                f"The workers compute in different ways: {' and '.join(sorted(ways))}.\n"
                "Use machines that are alike, or set train.precision: fp32."
            )
        if not isinstance(losses, Fused):
            plan = budget.plan(fused=False).squeezed(job.squeeze)
            losses = replace(losses, row_tokens=min(losses.row_tokens, plan.row_tokens))
            _apply(plan, model)
            if settings.compile:
                logger.warning("train.compile has no effect, since the model does not take the fused path.")
        return cls(device, plan, model, losses)


def _apply(plan: Plan, model: Model) -> None:
    if plan.recompute:
        model.activation_checkpointing_enable({"use_reentrant": False})


def _choose_losses(model: Model, job: TrainJob, plan: Plan) -> Losses:
    if job.settings.lora.dropout:
        return plain("examples that share a prefix would share its dropout")
    return choose_losses(model, longest=job.longest, row_tokens=plan.row_tokens, compiled=job.settings.compile)


def _add_adapter(base: Model, job: TrainJob) -> Model:
    lora = job.settings.lora
    set_seed(job.settings.seed)
    config = LoraConfig(
        task_type="CAUSAL_LM",
        target_modules="all-linear",
        r=lora.rank,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
    )
    try:
        model = get_peft_model(base, config, revision=job.base.loading_options()["revision"])
    except ValueError as error:  # as for dropout on the experts of a mixture
        raise InputError(f"train.lora does not fit {job.base.id}: {brief(error)}") from error
    if job.start:
        loaded: Any = set_peft_model_state_dict(model, load_peft_weights(str(job.start), device="cpu"))
        if loaded.unexpected_keys or any("lora_" in name for name in loaded.missing_keys):
            raise TunegateError(f"The adapter in {job.start} does not fit the model's layers. Set start_from: base.")
    return model
