"""Estimates from a model's configuration how much work fits in memory at once.

The model is built on the meta device, which allocates no weights, and its dimensions are counted (`Size`). Memory is
then modelled as `fixed + tokens * per_token` (`Budget`). The fixed part is the weights, the gradients and optimizer
state of what is trained, and a workspace for the kernels. The part per token is the activations and the logits, and for
scoring the KV cache, with 25% added for the allocator. Training first tries to keep all activations, and uses
activation checkpointing only if the longest example does not fit otherwise. If it still does not fit, the error lists
the settings that would help.

Nothing is measured, so a model that is too large is refused before its weights are downloaded. The price is precision:
the constants are approximations, and there is no term for attention scores that grow quadratically.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from tunegate.config.training import Train
from tunegate.errors import InputError, brief
from tunegate.models.hardware import WORKSPACE_BYTES, Device
from tunegate.wording import gibibytes

_NF4_BYTES = 0.52  # half a byte a weight, and the doubly quantized scales
_TRAINED_BYTES = 16  # weight, gradient and two Adam moments, all in fp32
_EXPERT_BYTES = 12  # per weight of the current layer: the updated weight, its gradient and the update
_ALLOCATOR_SLACK = 1.25
_FUSED_SHARE = 0.75  # the share of the linear layers' inputs and outputs that the fused path saves
_RECURRENT_FLOATS = 24  # the floats that a recurrent layer saves, per token and output feature
# How much longer than the longest example a row may be. Beyond that, matrix multiplications get no faster.
_EXTRA_ROW_TOKENS = {"cpu": 512, "cuda": 4096}
_CACHED_TOKENS = {"cpu": 8192, "cuda": 65536}


@dataclass(frozen=True)
class Size:
    """A model's dimensions, counted on a copy that has no weights."""

    parameters: int
    linear_parameters: int
    """The parameters that nf4 quantizes. The experts of a mixture are not among them."""
    linear_features: int
    """Inputs plus outputs, summed over the linear layers and the experts that one token goes through."""
    recurrent_widths: tuple[int, ...]
    """The output features of each recurrent layer."""
    adapter_parameters: int
    """The adapter's parameters for each unit of rank."""
    expert_parameters: int
    adapts_experts: bool
    layers: int
    width: int
    key_width: int
    vocabulary: int

    @classmethod
    def of(cls, config: PreTrainedConfig, trust_remote_code: bool = False) -> Self:
        try:
            with torch.device("meta"):
                model = AutoModelForCausalLM.from_config(config, trust_remote_code=trust_remote_code)
        except ValueError as error:
            raise InputError(f"model: {config.name_or_path} is not a causal language model: {brief(error)}") from error
        head = model.get_output_embeddings()
        text = config.get_text_config()
        linear = [m.weight for m in model.modules() if isinstance(m, torch.nn.Linear | Conv1D) and m is not head]
        others = (m for m in model.modules() if not isinstance(m, torch.nn.Conv1d))
        experts = [weight for m in others for weight in m.parameters(recurse=False) if weight.ndim == 3]
        keys = [m.weight.shape[0] for name, m in model.named_modules() if name.endswith(".k_proj")]
        parts = (dict(m.named_parameters()) for m in model.modules() if hasattr(m, "A_log"))
        recurrent = tuple(own["out_proj.weight"].shape[1] for own in parts if "out_proj.weight" in own)
        features, parameters = sum(sum(weight.shape) for weight in linear), sum(w.numel() for w in model.parameters())
        top_k = int(np.max(getattr(text, "num_experts_per_tok", None) or 1)) if experts else 0  # may vary by layer
        routed = top_k * sum(sum(weight.shape[1:]) for weight in experts)
        adapter, adapts_experts = _adapter_of_a_mixture(model) if experts else (features, False)
        return cls(
            parameters=parameters,
            linear_parameters=sum(weight.numel() for weight in linear),
            linear_features=features + routed,
            recurrent_widths=recurrent,
            adapter_parameters=adapter,
            expert_parameters=sum(weight.numel() for weight in experts),
            adapts_experts=adapts_experts,
            layers=text.num_hidden_layers,
            width=text.hidden_size,
            key_width=max(keys, default=text.hidden_size),
            vocabulary=text.vocab_size,
        )


def _adapter_of_a_mixture(model: PreTrainedModel) -> tuple[int, bool]:
    """The adapter's size at rank 1, and whether it covers the experts. peft adapts those in some architectures only."""
    from peft import LoraConfig, get_peft_model

    with torch.device("meta"):
        tuned: Any = get_peft_model(model, LoraConfig(target_modules="all-linear", r=1), low_cpu_mem_usage=True)
    return tuned.get_nb_trainable_parameters()[0], bool(tuned.active_peft_config.target_parameters)


def optimizer_bytes(settings: Train) -> int:
    """The bytes of one weight's gradient and its two Adam moments, when all weights are trained."""
    gradient = 2 if settings.gradients == "bf16" else 4
    moments = 2 if settings.optimizer == "adamw_8bit" else 8
    return gradient + moments


@dataclass(frozen=True)
class Plan:
    row_tokens: int
    """The most tokens to put through the model in one pass."""
    recompute: bool
    """Whether to recompute activations in the backward pass instead of keeping them."""
    cached_tokens: int = 0
    """The most generated tokens whose keys and values may be kept at once."""


