"""The endpoint's side of the traffic log. A request that the log cannot take waits in memory until it can."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import TypeVar

from cachetools import FIFOCache

from tunegate.config.schema import Pipeline
from tunegate.errors import TransientError, explained
from tunegate.personal_data import AmbiguousValueError
from tunegate.serving.protocol import ApiError
from tunegate.store.exchanges import Exchange
from tunegate.store.files import is_disk_full
from tunegate.store.tables import chunks
from tunegate.store.traffic import Traffic

T = TypeVar("T")
_WAITING_BYTES, _REMEMBERED_IDS = 2**25, 200_000
_LOGGING_SECONDS, _FEEDBACK_SECONDS = 2, 5
_LOCKED = "The log is locked, or does not answer."


class RequestLog:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._writer = ThreadPoolExecutor(1)
        self._waiting = FIFOCache[str, Exchange](_WAITING_BYTES, lambda each: len(each.as_json()))
        self._unwritten = FIFOCache[str, None](_REMEMBERED_IDS)
        """The ids of those that wait, and of those for which there was no more room to."""
        self._failure: str | None = None
        self._writing: asyncio.Future[None] | None = None

    @cached_property
    def traffic(self) -> Traffic:
        return Traffic.of(self._pipeline)

    @property
    def is_down(self) -> bool:
        return self._failure is not None

    @property
    def problem(self) -> str | None:
        if self._failure:
            return f"Requests are not being logged. {self._failure}"
        if "traffic" in vars(self) and self.traffic.was_deleted:
            return "The traffic log was deleted, and has been begun anew. Its requests and corrections are lost."
        return None

    async def record(self, exchange: Exchange) -> bool:
        """Whether it is on the disk. While the log is known to be down, this does not wait."""
        self._waiting[exchange.id], self._unwritten[exchange.id] = exchange, None
        if not self._failure:
            await self.flush()
        return exchange.id not in self._unwritten

    async def flush(self) -> None:
        """Write the requests that wait. Those that come during one write share the next."""
        due = set(self._waiting)
        try:
            async with asyncio.timeout(_LOGGING_SECONDS):
                while not due.isdisjoint(self._waiting):
                    if not self._writing or self._writing.done():
                        self._writing = asyncio.create_task(self._write())
                    await asyncio.shield(self._writing)
                    if self._failure:
                        return
        except TimeoutError:
            self._failure = _LOCKED

    async def has(self, id_: str) -> bool:
        """Raises a TransientError if the log cannot say, or has not been able to take that request."""
        if id_ in self._waiting:
            await self.flush()
        if id_ in self._unwritten:
            raise TransientError(self._failure or "The log was down when that request came.")
        return await self._call(lambda: self.traffic.has(id_))

    async def add_feedback(self, id_: str, correction: str | None, score: float | None) -> bool:
        """Whether the request was still in the log."""
        return not await self._call(lambda: self.traffic.add_feedback({id_: (correction, score)}))

    async def _write(self) -> None:
        try:
            for some in chunks(list(self._waiting.values())):
                await asyncio.wrap_future(self._writer.submit(lambda these: self.traffic.record(*these), some))
                for each in some:
                    self._waiting.pop(each.id, None)
                    self._unwritten.pop(each.id, None)
            self._failure = None
        except Exception as error:
            self._failure = self._explained(error)

    async def _call(self, function: Callable[[], T]) -> T:
        try:
            return await asyncio.wait_for(asyncio.wrap_future(self._writer.submit(function)), _FEEDBACK_SECONDS)
        except AmbiguousValueError as error:
            raise ApiError(400, f"answer: {error}", param="answer") from None
        except Exception as error:
            raise TransientError(self._explained(error)) from error

    def _explained(self, error: Exception) -> str:
        if is_disk_full(self._pipeline.home):
            return "The disk is full. Free some of it."
        return _LOCKED if isinstance(error, TimeoutError) else explained(error)
