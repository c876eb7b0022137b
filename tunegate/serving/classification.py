"""Serves a classifier. The requests that arrive during one pass of its encoder share the next."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax

from tunegate.config.schema import Pipeline
from tunegate.errors import InputError
from tunegate.methods.classify.texts import MOST_CHARACTERS
from tunegate.methods.classify.tunegate_classifier import Model, Prediction, text_of
from tunegate.methods.scoring import ModelSpec
from tunegate.records import Chat
from tunegate.registry.version import VersionFolder
from tunegate.serving.protocol import ApiError, Json, Output, Parts, Sampling
from tunegate.serving.version import Reply, ServedVersion, logprob_entry

_PASS_CHARACTERS = 10_000


class _Classified(NamedTuple):
    prediction: Prediction
    tokens: int


class ServedClassifier(ServedVersion):
    def __init__(self, pipeline: Pipeline, number: int, folder: VersionFolder, spec: ModelSpec) -> None:
        super().__init__(pipeline, number, folder, spec)
        try:
            self.model = Model(folder.path, spec.base.id)
        except ValueError as error:
            raise InputError(f"{spec.base.id}: {error}") from error
        self._thread = ThreadPoolExecutor(1)
        self._waiting = deque[tuple[str, asyncio.Future[_Classified]]]()
        self._working: asyncio.Task[None] | None = None

    def _reply(self, chat: Chat, options: Sampling, output: Output | None, *, ranked: bool) -> "Classification":
        if len(text := text_of(chat["messages"])) > MOST_CHARACTERS:
            problem = f"The conversation has {len(text):,} characters, and a classifier reads {MOST_CHARACTERS:,}."
            raise ApiError(400, problem, "context_length_exceeded", "messages")
        return Classification(self, chat, text, options.top_logprobs)

    def refuse_control_tokens(self, text: str, param: str) -> None:
        """No text can steer a classifier."""

    def is_alive(self) -> bool:
        return True

    async def unload(self) -> None:
        await asyncio.to_thread(self._thread.shutdown)

    async def classify(self, text: str) -> _Classified:
        result = asyncio.Future[_Classified]()
        self._waiting.append((text, result))
        if not self._working or self._working.done():
            self._working = asyncio.create_task(self._work())
        return await result

    async def _work(self) -> None:
        while batch := self._next_pass():
            running = asyncio.wrap_future(self._thread.submit(self._run, list(batch.values())))
            await asyncio.wait([running])
            for at, result in enumerate(batch):
                if result.cancelled():
                    continue
                if failure := running.exception():
                    result.set_exception(failure)
                else:
                    result.set_result(running.result()[at])

    def _next_pass(self) -> dict[asyncio.Future[_Classified], str]:
        """The oldest requests whose clients still wait."""
        batch, characters = {}, 0
        while self._waiting and characters < _PASS_CHARACTERS:
            text, result = self._waiting.popleft()
            if not result.cancelled():
                batch[result], characters = text, characters + len(text)
        return batch

    def _run(self, texts: list[str]) -> list[_Classified]:
        return list(map(_Classified, self.model.classify(texts), self.model.encoder.count_tokens(texts)))


class Classification(Reply):
    """The answer comes in one step, and counts as one token. So no option of sampling has an effect on it."""

    version: ServedClassifier

    def __init__(self, version: ServedClassifier, chat: Chat, text: str, alternatives: int) -> None:
        super().__init__(version, chat)
        self._text, self._alternatives = text, alternatives

    async def stream(self) -> AsyncGenerator[Parts]:
        self._prediction, self._tokens = await self.version.classify(self._text)
        self.log_probability, self.familiarity = self._prediction.log_probability, self._prediction.familiarity
        self.parts = Parts(self.version.rename(self._prediction.answer))
        yield self.parts

    def token_counts(self) -> tuple[int, int]:
        return self._tokens, 1

    def logprobs(self) -> list[Json]:
        """A set of labels has no alternatives."""
        classifier, logprobs = self.version.model.classifier, log_softmax(self._prediction.logits).tolist()
        likeliest = [] if classifier.are_sets else np.argsort(logprobs)[::-1][: self._alternatives].tolist()
        others = [logprob_entry(self.version.rename(classifier.labels[at]), logprobs[at]) for at in likeliest]
        return [logprob_entry(self.parts.content, self.log_probability) | {"top_logprobs": others}]
