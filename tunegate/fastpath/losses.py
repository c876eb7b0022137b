"""The two ways to compute each trained token's loss: packed, and plain.

Both yield one forward pass at a time, so that a caller can run its backward pass and free it before the next.
Suffixes give a tensor's shape: N nodes in a row, H nodes whose logits are needed, T trained tokens, V vocabulary.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from tunegate.data.examples import Example
from tunegate.fastpath.masks import ancestry, attention_mask
from tunegate.fastpath.packing import Row, pack

Model = Any  # a transformers model, bare or under peft, which forwards attributes dynamically
Pass = dict[int, Tensor]
"""For some of the examples, by index: the negative log-likelihood of each trained token."""


class Losses(Protocol):
    def __call__(self, model: Model, examples: Sequence[Example]) -> Iterator[Pass]: ...


@dataclass(frozen=True)
class Plain:
    """The stock model, on one example at a time."""

    reason: str

    def __call__(self, model: Model, examples: Sequence[Example]) -> Iterator[Pass]:
        for index, example in enumerate(examples):
            tokens_N = torch.tensor(example.tokens, device=model.device)
            trained_N = torch.tensor(example.trained, device=model.device)
            logits_TV = model(input_ids=tokens_N[None], use_cache=False).logits[0, :-1][trained_N[1:]]
            yield {index: functional.cross_entropy(logits_TV.float(), tokens_N[trained_N], reduction="none")}

    def __str__(self) -> str:
        return f"plain ({self.reason})"


@dataclass(frozen=True)
class Packed:
    """The stock model on prefix trees, with its output head run only where a token is trained."""

    row_tokens: int

    def __call__(self, model: Model, examples: Sequence[Example]) -> Iterator[Pass]:
        for row in pack(examples, self.row_tokens):
            yield _row_losses(model, row, examples)

    def __str__(self) -> str:
        return "packed"


def _row_losses(model: Model, row: Row, examples: Sequence[Example]) -> Pass:
    nodes, targets, counts = [], [], []
    for index, path in row.paths.items():
        example = examples[index]
        positions = [position for position, trained in enumerate(example.trained) if trained]
        nodes += [path[position - 1] for position in positions]
        targets += [example.tokens[position] for position in positions]
        counts.append(len(positions))

    def tensor(values: list[int]) -> Tensor:
        return torch.tensor(values, device=model.device)

    nodes_H, node_of_T = tensor(nodes).unique(return_inverse=True)
    depths_N = tensor(row.depths)
    logits_HV = model(
        input_ids=tensor(row.tokens)[None],
        position_ids=depths_N[None],
        attention_mask=attention_mask(model, ancestry(row, model.device), depths_N),
        logits_to_keep=nodes_H,
        use_cache=False,
    ).logits[0]
    losses_T = -logits_HV.float().log_softmax(-1)[node_of_T, tensor(targets)]
    return dict(zip(row.paths, losses_T.split(counts), strict=True))
