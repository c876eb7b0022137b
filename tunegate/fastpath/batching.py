"""Continuous batching: requests join and leave between passes, and what they share at their start is read once."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field

import torch
from cachetools import LRUCache
from torch import Tensor

from tunegate.data.completion import Completion, Request, Token
from tunegate.errors import TunegateError
from tunegate.fastpath.decoders import Decoder, State
from tunegate.fastpath.losses import Model
from tunegate.store.tables import chunks

_PASS_TOKENS = 512
_SHARE_FOR_PREFIXES, _MOST_IN_PREFIXES = 0.25, 16_384
_COLDEST = 1e-5


@dataclass(eq=False)
class Job:
    completion: Completion
    adapter: Hashable = None
    state: State | None = None
    generator: torch.Generator | None = field(default=None, repr=False)

    @property
    def size(self) -> int:
        """The most tokens that its cache will hold."""
        return len(self.completion.request.prompt) + self.completion.request.limit

    def unread(self) -> list[int]:
        read = len(self.state.tokens) if self.state else self.completion.request.shared
        return (self.completion.request.prompt + self.completion.ids)[read:]


class Batcher:
    """The requests to one base model. A pass is for one adapter, and the adapters take turns."""

    def __init__(
        self, model: Model, decoder: Decoder, cached_tokens: int, use: Callable[[Hashable], None] | None = None
    ) -> None:
        self.jobs: list[Job] = []
        self._model, self._decoder, self._room, self._use = model, decoder, cached_tokens, use
        self._prefixes: LRUCache[tuple[Hashable, tuple[int, ...]], State] = LRUCache(
            min(cached_tokens * _SHARE_FOR_PREFIXES, _MOST_IN_PREFIXES), getsizeof=lambda state: len(state.tokens) + 1
        )

    def next_pass(self) -> dict[Job, list[int]]:
        """The jobs of the next pass, and the tokens that each reads. A job starts once there is room for its cache."""
        started = [job for job in self.jobs if job.state]
        room = self._room * (1 - _SHARE_FOR_PREFIXES) - sum(job.size for job in started)
        for job in (job for job in self.jobs if not job.state):
            if started and job.size > room:
                break
            started.append(job)
            room -= job.size
        adapter = next(job.adapter for job in self.jobs if job in started)
        chosen, left = {}, _PASS_TOKENS
        for job in self.jobs:
            if left and job.adapter is adapter and job in started:
                chosen[job] = job.unread()[:left]
                left -= len(chosen[job])
        return chosen

    @torch.no_grad()
    def run(self, chosen: dict[Job, list[int]]) -> None:
        """Make one pass. Its jobs go to the back of the queue, or leave it if they are done or the pass fails."""
        self.jobs = [job for job in self.jobs if job not in chosen]
        if self._use:
            self._use(next(iter(chosen)).adapter)
        states = [self._started(job) for job in chosen]
        logits_BV = self._decoder(self._model, states, list(chosen.values()))
        for job, logprobs_V in zip(chosen, logits_BV.float().log_softmax(-1).cpu(), strict=True):
            if not job.unread():
                job.completion.add(_choose(job, logprobs_V))
        self.jobs += [job for job in chosen if not job.completion.is_done]

    def complete(self, requests: Iterable[Request]) -> list[Completion]:
        completions = list(map(Completion, requests))
        for some in chunks(completions, 64):
            self.jobs = [Job(each) for each in some if not each.is_done]
            while self.jobs:
                self.run(self.next_pass())
        return completions

    def forget(self, adapter: Hashable) -> None:
        for key in [key for key in self._prefixes if key[0] is adapter]:
            del self._prefixes[key]

    def _started(self, job: Job) -> State:
        if job.state is None:
            request = job.completion.request
            key = job.adapter, tuple(request.prompt[: request.shared])
            if (prefix := self._prefixes.get(key)) is None:
                prefix = State()
                for chunk in chunks(key[1], _PASS_TOKENS):
                    self._decoder(self._model, [prefix], [chunk])
                if len(prefix.tokens) < self._prefixes.maxsize - 1:
                    self._prefixes[key] = prefix
            job.state = self._decoder.branch(prefix)
        return job.state


def _choose(job: Job, logprobs_V: Tensor) -> Token:
    request, allowed = job.completion.request, job.completion.allowed
    scores = logprobs_V if allowed is None else logprobs_V[allowed]
    if not scores.max().isfinite():
        raise TunegateError("The model's output is not finite, so its weights are damaged.")
    at = int(scores.argmax()) if request.temperature < _COLDEST else _sample(job, scores / request.temperature)
    chosen = at if allowed is None else allowed[at]
    values, ids = logprobs_V.topk(request.alternatives or 0)
    return Token(chosen, float(logprobs_V[chosen]), tuple(zip(ids.tolist(), values.tolist(), strict=True)))


def _sample(job: Job, scores: Tensor) -> int:
    """Each job draws from its own generator, so a seed gives the same answer whatever else is in the batch."""
    request, odds = job.completion.request, scores.softmax(-1)
    if job.generator is None:
        job.generator = torch.Generator()
        job.generator.manual_seed(job.generator.seed() if request.seed is None else request.seed)
    if request.top_p < 1:
        descending, order = odds.sort(descending=True)
        odds[order[1:][descending.cumsum(0)[:-1] >= request.top_p]] = 0
    return int(torch.multinomial(odds, 1, generator=job.generator))
