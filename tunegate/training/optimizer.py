"""AdamW with gradient clipping, loss scaling for fp16, and optionally gradients in bf16."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tunegate.config.training import Train
from tunegate.errors import InputError
from tunegate.models.hardware import Device
from tunegate.training.distributed import ProcessGroup, buckets

_STATE, _SCALER = "optimizer.pt", "scaler.pt"


class Optimizer:
    def __init__(
        self, weights: list[Any], betas: tuple[float, float], settings: Train, device: Device, group: ProcessGroup
    ) -> None:
        self._weights, self._clip, self._group = weights, settings.clip, group
        self._has_bf16_gradients = settings.gradients == "bf16"
        if self._has_bf16_gradients and device.dtype == torch.float16:
            raise InputError("train.gradients: this GPU has no bf16. Choose fp32.")
        _keep_gradients_in(torch.bfloat16 if self._has_bf16_gradients else torch.float32, weights)
        self._scaler = torch.amp.GradScaler(device.kind, enabled=device.dtype == torch.float16)
        self._scaler.scale(torch.zeros((), device=device.kind))  # starts the scaler, even on a worker without a pass
        self._adamw = _adamw(weights, betas, settings)

    def backward(self, loss: Tensor) -> None:
        self._scaler.scale(loss).backward()

    def step(self, rate: float) -> None:
        for parameters in self._adamw.param_groups:
            parameters["lr"] = rate
        self._group.sum_gradients(self._weights)
        if self._has_bf16_gradients:
            self._step_by_bucket()
        else:
            self._scaler.unscale_(self._adamw)
            if self._clip:
                torch.nn.utils.clip_grad_norm_(self._weights, self._clip)
            self._scaler.step(self._adamw)
            self._scaler.update()
        self._adamw.zero_grad()

    def save(self, checkpoint: Path) -> None:
        torch.save(self._adamw.state_dict(), checkpoint / _STATE)
        if self._scaler.is_enabled():
            torch.save(self._scaler.state_dict(), checkpoint / _SCALER)

    def load(self, checkpoint: Path) -> None:
        state = torch.load(checkpoint / _STATE, map_location="cpu", weights_only=True)
        scaler = torch.load(checkpoint / _SCALER, weights_only=True) if (checkpoint / _SCALER).exists() else None
        self._adamw.load_state_dict(state)
        if scaler:
            self._scaler.load_state_dict(scaler)

    def _step_by_bucket(self) -> None:
        """Clip the bf16 gradients, and take the step for one bucket of weights at a time.

        AdamW needs float32 gradients, and converting all at once would take the memory that bf16 saves.
        """
        gradients = {weight: weight.grad for weight in self._weights if weight.grad is not None}
        norm = torch.stack([each.norm(dtype=torch.float32) for each in gradients.values()]).norm()
        factor = (self._clip / (norm + 1e-6)).clamp(max=1) if self._clip else 1
        self._adamw.zero_grad()
        for bucket in buckets(list(gradients)):
            _keep_gradients_in(torch.float32, bucket)
            for weight in bucket:
                weight.grad = gradients.pop(weight).float() * factor
            self._adamw.step()
            self._adamw.zero_grad()
            _keep_gradients_in(torch.bfloat16, bucket)


def _keep_gradients_in(dtype: torch.dtype, weights: list[Any]) -> None:
    for weight in weights:
        weight.grad_dtype = dtype


def _adamw(weights: list[Tensor], betas: tuple[float, float], settings: Train) -> torch.optim.Optimizer:
    groups: list[dict[str, Any]] = [
        {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": settings.weight_decay},
        {"params": [weight for weight in weights if weight.ndim <= 1], "weight_decay": 0.0},
    ]
    if settings.optimizer == "adamw":
        return torch.optim.AdamW(groups, betas=betas, fused=True)
    from bitsandbytes.optim.adamw import AdamW8bit

    return AdamW8bit(groups, betas=betas)
