"""What a method minimises."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from tunegate.config.training import Train
from tunegate.data.examples import Example, examples_of
from tunegate.fastpath.losses import Losses, Model
from tunegate.fastpath.packing import cut
from tunegate.training.crew import ALONE, Crew


@dataclass(frozen=True)
class Tokenized:
    """One record's examples."""

    id: int
    examples: list[Example]

    @classmethod
    def of(cls, row: dict[str, Any]) -> Self:
        return cls(row["id"], examples_of(row))


Records = Sequence[Tokenized]


class Objective(ABC):
    """It is made while the model has the weights that training starts from, before any checkpoint is loaded."""

    rate_factor: ClassVar[float] = 1.0
    """Scales `learning_rate: auto`."""
    examples_at_once: ClassVar[int] = 1
    """How many must fit in memory together."""

    def __init__(self, model: Model, losses: Losses, settings: Train, crew: Crew = ALONE) -> None:
        self.model, self.losses, self.settings, self.crew = model, losses, settings, crew
        self.weights: list[Tensor] = [weight for weight in model.parameters() if weight.requires_grad]

    def accumulate_gradient(self, step: Records, backward: Callable[[Tensor], object]) -> float:
        """Back-propagate the step's loss, and return it. The gradient is the same however the step is cut."""
        total = torch.zeros((), device=self.model.device)
        for loss in self.parts(step):
            backward(loss)
            total += loss.detach()
        self.crew.add_up_gradients(self.weights)
        return sum(self.crew.gather(total.item()))

    @torch.no_grad()
    def mean_loss(self, records: Records) -> float:
        self.model.eval()
        return sum(self.crew.gather(sum(loss.item() for loss in self.parts(records))))

    @abstractmethod
    def parts(self, records: Records) -> Iterator[Tensor]:
        """What each of this process's passes adds to the records' mean loss."""

    def passes(self, units: Records) -> Iterator[tuple[Records, float]]:
        """This process's passes, each with its weight. A unit's examples go through the model together."""
        everyones = cut([unit.examples for unit in units], self.losses.row_tokens, self.crew.size)
        return self.crew.share([[units[index] for index in indexes] for indexes in everyones])

    def read(self, units: Records) -> list[Tensor]:
        """One pass: the loss of each example's trained tokens."""
        return self.losses(self.model, [example for unit in units for example in unit.examples])

    def save(self, checkpoint: Path) -> None:  # noqa: B027
        """For an objective that keeps something between steps."""

    def load(self, checkpoint: Path) -> None:  # noqa: B027
        """Read back what `save` wrote."""
