"""Continuous batching: requests join and leave between passes, and what they share at their start is read once."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field

import torch
from cachetools import LRUCache
from torch import Tensor

from tunegate.data.completion import Completion, Request, Token, may_start
from tunegate.errors import TunegateError
from tunegate.fastpath.decoders import Decoder, State
from tunegate.fastpath.losses import Model
from tunegate.store.tables import chunks

_PASS_TOKENS = 512
_LONG_TOKENS = 128
"""A prompt with more left to read is long. On a CPU, a pass reads this much of long prompts, or half beside others."""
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

    @property
    def prefix(self) -> tuple[Hashable, tuple[int, ...]]:
        """The key of what it may share with other jobs."""
        return self.adapter, tuple(self.completion.request.prompt[: self.completion.request.shared])

    @property
    def read(self) -> int:
        return len(self.state.tokens) if self.state else 0

    def unread(self) -> list[int]:
        return (self.completion.request.prompt + self.completion.ids)[self.read :]


class Batcher:
    """The requests to one base model. A pass is for one adapter, and the adapters take turns."""

    def __init__(
        self, model: Model, decoder: Decoder, cached_tokens: int, use: Callable[[Hashable], None] | None = None
    ) -> None:
        self.jobs: list[Job] = []
        self._model, self._decoder, self._room, self._use = model, decoder, cached_tokens, use
        self._long_tokens = _LONG_TOKENS if model.device.type == "cpu" else _PASS_TOKENS
        self._prefixes: LRUCache[tuple[Hashable, tuple[int, ...]], State] = LRUCache(
            min(cached_tokens * _SHARE_FOR_PREFIXES, _MOST_IN_PREFIXES), getsizeof=lambda state: len(state.tokens) + 1
        )

    def next_pass(self, *, for_throughput: bool = False) -> dict[Job, list[int]]:
        """The jobs of the next pass, and the tokens that each reads.

        Long prompts are read in small pieces, so that the others' passes stay quick. The pieces go to the prompt that
        has waited longest, and to the one that is nearest its end.
        """
        started = self._start_jobs()
        ready = {job: self._readable(job) for job in started if job.adapter is started[0].adapter}
        long = [] if for_throughput else [job for job in ready if len(job.unread()) > _LONG_TOKENS]
        chosen, left = {}, _PASS_TOKENS
        for job in (job for job in ready if job not in long):
            if left:
                chosen[job] = ready[job][:left]
                left -= len(chosen[job])
        if long:
            turns = dict.fromkeys([long[0], min(long, key=lambda job: len(job.unread()))])
            piece = self._long_tokens // len(turns) // (2 if len(started) > len(long) else 1)
            chosen |= {job: ready[job][:piece] for job in turns}
        return chosen

    @torch.no_grad()
    def run(self, chosen: dict[Job, list[int]]) -> None:
        """Make one pass. Its jobs leave the queue if they are done or the pass fails.

        Otherwise they go to its back, and all jobs of their adapter go behind those of the others.
        """
        self.jobs = [job for job in self.jobs if job not in chosen]
        adapter = next(iter(chosen)).adapter
        if self._use:
            self._use(adapter)
        logits_BV = self._decoder(self._model, [job.state for job in chosen if job.state], list(chosen.values()))
        for job, logprobs_V in zip(chosen, logits_BV.float().log_softmax(-1).cpu(), strict=True):
            if job.state and job.read == job.completion.request.shared and self._is_worth_keeping(job):
                self._prefixes[job.prefix] = self._decoder.branch(job.state)
            if not job.unread():
                job.completion.add(_choose(job, logprobs_V))
        self.jobs += [job for job in chosen if not job.completion.is_done]
        self.jobs.sort(key=lambda job: job.adapter is adapter)

    def complete(self, requests: Iterable[Request]) -> list[Completion]:
        completions = list(map(Completion, requests))
        for some in chunks(completions, 64):
            self.jobs = [Job(each) for each in some if not each.is_done]
            while self.jobs:
                self.run(self.next_pass(for_throughput=True))
        return completions

    def forget(self, adapter: Hashable) -> None:
        for key in [key for key in self._prefixes if key[0] is adapter]:
            del self._prefixes[key]

    def _start_jobs(self) -> list[Job]:
        """The jobs that have started, in the order of the queue. A job starts once there is room for its cache.

        It waits while another reads a prefix that it shares.
        """
        started = [job for job in self.jobs if job.state]
        room, running, waiting = self._room * (1 - _SHARE_FOR_PREFIXES), [job.size for job in started], list[int]()
        being_read = {job.prefix for job in started if job.read < job.completion.request.shared}
        for job in (job for job in self.jobs if not job.state):
            key = job.prefix
            if (prefix := self._prefixes.get(key)) is None and key in being_read and self._is_worth_keeping(job):
                continue
            if may_start(job.size, running, waiting, room):
                job.state = self._decoder.branch(prefix) if prefix else State()
                running.append(job.size)
                being_read.add(key)
            else:
                waiting.append(job.size)
        return [job for job in self.jobs if job.state]

    def _readable(self, job: Job) -> list[int]:
        """Reading stops at the end of the prefix, so that its state can be kept."""
        shared = job.completion.request.shared
        return job.unread()[: shared - job.read] if job.read < shared and self._is_worth_keeping(job) else job.unread()

    def _is_worth_keeping(self, job: Job) -> bool:
        return 0 < job.completion.request.shared < self._prefixes.maxsize - 1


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
