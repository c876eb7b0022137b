"""Scores chat models: the loss of each trained token, and the greedy answers that the endpoint would give."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import islice
from typing import Any

import torch
from peft import PeftModel

from tunegate.data.examples import Example, Rendered, Rendering
from tunegate.data.profile import without_system_prompt
from tunegate.engine.choice import choose_batching
from tunegate.engine.completion import Completion, Request, Token, log_probability
from tunegate.engine.decoders import Batching
from tunegate.engine.decoding import complete
from tunegate.engine.grammar import Grammar
from tunegate.fastpath.choice import choose_losses, with_row_tokens
from tunegate.fastpath.losses import Losses, Model, on_the_host
from tunegate.fastpath.packing import cut
from tunegate.gate.metrics import Answer, Loss
from tunegate.methods.chat.constraints import Constraints
from tunegate.methods.chat.examples import AnswerRenderer, answer_limit
from tunegate.methods.chat.planning import Work
from tunegate.methods.scoring import ScoreJob, ScoreRequest
from tunegate.models.base import Base
from tunegate.models.hardware import Device, choose_device
from tunegate.models.loading import load_base
from tunegate.models.precision import require_no_overflow, within_range
from tunegate.records import Record, has_expected_answer, is_pair, trained_turns
from tunegate.training.distributed import SINGLE_PROCESS, ProcessGroup

_LIKELIEST_TOKENS = 5
# Below log 2, an answer is likelier than all others together, so greedy decoding gives it. The rest is for rounding.
_SURE_LOSS = 0.5


def score_models(job: ScoreJob, renderer: Callable[[Rendering], AnswerRenderer]) -> None:
    by_base: dict[Base, list[ScoreRequest]] = defaultdict(list)
    for request in job.requests:
        spec = request.spec.as_loaded()
        by_base[spec.base].append(request.model_copy(update={"spec": spec}))
    renderer = cache(renderer)
    for base, requests in by_base.items():
        rendered_requests = [
            _RenderedRequest(each, renderer(each.spec.rendering), job.max_new_tokens) for each in requests
        ]
        within_range(choose_device(), base, partial(_score_on, base, rendered_requests, job))


@torch.no_grad()
def example_losses(model: Model, losses: Losses, examples: Sequence[Example]) -> list[float]:
    """Each example's summed loss."""
    model.eval()
    found = [0.0] * len(examples)
    for indexes in cut([[example] for example in examples], losses.row_tokens):
        for index, each in zip(indexes, on_the_host(losses(model, [examples[at] for at in indexes])), strict=True):
            found[index] = each.double().sum().item()
    return found


def _score_on(base: Base, rendered_requests: list["_RenderedRequest"], job: ScoreJob, device: Device) -> None:
    """Load one base model, and score each adapter on it as read from disk."""
    # Scoring has several workers only to hold a large model, and each scores all. 4-bit weights cannot be sharded.
    group = ProcessGroup.current(sharded=base.quantization != "nf4") if job.may_shard else SINGLE_PROCESS
    generated = [request for rendered in rendered_requests for request in rendered.generated()]
    work = Work.of_scoring(base, device, free=group.free_bytes(device), shards=group.shards).changed(
        longest=max(rendered.longest() for rendered in rendered_requests),
        adapter_bytes=max(rendered.adapter_bytes() for rendered in rendered_requests),
        answers=len(generated),
        answer_tokens=max((request.limit for request in generated), default=0),
    )
    plan = work.budget.plan(work.path)
    if job.dry_run:
        return
    bare = load_base(base, device, shards=group.shards)
    require_no_overflow(bare)
    longest = max([work.budget.longest, *(len(request.prompt) + request.limit for request in generated)])
    losses = choose_losses(bare, longest=longest, row_tokens=plan.row_tokens)
    plan = work.budget.plan(losses.path)
    losses = with_row_tokens(losses, plan.row_tokens)
    sure: dict[str, set[int]] = defaultdict(set)  # for each model, the records whose own answer it would write
    batching = cache(lambda: choose_batching(bare, losses, plan))
    for rendered in rendered_requests:
        request = rendered.request
        adapter = request.spec.weights
        own_sure = sure[request.spec.model_dump_json()]
        tuned = PeftModel.from_pretrained(bare, adapter) if adapter else None
        model = (tuned or bare).eval()
        if request.kind == "loss":
            results = dict(rendered.losses(model, losses))
            own_sure.update(id_ for id_, loss in results.items() if loss["total"] < _SURE_LOSS)
        elif request.kind == "next_token":
            results = dict(rendered.next_tokens(model, batching()))
        else:
            results = dict(rendered.answers(model, batching(), own_sure if request.kind == "answers" else ()))
        if group.is_main:
            request.store_results(results)
        if tuned:
            tuned.unload()


@dataclass(frozen=True)
class _Turn:
    request: Request
    expected: list[int]

    def can_be_written(self) -> bool:
        """Whether decoding allows the expected tokens, and would stop at the last of them and no sooner."""
        completion = Completion(replace(self.request, alternatives=0))
        for token in self.expected:
            if completion.is_done or not completion.allows(token):
                return False
            completion.add(Token(token))
        return self.expected[-1] in self.request.stops


