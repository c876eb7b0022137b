"""Loads a base model's weights."""

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig, PreTrainedConfig, PreTrainedModel

from tunegate.errors import InputError, brief
from tunegate.models import memory
from tunegate.models.base import Base
from tunegate.models.hardware import Device


def load_config(base: Base) -> PreTrainedConfig:
    try:
        config: PreTrainedConfig = AutoConfig.from_pretrained(base.id, **base.loading_options())
    except ValueError as error:
        raise InputError(f"model: cannot load {base.id}: {brief(error)}") from error
    return config


def plan_memory(base: Base, device: Device, *, longest: int, rank: int | None = None) -> memory.Plan:
    """Refuses a model that cannot fit, before any weights are downloaded."""
    size = memory.Size.of(load_config(base), base.trust_remote_code)
    nf4 = device.quantization(base.quantization) == "nf4"
    return memory.plan(size, device, nf4=nf4, rank=rank, longest=longest, free=device.free_bytes())


def load_base(base: Base, device: Device) -> PreTrainedModel:
    options = base.loading_options()
    if device.quantization(base.quantization) == "nf4":
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=device.dtype,
        )
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            base.id,
            dtype=device.dtype,
            device_map={"": device.kind},
            use_safetensors=True,  # the alternative is a pickle
            output_loading_info=True,
            **options,
        )
    except OSError as error:
        if not base.is_local and "does not appear to have a file named" not in str(error):
            raise  # the network, which may come back
        raise InputError(f"model: {base.id} has no weights in safetensors format: {brief(error)}") from error
    model: PreTrainedModel = loaded[0]
    if missing := sorted(loaded[1]["missing_keys"]):
        # transformers fills these with random numbers and carries on.
        raise InputError(f"model: {base.id} lacks {len(missing)} of its weights, such as {missing[0]}.")
    _make_repeatable(model)
    return model


def _make_repeatable(model: torch.nn.Module) -> None:
    """Have the frozen model give the same numbers in training as in scoring."""
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        for name, value in list(vars(module).items()):
            if name.endswith("dropout") and isinstance(value, float):
                setattr(module, name, 0.0)
            # On such a CPU, bitsandbytes would repack its weights for bf16 inference at the first evaluation.
            elif name == "support_avx512bf16_for_cpu":
                setattr(module, name, False)
