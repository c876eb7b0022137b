"""Early stopping, and the choice of the best step, on rows that are neither trained on nor scored by the gate."""

from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

_BEST = "best.safetensors"


@dataclass
class EarlyStopper:
    weights: dict[str, torch.nn.Parameter]
    every_steps: int
    patience: int | None
    losses: dict[int, float]
    """The early-stopping loss by step. The trainer's state shares this dictionary, so checkpoints include it."""
    _best: dict[str, torch.Tensor] = field(default_factory=dict)

    def record(self, step: int, loss: float) -> None:
        self.losses[step] = loss
        if self._best_step() == step:
            self._best = {name: weight.detach().to("cpu", copy=True) for name, weight in self.weights.items()}

    def should_stop(self) -> bool:
        best = self._best_step()
        return self.patience is not None and sum(step > best for step in self.losses) >= self.patience

    def restore_best(self) -> int:
        for name, weight in self.weights.items():
            weight.data.copy_(self._best[name])
        return self._best_step()

    def save(self, checkpoint: Path) -> None:
        save_file(self._best, checkpoint / _BEST)

    def load(self, checkpoint: Path) -> None:
        self._best = load_file(checkpoint / _BEST)

    def _best_step(self) -> int:
        return min(self.losses, key=self.losses.__getitem__, default=0)
