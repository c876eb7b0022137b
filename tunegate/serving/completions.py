"""Answers one chat request, as a whole or as a stream, and logs it."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from functools import partial

from starlette.responses import JSONResponse
from starlette.types import Message, Receive, Scope, Send

from tunegate.serving.follower import Follower
from tunegate.serving.metrics import Metrics
from tunegate.serving.protocol import ApiError, ChatRequest, Json, as_api_error, as_event
from tunegate.serving.version import Reply
from tunegate.store.traffic import Exchange

_SENDING_SECONDS = 20
_HUNG_UP = 499  # as nginx counts it
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
Prepare = Callable[[Callable[[], Reply]], Awaitable[Reply]]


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

    def __init__(
        self, asked: ChatRequest, prepare: Prepare, follower: Follower, number: int | None, metrics: Metrics
    ) -> None:
        self._asked, self._prepare, self._metrics = asked, prepare, metrics
        self._follower, self._number = follower, number
        self._id = f"chatcmpl-{uuid.uuid4().hex}"
        self._at = time.time()
        self._answer: Reply | None = None
        self._has_begun, self._status = False, _HUNG_UP

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        follower, limit = self._follower, self._follower.pipeline.endpoint.max_requests
        send = partial(_send_in_time, send)
        try:
            if follower.requests >= limit:
                raise ApiError(429, f"{limit} requests are in progress, which is the limit.", "rate_limit_exceeded")
            follower.requests += 1
            answering = asyncio.create_task(self._respond(scope, receive, send))
            hang_up = asyncio.ensure_future(receive())
            try:
                await asyncio.wait([answering, hang_up], return_when=asyncio.FIRST_COMPLETED)
            finally:
                follower.requests -= 1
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
                await send({"type": "http.response.body", "body": as_event(refusal.body())})
        finally:
            self._metrics.count(follower.pipeline.name, self._status, time.time() - self._at, self._answer)

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        asked = self._asked
        loaded, draw = await self._follower.choose(self._number, asked.user or self._id)
        with loaded.in_use() as version:
            ranked = bool(self._follower.pipeline.endpoint.log)
            self._answer = answer = await self._prepare(lambda: version.answer(asked.chat(), asked, ranked=ranked))
            if answer.unseen_prompt:
                self._follower.unseen_prompts[answer.unseen_prompt] += 1
            head = {"id": self._id, "created": int(self._at), "model": version.name}
            if asked.stream:
                head["object"] = "chat.completion.chunk"
                async with aclosing(self._deltas(answer)) as choices:
                    async for choice in choices:
                        await self._send_events(send, [head | {"choices": [choice]}])
            else:
                await answer.complete()
        await self._log(answer, draw)  # first, since feedback may follow the reply at once
        self._status = 200
        if version is (self._follower.champion and self._follower.champion.version):
            self._follower.scope.count(version.number, answer.out_of_scope)
        judgement = answer.judgement()
        choice = {"index": 0, "logprobs": None, "finish_reason": answer.finish_reason}
        if asked.stream:
            last = [head | judgement | {"choices": [choice | {"delta": {}}]}]
            if asked.stream_options.include_usage:
                last.append(head | {"choices": [], "usage": answer.usage()})
            await self._send_events(send, last)
            await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})
        else:
            choice |= {"message": answer.message(), "logprobs": self._logprobs(answer)}
            whole = head | {"object": "chat.completion", "choices": [choice], "usage": answer.usage()} | judgement
            await JSONResponse(whole)(scope, receive, send)

    async def _deltas(self, answer: Reply) -> AsyncGenerator[Json]:
        opening: Json = {"role": "assistant", "content": ""}
        async with aclosing(answer.stream()) as steps:
            async for parts in steps:
                delta, opening = opening | parts.fields(), {}
                if parts.calls:
                    numbered = enumerate(parts.calls, len(answer.parts.calls) - len(parts.calls))
                    delta["tool_calls"] = [call | {"index": index} for index, call in numbered]
                if delta or self._asked.logprobs:
                    yield {"index": 0, "delta": delta, "logprobs": self._logprobs(answer), "finish_reason": None}

    def _logprobs(self, answer: Reply) -> Json | None:
        return {"content": answer.logprobs(), "refusal": None} if self._asked.logprobs else None

    async def _send_events(self, send: Send, events: list[Json]) -> None:
        if not self._has_begun:
            self._has_begun = True
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await send({"type": "http.response.body", "body": b"".join(map(as_event, events)), "more_body": True})

    async def _log(self, answer: Reply, draw: Json) -> None:
        """Record the request in the traffic log. If that fails, the client still gets its answer."""
        if not self._follower.pipeline.endpoint.log:
            return
        exchange = Exchange(
            id=self._id,
            at=self._at,
            version=answer.version.number,
            user=self._asked.user,
            chat=dict(answer.chat) | ({"set_aside": answer.set_aside} if answer.set_aside else {}),
            answer=answer.message(),
            confidence=answer.sureness(),
            **draw,
        )
        if not await self._follower.log.record(exchange):
            self._metrics.unlogged.labels(self._follower.pipeline.name).inc()
