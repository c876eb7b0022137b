"""One decoding step: a forward pass over some jobs, and the choice of each one's next token.

Two schedulers call it. `complete` is offline: it has all its requests at the start, and takes them in batches.
`batching.Batcher` is online: requests join and leave between passes. They differ only in how the KV cache is laid out,
which is the `Decoder`'s business, so both give the same answers.

Suffixes give a tensor's shape: B jobs, V vocabulary.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

import torch

from tunegate.engine.completion import Completion, Request
from tunegate.engine.decoders import Batching, Decoder, State, last_indexes
from tunegate.engine.ragged import Ragged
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


@torch.no_grad()
def advance_with_drafts(model: Model, decoder: Ragged, chunks: Mapping[Job, list[int]], pass_tokens: float) -> None:
    """`advance` with speculative decoding: a job also reads its draft, and keeps as much as the model confirms.

    Each token is chosen by the same function from the same context as without a draft, so the answer is the same.
    """
    due = {job: job.completion.draft(pass_tokens) for job in chunks if len(chunks[job]) == len(job.unread())}
    row, extended, wanted, starts = 0, list[list[int]](), list[int](), dict[Job, int]()
    for job, chunk in chunks.items():
        parts, starts[job] = [chunk, *due.get(job, [])], len(wanted)
        extended.append(list(chain.from_iterable(parts)))
        wanted += [row + last for last in last_indexes(parts)]
        row += len(extended[-1])
    confirmed = {job: job.read + len(chunk) for job, chunk in chunks.items()}
    logits_BV = decoder.read(model, [job.state for job in chunks if job.state], extended, wanted)
    step = 0
    while due:
        tokens = next_tokens([job.completion for job in due], logits_BV[[starts[job] + step for job in due]])
        for (job, draft), token in zip(list(due.items()), tokens, strict=True):
            job.completion.add(token)
            if step < len(draft) and draft[step][0] == token.id:
                confirmed[job] += len(draft[step])
            else:
                del due[job]
        step += 1
    for job, length in confirmed.items():
        if job.state:
            decoder.rewind(job.state, length)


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
