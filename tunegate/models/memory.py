"""Estimates from a model's dimensions how much work fits in memory at once.

A process holds its weights, and the gradients and optimizer state of those that it trains. Beside them it needs the
largest of three things that never coincide: loading the model, one pass on the path that computes its losses, and
generating answers. Training first tries to keep all activations, and uses activation checkpointing only if the longest
example does not fit otherwise. If it still does not fit, the error lists the settings that would help.

Nothing is measured, so a model that is too large is refused before its weights are downloaded. The terms follow what
the code allocates, and tests/model/test_simulated_gpus.py holds them against the live tensors of real passes.
"""

import sys
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from tunegate.config.training import Train
from tunegate.errors import InputError
from tunegate.models.hardware import WORKSPACE_BYTES, Device
from tunegate.models.size import Size
from tunegate.wording import gibibytes

LossPath = Literal["flex", "blocks", "packed", "plain"]
"""How losses are computed. The first two are the fused path, by its attention."""
FUSED = ("flex", "blocks")

LOGITS_AT_ONCE = {"cpu": 2**19, "cuda": 2**26}
"""Of the fused path. On a CPU they are few enough to stay in the cache."""
MOST_ANSWERS = 128
"""The most answers that are generated in one batch."""
SHARE_FOR_CACHES = 0.25
"""The share of the free memory that an endpoint takes for its KV cache, since a training may need the rest."""
POOL_GROWTH = 1.125
"""The factor by which that cache grows."""
_NF4_BYTES = 0.52  # half a byte a weight, and the doubly quantized scales
_TRAINED_BYTES = 16  # weight, gradient and two Adam moments, all in fp32
_EXPERT_BYTES = 12  # per weight of the current layer: the updated weight, its gradient and the update
_QUANTIZING_BYTES = {"cpu": 24, "cuda": 8}  # per weight of the layer that is being quantized
_ALLOCATOR_SLACK = 1.2  # a plan leaves this much room around its activations, for fragmentation
_RECURRENT_FLOATS = 24  # the floats that a recurrent layer saves, per token and output feature
_KEY_COPIES = 4  # block attention copies each key for the later blocks that see it
# How much longer than the longest example a row may be. Beyond that, matrix multiplications get no faster.
_EXTRA_ROW_TOKENS = {"cpu": 512, "cuda": 4096}
_CACHED_TOKENS = {"cpu": 8192, "cuda": 65536}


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
    prompt_tokens: int = 0
    """The most tokens of prompts whose answers are generated together."""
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
    adapter_bytes: int = 0
    """Of an adapter that is only read."""
    examples_at_once: int = 1
    step_tokens: int = sys.maxsize
    """The tokens of the largest training step, which no pass with gradients can exceed."""
    answers: int = 0
    """How many answers are to be generated together, if there is room."""
    answer_tokens: int = 0
    """The limit of the longest."""

    def for_training(self, settings: Train) -> "Budget":
        """This budget with the costs of training added. By default, a budget is for scoring."""
        if settings.adapter:
            return replace(self, rank=settings.adapter.rank)
        copies = 2  # autocast's half-precision copy
        if settings.kl_weight:
            copies += 4  # the reference model
        if settings.early_stopping:
            copies += 4  # the best step's weights
        return replace(self, weight_bytes=4 + optimizer_bytes(settings) + copies, nf4=False, may_quantize=False)

    def plan(self, path: LossPath) -> Plan:
        """The fastest plan that fits."""
        if plan := self.fitting(path):
            return plan
        raise InputError(self.refusal(path))

    def refusal(self, path: LossPath) -> str:
        """Says what does not fit, and which settings would help."""
        size = self.size
        has_unquantized_experts = self.nf4 and size.expert_parameters
        experts_note = "nf4 does not quantize the experts of a mixture. " if has_unquantized_experts else ""
        remedies = ["Choose a smaller model"]
        if replace(self, longest=1, answer_tokens=1).fitting(path):
            remedies += ["lower data.max_length" if self._trains else "shorten the rows that the gate scores"]
        if self.weight_bytes:
            remedies += ["set train.optimizer: adamw_8bit and train.gradients: bf16", "remove train.lora: false"]
        if size.adapts_experts and self.rank and replace(self, rank=1).fitting(path):
            remedies += ["lower train.lora.rank"]
        if self.may_quantize and not self.nf4 and replace(self, nf4=True).fitting(path):
            remedies += ["set model.quantization: nf4"]
        needed = self._needed(path, self.smallest_plan)
        return (
            f"The model does not fit{'' if self._trains else ' for scoring'}: it needs about {gibibytes(needed)} "
            f"and {gibibytes(self.free)} is free on the {'GPU' if self.device.kind == 'cuda' else 'CPU'} "
            f"({size.parameters / 1e6:,.0f}M parameters, longest example {self.longest:,} tokens).\n"
            + experts_note
            + f"{', or '.join(remedies)}."
        )

    @property
    def smallest_plan(self) -> Plan:
        return Plan(self.longest * self.examples_at_once, self._trains, self.longest, self.answer_tokens)

    def fitting(self, path: LossPath) -> Plan | None:
        """The fastest plan that fits, if any does. Generation gets the memory of the passes, since they take turns."""

        def fits(plan: Plan) -> bool:
            return self._needed(path, plan) <= self.free

        def grown(change: Callable[[int], Plan], least: int, most: int) -> Plan:
            return change(largest(lambda tokens: fits(change(tokens)), least, most))

        starts = (replace(self.smallest_plan, recompute=each) for each in (False, self._trains))
        if not (start := next(filter(fits, starts), None)):
            return None
        widest = self.longest + _EXTRA_ROW_TOKENS[self.device.kind]
        wanted = max(
            self.answer_tokens, min(_CACHED_TOKENS[self.device.kind], self._batched_answers * self.answer_tokens)
        )
        rows = grown(lambda tokens: replace(start, row_tokens=tokens), start.row_tokens, widest)

        def with_prompts(tokens: int) -> Plan:
            """Each further token of a prompt keeps room for one of an answer."""
            return replace(
                rows, prompt_tokens=tokens, cached_tokens=min(wanted, self.answer_tokens + tokens - self.longest)
            )

        prompts = grown(with_prompts, self.longest, widest)
        return grown(lambda tokens: replace(prompts, cached_tokens=tokens), prompts.cached_tokens, wanted)

    def peak_bytes(self, path: LossPath, plan: Plan) -> int:
        """The most memory that the work takes under this plan, without the allocator's slack."""
        tokens = self.longest * self.examples_at_once if path == "plain" else plan.row_tokens
        one_pass = self._layer_bytes(path, tokens) + self._shared_bytes(path, tokens)
        if self._trains:
            one_pass = max(one_pass, self._training_bytes(path, min(tokens, self.step_tokens), plan.recompute))
        generating = self._generating_bytes(path, plan) if self.answers else 0
        return int(
            self.held_bytes() + max(self._loading_bytes(), self._dequantized_bytes() + max(one_pass, generating))
        )

    def held_bytes(self) -> int:
        """What stays in memory from start to end."""
        size, item = self.size, self._item
        if self.weight_bytes:
            return size.parameters * self.weight_bytes + WORKSPACE_BYTES
        weights = size.parameters * item - (size.linear_parameters * (item - _NF4_BYTES) if self.nf4 else 0)
        if self.shards > 1:  # FSDP also all-gathers the embedding, the head and two layers at a time
            gathered = size.parameters - (size.linear_parameters + size.expert_parameters) * (1 - 2 / size.layers)
            weights = weights / self.shards + gathered * item
        updated_experts = size.expert_parameters / size.layers * _EXPERT_BYTES if size.adapts_experts else 0.0
        adapter = self.adapter_bytes + size.adapter_parameters * (self.rank or 0) * _TRAINED_BYTES
        return int(weights + updated_experts + adapter + WORKSPACE_BYTES)

    def cache_bytes(self) -> int:
        """The bytes of one token in the KV cache."""
        return 2 * self.size.layers * self.size.key_width * self._item

    def served_tokens(self, for_caches: int) -> int:
        """How many tokens an endpoint may cache in these bytes. Its pool grows in steps, and a pass copies a layer."""
        return int(for_caches / self.cache_bytes() / (POOL_GROWTH + 3 / self.size.layers))

    @property
    def _trains(self) -> bool:
        return bool(self.rank or self.weight_bytes)

    @property
    def _item(self) -> int:
        return self.device.dtype.itemsize

    @property
    def _batched_answers(self) -> int:
        return min(self.answers, MOST_ANSWERS)

    def _needed(self, path: LossPath, plan: Plan) -> float:
        held = self.held_bytes()
        return held + (self.peak_bytes(path, plan) - held) * _ALLOCATOR_SLACK

    def _loading_bytes(self) -> float:
        return self.size.largest_weight * _QUANTIZING_BYTES[self.device.kind] if self.nf4 else 0

    def _dequantized_bytes(self) -> float:
        """4-bit weights are multiplied one layer at a time, as a copy in the device's precision."""
        return self.size.largest_weight * self._item if self.nf4 else 0

    def _training_bytes(self, path: LossPath, tokens: int, recompute: bool) -> float:
        size = self.size
        saved = self._saved_bytes(path, tokens)
        if recompute:
            saved = saved / size.layers + tokens * size.layers * size.width * self._item
        elif size.adapts_experts:  # peft adds the update to a copy of the experts, which the backward pass needs again
            saved += size.expert_parameters * self._item
        return saved + self._layer_bytes(path, tokens) + self._shared_bytes(path, tokens)

    def _saved_bytes(self, path: LossPath, tokens: int) -> float:
        """What all the layers save for the backward pass."""
        size, item = self.size, self._item
        scores = size.layers * self._score_bytes(path, tokens)
        if path in FUSED:  # which saves no layer's input that it can recompute, and no recurrence
            blocks = size.query_width + 2 * size.key_width * (_KEY_COPIES - 1) if path == "blocks" else 0
            return tokens * (size.fused_features + size.layers * blocks) * item + scores
        recurrences = sum(size.recurrent_widths) * _RECURRENT_FLOATS
        return tokens * (size.linear_features + recurrences) * 4 + scores  # adapters keep their inputs in fp32

    def _layer_bytes(self, path: LossPath, tokens: int) -> float:
        """What one layer needs while it is computed, forward or backward."""
        size, item = self.size, self._item
        recurrence = max(size.recurrent_widths, default=0) * _RECURRENT_FLOATS * 4
        if path in FUSED:
            each = 4 * size.widest * item + 4 * size.width * item
        else:  # an adapter's update is computed in fp32
            each = size.widest * (3 * item + 12) + 8 * size.width * item
        return tokens * (each + recurrence) + 2 * self._score_bytes(path, tokens)

    def _shared_bytes(self, path: LossPath, tokens: int) -> float:
        """What a pass needs beside its layers: the attention masks, and the output head."""
        size, item = self.size, self._item
        if path not in FUSED:  # the logits, their log-probabilities and the gradient
            return tokens * size.vocabulary * 4 * 3 + self._dense_mask_bytes(tokens)
        head = min(LOGITS_AT_ONCE[self.device.kind], tokens * size.vocabulary) * (8 + item) + tokens * size.width * 4
        if path == "flex":
            return head
        copies = 1 + size.query_width / size.key_width if self.device.kind == "cuda" else 1
        return head + self._block_scores(tokens) * size.mask_kinds * copies * item

    def _generating_bytes(self, path: LossPath, plan: Plan) -> float:
        """The stock model reads a row of prompts, and then adds one token to each answer, pass after pass."""
        size, cached_tokens = self.size, plan.cached_tokens
        prompt_tokens = min(plan.prompt_tokens, self.answers * self.longest)
        tokens = prompt_tokens + cached_tokens
        stock: LossPath = "plain" if path == "plain" else "packed"
        reading = self._layer_bytes(stock, prompt_tokens) + self._dense_mask_bytes(prompt_tokens)
        one_layers_copies = 2 * (size.query_width + size.key_width) * self._item
        writing = cached_tokens * self.cache_bytes() + tokens * one_layers_copies
        logits = self._batched_answers * size.vocabulary * 4 * 4
        return prompt_tokens * self.cache_bytes() + max(reading, writing) + logits

    def _dense_mask_bytes(self, tokens: int) -> float:
        return tokens**2 * (3 + self.size.mask_kinds * self._item)

    def _block_scores(self, tokens: int) -> float:
        """The pairs of a query and a key that block attention computes."""
        return 0.7 * tokens * min(tokens, self.longest + 128)

    def _score_bytes(self, path: LossPath, tokens: int) -> float:
        """One layer's attention scores, where a kernel keeps them.

        Eager attention does, and so does CUDA's math kernel. That gets the stock model's grouped keys without a mask,
        unless flash attention can take them, which needs half precision and a GPU that has bf16.
        """
        size = self.size
        lacks_flash = self.device.kind == "cuda" and self.device.precision != "bfloat16"
        takes_math = path == "plain" and lacks_flash and size.key_width < size.query_width
        if path == "flex" or not (size.has_eager_attention or takes_math):
            return 0
        pairs = self._block_scores(tokens) if path == "blocks" else tokens**2
        return size.heads * pairs * (4 + 2 * self._item)


def largest(is_possible: Callable[[int], bool], least: int, most: int) -> int:
    """The largest number up to `most` that is possible, or else `least`. Any below a possible one must be so too."""
    return least + bisect_left(range(least + 1, most + 1), True, key=lambda number: not is_possible(number))
