"""What a method gives the training loop. Three choices in a recipe are independent of each other:

- the objective, which turns a batch into a loss;
- the weights that learn (see `weights.py`);
- the reference, if the objective compares the model with a frozen one.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor

from tunegate.config.models import Quantization
from tunegate.training.weights import Weights, trainable

Batch = TypeVar("Batch", bound=Sized)


class Objective(ABC, Generic[Batch]):
    @abstractmethod
    def losses(self, batch: Batch) -> Iterator[Tensor]:
        """One loss for each of this worker's passes. Summed over all workers, they are the batch's mean loss."""

    def watched_loss(self, batch: Batch) -> float:
        """This worker's part of the figure that early stopping and the search go by. Lower is better."""
        return sum(part.item() for part in self.losses(batch))

    def measures(self) -> dict[str, float]:
        """Figures of the last step besides its loss, the same on every worker."""
        return {}

    def save(self, checkpoint: Path) -> None:
        """Store any state that the objective keeps between steps."""

    def load(self, checkpoint: Path) -> None:
        """Read back what `save` wrote."""


class Reference:
    """A frozen copy of the trainable weights, taken before training and before any checkpoint is loaded.

    It is swapped into the model, so the reference of an adapter costs a second adapter and not a second model.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._frozen = {weight: weight.detach().clone() for weight in trainable(model).values()}

    @contextmanager
    def active(self) -> Iterator[None]:
        """Inside the block, the model computes as the reference."""
        current = {weight: weight.data for weight in self._frozen}
        was_training = self._model.training
        try:
            for weight, frozen in self._frozen.items():
                weight.data = frozen
            self._model.eval()
            with torch.no_grad():
                yield
        finally:
            for weight, data in current.items():
                weight.data = data
            self._model.train(was_training)


class Batches(Protocol[Batch]):
    """A method's training data."""

    epoch_steps: int
    epoch_tokens: int

    def at(self, step: int) -> Batch:
        """The batch of this step.

        A batch follows from the seed and the step alone, so a resumed run and every worker get the same one.
        """

    def heaviest(self) -> Batch:
        """The batch that takes the most memory."""

    def watched(self) -> Iterable[Batch]:
        """The rows for early stopping, the same at each call."""

    def tokens(self, batch: Batch) -> int: ...


@dataclass(frozen=True)
class Passes:
    """How a step is computed, for the training report."""

    longest: int
    computation: str
    pass_tokens: int
    activation_checkpointing: bool
    quantization: Quantization = "none"
    estimated_memory_bytes: int | None = None


@dataclass(frozen=True)
class Recipe:
    model: torch.nn.Module
    objective: Objective[Any]
    weights: Weights
    batches: Batches[Any]
    passes: Passes
    width: int
    rate_factor: float
    """The factor on the learning rate that `auto` derives from the model's width."""
    save: Callable[[Path], None]
    """Writes the trained version into a folder."""
    other_bytes: int = 0
    """The size of the files that `save` writes beside the trained weights."""
    draw_samples: Callable[[int, int, bool], Path | None] = lambda step, steps, is_last: None
    """A picture of how the model does after this step, if one is due."""
