"""GRPO: samples a group of answers to each prompt, rewards them, and moves the model towards the better ones.

A tensor's suffix gives its shape: `_T` has one value for each token of a rollout.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean, stdev

import torch
from torch import Tensor

from tunegate.config.training import GrpoTrain
from tunegate.data.examples import Example
from tunegate.engine.choice import choose_batching
from tunegate.engine.completion import Request
from tunegate.engine.decoders import Batching
from tunegate.engine.decoding import complete
from tunegate.errors import InputError
from tunegate.gate.judge import Pair
from tunegate.gate.metrics import Answer, Turn, load_metric, turns_of
from tunegate.methods.chat.examples import AnswerRenderer, answer_limit
from tunegate.methods.chat.objectives import ChatBatch, ChatObjective, TokenizedRecord
from tunegate.records import key, record_at
from tunegate.store import tables
from tunegate.store.tables import chunks
from tunegate.training.job import TrainJob
from tunegate.wording import quoted

_LEAST_SPREAD = 1e-4


@dataclass(frozen=True)
class Rollout:
    example: Example
    """The prompt, and the answer as its trained tokens."""
    turn: Turn


class Reward:
    """Reads answers as the gate does, and gives each the value of `train.reward`."""

    def __init__(self, job: TrainJob) -> None:
        settings = job.settings_as(GrpoTrain)
        self._judge = job.judge
        assert settings.reward
        self.renderer = AnswerRenderer(job.rendering)
        self._name = settings.reward
        self._records = tables.read(job.records)
        self._places = {id_: at for at, id_ in enumerate(tables.keys(self._records, "id").tolist())}
        if self._judge:
            self._server = self._judge.server()
        else:
            self._metric = load_metric(settings.reward, job.root)

    @property
    def needs_baseline(self) -> bool:
        return self._judge is not None

    def turn(self, record: TokenizedRecord, tokens: list[int], stopped: bool) -> Turn:
        [example], read = record.examples, self.renderer
        expected = example.tokens[example.trained.index(True) :]
        text, expected_text = (read.chat.visible(read.decode(each)) for each in (tokens, expected))
        answer = Answer(text=text, expected=expected_text, stopped=stopped)
        return turns_of(record_at(self._records, self._places[record.id]), [answer])[0]

    def __call__(self, turns: Sequence[Turn], baselines: Sequence[Turn]) -> list[float]:
        """The reward of each answer.

        The judge's reward is an answer's share of the win over its baseline.
        """
        if self._judge:
            pairs = [Pair(a.chat["messages"][:-1], a.text, b.text) for a, b in zip(turns, baselines, strict=True)]
            judged = self._judge.compare(pairs, self._server)
            unread = [each for each in judged if None in each.votes]
            if 2 * len(unread) > len(judged):
                raise InputError(f"train.reward: most of the judge's verdicts cannot be read. {unread[0].reason}")
            return [each.share for each in judged]
        rewards = [float(self._metric(turn)) for turn in turns]
        for turn, reward in zip(turns, rewards, strict=True):
            if not math.isfinite(reward):
                raise InputError(f"{self._name} gave {reward} for {quoted(turn.text)}. A reward must be finite.")
        return rewards


@dataclass(kw_only=True)
class Grpo(ChatObjective[GrpoTrain]):
    """The on-policy GRPO loss. Each rollout is used for one step, so its importance ratio is 1 and is never clipped."""

    reward: Reward
    _measures: dict[str, float] = field(default_factory=dict, init=False)

    rate_factor = 0.1

    def losses(self, batch: ChatBatch) -> Iterator[Tensor]:
        seed = self.group.on_main(lambda: int(torch.randint(2**62, ())))  # the loop has seeded torch with the step
        rollouts, rewards = self.rewarded(batch, [f"{seed} {number}" for number in range(self.settings.rollouts)])
        groups = list(chunks(rewards, self.settings.rollouts))
        examples = [rollout.example for rollout in rollouts]
        self._measures = {
            "reward": fmean(rewards),
            "reward_spread": fmean(map(stdev, groups)),
            "answer_tokens": fmean(sum(example.trained) for example in examples),
        }
        advantages = [(each - fmean(group)) / (stdev(group) + _LEAST_SPREAD) for group in groups for each in group]
        yield from self.policy_losses(examples, advantages)

    def policy_losses(self, examples: Sequence[Example], advantages: Sequence[float]) -> Iterator[Tensor]:
        """Yield each pass's policy-gradient loss with its KL penalty, averaged over all the rollouts' tokens."""
        assert self.reference
        with self.reference.active():
            reference = self.all_token_losses(examples)
        count, distance = sum(map(len, reference)), 0.0
        for records, weight in self.passes([TokenizedRecord(at, [example]) for at, example in enumerate(examples)]):
            own = self.token_losses(records)
            losses_T = torch.cat(own)
            places = [record.id for record in records]
            advantages_T = torch.cat(
                [torch.full_like(each, advantages[at]) for at, each in zip(places, own, strict=True)]
            )
            log_ratios_T = losses_T - torch.cat([reference[at] for at in places]).to(losses_T)
            kl_T = log_ratios_T.exp() - log_ratios_T - 1
            distance += kl_T.sum().item()
            yield ((losses_T.detach() - losses_T).exp() * (self.beta * kl_T - advantages_T)).sum() * weight / count
        self._measures["kl"] = sum(self.group.gather(distance)) / count

    def watched_loss(self, batch: ChatBatch) -> float:
        """The reward of the greedy answers, negated."""
        return -fmean(self.rewarded(batch, [None])[1]) / self.group.size

    def measures(self) -> dict[str, float]:
        return self._measures

    def rewarded(self, batch: ChatBatch, seeds: Sequence[str | None]) -> tuple[list[Rollout], list[float]]:
        """For each record in turn, an answer for each seed. The workers share the records, and all get the results."""
        assert self.reference
        own = list(chunks(batch, math.ceil(len(batch) / self.group.size)))[self.group.rank : self.group.rank + 1]
        records, baselines = own[0] if own else [], list[Turn]()
        rollouts = self._answers(records, seeds)
        if self.reward.needs_baseline:
            with self.reference.active():
                baselines = [each.turn for each in self._answers(records, [None]) for _ in seeds]
        found = self.group.gather((rollouts, self.reward([each.turn for each in rollouts], baselines)))
        return [each for some, _ in found for each in some], [each for _, some in found for each in some]

    def _answers(self, records: ChatBatch, seeds: Sequence[str | None]) -> list[Rollout]:
        asked = [(record, self._request(record, seed)) for record in records for seed in seeds]
        was_training = self.model.training
        self.model.eval()
        batching = self._batching
        with self.autocast():
            completions = complete(self.model, batching, [request for _, request in asked])
        self.model.train(was_training)
        return [
            Rollout(
                Example(request.prompt + done.ids, [False] * len(request.prompt) + [True] * len(done.ids)),
                self.reward.turn(record, done.ids, done.ids[-1] in request.stops),
            )
            for (record, request), done in zip(asked, completions, strict=True)
        ]

    def _request(self, record: TokenizedRecord, seed: str | None) -> Request:
        """The generation request for one record.

        Greedy without a seed. A rollout is never limited to labels, since its loss needs the policy's own sample.
        """
        [example] = record.examples
        start = example.trained.index(True)
        limit = min(answer_limit(self.settings.max_new_tokens, len(example.tokens) - start), self.max_length - start)
        greedy = Request(example.tokens[:start], limit, self.reward.renderer.stops)
        return greedy if seed is None else replace(greedy, temperature=1, seed=key(f"{seed} {record.id}"))

    @cached_property
    def _batching(self) -> Batching:
        return choose_batching(self.model, self.loss_fn, self.plan)
