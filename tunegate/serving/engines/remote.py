"""What the engines in other processes share: a stream of events over HTTP, and holding it to a constraint."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any

import httpx

from tunegate.answers.schemas import without_marks
from tunegate.engine.completion import Completion, Request, Token
from tunegate.engine.grammar import Grammar
from tunegate.errors import TransientError, brief
from tunegate.serving.protocol import ApiError, Json
from tunegate.wording import excerpt

TIMEOUT = httpx.Timeout(600, connect=5)
UNLIMITED = httpx.Limits(max_connections=None, keepalive_expiry=2)  # both servers close an idle connection after 5 s
_MOST_LISTED, _MOST_TRIES, _BANNED = 1024, 64, -100


class RefusedError(TransientError):
    def __init__(self, server: str, status: int, text: str) -> None:
        super().__init__(f"{server} answers {status}: {excerpt(text, 300)}")
        self.status = status


class RemoteEngine(ABC):
    server: str
    http: httpx.AsyncClient
    context: float = math.inf

    @abstractmethod
    def stream(self, request: Request, allowed: list[int] | None) -> AsyncGenerator[Token]:
        """With `allowed`, only those tokens may be written. The request's own constraint and penalties are not sent."""

    def under_schema(self, request: Request, schema: Json) -> AsyncGenerator[Token] | None:
        """None if the server cannot hold an answer to a JSON schema."""
        return None

    async def generate(self, request: Request) -> AsyncGenerator[Token]:
        is_plain = not (request.constraint or request.has_penalties)
        async with aclosing(self.stream(request, None) if is_plain else self._checked(request)) as tokens:
            async for token in tokens:
                yield token

    async def _checked(self, request: Request) -> AsyncGenerator[Token]:
        """The answer that the built-in engine would give. The server is asked only where the model has a choice."""
        completion, sent = Completion(request), 0
        async with aclosing(self._proposed(completion)) as proposed:
            while sent < len(completion.tokens) or not completion.is_done:
                if sent == len(completion.tokens):
                    token = await anext(proposed, None)
                    completion.add(token or await self._next_token(completion))
                sent += 1
                yield completion.tokens[sent - 1]

    async def _proposed(self, completion: Completion) -> AsyncGenerator[Token]:
        """The next tokens, from one request with the JSON schema, for as long as they keep to the grammar.

        They may not, since the server knows neither the spacing nor which fields are copied.
        """
        request, grammar = completion.request, completion.request.constraint
        if not isinstance(grammar, Grammar) or request.has_penalties:
            return
        written = grammar.frame.opening[:]
        if completion.ids[: len(written)] != written:  # their log-probabilities are wanted
            return
        rest = replace(request, prompt=request.prompt + written, limit=request.limit - len(written))
        rest = replace(rest, alternatives=request.alternatives or 0)
        if not (stream := self.under_schema(rest, without_marks(grammar.form.schema))):
            return
        with suppress(RefusedError, ApiError):  # a schema that it cannot compile. Any other fault will recur
            async with aclosing(stream) as tokens:
                async for token in tokens:
                    if len(written) == len(completion.ids) and completion.allows(token.id):
                        yield token
                    written.append(token.id)
                    if completion.ids[: len(written)] != written:
                        return

    async def _next_token(self, completion: Completion) -> Token:
        """Where too many tokens are allowed to list them, one that is not is banned, and the server is asked again."""
        request, allowed = completion.request, completion.allowed
        listed = allowed.tolist() if allowed is not None and len(allowed) <= _MOST_LISTED else None
        biases = dict(completion.biases())
        for _ in range(_MOST_TRIES):
            step = replace(
                request,
                prompt=request.prompt + completion.ids,
                limit=1,
                seed=None if request.seed is None else request.seed % 2**31 + len(completion.ids),
                alternatives=request.alternatives or 0,
                logit_bias=biases,
            )
            written = [token async for token in self.stream(step, listed)]
            if len(written) == 1 and completion.allows(written[0].id) and written[0].logprob is not None:
                return written[0]
            if listed or len(written) != 1:
                break
            biases[written[0].id] = _BANNED
        raise TransientError(f"{self.server} did not choose among the tokens that are allowed.")

    async def events(self, path: str, body: Json) -> AsyncGenerator[Any]:
        """The events of a stream. Callers return at the last one, so reaching the end means that it was cut short."""
        try:
            async with self.http.stream("POST", path, json=body | {"stream": True}) as response:
                if response.is_error:
                    raise RefusedError(self.server, response.status_code, (await response.aread()).decode("latin-1"))
                async for line in response.aiter_lines():
                    if line.startswith("data: {"):
                        if "error" in (event := json.loads(line.removeprefix("data: "))):
                            raise RefusedError(self.server, 500, line)
                        yield event
        except httpx.HTTPError as error:
            raise TransientError(f"{self.server} does not answer: {brief(error)}") from error
        raise TransientError(f"{self.server} broke off its answer.")
