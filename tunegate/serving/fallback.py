"""Sends a request on to the fallback, once, and passes back its reply or its error.

Nothing is retried here: the application's own client does that, and would otherwise pay for an answer twice.
"""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager

import httpx
from starlette.responses import Response

from tunegate.config.servers import Fallback
from tunegate.errors import brief
from tunegate.serving.protocol import ApiError
from tunegate.serving.relay import Relay

_PASSED_BACK = ("content-type", "retry-after", "x-ratelimit", "x-request-id", "x-should-retry")
_ERRORS = {"error", "response.failed"}
_IDLE_SECONDS = 4  # less than a server keeps an idle connection, or a request could meet its closing
_CONNECTING_SECONDS = 10
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


class FallbackError(ApiError):
    """The fallback has not answered. `response` is its own error, if it has sent one."""

    def __init__(self, status: int, message: str, response: Response | None = None) -> None:
        super().__init__(status, message, "fallback_failed")
        self.response = response

    @property
    def is_refusal(self) -> bool:
        """Whether it is about this request, as from a content filter."""
        return self.status in (400, 413, 422)

    @property
    def is_outage(self) -> bool:
        """False if the fault is the request's or the key's, which answering in its place would hide."""
        return self.status >= 500 or self.status in (408, 429)


class FallbackClient:
    def __init__(self, settings: Fallback) -> None:
        self.settings = settings
        self._key = settings.api_key("endpoint.fallback") if settings.key_env else None
        self._http = httpx.AsyncClient(
            headers={"Content-Type": "application/json"}
            | ({"Authorization": f"Bearer {self._key}"} if self._key else {}),
            timeout=httpx.Timeout(settings.timeout, connect=min(settings.timeout, _CONNECTING_SECONDS)),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=None, keepalive_expiry=_IDLE_SECONDS),
        )

    async def close(self) -> None:
        await self._http.aclose()

    @asynccontextmanager
    async def asking(self, relay: Relay) -> AsyncIterator["Response | AsyncGenerator[bytes]"]:
        """The whole reply, or the events as they come. The relay has read what this gives."""
        settings, body = self.settings, json.dumps(relay.request(self.settings.model))
        try:
            async with self._http.stream("POST", f"{settings.url}/{relay.path}", content=body) as reply:
                if reply.is_success and reply.headers.get("content-type", "").startswith("text/event-stream"):
                    yield self._events(reply, relay)
                else:
                    yield await self._whole(reply, relay)
        except httpx.TimeoutException:
            raise self._too_slow() from None
        except httpx.HTTPError as error:
            raise FallbackError(502, f"The fallback cannot be reached: {brief(error)}") from None

    async def _whole(self, reply: httpx.Response, relay: Relay) -> Response:
        try:
            async with asyncio.timeout(self.settings.timeout):  # some servers send spaces while they think
                content = await reply.aread()
        except TimeoutError:
            raise self._too_slow() from None
        headers = {name: value for name, value in reply.headers.items() if name.startswith(_PASSED_BACK)}
        if not reply.is_success:
            as_it_is = Response(self._without_key(content), reply.status_code, headers)
            raise FallbackError(
                reply.status_code, f"The fallback has answered with status {reply.status_code}.", as_it_is
            )
        content = self._read(content, relay, is_whole=True)
        if relay.has_failed or not relay.is_finished:
            raise FallbackError(
                502, "The fallback's reply is no answer.", Response(self._without_key(content), 502, headers)
            )
        return Response(content, headers=headers)

    async def _events(self, reply: httpx.Response, relay: Relay) -> AsyncGenerator[bytes]:
        """httpx would also end a line at characters that JSON may hold, such as U+2028."""
        rest = b""
        async for chunk in reply.aiter_bytes():
            *lines, rest = (rest + chunk).split(b"\n")
            yield b"".join(self._event_line(line, relay) + b"\n" for line in lines)
        yield self._event_line(rest, relay)

    def _event_line(self, line: bytes, relay: Relay) -> bytes:
        if not line.startswith(b"data:"):
            return self._without_key(line) if line.startswith(b"error") else line
        if (data := line.removeprefix(b"data:").strip()) in (b"[DONE]", b""):
            relay.is_finished |= bool(data)
            return line
        return b"data: " + self._read(data, relay, is_whole=False)

    def _read(self, content: bytes, relay: Relay, *, is_whole: bool) -> bytes:
        """An error, and what the relay cannot read, goes on as it is. That answer is never learnt from."""
        try:
            part = json.loads(content)
            relay.has_failed |= bool(part.get("error")) or bool({part.get("type"), part.get("object")} & _ERRORS)
        except _MALFORMED:
            relay.has_failed = True
            return self._without_key(content)
        try:
            content = json.dumps(relay.read(part, is_whole=is_whole)).encode()
        except _MALFORMED:
            relay.is_unreadable, relay.is_finished = True, relay.is_finished or is_whole
        return self._without_key(content) if relay.has_failed else content

    def _without_key(self, error: bytes) -> bytes:
        """A server may quote the key."""
        return error.replace(self._key.encode(), b"***") if self._key else error

    def _too_slow(self) -> FallbackError:
        return FallbackError(504, f"The fallback has not answered within {self.settings.timeout:g} s.")
