"""One decoding step: a forward pass over some jobs, and the choice of each one's next token.

Two schedulers call it. `complete` is offline: it has all its requests at the start, and takes them in batches.
`batching.Batcher` is online: requests join and leave between passes. They differ only in how the KV cache is laid out,
which is the `Decoder`'s business, so both give the same answers.

Suffixes give a tensor's shape: B jobs, V vocabulary.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import torch

from tunegate.engine.completion import Completion, Request
from tunegate.engine.decoders import Batching, Decoder, State
from tunegate.engine.sampling import next_tokens
from tunegate.fastpath.losses import Model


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
        tokens = next_tokens(completions, logits_BV if len(due) == len(jobs) else logits_BV[due])
        for completion, token in zip(completions, tokens, strict=True):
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