class _RenderedRequest:
    """A request's records as one model's tokens. Records that do not fit the model's context are left out."""

    def __init__(self, request: ScoreRequest, renderer: AnswerRenderer, max_new_tokens: int | None) -> None:
        self.request, self._renderer, self._max_new_tokens = request, renderer, max_new_tokens
        self._records = request.read()
        if request.spec.sets_aside_system_prompt:
            self._records = {id_: without_system_prompt(record) for id_, record in self._records.items()}
        self._constraints = Constraints(renderer, request.spec.answers)
        self._examples = {
            id_: result.examples
            for id_, result in zip(self._records, renderer.render([*self._records.values()]), strict=True)
            if isinstance(result, Rendered) and result.cut_at is None
        }

    def adapter_bytes(self) -> int:
        folder = self.request.spec.weights
        return sum(path.stat().st_size for path in folder.glob("adapter_*.safetensors")) if folder else 0

    def longest(self) -> int:
        return max((len(example.tokens) for examples in self._examples.values() for example in examples), default=0)

    def generated(self) -> list[Request]:
        """What this request may have the model generate."""
        if self.request.kind == "next_token":
            return list(self._next_token_requests().values())
        return (
            [turn.request for id_ in self._examples for turn in self._turns(id_)] if self.request.kind != "loss" else []
        )

    def losses(self, model: Model, losses: Losses) -> Iterator[tuple[int, Any]]:
        found = iter(example_losses(model, losses, [each for own in self._examples.values() for each in own]))
        for id_, examples in self._examples.items():
            totals = list(islice(found, len(examples)))
            chosen = self._chosen_examples(id_)
            spans = [each.tokens[start:end] for each in chosen for trained, start, end in each.spans() if trained]
            size = _own_bytes(self._records[id_], "".join(map(self._renderer.decode, spans)))
            loss = Loss(total=sum(totals[: len(chosen)]), tokens=sum(map(len, spans)), bytes=size)
            if len(chosen) < len(examples):
                loss["rejected"] = totals[-1]
            if not has_expected_answer(self._records[id_]):
                loss["is_expected"] = False
            yield id_, loss

    def answers(self, model: Model, batching: Batching, sure: Container[int]) -> Iterator[tuple[int, Any]]:
        """Each trained turn is answered after the record's own earlier turns. `sure` records need no generation."""
        chat, decode = self._renderer.chat, self._renderer.decode
        turns = {id_: self._turns(id_) for id_ in self._examples}
        known = {id_ for id_, own in turns.items() if id_ in sure and all(turn.can_be_written() for turn in own)}
        requests = [turn.request for id_, own in turns.items() if id_ not in known for turn in own]
        completions = iter(complete(model, batching, requests))

        def answer(turn: _Turn, done: Completion | None) -> Answer:
            tokens = done.ids if done else turn.expected
            text, expected = (chat.visible(decode(each)) for each in (tokens, turn.expected))
            found = Answer(text=text, expected=expected, stopped=tokens[-1] in turn.request.stops)
            if done and (constraint := turn.request.constraint):
                found["log_probability"] = log_probability(done.tokens)
                if isinstance(constraint, Grammar):
                    found["text"], found["fields"] = (
                        constraint.text(done.tokens),
                        constraint.field_evidence(done.tokens),
                    )
            return found

        for id_, own in turns.items():
            yield id_, [answer(turn, None if id_ in known else next(completions)) for turn in own]

    def next_tokens(self, model: Model, batching: Batching) -> Iterator[tuple[int, Any]]:
        requests = self._next_token_requests()
        for id_, done in zip(requests, complete(model, batching, list(requests.values())), strict=True):
            yield id_, [done.request.prompt, done.tokens[0].alternatives]

    def _next_token_requests(self) -> dict[int, Request]:
        prompts = {id_: turn.request.prompt for id_ in self._examples for turn in self._turns(id_)[-1:]}
        return {id_: Request(prompt, 1, alternatives=_LIKELIEST_TOKENS) for id_, prompt in prompts.items()}

    def _chosen_examples(self, id_: int) -> list[Example]:
        """A record's examples, less the rejected one of a pair."""
        return self._examples[id_][: -1 if is_pair(self._records[id_]) else None]

    def _turns(self, id_: int) -> list[_Turn]:
        turns, choices, record = [], self._constraints.choices, self._records[id_]
        examples = [] if "text" in record else self._chosen_examples(id_)
        spans = [(each.tokens, start, end) for each in examples for trained, start, end in each.spans() if trained]
        for (tokens, start, end), messages in zip(spans, trained_turns(record), strict=False):
            wanted = answer_limit(self._max_new_tokens, choices.longest if choices else end - start)
            limit = min(wanted, self.request.spec.rendering.max_length - start)
            constraint = self._constraints.own(messages[:-1])
            turns.append(
                _Turn(Request(tokens[:start], limit, self._renderer.stops, constraint=constraint), tokens[start:end])
            )
        return turns


def _own_bytes(record: Record, trained: str) -> int:
    """The size in bytes of the record's own trained text, which is the denominator of the loss per byte.

    The end of each turn counts as one byte, and a tool call as its JSON, however the template spells them.
    """
    if "text" in record:
        return len(record["text"].encode()) + 1
    assert "messages" in record
    size = 0
    for message in record["messages"]:
        if message["role"] == "assistant" and "weight" not in message:
            parts = map(str.strip, [message.get("reasoning_content", ""), *re.split("</?think>", message["content"])])
            calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", [])]
            size += 1 + len("".join([*(part for part in parts if part in trained), *calls]).encode())
    return size
