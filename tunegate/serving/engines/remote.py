"""What the engines in other processes share: a stream of events over HTTP, and choosing a label fork by fork."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from typing import Any

import httpx

from tunegate.engine.completion import Completion, Request, Token
from tunegate.errors import TransientError, brief
from tunegate.serving.protocol import Json
from tunegate.wording import excerpt

TIMEOUT = httpx.Timeout(600, connect=5)
UNLIMITED = httpx.Limits(max_connections=None, keepalive_expiry=2)  # both servers close an idle connection after 5 s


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
        """With `allowed`, only those tokens may be written, and each comes with its log-probability."""

    async def generate(self, request: Request) -> AsyncGenerator[Token]:
        if not request.choices:
            async with aclosing(self.stream(request, None)) as tokens:
                async for token in tokens:
                    yield token
            return
        completion = Completion(request)
        while not completion.is_done:  # the server has the prompt in its cache from the second fork on
            seed = None if request.seed is None else request.seed % 2**31 + len(completion.ids)
            step = replace(request, prompt=request.prompt + completion.ids, limit=1, seed=seed)
            written = [token async for token in self.stream(step, completion.allowed)]
            if len(written) != 1 or written[0].id not in (completion.allowed or ()) or written[0].logprob is None:
                raise TransientError(f"{self.server} did not choose among the labels' tokens.")
            completion.add(written[0])
        for token in completion.tokens:
            yield token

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
