"""Finds how many examples fit in one pass, by counting what the backward pass would need of one."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from tunegate.config.training import Train
from tunegate.errors import InputError
from tunegate.methods.whole.course import Batch, Course
from tunegate.models.hardware import WORKSPACE_BYTES
from tunegate.training.job import MOST_SQUEEZE
from tunegate.wording import gibibytes

_SLACK = 2  # what is kept, and as much again for its gradients and the allocator


@dataclass(frozen=True)
class Fit:
    pass_tokens: int
    recomputes: bool
    most_examples: int | None
    longest: int
    """Tokens in an example of the heaviest batch."""

    def pieces(self, batch: Batch, workers: int) -> list[Batch]:
        size = min(self.pass_tokens // batch.tokens_each, -(-len(batch) // workers), self.most_examples or len(batch))
        return batch.pieces(max(1, size))


def fit(course: Course, losses: Callable[[Batch], Tensor], settings: Train, *, free: int, squeeze: int) -> Fit:
    """`free` is what is left beside the weights."""
    parameters = sum(weight.numel() for weight in course.model.parameters())
    gradients, moments = 2 if settings.gradients == "bf16" else 4, 2 if settings.optimizer == "adamw_8bit" else 8
    fixed = parameters * (gradients + moments + 2) + WORKSPACE_BYTES  # and autocast's copy of the weights
    heaviest = course.heaviest()
    each = whole = _kept_bytes(course, losses, heaviest) * _SLACK
    recomputes = settings.activation_checkpointing
    if recomputes is None:
        recomputes = fixed + each > free or squeeze > 1
    if recomputes:
        course.recompute_blocks()
        blocks = max(len(part) for part in course.model.modules() if isinstance(part, torch.nn.ModuleList))
        each = min(whole, _kept_bytes(course, losses, heaviest) * _SLACK + whole // blocks)
    if fixed + each > free:
        raise InputError(
            f"The model does not fit: training needs about {gibibytes(fixed + each)} beside the weights, and "
            f"{gibibytes(free)} is free ({parameters / 1e6:,.0f}M parameters, {heaviest.tokens_each:,} tokens).\n"
            "Choose a smaller model or shorter examples, or set train.optimizer: adamw_8bit and train.gradients: bf16."
        )
    examples = min((free - fixed) // each, settings.batch_size) >> squeeze
    tokens = 1 if squeeze >= MOST_SQUEEZE else max(1, examples) * heaviest.tokens_each
    return Fit(tokens, recomputes, settings.micro_batch, heaviest.tokens_each)


def _kept_bytes(course: Course, losses: Callable[[Batch], Tensor], batch: Batch) -> int:
    """For one example. Nothing is kept meanwhile, so the count itself takes little memory."""
    shapes = {shape for w in course.model.parameters() for shape in (w.shape, w.shape[::-1]) if len(shape) > 1}
    total = 0

    def count(tensor: Tensor) -> None:
        nonlocal total
        is_weight = tensor.shape in shapes and _comes_from_a_weight(tensor)
        total += 0 if is_weight else tensor.nbytes

    with torch.autograd.graph.saved_tensors_hooks(count, lambda nothing: torch.empty(0)):
        losses(batch.pieces(1)[0])
    return max(1, total)


def _comes_from_a_weight(tensor: Tensor) -> bool:
    """A weight is saved as it is, or transposed, or cast, or both."""
    node = tensor.grad_fn
    while node and node.name().startswith(("TBackward", "ToCopyBackward")):
        node = node.next_functions[0][0]
    return tensor.requires_grad and (node is None or hasattr(node, "variable"))
