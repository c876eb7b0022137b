"""The workers that train one model together.

Every worker runs the same loop on the same batches, and computes a share of each step's passes. They sum their
gradients, so their weights stay equal. Only the main worker writes files.
"""

import socket
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Any, Self, TypeVar, cast

import torch
from torch import Tensor, distributed
from torch.distributed.fsdp import FSDPModule

from tunegate.models.hardware import Device

T = TypeVar("T")
_BUCKET_ELEMENTS = 2**26


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    size: int = 1
    sharded: bool = False
    """Under FSDP each worker holds a part of the frozen weights, so all must go through the model together."""

    @classmethod
    def current(cls, *, sharded: bool) -> Self:
        if not distributed.is_initialized():
            return cls()
        return cls(distributed.get_rank(), distributed.get_world_size(), sharded)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def shards(self) -> int:
        return self.size if self.sharded else 1

    def share(self, passes: Sequence[T]) -> Iterator[tuple[T, float]]:
        """This worker's passes, each with a weight. Under FSDP, an idle worker gets a dummy pass of weight 0."""
        for start in range(0, len(passes), self.size):
            if start + self.rank < len(passes):
                yield passes[start + self.rank], 1.0
            elif self.sharded:
                yield passes[start], 0.0

    def gather(self, value: T) -> list[T]:
        """Every worker's value, by rank. Waits for all workers."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def reshard(self, model: torch.nn.Module) -> None:
        """Free FSDP's all-gathered weights on every worker.

        Saving frees them on the main worker only, and the workers' next collective calls have to match.
        """
        if self.sharded:
            for module in model.modules():
                if isinstance(module, FSDPModule):
                    module.reshard()

    def sum_gradients(self, weights: Sequence[Any]) -> None:
        for bucket in buckets(weights) if self.size > 1 else []:
            own = [torch.zeros_like(w, dtype=w.grad_dtype) if w.grad is None else w.grad for w in bucket]
            flat = torch.cat([gradient.flatten() for gradient in own])
            distributed.all_reduce(flat)
            for weight, total in zip(bucket, flat.split([weight.numel() for weight in bucket]), strict=True):
                weight.grad = total.view_as(weight)

    def on_main(self, work: Callable[[], T]) -> T:
        """The main worker does the work, and all workers get the result."""
        results: list[Any] = self.gather(work() if self.is_main else None)
        return cast(T, results[0])

    def free_bytes(self, device: Device) -> int:
        """The least free memory per worker, so that all workers split a step into the same micro-batches."""
        neighbours = self.gather(socket.gethostname()).count(socket.gethostname()) if device.kind == "cpu" else 1
        return min(self.gather(device.free_bytes() // neighbours))


SINGLE_PROCESS = ProcessGroup()


def buckets(weights: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Group consecutive weights into buckets, so that each all-reduce copies a bounded amount."""
    ends = accumulate(weight.numel() for weight in weights)
    for _, bucket in groupby(zip(weights, ends, strict=True), lambda pair: pair[1] // _BUCKET_ELEMENTS):
        yield [weight for weight, _ in bucket]
