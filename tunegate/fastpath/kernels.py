"""The fused decoder's arithmetic, with hand-written backward passes.

It has element-wise functions, LoRA projections and an output head that keeps no logits. A derivative may overwrite the
gradient that it is given. Suffixes give a tensor's shape: N nodes in a row, T trained tokens, D the model's width,
I inputs, O outputs, R the ranks of several layers together, V vocabulary, C one chunk of the vocabulary.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tunegate.models.memory import LOGITS_AT_ONCE

Layer = Any  # a linear layer of torch or bitsandbytes, bare or under peft
_LEAST_CHUNK = 512


def _inverse_rms(x: Tensor, epsilon: float) -> Tensor:
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    return torch.rsqrt(length.square() / x.shape[-1] + epsilon)


def norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return (x * _inverse_rms(x, epsilon)).to(x.dtype).mul_(weight)


def norm_derivative(gradient: Tensor, x: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor]:
    scale = _inverse_rms(x, epsilon)
    gradient = gradient.float().mul_(weight)
    along = torch.linalg.vecdot(gradient, x.float())[..., None] * scale.square() / x.shape[-1]
    return (gradient.addcmul_(x, along, value=-1).mul_(scale).to(x.dtype),)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate).mul_(up)


def swiglu_derivative(gradient: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    of_up = functional.silu(gate).mul_(gradient)
    return torch.ops.aten.silu_backward(gradient.mul_(up), gate), of_up


def geglu(gate: Tensor, up: Tensor) -> Tensor:
    return functional.gelu(gate, approximate="tanh").mul_(up)


def geglu_derivative(gradient: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    of_up = functional.gelu(gate, approximate="tanh").mul_(gradient)
    return torch.ops.aten.gelu_backward(gradient.mul_(up), gate, approximate="tanh"), of_up


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary position embedding, of as many features as `cos` has. The derivative is the rotation by `-sin`."""
    width = cos.shape[-1]
    half = cos.shape[-1] // 2
    turned = x * functional.pad(cos, (0, x.shape[-1] - width), value=1)
    turned[..., :half].addcmul_(x[..., half:width], sin[..., :half], value=-1)
    turned[..., half:width].addcmul_(x[..., :half], sin[..., half:])
    return turned


class Kernels(NamedTuple):
    norm: Callable[..., Tensor] = norm
    norm_derivative: Callable[..., tuple[Tensor, ...]] = norm_derivative
    swiglu: Callable[..., Tensor] = swiglu
    swiglu_derivative: Callable[..., tuple[Tensor, ...]] = swiglu_derivative
    geglu: Callable[..., Tensor] = geglu
    geglu_derivative: Callable[..., tuple[Tensor, ...]] = geglu_derivative
    rotate: Callable[..., Tensor] = rotate


@cache
def kernels(*, compiled: bool) -> Kernels:
    return Kernels._make(torch.compile(each, dynamic=True) for each in Kernels()) if compiled else Kernels()


class Prologue(NamedTuple):
    """An element-wise function, such as a norm or an activation, that is fused with the projection after it.

    Its output is recomputed in the backward pass, which is cheaper than saving it.
    """

    function: Callable[..., Tensor]
    derivative: Callable[..., tuple[Tensor, ...]]
    constants: tuple[Any, ...] = ()


AS_GIVEN = Prologue(lambda x: x, lambda gradient, x: (gradient,))


def project(layers: Sequence[Layer], prologue: Prologue, *given: Tensor) -> tuple[Tensor, ...]:
    """Each layer's output for the same input. Either all of them have an adapter, or none has."""
    adapters = [(layer, name) for layer in layers for name in getattr(layer, "lora_A", ())]
    downs = [layer.lora_A[name].weight for layer, name in adapters]
    ups = [layer.lora_B[name].weight for layer, name in adapters]
    scales = [layer.scaling[name] for layer, name in adapters]
    frozen = [getattr(layer, "base_layer", layer) for layer in layers]
    return tuple(_Projection.apply(frozen, scales, prologue, *downs, *ups, *given))  # type: ignore[no-untyped-call]


