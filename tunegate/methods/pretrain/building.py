"""Loads a language model in float32, or builds one with random weights."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tunegate.errors import InputError
from tunegate.models.base import SCRATCH, Base
from tunegate.models.hardware import Device
from tunegate.models.loading import load_base

_BLOCK_OUTPUTS = ("o_proj", "down_proj", "c_proj")


def open_model(base: Base, weights: Path | None, design: Path, device: Device, *, seed: int = 0, **changes: Any) -> Any:
    """`design` has the configuration for a base of random weights, and `changes` apply to that."""
    if weights or base.id != SCRATCH:
        source = base.model_copy(update={"id": str(weights)}) if weights else base
        return load_base(source, Device(device.kind, torch.float32))
    torch.manual_seed(seed)
    config = AutoConfig.from_pretrained(design, **changes)
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32).to(device.kind)


def add_dropout(model: torch.nn.Module, share: float) -> None:
    """Llama's own falls on the attention weights, which rules the fast kernels out."""
    outputs = [module for name, module in model.named_modules() if name.endswith(_BLOCK_OUTPUTS)]
    if not outputs:
        raise InputError("model.dropout: tunegate does not know where this model's blocks end. Set it to 0.")
    for module in outputs:
        module.register_forward_hook(lambda own, _, output: torch.nn.functional.dropout(output, share, own.training))


def token_losses(model: Any, windows_BT: torch.Tensor, bos: int | None) -> torch.Tensor:
    """Of each token but a window's first. `bos` takes the place of that one, for a model that is lost without it."""
    inputs_BT = windows_BT[:, :-1].clone()
    if bos is not None:
        inputs_BT[:, 0] = bos
    logits_BTV = model(input_ids=inputs_BT, use_cache=False).logits
    targets_BT = windows_BT[:, 1:]
    flat = torch.nn.functional.cross_entropy(logits_BTV.flatten(0, 1).float(), targets_BT.flatten(), reduction="none")
    return flat.view(targets_BT.shape)
