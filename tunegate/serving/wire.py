"""How replies go over the wire, whole or as events. This has chat completions, and `responses.py` the other form."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Protocol

from tunegate.serving.protocol import ApiError, ChatRequest, Json, Parts, as_event


class Sent(Protocol):
    """What a wire needs of a reply."""

    sent: Parts

    @property
    def model(self) -> str: ...

    @property
    def finish_reason(self) -> str: ...

    def token_counts(self) -> tuple[int, int]: ...

    def logprobs(self) -> list[Json]: ...

    def judgement(self) -> Json: ...


class Wire(ABC):
    id_prefix: ClassVar[str]

    def __init__(self, asked: ChatRequest) -> None:
        self.asked = asked
        self.id, self.at = self.id_prefix + uuid.uuid4().hex, time.time()

    @abstractmethod
    def whole(self, replies: Sequence[Sent]) -> Json: ...

    @abstractmethod
    def step(self, index: int, reply: Sent, parts: Parts) -> bytes:
        """The events for what a step has added to one of the replies."""

    @abstractmethod
    def ending(self, replies: Sequence[Sent]) -> bytes: ...

    @abstractmethod
    def failure(self, error: ApiError) -> bytes:
        """The event that ends a stream which has begun."""


class ChatWire(Wire):
    id_prefix = "chatcmpl-"

    def __init__(self, asked: ChatRequest) -> None:
        super().__init__(asked)
        self._begun = set[int]()

    def whole(self, replies: Sequence[Sent]) -> Json:
        choices = [
            self._ended(index, each) | {"message": each.sent.message(), "logprobs": self._logprobs(each)}
            for index, each in enumerate(replies)
        ]
        own = {"object": "chat.completion", "choices": choices, "usage": _usage(replies)}
        return self._head(replies[0]) | own | replies[0].judgement()

    def step(self, index: int, reply: Sent, parts: Parts) -> bytes:
        delta = ({} if index in self._begun else {"role": "assistant", "content": ""}) | parts.fields()
        self._begun.add(index)
        if parts.calls:
            numbered = enumerate(parts.calls, len(reply.sent.calls) - len(parts.calls))
            delta["tool_calls"] = [call | {"index": at} for at, call in numbered]
        if not (delta or self.asked.logprobs):
            return b""
        choice = {"index": index, "delta": delta, "logprobs": self._logprobs(reply), "finish_reason": None}
        return as_event(self._head(reply) | {"choices": [choice]})

    def ending(self, replies: Sequence[Sent]) -> bytes:
        head = self._head(replies[0])
        events: list[Json] = [
            head | each.judgement() | {"choices": [self._ended(index, each) | {"delta": {}}]}
            for index, each in enumerate(replies)
        ]
        if self.asked.stream_options.include_usage:
            events.append(head | {"choices": [], "usage": _usage(replies)})
        return b"".join(map(as_event, events)) + b"data: [DONE]\n\n"

    def failure(self, error: ApiError) -> bytes:
        return as_event(error.body())

    def _head(self, reply: Sent) -> Json:
        return {"id": self.id, "object": "chat.completion.chunk", "created": int(self.at), "model": reply.model}

    def _ended(self, index: int, reply: Sent) -> Json:
        own = reply.judgement() if self.asked.n > 1 else {}
        return {"index": index, "logprobs": None, "finish_reason": reply.finish_reason} | own

    def _logprobs(self, reply: Sent) -> Json | None:
        return {"content": reply.logprobs(), "refusal": None} if self.asked.logprobs else None


def _usage(replies: Sequence[Sent]) -> Json:
    prompt, answers = replies[0].token_counts()[0], sum(each.token_counts()[1] for each in replies)
    return {"prompt_tokens": prompt, "completion_tokens": answers, "total_tokens": prompt + answers}
