"""Each trained token's loss by the stock model: plain, and packed.

Suffixes give a tensor's shape: N nodes in a row, H nodes whose logits are needed, T trained tokens, V vocabulary.
"""

import inspect
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, Self

import torch
from torch import Tensor
from torch.nn import functional

from tunegate.data.examples import Example
from tunegate.fastpath.attention import ancestry, attention_mask
from tunegate.fastpath.packing import Row, pack
from tunegate.models.memory import LossPath

Model = Any  # a transformers model, bare or under peft, which forwards attributes dynamically


def bare(model: Model) -> Model:
    """The transformers model. An adapter's layers stay in it."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def takes(model: Model, argument: str) -> bool:
    return argument in inspect.signature(type(bare(model)).forward).parameters


def on_the_host(losses: list[Tensor]) -> list[Tensor]:
    """One pass's losses, in one transfer. They are cloned, since a pickled view would take all of them along."""
    return [each.clone() for each in torch.cat(losses).cpu().split(list(map(len, losses)))]


class Losses(Protocol):
    @property
    def row_tokens(self) -> int:
        """The most tokens in one pass."""

    @property
    def path(self) -> LossPath: ...

    def __call__(self, model: Model, examples: Sequence[Example]) -> list[Tensor]:
        """One pass. For each example, the negative log-likelihood of each trained token."""


@dataclass(frozen=True)
class Plain:
    """The stock model on one example at a time."""

    reason: str
    row_tokens: int = 0
    path: ClassVar[LossPath] = "plain"

    def __call__(self, model: Model, examples: Sequence[Example]) -> list[Tensor]:
        return [self._one(model, example) for example in examples]

    def _one(self, model: Model, example: Example) -> Tensor:
        tokens_N = torch.tensor(example.tokens, device=model.device)
        nodes_T = (torch.tensor(example.trained).nonzero()[:, 0] - 1).to(model.device)
        if takes(model, "logits_to_keep"):
            logits_TV = model(input_ids=tokens_N[None], logits_to_keep=nodes_T, use_cache=False).logits[0]
        else:
            logits_TV = model(input_ids=tokens_N[None], use_cache=False).logits[0, nodes_T]
        return functional.cross_entropy(logits_TV.float(), tokens_N[nodes_T + 1], reduction="none")

    def __str__(self) -> str:
        return f"plain ({self.reason})"


@dataclass(frozen=True)
class Targets:
    """Examples as one row, and for each trained token the node that predicts it."""

    row: Row
    depths_N: Tensor
    nodes_T: Tensor
    tokens_T: Tensor
    counts: list[int]

    @classmethod
    def of(cls, examples: Sequence[Example], device: torch.device) -> Self:
        [row] = pack(examples, sys.maxsize)
        places = [[at for at, trained in enumerate(example.trained) if trained] for example in examples]
        nodes = [row.paths[index][at - 1] for index, own in enumerate(places) for at in own]
        tokens = [examples[index].tokens[at] for index, own in enumerate(places) for at in own]
        depths_N, nodes_T, tokens_T = (torch.tensor(each, device=device) for each in (row.depths, nodes, tokens))
        return cls(row, depths_N, nodes_T, tokens_T, list(map(len, places)))

    def by_example(self, losses_T: Tensor) -> list[Tensor]:
        return list(losses_T.split(self.counts))


@dataclass(frozen=True)
class Packed:
    """The stock model on examples that are packed into one prefix tree, under a dense attention mask."""

    row_tokens: int
    path: ClassVar[LossPath] = "packed"

    def __call__(self, model: Model, examples: Sequence[Example]) -> list[Tensor]:
        targets = Targets.of(examples, model.device)
        nodes_H, node_of_T = targets.nodes_T.unique(return_inverse=True)
        logits_HV = model(
            input_ids=torch.tensor([targets.row.tokens], device=model.device),
            position_ids=targets.depths_N[None],
            attention_mask=attention_mask(model, ancestry(targets.row, model.device), targets.depths_N),
            logits_to_keep=nodes_H,
            use_cache=False,
        ).logits[0]
        return targets.by_example(-logits_HV.float().log_softmax(-1)[node_of_T, targets.tokens_T])

    def __str__(self) -> str:
        return "packed"
