"""Continuous batching: requests join and leave between passes, and what they share at their start is read once."""

import math
from collections.abc import Callable, Hashable

from cachetools import LRUCache

from tunegate.engine.completion import may_start
from tunegate.engine.decoders import BranchingDecoder, State
from tunegate.engine.decoding import Job, advance, advance_with_drafts
from tunegate.engine.ragged import Ragged
from tunegate.errors import TunegateError
from tunegate.fastpath.losses import Model

_PASS_TOKENS = 512
_LONG_TOKENS = 128
"""A prompt with more left to read is long. On a CPU, a pass reads this much of long prompts, or half beside others."""
_CPU_PASS_COST, _GPU_PASS_COST = 12, 100
"""The fixed cost of a pass, as the number of tokens that take as long. Drafts are sized by it."""
_SHARE_FOR_PREFIXES, _MOST_IN_PREFIXES = 0.25, 16_384


class Batcher:
    """The requests to one base model. A pass is for one adapter, and the adapters take turns."""

    def __init__(
        self, model: Model, decoder: BranchingDecoder, cached_tokens: int, use: Callable[[Hashable], None] | None = None
    ) -> None:
        self.jobs: list[Job] = []
        self._model, self._decoder, self._room, self._use = model, decoder, cached_tokens, use
        self._long_tokens = _LONG_TOKENS if model.device.type == "cpu" else _PASS_TOKENS
        self._pass_tokens = _CPU_PASS_COST if model.device.type == "cpu" else _GPU_PASS_COST
        self._prefixes: LRUCache[tuple[Hashable, tuple[int, ...]], State] = LRUCache(
            min(cached_tokens * _SHARE_FOR_PREFIXES, _MOST_IN_PREFIXES), getsizeof=lambda state: len(state.tokens) + 1
        )

    def next_pass(self) -> dict[Job, list[int]]:
        """The jobs of the next pass, and the tokens that each reads.

        Long prompts are read in small pieces, so that the others' passes stay quick. The pieces go to the prompt that
        has waited longest, and to the one that is nearest its end.
        """
        started = self._start_jobs()
        ready = {job: self._readable(job) for job in started if job.adapter is started[0].adapter}
        long = [job for job in ready if len(job.unread()) > _LONG_TOKENS]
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

    def run(self, chosen: dict[Job, list[int]]) -> None:
        """Make one pass. Its jobs leave the queue if they are done or the pass fails.

        Otherwise they go to its back, and all jobs of their adapter go behind those of the others.
        """
        self.jobs = [job for job in self.jobs if job not in chosen]
        adapter = next(iter(chosen)).adapter
        if self._use:
            self._use(adapter)
        if isinstance(self._decoder, Ragged):
            advance_with_drafts(self._model, self._decoder, chosen, self._pass_tokens / len(chosen))
        else:
            advance(self._model, self._decoder, chosen)
        if any(math.isnan(token.logprob or 0) for job in chosen for token in job.completion.tokens):
            raise TunegateError("The model's output is not finite, so its weights are damaged.")
        for job in chosen:
            if job.state and job.read == job.completion.request.shared and self._is_worth_keeping(job):
                self._prefixes[job.prefix] = self._decoder.branch(job.state)
        self.jobs += [job for job in chosen if not job.completion.is_done]
        self.jobs.sort(key=lambda job: job.adapter is adapter)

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
