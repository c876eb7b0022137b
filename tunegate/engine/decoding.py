"""One decoding step: a forward pass over some jobs, and the choice of each one's next token.

Two schedulers call it. `complete` is offline: it has all its requests at the start, and takes them in batches.
`batching.Batcher` is online: requests join and leave between passes. They differ only in how the KV cache is laid out,
which is the `Decoder`'s business, so both give the same answers.

Suffixes give a tensor's shape: B jobs, S those of them that sample, V vocabulary.
"""

import math
import random
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tunegate.engine.completion import Completion, Request, Token
from tunegate.engine.decoders import Batching, Decoder, State
from tunegate.fastpath.losses import Model

_COLDEST = 1e-5  # a lower temperature is greedy


@dataclass(eq=False)
class Job:
    completion: Completion
    adapter: Hashable = None
    state: State | None = None

    @property
    def size(self) -> int:
        """The most tokens that its cache will hold."""
        return len(self.completion.request.prompt) + self.completion.request.limit

    @property
    def prefix(self) -> tuple[Hashable, tuple[int, ...]]:
        """The key of what it may share with other jobs."""
        return self.adapter, tuple(self.completion.request.prompt[: self.completion.request.shared])

    @property
    def read(self) -> int:
        return len(self.state.tokens) if self.state else 0

    def unread(self) -> list[int]:
        return (self.completion.request.prompt + self.completion.ids)[self.read :]


@torch.no_grad()
def advance(model: Model, decoder: Decoder, chunks: Mapping[Job, list[int]]) -> None:
    """Have each job read its chunk. One that has then read all its tokens gets the next."""
    jobs = list(chunks)
    logits_BV = decoder(model, [job.state for job in jobs if job.state], list(chunks.values()))
    if due := [at for at, job in enumerate(jobs) if not job.unread()]:
        completions = [jobs[at].completion for at in due]
        for completion, token in zip(completions, _next_tokens(completions, _rows(logits_BV, due)), strict=True):
            completion.add(token)


def complete(model: Model, batching: Batching, requests: Sequence[Request]) -> list[Completion]:
    """Answer all the requests. A finished answer leaves its batch."""
    completions = list(map(Completion, requests))
    unfinished = [each for each in completions if not each.is_done]
    for indexes, decoder in batching.batches([each.request for each in unfinished]):
        jobs = [Job(unfinished[index], state=State()) for index in indexes]
        chunks = {job: job.completion.request.prompt for job in jobs}
        while chunks:
            advance(model, decoder, chunks)
            chunks = {job: job.unread()[: batching.step_tokens] for job in chunks if not job.completion.is_done}
    return completions


def _rows(tensor: Tensor, indexes: list[int]) -> Tensor:
    """These rows, without a copy if they are all."""
    return tensor if len(indexes) == len(tensor) else tensor[indexes]


def _next_tokens(completions: list[Completion], logits_BV: Tensor) -> list[Token]:
    logprobs_BV = logits_BV.float().log_softmax(-1)
    chosen = [0] * len(completions)
    free = [at for at, each in enumerate(completions) if not each.allowed]
    groups = [([at], each.allowed) for at, each in enumerate(completions) if each.allowed] + [(free, None)]
    for indexes, allowed in groups:
        if indexes:
            scores_BV = _rows(logprobs_BV, indexes)[:, allowed or slice(None)]
            for at, best in zip(indexes, _choose([completions[at] for at in indexes], scores_BV), strict=True):
                chosen[at] = allowed[best] if allowed else best

    def alternatives(at: int) -> tuple[tuple[int, float], ...]:
        if not (count := completions[at].request.alternatives):
            return ()
        values, ids = logprobs_BV[at].topk(count)
        return tuple(zip(ids.tolist(), values.tolist(), strict=True))

    logprobs = logprobs_BV[range(len(chosen)), chosen].tolist()
    return list(map(Token, chosen, logprobs, map(alternatives, range(len(chosen)))))


def _choose(completions: list[Completion], scores_BV: Tensor) -> list[int]:
    """For each row, the column with the highest score, or a sampled one if its request has a temperature."""
    sampling = [at for at, each in enumerate(completions) if each.request.temperature >= _COLDEST]
    if len(sampling) == len(completions):
        return _sample(completions, scores_BV).tolist()
    chosen_B = scores_BV.argmax(-1)
    if sampling:
        chosen_B[sampling] = _sample([completions[at] for at in sampling], scores_BV[sampling])
    return chosen_B.tolist()


def _sample(completions: list[Completion], scores_SV: Tensor) -> Tensor:
    """Inverse transform sampling, with a draw that depends only on the request's seed and the token's position."""

    def column(values: Iterable[float]) -> Tensor:
        return scores_SV.new_tensor(list(values))[:, None]

    def draw(completion: Completion) -> float:
        seed = completion.request.seed
        return random.Random(None if seed is None else f"{seed} {len(completion.ids)}").random()

    odds_SV = (scores_SV / column(each.request.temperature for each in completions)).softmax(-1)
    if any(each.request.top_p < 1 for each in completions):
        descending_SV, order_SV = odds_SV.sort(descending=True)
        top_p = column(each.request.top_p if each.request.top_p < 1 else math.inf for each in completions)
        descending_SV[:, 1:] *= descending_SV.cumsum(-1)[:, :-1] < top_p
        odds_SV = odds_SV.scatter(1, order_SV, descending_SV)
    cumulative_SV = odds_SV.cumsum(-1)
    targets_S = column(map(draw, completions)).clamp(min=torch.finfo().eps) * cumulative_SV[:, -1:]
    return torch.searchsorted(cumulative_SV, targets_S)[:, 0].clamp(max=odds_SV.shape[1] - 1)  # which NaN would exceed
