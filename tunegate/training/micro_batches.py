"""The mean loss of a batch of equally shaped tensors, computed in micro-batches that fit in memory.

The micro-batch size comes from measuring the activations that autograd saves for one example.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tunegate.config.training import PretrainTrain
from tunegate.errors import InputError
from tunegate.models.hardware import WORKSPACE_BYTES, Device
from tunegate.models.memory import optimizer_bytes
from tunegate.training.distributed import ProcessGroup
from tunegate.training.job import MAX_OOM_RETRIES, TrainJob
from tunegate.training.recipe import Objective, Passes
from tunegate.wording import gibibytes

_SLACK = 2  # the saved activations, and as much again for their gradients and the allocator


@dataclass(frozen=True)
class TensorBatch:
    """Examples of one shape, along the first dimension of each tensor."""

    tensors: dict[str, Tensor]
    tokens_each: int

    def __len__(self) -> int:
        return len(next(iter(self.tensors.values())))

    def split(self, size: int) -> list["TensorBatch"]:
        return [
            TensorBatch({name: tensor[at : at + size] for name, tensor in self.tensors.items()}, self.tokens_each)
            for at in range(0, len(self), size)
        ]


class MeanLoss(Objective[TensorBatch]):
    def __init__(
        self,
        model: torch.nn.Module,
        example_losses: Callable[[Any, TensorBatch], Tensor],
        job: TrainJob,
        device: Device,
        group: ProcessGroup,
    ) -> None:
        """`example_losses` gets the model, perhaps compiled, and a micro-batch. Call `fit` before the first step."""
        self._model = model.train()
        self._example_losses = example_losses
        self._job, self._device, self._group = job, device, group
        self._compiled = torch.compile(model) if job.settings.compile else model
        self._pass_tokens = 1

    def losses(self, batch: TensorBatch) -> Iterator[Tensor]:
        most = self._job.settings_as(PretrainTrain).micro_batch or len(batch)
        size = max(1, min(self._pass_tokens // batch.tokens_each, -(-len(batch) // self._group.size), most))
        for part, _ in self._group.share(batch.split(size)):
            with self._device.autocast():
                losses = self._example_losses(self._compiled if self._model.training else self._model, part)
            yield losses.sum() / len(batch)

    def fit(self, heaviest: TensorBatch, enable_checkpointing: Callable[[], None]) -> Passes:
        """Size the micro-batches, and switch activation checkpointing on if one example needs it."""
        settings = self._job.settings
        retries = self._job.oom_retries
        free = self._group.free_bytes(self._device)
        parameters = sum(weight.numel() for weight in self._model.parameters())
        fixed = parameters * (optimizer_bytes(settings) + 2) + WORKSPACE_BYTES  # and autocast's copy of the weights
        each = self._kept_bytes(heaviest) * _SLACK
        recomputes = self._job.settings_as(PretrainTrain).activation_checkpointing
        if recomputes is None:
            recomputes = fixed + each > free or retries > 1
        if recomputes:
            enable_checkpointing()
            blocks = max(len(part) for part in self._model.modules() if isinstance(part, torch.nn.ModuleList))
            each = min(each, self._kept_bytes(heaviest) * _SLACK + each // blocks)
        if fixed + each > free:
            raise InputError(
                f"The model does not fit: training needs about {gibibytes(fixed + each)} beside the weights, and "
                f"{gibibytes(free)} is free ({parameters / 1e6:,.0f}M parameters, {heaviest.tokens_each:,} tokens).\n"
                "Choose a smaller model or shorter examples, or set train.optimizer: adamw_8bit and "
                "train.gradients: bf16."
            )
        examples = min((free - fixed) // each, settings.batch_size)
        examples >>= retries  # halved for each out-of-memory retry
        self._pass_tokens = 1 if retries >= MAX_OOM_RETRIES else max(1, examples) * heaviest.tokens_each
        return Passes(heaviest.tokens_each, "compiled" if settings.compile else "plain", self._pass_tokens, recomputes)

    def _kept_bytes(self, batch: TensorBatch) -> int:
        """What one example saves for the backward pass. The tensors are counted and dropped, so counting is cheap."""
        shapes = {shape for w in self._model.parameters() for shape in (w.shape, w.shape[::-1]) if len(shape) > 1}
        total = 0

        def count(tensor: Tensor) -> None:
            nonlocal total
            is_weight = tensor.shape in shapes and _comes_from_a_weight(tensor)
            total += 0 if is_weight else tensor.nbytes

        with torch.autograd.graph.saved_tensors_hooks(count, lambda nothing: torch.empty(0)), self._device.autocast():
            self._example_losses(self._model, batch.split(1)[0])
        return max(1, total)


def _comes_from_a_weight(tensor: Tensor) -> bool:
    """Autograd saves a weight as it is, or transposed, or cast, or both."""
    node = tensor.grad_fn
    while node and node.name().startswith(("TBackward", "ToCopyBackward")):
        node = node.next_functions[0][0]
    return tensor.requires_grad and (node is None or hasattr(node, "variable"))
