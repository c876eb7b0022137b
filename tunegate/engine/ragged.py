"""A decoder for sequences that come and go. Their chunks lie side by side in one row, and their keys in one pool.

Every layer but attention treats the row as one sequence. Attention gathers each sequence's keys from the pool into a
padded batch, so a pass launches as many operations for 32 sequences as for one. Sequences of very different lengths go
into separate batches, which bounds the padding.

Suffixes give a tensor's shape: B sequences, Q tokens that are read now, K keys, N tokens of the row, V vocabulary.
"""

import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import AttentionInterface

from tunegate.engine.decoders import State, last_indexes, positions
from tunegate.fastpath.attention import additive, for_groups, stock_attention, windows
from tunegate.fastpath.losses import Model
from tunegate.models.memory import POOL_GROWTH

_FROM_THE_POOL = "tunegate_from_the_pool"
_FEW_KEYS = 256  # up to here, padding costs less than another batch
Indexes = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class _Slots:
    """A state's cache: the place of each of its tokens in the pool. It is never changed, so branches share it."""

    indexes: Indexes


class _Pool:
    """The keys and values of all sequences. A slot holds one token, and is free once no state refers to it."""

    def __init__(self) -> None:
        self._live = WeakSet[_Slots]()
        self._capacity = 0
        self._tensors: dict[tuple[int, str], Tensor] = {}

    def extended(self, earlier: Sequence[_Slots | None], counts: Sequence[int]) -> list[_Slots]:
        """Each sequence's slots, with free ones added. The lowest are taken first, so the pool can shrink again."""
        is_free = np.ones(self._capacity + sum(counts), bool)
        for slots in self._live:
            is_free[slots.indexes] = False
        taken = np.flatnonzero(is_free)[: sum(counts)]
        is_free[taken] = False
        needed = int(np.flatnonzero(~is_free)[-1]) + 1
        if not self._capacity / 4 <= needed <= self._capacity:
            self._capacity = int(max(needed, _FEW_KEYS) * POOL_GROWTH)
        found = [
            _Slots(np.concatenate([old.indexes, new]) if old else new)
            for old, new in zip(earlier, np.split(taken, np.cumsum(counts)[:-1]), strict=True)
        ]
        self._live.update(found)
        return found

    def first(self, slots: _Slots, count: int) -> _Slots:
        self._live.add(kept := _Slots(slots.indexes[:count]))
        return kept

    def store(self, name: tuple[int, str], slots_N: Tensor, new: Tensor) -> Tensor:
        """Write one layer's new keys or values, and return all of them, as (slots, heads, features)."""
        stored = self._tensors.get(name, new[:0])
        if len(stored) != self._capacity:
            kept, stored = stored[: self._capacity], new.new_empty(self._capacity, *new.shape[1:])
            stored[: len(kept)] = kept
            self._tensors[name] = stored
        return stored.index_copy_(0, slots_N, new)


class Ragged:
    def __init__(self) -> None:
        self._pool = _Pool()

    def __call__(self, model: Model, states: Sequence[State], chunks: Sequence[list[int]]) -> Tensor:
        return self.read(model, states, chunks, last_indexes(chunks))

    @torch.inference_mode()
    def read(self, model: Model, states: Sequence[State], chunks: Sequence[list[int]], wanted: list[int]) -> Tensor:
        """Advance each state by its chunk, and give the logits after the `wanted` tokens of the row."""
        sizes = list(map(len, chunks))
        slots = self._pool.extended([state.cache for state in states], sizes)
        tensor, usual = partial(torch.tensor, device=model.device), model.config._attn_implementation
        model.config._attn_implementation = _FROM_THE_POOL
        try:
            logits_BV: Tensor = model(
                input_ids=tensor([[token for chunk in chunks for token in chunk]]),
                position_ids=tensor([positions(states, chunks)]),
                logits_to_keep=tensor(wanted),
                use_cache=False,
                ragged_pass=_Pass(self._pool, [each.indexes for each in slots], sizes, model),
            ).logits[0]
        finally:
            model.config._attn_implementation = usual
        for state, chunk, own in zip(states, chunks, slots, strict=True):
            state.tokens += chunk
            state.cache = own
        return logits_BV

    def rewind(self, state: State, length: int) -> None:
        """Forget all but the first tokens."""
        if length < len(state.tokens):
            state.tokens, state.cache = state.tokens[:length], self._pool.first(state.cache, length)

    def branch(self, state: State) -> State:
        return State(state.tokens[:], state.cache)

    def __str__(self) -> str:
        return "batched"


@dataclass(frozen=True)
class _Sequence:
    queries: Indexes
    """The places of its chunk in the row."""
    keys: Indexes
    """The slots that those can see. The last are their own."""


