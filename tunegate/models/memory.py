"""Estimates from a model's configuration how much work fits in memory at once."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig
from transformers.pytorch_utils import Conv1D

from tunegate.errors import InputError, brief
from tunegate.models.hardware import WORKSPACE_BYTES, Device
from tunegate.training.job import MOST_SQUEEZE
from tunegate.wording import gibibytes

_NF4_BYTES = 0.52  # half a byte a weight, and the doubly quantized scales
_ADAPTER_BYTES = 16  # weight, gradient and two Adam moments, all in fp32
_ALLOCATOR_SLACK = 1.25
_FUSED_SHARE = 0.75  # of the linear layers' inputs and outputs, what the fused path keeps for its backward pass
# A row that outgrows its longest example by more than this takes more memory, and its products run no faster.
_EXTRA_ROW_TOKENS = {"cpu": 512, "cuda": 4096}
_CACHED_TOKENS = {"cpu": 8192, "cuda": 65536}


@dataclass(frozen=True)
class Size:
    """A model's dimensions, counted on a copy that has no weights."""

    parameters: int
    linear_parameters: int
    linear_features: int
    """Inputs plus outputs, summed over the linear layers."""
    layers: int
    width: int
    vocabulary: int

    @classmethod
    def of(cls, config: PreTrainedConfig, trust_remote_code: bool = False) -> Self:
        try:
            with torch.device("meta"):
                model = AutoModelForCausalLM.from_config(config, trust_remote_code=trust_remote_code)
        except ValueError as error:
            raise InputError(f"model: {config.name_or_path} is not a causal language model: {brief(error)}") from error
        head = model.get_output_embeddings()
        linear = [m.weight for m in model.modules() if isinstance(m, torch.nn.Linear | Conv1D) and m is not head]
        text = config.get_text_config()
        return cls(
            parameters=sum(weight.numel() for weight in model.parameters()),
            linear_parameters=sum(weight.numel() for weight in linear),
            linear_features=sum(sum(weight.shape) for weight in linear),
            layers=text.num_hidden_layers,
            width=text.hidden_size,
            vocabulary=text.vocab_size,
        )


@dataclass(frozen=True)
class Plan:
    row_tokens: int
    """The most tokens to put through the model in one pass."""
    recompute: bool
    """Whether to recompute activations in the backward pass instead of keeping them."""
    needed_bytes: int
    cached_tokens: int = 0
    """The most generated tokens whose keys and values may be kept at once."""

    def squeezed(self, times: int) -> Self:
        """For when the estimate has proved too hopeful. The last resort is one example a pass."""
        row_tokens = 1 if times >= MOST_SQUEEZE else max(1, self.row_tokens >> times)
        return replace(self, row_tokens=row_tokens, recompute=self.recompute or times > 1)


@dataclass(frozen=True)
class Budget:
    size: Size
    device: Device
    free: int
    longest: int
    nf4: bool = False
    shards: int = 1
    rank: int | None = None
    """None for scoring, which keeps no activations."""
    examples_at_once: int = 1

    def plan(self, *, fused: bool) -> Plan:
        """The fastest plan that fits."""
        size, item, kind = self.size, self.device.dtype.itemsize, self.device.kind
        fixed, least = self._fixed_bytes(), self.longest * self.examples_at_once
        stock = size.linear_features * 4  # the adapters keep their inputs in fp32
        kept = size.linear_features * item * _FUSED_SHARE if fused else stock
        logits = 0 if fused else size.vocabulary * 4 * 3  # with their logarithms and gradient, if all are trained
        recomputed = 2 * stock / size.layers + size.layers * size.width * item
        choices = [(False, recomputed)] if self.rank is None else [(False, kept), (True, recomputed)]
        for recompute, activations in choices:
            per_token = (activations + logits) * _ALLOCATOR_SLACK
            if (room := int((self.free - fixed) / per_token)) >= least:
                tokens = min(room, self.longest + _EXTRA_ROW_TOKENS[kind])
                needed = int(fixed + max(tokens, least) * per_token)
                cached = (self.free - needed) / (2 * size.layers * size.width * item * _ALLOCATOR_SLACK) - tokens
                return Plan(tokens, recompute, needed, max(0, min(int(cached), _CACHED_TOKENS[kind])))
        quantize = "" if self.nf4 or self.shards > 1 else ", or set model.quantization: nf4"
        raise InputError(
            f"The model does not fit: it needs about {gibibytes(fixed + least * per_token)} "
            f"and {gibibytes(self.free)} is free on the {kind.upper()} "
            f"({size.parameters / 1e6:,.0f}M parameters, longest example {self.longest:,} tokens).\n"
            f"Choose a smaller model, or lower data.max_length{quantize}."
        )

    def _fixed_bytes(self) -> float:
        size, item = self.size, self.device.dtype.itemsize
        weights = size.parameters * item - (size.linear_parameters * (item - _NF4_BYTES) if self.nf4 else 0)
        if self.shards > 1:  # and those that are gathered: the embedding, the head, a layer and the next
            gathered = size.parameters - size.linear_parameters * (1 - 2 / size.layers)
            weights = weights / self.shards + gathered * item
        return weights + size.linear_features * (self.rank or 0) * _ADAPTER_BYTES + WORKSPACE_BYTES
