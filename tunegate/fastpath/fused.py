"""A decoder over a prefix tree, on the stock model's weights, for the families in `families.py`.

This replaces the transformers forward pass for a frozen model with or without LoRA adapters. It runs the same layers on
one packed row (see `packing.py`), and saves time and memory in four ways:

- A norm or an activation is fused with the projections that follow it (`kernels.project`). Its output is not saved, but
  recomputed in the backward pass.
- Attention skips most of what the tree's mask hides (`attention.py`). Convolutions and recurrences follow each node's
  ancestors (`recurrence.py`).
- After its token mixer, the last layer goes on with only the nodes that predict a trained token.
- Cross-entropy is computed in chunks of the vocabulary, so the full logits never exist (`kernels.token_losses`).

The price is generality. The backward passes are hand-written and give gradients to the LoRA matrices only, each
architecture has to be described in `families.py`, and the results match the stock model's only up to rounding.

Suffixes give a tensor's shape: N nodes in a row, T trained tokens, D the model's width.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tunegate.data.examples import Example
from tunegate.fastpath.attention import Attention, Blocks, windows
from tunegate.fastpath.families import FAMILIES, activation_of
from tunegate.fastpath.kernels import AS_GIVEN, Layer, Prologue, apply, kernels, project, rotated, token_losses
from tunegate.fastpath.losses import Model, Targets, bare
from tunegate.fastpath.recurrence import Lineage
from tunegate.models.memory import FUSED, LossPath

Mixed = tuple[Layer, Prologue, list[Tensor]]
"""What a token mixer returns: its output projection, the function that makes that layer's input, and its arguments."""
_L2_EPSILON = 1e-6


@dataclass(frozen=True)
class Fused:
    row_tokens: int
    attention: type[Attention] = Blocks
    compiled: bool = False

    def __call__(self, model: Model, examples: Sequence[Example]) -> list[Tensor]:
        targets = Targets.of(examples, model.device)
        model = bare(model)
        decoder = model.get_decoder()
        x_ND = decoder.embed_tokens(torch.tensor(targets.row.tokens, device=model.device)).detach()
        one_pass = _Pass(self, model, targets, x_ND)
        for index, layer in enumerate(decoder.layers):
            wanted = targets.nodes_T if layer is decoder.layers[-1] else None
            step = partial(one_pass.layer, layer, index, wanted)
            x_ND = _recomputed(step, x_ND) if layer.gradient_checkpointing else step(x_ND)
        hidden_TD = apply(one_pass.norm(decoder, one_pass.family.final_norm), x_ND)
        cap = getattr(decoder.config, "final_logit_softcapping", None)
        return targets.by_example(token_losses(hidden_TD, model.lm_head.weight, targets.tokens_T, cap))

    @property
    def path(self) -> LossPath:
        return "blocks" if self.attention is Blocks else "flex"

    def __str__(self) -> str:
        return path_name(self.path, compiled=self.compiled)


def path_name(path: LossPath, *, compiled: bool = False) -> str:
    return f"fused ({path} attention{', compiled' if compiled else ''})" if path in FUSED else path