class _Batch:
    """Sequences of about one length. Each is padded at its start, with copies of its first query and its first key."""

    def __init__(self, sequences: Sequence[_Sequence], window: int | None, device: torch.device) -> None:
        self._count = len(sequences)
        queries_BQ = _padded([each.queries for each in sequences])
        keys_BK = _padded([each.keys for each in sequences])
        self.queries = queries_BQ.ravel()
        self._queries, self._keys = (torch.tensor(each.ravel(), device=device) for each in (queries_BQ, keys_BK))
        back_QK = np.arange(-queries_BQ.shape[1], 0)[:, None] - np.arange(-keys_BK.shape[1], 0)
        is_real_BK = np.arange(-keys_BK.shape[1], 0) >= -np.array([len(each.keys) for each in sequences])[:, None]
        visible_BQK = (back_QK >= 0) & (back_QK < (window or sys.maxsize)) & is_real_BK[:, None]
        self._visible = None if visible_BQK.all() else torch.tensor(visible_BQK, device=device)
        self._masks: dict[int, Tensor] = {}

    def attend(self, layer: Any, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        """From the row's queries and the pool's keys and values, one output for each of `self.queries`."""
        q, k, v = (
            tensor.index_select(0, indexes).unflatten(0, (self._count, -1)).transpose(1, 2)
            for tensor, indexes in ((query, self._queries), (key, self._keys), (value, self._keys))
        )
        if options.get("softcap") is None and options.get("s_aux") is None:
            mask = self._mask(q.dtype, q.shape[1] // k.shape[1])
            return stock_attention(q, k, v, mask, scale=options.get("scaling")).transpose(1, 2).flatten(0, 1)
        # Soft-capping and attention sinks are in the family's own function.
        own = sys.modules[type(layer).__module__].eager_attention_forward
        mixed: Tensor = own(layer, q, k, v, self._mask(q.dtype, 1), **options)[0]
        return mixed.flatten(0, 1)

    def _mask(self, dtype: torch.dtype, heads_to_a_key: int) -> Tensor | None:
        if self._visible is not None and heads_to_a_key not in self._masks:
            self._masks[heads_to_a_key] = for_groups(additive(self._visible, dtype), heads_to_a_key)
        return self._masks.get(heads_to_a_key)


def _padded(rows: Sequence[Indexes]) -> Indexes:
    padded = np.empty((len(rows), max(map(len, rows))), np.int64)
    for target, row in zip(padded, rows, strict=True):
        target[: -len(row)], target[-len(row) :] = row[0], row
    return padded


class _Pass:
    """What the layers of one forward pass share: the new tokens' slots, and the batches of each sliding window."""

    def __init__(self, pool: _Pool, slots: list[Indexes], sizes: list[int], model: Model) -> None:
        self._pool, self._device, self._windows = pool, model.device, windows(model)
        new = np.concatenate([own[-size:] for own, size in zip(slots, sizes, strict=True)])
        self._new_N = torch.tensor(new, device=self._device)
        places = np.split(np.arange(len(new)), np.cumsum(sizes)[:-1])
        self._batches = {window: self._batched(places, slots, window) for window in set(self._windows)}

    def _batched(self, places: list[Indexes], slots: list[Indexes], window: int | None) -> tuple[list[_Batch], Tensor]:
        """The batches, and for each token of the row the index of its output among all of theirs."""
        alike = defaultdict[tuple[int, int], list[_Sequence]](list)
        for queries, own in zip(places, slots, strict=True):
            keys = own[-(window + len(queries) - 1) :] if window else own
            alike[len(queries).bit_length(), (len(keys) // _FEW_KEYS).bit_length()].append(_Sequence(queries, keys))
        batches = [_Batch(sequences, window, self._device) for sequences in alike.values()]
        outputs = np.concatenate([batch.queries for batch in batches])
        last_of_each_N = np.argsort(outputs, kind="stable")[np.cumsum(np.bincount(outputs)) - 1]  # not its padding
        return batches, torch.tensor(last_of_each_N, device=self._device)

    def attend(self, layer: Any, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        """Tensors come and go as (tokens, heads, features)."""
        batches, order_N = self._batches[self._windows[layer.layer_idx]]
        keys = self._pool.store((layer.layer_idx, "keys"), self._new_N, key)
        values = self._pool.store((layer.layer_idx, "values"), self._new_N, value)
        return torch.cat([batch.attend(layer, query, keys, values, options) for batch in batches])[order_N]


def _attend(
    layer: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, ragged_pass: _Pass, **options: Any
) -> tuple[Tensor, None]:
    """An attention function of transformers. Tensors come as (1, heads, tokens, features)."""
    query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
    return ragged_pass.attend(layer, query, key, value, options)[None], None


AttentionInterface.register(_FROM_THE_POOL, _attend)
