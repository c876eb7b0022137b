"""Answers one chat request, as a whole or as a stream, and logs it."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing, suppress
from functools import partial
from typing import Any, Protocol, TypeVar

from starlette.responses import JSONResponse, Response
from starlette.types import Message, Receive, Scope, Send

from tunegate.serving.follower import Follower
from tunegate.serving.loaded import Loaded
from tunegate.serving.metrics import Metrics
from tunegate.serving.protocol import ApiError, Json, as_api_error
from tunegate.serving.version import Reply, ServedVersion
from tunegate.serving.wire import Sent, Wire
from tunegate.store.exchanges import FALLBACK, Exchange, Route

_SENDING_SECONDS = 20
_HUNG_UP = 499  # as nginx counts it
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
T = TypeVar("T")


class Prepare(Protocol):
    """Runs work on the request's text, under the limits of `Intake.prepare`."""

    def __call__(self, work: Callable[[], T], /) -> Awaitable[T]: ...


class _NotReadError(Exception):
    """The client has stopped reading its answer."""


async def _send_in_time(send: Send, message: Message) -> None:
    try:
        async with asyncio.timeout(_SENDING_SECONDS):
            await send(message)
    except TimeoutError:
        raise _NotReadError from None


class ChatResponse:
    """An ASGI response. Nothing is sent before the first token, so that a failure until then has its own status."""

    def __init__(self, wire: Wire, prepare: Prepare, follower: Follower, number: int | None, metrics: Metrics) -> None:
        self._wire, self._asked, self._prepare, self._metrics = wire, wire.asked, prepare, metrics
        self._follower, self._number = follower, number
        self._answer: Reply | None = None
        self._route: Route | None = None
        self._sending = asyncio.Lock()
        self._has_begun, self._status = False, _HUNG_UP

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        follower, limit = self._follower, self._follower.pipeline.endpoint.max_requests
        self._send = partial(_send_in_time, send)
        try:
            if follower.requests >= limit:
                raise ApiError(429, f"{limit} requests are in progress, which is the limit.", "rate_limit_exceeded")
            follower.requests += self._asked.n
            answering = asyncio.create_task(self._respond())
            hang_up = asyncio.ensure_future(receive())
            try:
                await asyncio.wait([answering, hang_up], return_when=asyncio.FIRST_COMPLETED)
            finally:
                follower.requests -= self._asked.n
                hang_up.cancel()
                was_cut_off = answering.cancel()
            if not was_cut_off:
                answering.result()
        except _NotReadError:
            self._status = _HUNG_UP
        except Exception as error:
            refusal = as_api_error(error)
            self._status = refusal.status
            if not self._has_begun:
                raise refusal from error
            with suppress(_NotReadError):
                await self._send({"type": "http.response.body", "body": self._wire.failure(refusal)})
        finally:
            seconds = time.time() - self._wire.at
            self._metrics.count(follower.pipeline.name, self._status, seconds, self._answer, self._route)

    async def _respond(self) -> None:
        loaded, draw = await self._follower.choose(self._number, self._asked.user or self._wire.id)
        if self._number is not None or not await self._has_sent_correction(self._follower.champion):
            await self._generate(loaded, draw)

    async def _has_sent_correction(self, champion: Loaded | None, call: int | None = None) -> bool:
        """Send a person's correction of this conversation, if there is one."""
        corrections, asked, version = self._follower.corrections, self._asked, champion.version if champion else None
        if not await corrections.are_there_any():
            return False
        if not (found := await self._prepare(lambda: corrections.find(asked.chat(), asked.output(), call, version))):
            return False
        self._route, answer = "corrected", {"role": "assistant", "content": found.text}
        number = version.number if version else FALLBACK
        await self._log(version=number, route="corrected", chat=found.chat, answer=answer, call=call)
        await self._send_finished([found] * asked.n)
        return True

    async def _send_finished(self, replies: Sequence[Sent]) -> None:
        """Send replies of which nothing has been streamed yet."""
        for index, reply in enumerate(replies if self._asked.stream else ()):
            await self._send_events(self._wire.step(index, reply, reply.sent))
        await self._finish(replies)

    async def _generate(self, loaded: Loaded, about: Json, fallback_error: str | None = None) -> None:
        """Answer under the request's own options, and stream as the tokens come. `about` is for the log."""
        with loaded.in_use() as version:
            replies = await self._prepare(partial(self._replies, version))
            self._answer = first = replies[0]
            first.fallback_error = fallback_error
            if first.unseen_prompt:
                self._follower.unseen_prompts[first.unseen_prompt] += 1
            running = [asyncio.create_task(self._run(*each)) for each in enumerate(replies)]
            try:
                await asyncio.gather(*running)
            finally:
                for task in running:
                    task.cancel()
        self._count_scope(first)
        await self._log_reply(first, about)
        await self._finish(replies)

    def _count_scope(self, reply: Reply) -> None:
        if reply.version is (self._follower.champion and self._follower.champion.version):
            self._follower.scope.count(reply.version.number, reply.out_of_scope)

    async def _finish(self, replies: Sequence[Sent]) -> None:
        if self._asked.stream:
            await self._end_events(self._wire.ending(replies))
        else:
            await self._send_whole(JSONResponse(self._wire.whole(replies)))

    def _replies(self, version: ServedVersion) -> list[Reply]:
        """One for each of `n`. With a seed, each has the next."""
        asked, ranked = self._asked, bool(self._follower.pipeline.endpoint.log)
        output, chat = asked.output(), asked.chat()
        seeds = [None if asked.seed is None else asked.seed + at for at in range(asked.n)]
        return [version.answer(chat, asked.model_copy(update={"seed": seed}), output, ranked=ranked) for seed in seeds]

    async def _run(self, index: int, reply: Reply) -> None:
        async with aclosing(reply.steps()) as steps:
            async for parts in steps:
                if self._asked.stream and (events := self._wire.step(index, reply, parts)):
                    await self._send_events(events)

    async def _send_whole(self, response: Response) -> None:
        self._status = response.status_code
        await self._send({"type": "http.response.start", "status": self._status, "headers": response.raw_headers})
        await self._send({"type": "http.response.body", "body": response.body})

    async def _send_events(self, events: bytes) -> None:
        async with self._sending:
            if not self._has_begun:
                self._has_begun = True
                await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            await self._send({"type": "http.response.body", "body": events, "more_body": True})

    async def _end_events(self, events: bytes) -> None:
        self._status = 200
        await self._send_events(events)
        await self._send({"type": "http.response.body", "body": b""})

    async def _log_reply(self, answer: Reply, about: Json) -> None:
        prompt_tokens, answer_tokens = answer.token_counts()
        beside = {"set_aside": answer.set_aside, "pseudonyms": answer.masks.pseudonyms()}
        await self._log(
            version=answer.version.number,
            chat=dict(answer.chat) | {name: value for name, value in beside.items() if value},
            answer=answer.logged(),
            confidence=answer.sureness(),
            out_of_scope=answer.out_of_scope,
            prompt_tokens=prompt_tokens,
            answer_tokens=answer_tokens,
            **about,
        )

    async def _log(self, **fields: Any) -> None:
        """Record the request before its answer ends, since feedback may follow at once, and so may a crash.

        If that fails, the client still gets its answer.
        """
        if not self._follower.pipeline.endpoint.log:
            return
        wire = self._wire
        exchange = Exchange(id=wire.id, at=wire.at, seconds=time.time() - wire.at, user=self._asked.user, **fields)
        if not await self._follower.log.record(exchange):
            self._metrics.unlogged.labels(self._follower.pipeline.name).inc()
