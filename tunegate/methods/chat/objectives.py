"""The objectives of chat models: next-token prediction, DPO, KTO, and the losses that TRL computes.

A tensor's suffix gives its shape: `_P` has one value for each preference pair, and `_R` one for each record.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, Self

import torch
from torch import Tensor
from torch.nn import functional

from tunegate.config.training import DpoTrain, KtoTrain, Train
from tunegate.data.examples import Example, examples_of
from tunegate.fastpath.losses import Losses, Model, on_the_host
from tunegate.fastpath.packing import cut
from tunegate.models.memory import Plan
from tunegate.training.distributed import SINGLE_PROCESS, ProcessGroup
from tunegate.training.job import OwnTrain
from tunegate.training.recipe import Objective, Reference

_REFERENCE_MARGINS = "reference_margins.json"
_NO_ROOM = Plan(row_tokens=0, recompute=False)


@dataclass(frozen=True)
class TokenizedRecord:
    id: int
    examples: list[Example]

    @classmethod
    def of(cls, row: dict[str, Any]) -> Self:
        return cls(row["id"], examples_of(row))


ChatBatch = Sequence[TokenizedRecord]


@dataclass
class ChatObjective(Objective[ChatBatch], Generic[OwnTrain]):
    model: Model
    loss_fn: Losses
    """The fused, packed or plain way to compute each token's loss."""
    settings: OwnTrain
    reference: Reference | None = None
    group: ProcessGroup = SINGLE_PROCESS
    autocast: Callable[[], AbstractContextManager[Any]] = nullcontext
    tokenizer: Any = None
    _: KW_ONLY
    max_length: int = 2**31
    plan: Plan = _NO_ROOM
    """It has the room for generating answers."""
    watched_beta: float | None = None

    rate_factor: ClassVar[float] = 1.0
    """Scales `learning_rate: auto`."""

    @property
    def beta(self) -> float:
        beta = self.settings.kl_weight if self.model.training else self.watched_beta or self.settings.kl_weight
        assert beta
        return beta

    def passes(self, records: ChatBatch) -> Iterator[tuple[ChatBatch, float]]:
        """This worker's passes, each with its weight. A record's examples stay in one pass."""
        all_passes = cut([record.examples for record in records], self.loss_fn.row_tokens, self.group.size)
        return self.group.share([[records[index] for index in indexes] for indexes in all_passes])

    def token_losses(self, records: ChatBatch) -> list[Tensor]:
        """One forward pass: for each example, the loss of each trained token."""
        with self.autocast():
            return self.loss_fn(self.model, [example for record in records for example in record.examples])

    @torch.no_grad()
    def all_token_losses(self, examples: Sequence[Example]) -> list[Tensor]:
        """The workers share the passes, and each gets the losses of all the examples, on the CPU."""
        own: dict[int, Tensor] = {}
        for records, _ in self.passes([TokenizedRecord(at, [example]) for at, example in enumerate(examples)]):
            own.update(zip([record.id for record in records], on_the_host(self.token_losses(records)), strict=True))
        found = {at: losses for each in self.group.gather(own) for at, losses in each.items()}
        return [found[at] for at in range(len(examples))]


class NextToken(ChatObjective[Train]):
    """The mean loss of the trained tokens."""

    def losses(self, batch: ChatBatch) -> Iterator[Tensor]:
        singles = [TokenizedRecord(record.id, [example]) for record in batch for example in record.examples]
        count = sum(sum(single.examples[0].trained) for single in singles)
        for records, weight in self.passes(singles):
            yield torch.cat(self.token_losses(records)).sum() * weight / count


@dataclass
class Preference(ChatObjective[DpoTrain]):
    """The DPO loss. A pair's margin is the log-probability of its chosen answer less that of its rejected one."""

    _reference_margins: dict[int, float] = field(default_factory=dict, init=False)

    rate_factor = 0.1

    def losses(self, batch: ChatBatch) -> Iterator[Tensor]:
        self._add_reference_margins([pair for pair in batch if pair.id not in self._reference_margins])
        for pairs, weight in self.passes(batch):
            margins_P = self._margins(pairs)
            reference_P = margins_P.new_tensor([self._reference_margins[pair.id] for pair in pairs])
            yield -functional.logsigmoid(self.beta * (margins_P - reference_P)).sum() * weight / len(batch)

    def save(self, checkpoint: Path) -> None:
        (checkpoint / _REFERENCE_MARGINS).write_text(json.dumps(list(self._reference_margins.items())))

    def load(self, checkpoint: Path) -> None:
        self._reference_margins = dict(json.loads((checkpoint / _REFERENCE_MARGINS).read_bytes()))

    def _add_reference_margins(self, unseen: ChatBatch) -> None:
        """Compute and cache the reference model's margins for these pairs.

        This happens when a pair first comes up, so a run that ends early spends nothing on the others.
        """
        assert self.reference
        own: dict[int, float] = {}
        with self.reference.active():
            for pairs, _ in self.passes(unseen):
                own.update(zip([pair.id for pair in pairs], self._margins(pairs).tolist(), strict=True))
        for found in self.group.gather(own):
            self._reference_margins |= found

    def _margins(self, pairs: ChatBatch) -> Tensor:
        chosen_P, rejected_P = torch.stack([each.sum() for each in self.token_losses(pairs)]).view(-1, 2).unbind(1)
        return rejected_P - chosen_P


@dataclass(kw_only=True)
class Kto(ChatObjective[KtoTrain]):
    """The KTO loss: good answers become likelier than under the reference, and bad ones less likely.

    The reference point, `drift`, is KTO's estimate of the KL divergence from mismatched prompts and answers.
    """

    is_good: Mapping[int, bool]
    weights: Mapping[bool, float]
    """Of a good and of a bad answer."""

    rate_factor = 0.02  # docs/kto.md has the trial behind this

    def losses(self, batch: ChatBatch) -> Iterator[Tensor]:
        assert self.reference
        own = [record.examples[0] for record in batch]
        mismatched = [self._with_answer_of(own[at - 1], each) for at, each in enumerate(own) if len(own) > 1]
        with self.reference.active():
            before = [each.sum().item() for each in self.all_token_losses(own + mismatched)]
        now = [each.sum().item() for each in self.all_token_losses(mismatched)]
        drift = max(0.0, (sum(before[len(own) :]) - sum(now)) / len(own))
        reference = dict(zip([record.id for record in batch], before, strict=False))
        for records, weight in self.passes(batch):
            losses_R = torch.stack([each.sum() for each in self.token_losses(records)])
            log_ratios_R = losses_R.new_tensor([reference[record.id] for record in records]) - losses_R
            marks = [self.is_good[record.id] for record in records]
            signs_R = losses_R.new_tensor([1 if mark else -1 for mark in marks])
            weights_R = losses_R.new_tensor([self.weights[mark] for mark in marks])
            yield (weights_R * torch.sigmoid(self.beta * signs_R * (drift - log_ratios_R))).sum() * weight / len(batch)

    def _with_answer_of(self, answering: Example, asking: Example) -> Example:
        end, start = asking.trained.index(True), answering.trained.index(True)
        tokens = (asking.tokens[:end] + answering.tokens[start:])[: self.max_length]
        return Example(tokens, [at >= end for at in range(len(tokens))])
