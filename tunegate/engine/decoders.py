"""The layouts of the KV cache. A decoder reads the next tokens of several sequences, each from where it stopped.

| | attention layers only | any model, also a recurrent one |
|---|---|---|
| online: sequences come and go | `ragged.Ragged` | `OneByOne` |
| offline: one batch from start to end | `Tree` | `Stacked` |

Suffixes give a tensor's shape: B sequences, Q tokens that are read now, K keys, N nodes of a tree, V vocabulary.
"""

import copy
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import DynamicCache

from tunegate.engine.completion import Request
from tunegate.fastpath.attention import ancestry, attention_mask
from tunegate.fastpath.losses import Model, takes
from tunegate.fastpath.packing import pack_tokens
from tunegate.models.memory import MOST_ANSWERS
from tunegate.store import tables

_MOST_IN_A_STACK = 16


@dataclass
class State:
    """What a model has read of one sequence."""

    tokens: list[int] = field(default_factory=list)
    cache: Any = None


class Decoder(Protocol):
    def __call__(self, model: Model, states: Sequence[State], chunks: Sequence[list[int]]) -> Tensor:
        """Advance each state by its chunk, and give the logits that follow each."""


class BranchingDecoder(Decoder, Protocol):
    def branch(self, state: State) -> State:
        """A copy that can go on by itself."""


class Batching(Protocol):
    """How requests that are all known at the start are cut into batches."""

    @property
    def step_tokens(self) -> int | None:
        """The most tokens that a sequence may read in a pass after its prompt."""

    def batches(self, requests: Sequence[Request]) -> Iterator[tuple[list[int], Decoder]]:
        """The indexes of each batch's requests, and a decoder for that batch alone."""


def positions(states: Sequence[State], chunks: Sequence[list[int]]) -> list[int]:
    """With the chunks side by side in one row, each token's position in its own sequence."""
    return [len(state.tokens) + at for state, chunk in zip(states, chunks, strict=True) for at in range(len(chunk))]


def last_indexes(chunks: Sequence[list[int]]) -> list[int]:
    """With the chunks side by side in one row, the index of each chunk's last token."""
    return [end - 1 for end in accumulate(map(len, chunks))]


@dataclass(frozen=True)
class OneByOne:
    """The stock model with its own cache, which may hold recurrent states."""

    resumable: float
    """The longest chunk that the model can read on top of its cache. Before a longer one, it starts again."""

    def __call__(self, model: Model, states: Sequence[State], chunks: Sequence[list[int]]) -> Tensor:
        return torch.stack([self._advance(model, *each) for each in zip(states, chunks, strict=True)])

    def _advance(self, model: Model, state: State, chunk: list[int]) -> Tensor:
        state.tokens += chunk
        resumes = state.cache is not None and len(chunk) <= self.resumable
        options = ({"cache": state.cache} if resumes else {}) | {"use_cache": self.resumable > 0}
        if takes(model, "logits_to_keep"):
            options["logits_to_keep"] = 1
        output = model(input_ids=torch.tensor([chunk if resumes else state.tokens], device=model.device), **options)
        state.cache = output.cache if self.resumable else None
        logits_V: Tensor = output.logits[0, -1]
        return logits_V

    def branch(self, state: State) -> State:
        return copy.deepcopy(state)

    def __str__(self) -> str:
        return "one by one"


class Tree:
    """The prompts as a prefix tree in one cache, in which each answer grows as a branch.

    What prompts share is computed and cached once, and nothing is padded. A state's cache says which nodes it sees.
    """

    def __init__(self) -> None:
        self._cache = DynamicCache()  # given no config, it keeps the keys outside a sliding window
        self._depths: list[int] = []

    def __call__(self, model: Model, states: Sequence[State], chunks: Sequence[list[int]]) -> Tensor:
        tensor = partial(torch.tensor, device=model.device)
        if self._depths:
            tokens = [token for chunk in chunks for token in chunk]
            owners = [index for index, chunk in enumerate(chunks) for _ in chunk]
            depths = positions(states, chunks)
            tips = last_indexes(chunks)
            earlier_QN = torch.stack([states[owner].cache for owner in owners])
            visible_QN = torch.cat([earlier_QN, (tensor(owners)[:, None] == tensor(owners)).tril()], 1)
        else:
            [row] = pack_tokens(chunks, sys.maxsize)
            tokens, depths, visible_QN = row.tokens, row.depths, ancestry(row, model.device)
            tips = [row.paths[index][-1] for index in range(len(chunks))]
        self._depths += depths
        logits_BV: Tensor = model(
            input_ids=tensor([tokens]),
            position_ids=tensor([depths]),
            attention_mask=attention_mask(model, visible_QN, tensor(self._depths)),
            logits_to_keep=tensor(tips),
            cache=self._cache,
            use_cache=True,
        ).logits[0]
        for state, chunk, visible_N in zip(states, chunks, visible_QN[tips], strict=True):
            state.tokens += chunk
            state.cache = visible_N
        return logits_BV


@dataclass(frozen=True)
class InTrees:
    row_tokens: int
    cached_tokens: int
    step_tokens = None

    def batches(self, requests: Sequence[Request]) -> Iterator[tuple[list[int], Decoder]]:
        most = min(MOST_ANSWERS, self.cached_tokens // max((request.limit for request in requests), default=1))
        for row in pack_tokens([request.prompt for request in requests], self.row_tokens, most):
            yield list(row.paths), Tree()


class Stacked:
    """The stock model on equally long sequences, since padding would change what some models say.

    A stock cache cannot drop a row, so a finished sequence goes on reading a filler. A state's cache is its row.
    """

    def __init__(self) -> None:
        self._cache, self._rows = None, 0

    def __call__(self, model: Model, states: Sequence[State], chunks: Sequence[list[int]]) -> Tensor:
        if not self._rows:
            self._rows = len(states)
            for row, state in enumerate(states):
                state.cache = row
        inputs = [chunks[0]] * self._rows
        for state, chunk in zip(states, chunks, strict=True):
            inputs[state.cache] = chunk
            state.tokens += chunk
        options = {"logits_to_keep": 1} if takes(model, "logits_to_keep") else {}
        output = model(
            input_ids=torch.tensor(inputs, device=model.device), cache=self._cache, use_cache=True, **options
        )
        self._cache = output.cache
        logits_BV: Tensor = output.logits[[state.cache for state in states], -1]
        return logits_BV


@dataclass(frozen=True)
class InStacks:
    cached_tokens: int
    new_decoder: Callable[[], Decoder] = Stacked
    step_tokens = 1

    def batches(self, requests: Sequence[Request]) -> Iterator[tuple[list[int], Decoder]]:
        by_length = defaultdict[int, list[int]](list)
        for index, request in enumerate(requests):
            by_length[len(request.prompt)].append(index)
        for length, indexes in by_length.items():
            fitting = self.cached_tokens // (length + max(requests[index].limit for index in indexes))
            for batch in tables.chunks(indexes, max(1, min(_MOST_IN_A_STACK, fitting))):
                yield batch, self.new_decoder()