def frozen_weight(layer: Layer, dtype: torch.dtype) -> Tensor:
    weight: Tensor = layer.weight
    if state := getattr(weight, "quant_state", None):
        from bitsandbytes.functional import dequantize_4bit

        weight = dequantize_4bit(weight.data, state)
    return weight.to(dtype)


class _Projection(torch.autograd.Function):
    """A prologue, then frozen linear layers with their LoRA updates. In `backward`, `of_x` is the gradient of x."""

    @staticmethod
    def forward(
        ctx: Any, frozen: list[Layer], scales: list[float], prologue: Prologue, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        downs, ups, given = _parts(tensors, len(scales))
        x_NI = prologue.function(*given, *prologue.constants)
        outputs = [x_NI @ frozen_weight(layer, x_NI.dtype).T for layer in frozen]
        for output_NO, layer in zip(outputs, frozen, strict=True):
            if layer.bias is not None:
                output_NO += layer.bias
        if scales:
            low_NR = x_NI @ torch.cat(downs).to(x_NI.dtype).T
            for output_NO, low, up, scale in zip(outputs, low_NR.chunk(len(ups), 1), ups, scales, strict=True):
                output_NO.addmm_(low, up.to(low.dtype).T, alpha=scale)
            ctx.save_for_backward(low_NR, *tensors)
            ctx.frozen, ctx.scales, ctx.prologue = frozen, scales, prologue
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        low_NR, *tensors = ctx.saved_tensors
        downs, ups, given = _parts(tensors, len(ctx.scales))
        prologue, dtype = ctx.prologue, low_NR.dtype
        each = list(zip(gradients, low_NR.chunk(len(ups), 1), ups, ctx.scales, strict=True))
        of_ups = [((low.T @ gradient_NO) * scale).T for gradient_NO, low, _, scale in each]
        of_low_NR = torch.cat([(gradient_NO @ up.to(dtype)) * scale for gradient_NO, _, up, scale in each], 1)
        of_downs = (of_low_NR.T @ prologue.function(*given, *prologue.constants)).chunk(len(downs))
        if not ctx.needs_input_grad[-1]:  # the first layer's input is the frozen embedding
            return None, None, None, *of_downs, *of_ups, *[None] * len(given)
        of_x_NI = of_low_NR @ torch.cat(downs).to(dtype)
        for gradient_NO, layer in zip(gradients, ctx.frozen, strict=True):
            of_x_NI.addmm_(gradient_NO, frozen_weight(layer, dtype))
        return None, None, None, *of_downs, *of_ups, *prologue.derivative(of_x_NI, *given, *prologue.constants)


def _parts(tensors: Sequence[Tensor], count: int) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
    return list(tensors[:count]), list(tensors[count : 2 * count]), list(tensors[2 * count :])


def token_losses(hidden_TD: Tensor, weight_VD: Tensor, targets_T: Tensor, cap: float | None = None) -> Tensor:
    """Each token's cross-entropy, from its hidden state and the output head. With `cap`, the logits are soft-capped."""
    losses_T: Tensor = _Loss.apply(hidden_TD, weight_VD.detach(), targets_T, cap)  # type: ignore[no-untyped-call]
    return losses_T


class _Loss(torch.autograd.Function):
    """Cross-entropy in chunks of the vocabulary, with an online softmax, so that the full logits never exist.

    The forward pass also computes each loss's gradient with respect to its hidden state (its "slope"), and saves only
    that. The target token is left out of the running sums and combined with them at the end. Otherwise, in half
    precision, the small gradient of a token whose probability is near 1 would be rounded away.
    """

    @staticmethod
    def forward(ctx: Any, hidden_TD: Tensor, weight_VD: Tensor, targets_T: Tensor, cap: float | None) -> Tensor:
        wants_slope = ctx.needs_input_grad[0]
        chunk = LOGITS_AT_ONCE[hidden_TD.device.type] // len(targets_T)
        chunk = max(1, chunk // _LEAST_CHUNK) * _LEAST_CHUNK
        # Running values: `right` is the target's logit, and `top` the largest of the others. `mass` is the sum of
        # exp(logit - top) over those others, and `pull` the sum of their output embeddings with the same weights.
        targets_T1 = targets_T[:, None]
        right_T1, mass_T1 = (torch.zeros_like(targets_T1, dtype=torch.float32) for _ in range(2))
        top_T1 = torch.full_like(mass_T1, torch.finfo(torch.float32).min)
        pull_TD = torch.zeros_like(hidden_TD, dtype=torch.float32)
        for start in range(0, len(weight_VD), chunk):
            weight_CD = weight_VD[start : start + chunk].to(hidden_TD.dtype)
            logits_TC = (hidden_TD @ weight_CD.T).float()
            flattening_TC = _soft_cap(logits_TC, cap) if cap else None
            place_T1 = (targets_T1 - start).clamp(0, len(weight_CD) - 1)
            is_here_T1 = place_T1 + start == targets_T1
            found_T1 = logits_TC.gather(1, place_T1)
            right_T1 = torch.where(is_here_T1, found_T1, right_T1)
            logits_TC.scatter_(1, place_T1, found_T1.masked_fill(is_here_T1, -torch.inf))
            earlier_T1 = top_T1
            top_T1 = torch.maximum(top_T1, logits_TC.amax(1, keepdim=True))
            shrink_T1 = (earlier_T1 - top_T1).exp()
            odds_TC = logits_TC.sub_(top_T1).exp_()
            mass_T1 = mass_T1 * shrink_T1 + odds_TC.sum(1, keepdim=True)
            if wants_slope:
                odds_TC = odds_TC if flattening_TC is None else odds_TC.mul_(flattening_TC)
                pull_TD.mul_(shrink_T1).add_(odds_TC.to(weight_CD.dtype) @ weight_CD)
        against_T1 = mass_T1.log() + top_T1 - right_T1  # the log-odds of any other token
        if wants_slope:
            right_TD = weight_VD[targets_T] * (1 - (right_T1 / cap).square() if cap else 1)
            ctx.save_for_backward(against_T1.sigmoid() * (pull_TD / mass_T1 - right_TD))
        return functional.softplus(against_T1[:, 0])

    @staticmethod
    def backward(ctx: Any, gradient_T: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.saved_tensors[0] * gradient_T[:, None], None, None, None


def _soft_cap(logits: Tensor, cap: float) -> Tensor:
    """Cap the logits in place, and return the derivative of that."""
    derivative = 1 - logits.div_(cap).tanh_().square()
    logits.mul_(cap)
    return derivative


def apply(step: Prologue, *given: Tensor) -> Tensor:
    """An element-wise step that no projection follows."""
    result: Tensor = _Step.apply(step, *given)  # type: ignore[no-untyped-call]
    return result


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: Prologue, *given: Tensor) -> Tensor:
        ctx.step = step
        ctx.save_for_backward(*given)
        return step.function(*given, *step.constants)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        # A copy, since the residual stream may hold the same gradient.
        return None, *ctx.step.derivative(gradient.clone(), *ctx.saved_tensors, *ctx.step.constants)


def rotated(x: Tensor, cos: Tensor, sin: Tensor, rotate: Callable[..., Tensor]) -> Tensor:
    result: Tensor = _Rotation.apply(x, cos, sin, rotate)  # type: ignore[no-untyped-call]
    return result


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, rotate: Callable[..., Tensor]) -> Tensor:
        ctx.turn_back = lambda gradient: rotate(gradient, cos, -sin)
        return rotate(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.turn_back(gradient), None, None, None
