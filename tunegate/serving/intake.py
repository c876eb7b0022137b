"""Reads and parses request bodies under limits, so that a large or slow one does not delay the others."""

import asyncio
import time
from collections.abc import Callable
from typing import TypeVar

from starlette.requests import Request

from tunegate.serving.loaded import in_thread
from tunegate.serving.protocol import ApiError

T = TypeVar("T")
MAX_BODY_BYTES = 2**20
MAX_PASSED_ON_BYTES = 2**24
"""For a request that may go to a fallback, which may read pictures."""
_LARGE_BYTES = 20_000  # reading and tokenizing more would hold up the event loop
_UPLOAD_SECONDS, _UPLOADING_BYTES = 20, 2**25


def too_large(limit: int) -> ApiError:
    return ApiError(413, f"The body is larger than {limit:,} bytes, which is the limit.")


class Intake:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._uploading = 0
        """The bytes that have arrived of the bodies that are not complete."""
        self._large_turn, self._rested_at = asyncio.Lock(), 0.0

    async def body(self, request: Request) -> bytes:
        """Read the request's body, within the limits on size and time.

        A large body for which there is no room is read to its end and dropped, so that its client hears why.
        """
        if int(request.headers.get("content-length", 0)) > self._limit:
            raise too_large(self._limit)
        body = bytearray()
        size = 0
        has_room = True
        try:
            async with asyncio.timeout(_UPLOAD_SECONDS):
                async for chunk in request.stream():
                    if (size := size + len(chunk)) > self._limit:
                        raise too_large(self._limit)
                    has_room &= size <= _LARGE_BYTES or self._uploading + len(chunk) <= _UPLOADING_BYTES
                    if has_room:
                        body += chunk
                        self._uploading += len(chunk)
        except TimeoutError:
            raise ApiError(408, f"The body has not arrived within {_UPLOAD_SECONDS} s, which is the limit.") from None
        finally:
            self._uploading -= len(body)
        if not has_room:
            raise ApiError(429, "Too many large bodies are being sent at once.", "rate_limit_exceeded")
        return bytes(body)

    async def prepare(self, size: int, work: Callable[[], T]) -> T:
        """Run `work` for a body of `size` bytes: inline if that is small, and otherwise in a thread.

        Large bodies go one at a time, each followed by a pause as long as its work, since a thread that holds the GIL
        slows every operation of the model.
        """
        if size <= _LARGE_BYTES:
            return work()
        async with self._large_turn:
            await asyncio.sleep(self._rested_at - time.monotonic())
            started = time.monotonic()
            try:
                return await in_thread(work)
            finally:
                self._rested_at = 2 * time.monotonic() - started
