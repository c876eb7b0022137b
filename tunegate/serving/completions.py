"""Answers one chat request, as a whole or as a stream, and logs it."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing

from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from tunegate.data.records import Chat
from tunegate.errors import explained
from tunegate.serving.follower import Follower
from tunegate.serving.loaded import in_thread
from tunegate.serving.metrics import Metrics
from tunegate.serving.protocol import ApiError, ChatRequest, Json, as_api_error, as_event
from tunegate.serving.version import Answer, ServedVersion
from tunegate.store.traffic import Exchange

_LARGE_BODY_BYTES = 20_000  # tokenizing more would hold up the other requests
_LOGGING_SECONDS = 2
_HUNG_UP = 499  # as nginx counts it
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_log_writers = ThreadPoolExecutor(2)


class Reply:
    """An ASGI response. Nothing is sent before the first token, so that a failure until then has its own status."""

    def __init__(self, asked: ChatRequest, size: int, follower: Follower, number: int | None, metrics: Metrics) -> None:
        self._asked, self._size, self._follower, self._number, self._metrics = asked, size, follower, number, metrics
        self._id, self._at = f"chatcmpl-{uuid.uuid4().hex}", time.time()
        self._answer: Answer | None = None
        self._has_begun, self._status = False, _HUNG_UP

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        follower, limit = self._follower, self._follower.pipeline.endpoint.max_requests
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
        except Exception as error:
            refusal = as_api_error(error)
            self._status = refusal.status
            if not self._has_begun:
                raise refusal from error
            await send({"type": "http.response.body", "body": as_event(refusal.body())})
        finally:
            self._metrics.count(follower.pipeline.name, self._status, time.time() - self._at, self._answer)

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        asked = self._asked
        loaded, draw = await self._follower.choose(self._number, asked.user or self._id)
        with loaded.in_use() as version:
            is_large = self._size > _LARGE_BODY_BYTES
            chat, answer = await in_thread(self._begin, version) if is_large else self._begin(version)
            self._answer = answer
            head = {"id": self._id, "created": int(self._at), "model": version.name}
            if asked.stream:
                head["object"] = "chat.completion.chunk"
                async with aclosing(self._deltas(answer)) as choices:
                    async for choice in choices:
                        await self._send_events(send, [head | {"choices": [choice]}])
            else:
                await answer.complete()
        await self._log(chat, answer, draw)  # first, since feedback may follow the reply at once
        self._status = 200
        confidence = {} if answer.confidence is None else {"confidence": answer.confidence}
        choice = {"index": 0, "logprobs": None, "finish_reason": answer.finish_reason}
        if asked.stream:
            last = [head | confidence | {"choices": [choice | {"delta": {}}]}]
            if asked.stream_options.include_usage:
                last.append(head | {"choices": [], "usage": answer.usage()})
            await self._send_events(send, last)
            await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})
        else:
            choice |= {
                "message": answer.message(),
                "logprobs": answer.logprobs(answer.tokens) if asked.logprobs else None,
            }
            whole = head | {"object": "chat.completion", "choices": [choice], "usage": answer.usage()} | confidence
            await JSONResponse(whole)(scope, receive, send)

    def _begin(self, version: ServedVersion) -> tuple[Chat, Answer]:
        chat = self._asked.chat()
        return chat, version.answer(chat, self._asked, ranked=bool(self._follower.pipeline.endpoint.log))

    async def _deltas(self, answer: Answer) -> AsyncGenerator[Json]:
        opening: Json = {"role": "assistant", "content": ""}
        async with aclosing(answer.stream()) as steps:
            async for parts, tokens in steps:
                delta, opening = opening | parts.fields(), {}
                if parts.calls:
                    numbered = enumerate(parts.calls, len(answer.parts.calls) - len(parts.calls))
                    delta["tool_calls"] = [call | {"index": index} for index, call in numbered]
                if delta or self._asked.logprobs:
                    logprobs = answer.logprobs(tokens) if self._asked.logprobs else None
                    yield {"index": 0, "delta": delta, "logprobs": logprobs, "finish_reason": None}

    async def _send_events(self, send: Send, events: list[Json]) -> None:
        if not self._has_begun:
            self._has_begun = True
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await send({"type": "http.response.body", "body": b"".join(map(as_event, events)), "more_body": True})

    async def _log(self, chat: Chat, answer: Answer, draw: Json) -> None:
        """Record the request in the traffic log. If that fails, the client still gets its answer."""
        if not self._follower.pipeline.endpoint.log:
            return
        exchange = Exchange(
            id=self._id,
            at=self._at,
            version=answer.version.number,
            user=self._asked.user,
            chat=dict(chat),
            answer=answer.message(),
            confidence=answer.confidence if answer.version.labels else answer.mean_probability(),
            **draw,
        )
        written = asyncio.wrap_future(_log_writers.submit(lambda: self._follower.traffic.record(exchange)))
        try:
            await asyncio.wait_for(written, _LOGGING_SECONDS)
            self._follower.note("log", None)
        except Exception as error:
            self._metrics.unlogged.labels(self._follower.pipeline.name).inc()
            self._follower.note("log", f"Requests are not being logged. {explained(error)}")
