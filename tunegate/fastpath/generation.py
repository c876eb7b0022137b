"""The two ways to answer many prompts, greedily or by sampling. An answer includes the token that stopped it.

Suffixes give a tensor's shape: N nodes so far, Q nodes that are read now, B unfinished answers, V vocabulary.
"""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Protocol

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationConfig

from tunegate.fastpath.attention import ancestry, attention_mask
from tunegate.fastpath.losses import Model, bare
from tunegate.fastpath.packing import Row, pack_tokens
from tunegate.store.tables import chunks

_MOST_IN_A_BATCH = 16


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    limit: int
    """The most tokens in its answer."""
    seed: int | None = None
    """With a seed, the answer is sampled at temperature 1, and is the same whatever else is in the batch."""


def _next_tokens(logits_BV: Tensor, prompts: Sequence[Prompt], written: int) -> Tensor:
    if all(prompt.seed is None for prompt in prompts):
        return logits_BV.argmax(-1)
    draws_B = torch.tensor([random.Random(f"{prompt.seed} {written}").random() for prompt in prompts])
    cumulative_BV = logits_BV.float().softmax(-1).cumsum(-1)
    drawn_B = torch.searchsorted(cumulative_BV, draws_B.to(cumulative_BV)[:, None] * cumulative_BV[:, -1:])[:, 0]
    is_greedy_B = torch.tensor([prompt.seed is None for prompt in prompts], device=drawn_B.device)
    return torch.where(is_greedy_B, logits_BV.argmax(-1), drawn_B.clamp(max=logits_BV.shape[1] - 1))


class Generation(Protocol):
    def __call__(self, model: Model, prompts: Sequence[Prompt], stops: list[int]) -> list[list[int]]: ...


@dataclass(frozen=True)
class Tree:
    """The prompts are read as a prefix tree, and each answer grows as a branch of it.

    What prompts share is computed and cached once, nothing is padded, and a finished answer costs no more.
    """

    row_tokens: int
    cached_tokens: int

    @torch.no_grad()
    def __call__(self, model: Model, prompts: Sequence[Prompt], stops: list[int]) -> list[list[int]]:
        answers: list[list[int]] = [[] for _ in prompts]
        most = self.cached_tokens // max((prompt.limit for prompt in prompts), default=1)
        for row in pack_tokens([prompt.tokens for prompt in prompts], self.row_tokens, most):
            for index, token in _grow(model, row, prompts, stops):
                answers[index].append(token)
        return answers


def _grow(model: Model, row: Row, prompts: Sequence[Prompt], stops: list[int]) -> Iterator[tuple[int, int]]:
    """Each new token, with the index of its prompt."""
    device, cache = model.device, DynamicCache()  # given no config, it keeps the keys outside a sliding window
    growing, length = list(row.paths), 0
    tips_B = torch.tensor([path[-1] for path in row.paths.values()], device=device)
    tokens_Q, depths_N = torch.tensor(row.tokens, device=device), torch.tensor(row.depths, device=device)
    ancestor_QN = ancestry(row, device)
    while growing:
        depths_Q = depths_N[-len(tokens_Q) :]
        logits_BV = model(
            input_ids=tokens_Q[None],
            position_ids=depths_Q[None],
            attention_mask=attention_mask(model, ancestor_QN, depths_N),
            logits_to_keep=tips_B,
            cache=cache,
            use_cache=True,
        ).logits[0]
        chosen_B, length = _next_tokens(logits_BV, [prompts[index] for index in growing], length), length + 1
        chosen = list(zip(growing, chosen_B.tolist(), strict=True))
        yield from chosen
        going = [at for at, (index, token) in enumerate(chosen) if token not in stops and length < prompts[index].limit]
        growing, tokens_Q, parents_B = [growing[at] for at in going], chosen_B[going], tips_B[going]
        ancestor_QN = torch.cat([ancestor_QN[parents_B], torch.eye(len(going), dtype=torch.bool, device=device)], 1)
        depths_N = torch.cat([depths_N, depths_Q[parents_B] + 1])
        tips_B = torch.arange(len(going), device=device)


@dataclass(frozen=True)
class Batched:
    """The stock `generate`, on batches of equally long prompts. Padding would change what some models say."""

    cached_tokens: int

    def __call__(self, model: Model, prompts: Sequence[Prompt], stops: list[int]) -> list[list[int]]:
        answers: list[list[int]] = [[] for _ in prompts]
        # Replaced, not overridden: the model's own may ask for sampling or a repetition penalty.
        greedy = GenerationConfig(eos_token_id=stops, pad_token_id=stops[0])
        bare(model).generation_config = model.generation_config = greedy
        by_length = sorted(range(len(prompts)), key=lambda index: len(prompts[index].tokens))
        for length, equals in groupby(by_length, key=lambda index: len(prompts[index].tokens)):
            indexes = list(equals)
            limit = max(prompts[index].limit for index in indexes)
            for batch in chunks(indexes, max(1, min(_MOST_IN_A_BATCH, self.cached_tokens // (length + limit)))):
                tokens = torch.tensor([prompts[index].tokens for index in batch], device=model.device)
                output = model.generate(
                    input_ids=tokens,
                    attention_mask=torch.ones_like(tokens),
                    max_new_tokens=limit,
                    logits_processor=[partial(_only_the_next, [prompts[index] for index in batch])],
                )
                for index, answer in zip(batch, output[:, length:].tolist(), strict=True):
                    ends = [at + 1 for at, token in enumerate(answer) if token in stops]
                    answers[index] = answer[: min([prompts[index].limit, *ends])]
        return answers


def _only_the_next(prompts: Sequence[Prompt], tokens: Tensor, logits_BV: Tensor) -> Tensor:
    chosen_B = _next_tokens(logits_BV, prompts, tokens.shape[1] - len(prompts[0].tokens))
    return torch.full_like(logits_BV, -math.inf).scatter(1, chosen_B[:, None], 0)