@dataclass(frozen=True)
class Budget:
    size: Size
    device: Device
    free: int
    longest: int
    nf4: bool = False
    may_quantize: bool = True
    shards: int = 1
    rank: int | None = None
    """The rank of the adapter that is trained."""
    weight_bytes: int = 0
    """If all weights are trained: the bytes for each, with its gradient, its moments and its copies."""
    examples_at_once: int = 1

    def for_training(self, settings: Train, *, has_reference: bool = False) -> "Budget":
        """This budget with the costs of training added. By default, a budget is for scoring."""
        if settings.adapter:
            return replace(self, rank=settings.adapter.rank)
        copies = 2  # autocast's half-precision copy
        if has_reference:
            copies += 4  # the reference model
        if settings.early_stopping:
            copies += 4  # the best step's weights
        return replace(self, weight_bytes=4 + optimizer_bytes(settings) + copies, nf4=False, may_quantize=False)

    @property
    def _trains(self) -> bool:
        return bool(self.rank or self.weight_bytes)

    def plan(self, *, fused: bool) -> Plan:
        """The fastest plan that fits."""
        if found := self._fitting(fused):
            return found
        *_, (_, fixed, per_token) = self._costs(fused)
        needed = fixed + self.longest * self.examples_at_once * per_token
        size = self.size
        has_unquantized_experts = self.nf4 and size.expert_parameters
        experts_note = "nf4 does not quantize the experts of a mixture. " if has_unquantized_experts else ""
        remedies = ["Choose a smaller model"]
        if fixed < self.free:
            remedies += ["lower data.max_length" if self._trains else "shorten the rows that the gate scores"]
        if self.weight_bytes:
            remedies += ["set train.optimizer: adamw_8bit and train.gradients: bf16", "remove train.lora: false"]
        if size.adapts_experts and self.rank and replace(self, rank=1)._fitting(fused):
            remedies += ["lower train.lora.rank"]
        if self.may_quantize and not self.nf4 and replace(self, nf4=True)._fitting(fused):
            remedies += ["set model.quantization: nf4"]
        raise InputError(
            f"The model does not fit{'' if self._trains else ' for scoring'}: it needs about {gibibytes(needed)} "
            f"and {gibibytes(self.free)} is free on the {self.device.kind.upper()} "
            f"({size.parameters / 1e6:,.0f}M parameters, longest example {self.longest:,} tokens).\n"
            + experts_note
            + f"{', or '.join(remedies)}."
        )

    def _fitting(self, fused: bool) -> Plan | None:
        least = self.longest * self.examples_at_once
        kind = self.device.kind
        for recompute, fixed, per_token in self._costs(fused):
            if (room := int((self.free - fixed) / per_token)) >= least:
                room = room if self._trains else max(least, room // 2)  # the rest is for the answers that are generated
                tokens = min(room, self.longest + _EXTRA_ROW_TOKENS[kind])
                return Plan(tokens, recompute, self._cached_tokens(max(tokens, least)))
        return None

    def _cached_tokens(self, row_tokens: int) -> int:
        """The room for the KV cache of generated tokens, beside one row of prompts.

        Generation never runs during a training pass, so it has the memory of that pass's activations. It computes
        logits only for the last position.
        """
        spare = (self.free - self._fixed_bytes()) / _ALLOCATOR_SLACK - row_tokens * self._inference_bytes()
        return max(0, min(int(spare / self.cache_bytes()), _CACHED_TOKENS[self.device.kind]))

    def _stock_bytes(self) -> int:
        """What the stock model keeps of one token for its backward pass. Adapters keep their inputs in fp32."""
        return (self.size.linear_features + sum(self.size.recurrent_widths) * _RECURRENT_FLOATS) * 4

    def _inference_bytes(self) -> float:
        """The bytes of one token in a pass without gradients: one layer's activations, and its keys and values."""
        return self._stock_bytes() / self.size.layers + self.cache_bytes()

    def _costs(self, fused: bool) -> Iterator[tuple[bool, float, float]]:
        """Fastest first: whether activations are recomputed, the fixed bytes, and the bytes for each token."""
        size, item = self.size, self.device.dtype.itemsize
        recurrences = [width * _RECURRENT_FLOATS * 4 for width in size.recurrent_widths]
        stock = self._stock_bytes()
        # The fused path recomputes its recurrences, one at a time.
        kept = size.linear_features * item * _FUSED_SHARE + max(recurrences, default=0) if fused else stock
        # peft adds the update to a copy of a layer's experts, which the backward pass needs again.
        copies = size.expert_parameters * item if size.adapts_experts else 0
        if self._trains:
            choices = [(False, copies, kept), (True, 0, 2 * stock / size.layers + size.layers * size.width * item)]
        else:
            choices = [(False, 0, self._inference_bytes())]
        for recompute, fixed, each in choices:
            yield recompute, self._fixed_bytes() + fixed, (each + self._logit_bytes(fused)) * _ALLOCATOR_SLACK

    def _logit_bytes(self, fused: bool) -> int:
        """The bytes of one token's logits, log-probabilities and their gradient. The fused path keeps none."""
        return 0 if fused else self.size.vocabulary * 4 * 3

    def cache_bytes(self) -> int:
        """The bytes of one token in the KV cache."""
        return 2 * self.size.layers * self.size.key_width * self.device.dtype.itemsize

    def _fixed_bytes(self) -> float:
        size, item = self.size, self.device.dtype.itemsize
        if self.weight_bytes:
            return size.parameters * self.weight_bytes + WORKSPACE_BYTES
        weights = size.parameters * item - (size.linear_parameters * (item - _NF4_BYTES) if self.nf4 else 0)
        if self.shards > 1:  # FSDP also all-gathers the embedding, the head and two layers at a time
            gathered = size.parameters - (size.linear_parameters + size.expert_parameters) * (1 - 2 / size.layers)
            weights = weights / self.shards + gathered * item
        updated_experts = size.expert_parameters / size.layers * _EXPERT_BYTES if size.adapts_experts else 0.0
        return weights + updated_experts + size.adapter_parameters * (self.rank or 0) * _TRAINED_BYTES + WORKSPACE_BYTES
