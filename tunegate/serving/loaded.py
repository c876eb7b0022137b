"""The versions of one pipeline that are in memory. Each stays until nothing wants it and no request uses it."""

import asyncio
import gc
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from anyio import to_thread

from tunegate.config.schema import Pipeline
from tunegate.errors import TunegateError
from tunegate.registry.version import VersionFolder
from tunegate.serving.version import ServedVersion
from tunegate.store.files import digest_files

T = TypeVar("T")
_MOST_PINNED = 2
_LINGER_SECONDS = 1  # so that a version is not unloaded between its loading and its first request


async def in_thread(function: Callable[..., T], *arguments: object) -> T:
    """Call a blocking function in a thread. A cancelled call is abandoned, so a hung server delays no shutdown."""
    return await to_thread.run_sync(function, *arguments, abandon_on_cancel=True)


@dataclass(eq=False)
class Loaded:
    version: ServedVersion
    files: str
    requests: int = 0
    is_pinned: bool = False
    """Whether a request has asked for it by its number."""
    last_used: float = field(default_factory=time.monotonic)

    @contextmanager
    def in_use(self) -> Iterator[ServedVersion]:
        self.requests += 1
        try:
            yield self.version
        finally:
            self.requests = self.requests - 1
            self.last_used = time.monotonic()


class LoadedVersions:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._loaded = pipeline, list[Loaded]()
        self._loading: dict[tuple[int, str | None], asyncio.Task[Loaded]] = {}

    async def get(self, number: int, find: Callable[[], VersionFolder], files: str | None = None) -> Loaded:
        """The version, loaded once however many ask. `files` is the digest that its folder must have."""
        for each in reversed(self._loaded):
            if each.version.number == number and files in (None, each.files) and each.version.engine.is_alive():
                return each
        if (key := (number, files)) not in self._loading:
            self._loading[key] = asyncio.create_task(self._load(number, find, files))
            self._loading[key].add_done_callback(partial(self._loading.pop, key))
        return await asyncio.shield(self._loading[key])

    async def unload_all_but(self, wanted: Collection[Loaded | None]) -> None:
        others = sorted((each for each in self._loaded if each not in wanted), key=lambda each: -each.last_used)
        pinned = [each for each in others if each.is_pinned][:_MOST_PINNED]
        idle = [each for each in others if not each.requests and time.monotonic() - each.last_used > _LINGER_SECONDS]
        await self._unload([each for each in idle if each not in pinned])

    async def close(self) -> None:
        await self._unload(self._loaded[:])

    async def _unload(self, gone: list[Loaded]) -> None:
        self._loaded = [each for each in self._loaded if each not in gone]
        for each in gone:
            await each.version.engine.unload()
        if gone:  # a tokenizer is large, and in a reference cycle
            asyncio.get_running_loop().call_later(1, gc.collect)

    async def _load(self, number: int, find: Callable[[], VersionFolder], files: str | None) -> Loaded:
        def load() -> Loaded:
            found = digest_files((folder := find()).path)
            if files not in (None, found):
                raise TunegateError(f"{folder.path}: files are missing, added or altered.")
            return Loaded(ServedVersion(self._pipeline, number, folder), found)

        loaded = await in_thread(load)
        try:
            await loaded.version.try_out()
        except BaseException:
            await loaded.version.engine.unload()
            raise
        loaded.last_used = time.monotonic()
        self._loaded.append(loaded)
        return loaded
