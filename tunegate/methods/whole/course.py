"""What a method gives the training loop."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Batch:
    """Examples of one shape, along the first dimension of each tensor."""

    tensors: dict[str, Tensor]
    tokens_each: int

    def __len__(self) -> int:
        return len(next(iter(self.tensors.values())))

    def pieces(self, size: int) -> list["Batch"]:
        return [
            Batch({name: tensor[at : at + size] for name, tensor in self.tensors.items()}, self.tokens_each)
            for at in range(0, len(self), size)
        ]


class Course(ABC):
    """A model with float32 weights, and its data."""

    model: torch.nn.Module
    width: int
    rate_factor: float
    """Scales `learning_rate: auto`."""
    epoch_steps: int
    epoch_tokens: int
    frozen_bytes: int = 0
    """What is saved beside the trained weights."""

    @abstractmethod
    def batch(self, step: int) -> Batch:
        """It follows from the seed and the step alone, so a resumed run and each worker of a crew get the same."""

    @abstractmethod
    def heaviest(self) -> Batch:
        """The batch that takes the most memory."""

    @abstractmethod
    def watched(self) -> Iterator[Batch]:
        """The same at each call."""

    @abstractmethod
    def losses(self, model: torch.nn.Module, batch: Batch) -> Tensor:
        """Of each example. `model` may be the compiled one."""

    @abstractmethod
    def recompute_blocks(self) -> None: ...

    @abstractmethod
    def save(self, folder: Path) -> None: ...

    def illustrate(self, step: int, is_last: bool, steps: int) -> Path | None:
        """A picture of how the model does now, if one is due."""
        return None


def draws(*seeds: int) -> np.random.Generator:
    return np.random.default_rng(seeds)
