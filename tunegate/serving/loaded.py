"""Loads versions, and keeps those of one pipeline in memory. Each stays while it is wanted or in use."""

import asyncio
import gc
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from threading import Lock
from typing import TypeVar

from anyio import to_thread
from anyio.from_thread import BlockingPortal, start_blocking_portal

from tunegate.config.schema import Pipeline
from tunegate.errors import InputError, TunegateError
from tunegate.registry.registry import Registry
from tunegate.registry.version import VersionFolder
from tunegate.serving.classification import ServedClassifier
from tunegate.serving.generation import ServedLanguageModel
from tunegate.serving.version import ServedVersion
from tunegate.store.files import digest_files

T = TypeVar("T")
_LOADING = Lock()  # transformers changes global state while it loads
_MOST_PINNED = 2
_LINGER_SECONDS = 1  # so that a version is not unloaded between its loading and its first request


async def in_thread(function: Callable[..., T], *arguments: object) -> T:
    """Call a blocking function in a thread. A cancelled call is abandoned, so a hung server delays no shutdown."""
    return await to_thread.run_sync(function, *arguments, abandon_on_cancel=True)


def open_version(pipeline: Pipeline, number: int, folder: VersionFolder) -> ServedVersion:
    if not (traits := folder.report().traits).is_chat:
        raise InputError(
            f"Version {number} of {pipeline.name} was not trained to answer messages.\n"
            f"Try it with: tunegate sample {pipeline.name} PROMPT"
        )
    served = ServedClassifier if traits.is_classifier else ServedLanguageModel
    spec = Registry.of(pipeline).spec(folder)
    with _LOADING:
        return served(pipeline, number, folder, spec)


@contextmanager
def serving_here(
    pipeline: Pipeline, number: int, folder: VersionFolder
) -> Iterator[tuple[ServedVersion, BlockingPortal]]:
    """A version for synchronous code. Its event loop has a thread of its own, since the caller may have one running."""
    served = open_version(pipeline, number, folder)
    with start_blocking_portal() as portal:
        try:
            portal.call(served.try_out)
            yield served, portal
        finally:
            portal.call(served.unload)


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
            if each.version.number == number and files in (None, each.files) and each.version.is_alive():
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
            await each.version.unload()
        if gone:  # a tokenizer is large, and in a reference cycle
            asyncio.get_running_loop().call_later(1, gc.collect)

    async def _load(self, number: int, find: Callable[[], VersionFolder], files: str | None) -> Loaded:
        def load() -> Loaded:
            found = digest_files((folder := find()).path)
            if files not in (None, found):
                raise TunegateError(f"{folder.path}: files are missing, added or altered.")
            return Loaded(open_version(self._pipeline, number, folder), found)

        loaded = await in_thread(load)
        try:
            await loaded.version.try_out()
        except BaseException:
            await loaded.version.unload()
            raise
        loaded.last_used = time.monotonic()
        self._loaded.append(loaded)
        return loaded