class _Pass:
    """One forward pass, with the state that its layers share: attention masks, rotary angles and kernels."""

    def __init__(self, path: Fused, model: Model, targets: Targets, like: Tensor) -> None:
        decoder = model.get_decoder()
        depths = targets.depths_N[None]
        self.family = FAMILIES[decoder.config.model_type]
        self._ops = kernels(compiled=path.compiled)
        name = activation_of(decoder.config)
        self._activation = Prologue(getattr(self._ops, str(name)), getattr(self._ops, f"{name}_derivative"))
        attentions = {window: path.attention(targets.row, window, like) for window in set(windows(model))}
        self._attentions = [attentions[window] for window in windows(model)]
        by_type = self.family.rope_by_layer_type
        kinds = [(kind,) for kind in decoder.config.layer_types] if by_type else [()] * len(decoder.layers)
        angles = {kind: [each[0, :, None] for each in decoder.rotary_emb(like, depths, *kind)] for kind in set(kinds)}
        self._angles = [angles[kind] for kind in kinds]
        self._lineage = Lineage(targets.row, like.device)

    def norm(self, owner: Any, name: str, offset: float | None = None) -> Prologue:
        module = getattr(owner, name)
        offset = self.family.norm_offset if offset is None else offset
        weight = module.weight.detach().float() + offset if offset else module.weight.detach()
        epsilon = module.eps if hasattr(module, "eps") else module.variance_epsilon
        return Prologue(self._ops.norm, self._ops.norm_derivative, (weight, epsilon))

    def layer(self, layer: Any, index: int, wanted: Tensor | None, x_ND: Tensor) -> Tensor:
        """Run one decoder layer.

        With `wanted`, only those nodes' outputs are computed. The other nodes are dropped after the token mixer, since
        the rest of the layer treats each node separately.
        """

        def added(x: Tensor, update: Tensor, norm: str | None) -> Tensor:
            return x + (apply(self.norm(layer, norm), update) if norm else update)

        (before, after), (before_mlp, after_mlp) = self.family.around_mixer, self.family.around_mlp
        if hasattr(layer, "self_attn"):
            output, prologue, mixed = self._attention(layer.self_attn, index, self.norm(layer, before), x_ND)
        elif hasattr(layer, "conv"):
            output, prologue, mixed = self._short_convolution(layer.conv, self.norm(layer, before), x_ND)
        else:
            output, prologue, mixed = self._delta_net(layer.linear_attn, self.norm(layer, before), x_ND)
        if wanted is not None:
            x_ND, *mixed = (each.index_select(0, wanted) for each in (x_ND, *mixed))
        x_ND = added(x_ND, project([output], prologue, *mixed)[0], after)
        *widening, down = map(layer.get_submodule, self.family.mlp)
        gate, up = project(widening, self.norm(layer, before_mlp), x_ND)
        return added(x_ND, project([down], self._activation, gate, up)[0], after_mlp)

    def _attention(self, own: Any, index: int, normed: Prologue, x_ND: Tensor) -> Mixed:
        family = self.family
        cos, sin = self._angles[index]
        projected = project([own.q_proj, own.k_proj, own.v_proj], normed, x_ND)
        query, key, value = (each.unflatten(1, (-1, own.head_dim)) for each in projected)
        if family.gates_attention:
            query, gate = query.unflatten(1, (-1, 2)).unbind(2)
        if family.head_norms:
            query, key = (
                apply(self.norm(own, name), each) for name, each in zip(family.head_norms, (query, key), strict=True)
            )
        query, key = (rotated(each, cos, sin, self._ops.rotate) for each in (query, key))
        cap = own.attn_logit_softcapping if family.caps_attention else None
        mixed = self._attentions[index](query, key, value, own.scaling, cap)
        mixed = mixed * gate.sigmoid() if family.gates_attention else mixed
        return getattr(own, family.attention_output), AS_GIVEN, [mixed.flatten(1)]

    def _short_convolution(self, own: Any, normed: Prologue, x_ND: Tensor) -> Mixed:
        """A gated short convolution, as in LFM2."""
        gate_in, gate_out, x_ND = project([own.in_proj], normed, x_ND)[0].chunk(3, 1)
        return own.out_proj, AS_GIVEN, [gate_out * self._lineage.convolve(gate_in * x_ND, own.conv)]

    def _delta_net(self, own: Any, normed: Prologue, x_ND: Tensor) -> Mixed:
        """A Gated DeltaNet (linear attention) layer, as in Qwen3.5."""
        width = own.head_k_dim
        repeats = own.num_v_heads // own.num_k_heads
        # With these constants, RMSNorm is L2 normalization.
        to_unit_length = normed._replace(constants=(width**-0.5, _L2_EPSILON / width))

        def mix(joined: Tensor, b: Tensor, a: Tensor) -> Tensor:
            joined = functional.silu(self._lineage.convolve(joined, own.conv1d)).float()
            both, value = joined.split([2 * own.key_dim, own.value_dim], 1)
            both = apply(to_unit_length, both.unflatten(1, (-1, width)))
            query, key = (both.repeat_interleave(repeats, 1) if repeats > 1 else both).chunk(2, 1)
            log_decay = -own.A_log.detach().float().exp() * functional.softplus(a.float() + own.dt_bias.detach())
            value = value.unflatten(1, (-1, own.head_v_dim))
            mixed = self._lineage.gated_delta_rule(query, key, value, log_decay, b.sigmoid().float()) * width**-0.5
            return apply(self.norm(own, "norm", offset=0), mixed.to(b.dtype)).flatten(1)

        gate, *others = project([own.in_proj_z, own.in_proj_qkv, own.in_proj_b, own.in_proj_a], normed, x_ND)
        return own.out_proj, Prologue(self._ops.swiglu, self._ops.swiglu_derivative), [gate, _recomputed(mix, *others)]


def _recomputed(function: Callable[..., Tensor], *given: Tensor) -> Tensor:
    """Call the function under activation checkpointing, if gradients are enabled."""
    result: Tensor = checkpoint(function, *given, use_reentrant=False) if torch.is_grad_enabled() else function(*given)
    return result
