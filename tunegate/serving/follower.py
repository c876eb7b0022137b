"""Keeps one pipeline's endpoint on its champion, and tries its canary.

The endpoint serves what the local pointer names. A second loop brings the pointer up to date with the registry, so an
outage of MLflow only delays news.
"""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import cached_property, partial
from typing import Any

from tunegate.config.loading import Config
from tunegate.errors import InputError, TunegateError, explained
from tunegate.export.publish import publish_champion
from tunegate.gate.canary import judge_canary
from tunegate.gate.takeover import Takeover
from tunegate.pipeline.promote import settle_canary
from tunegate.records import key
from tunegate.registry.pointer import read_pointer
from tunegate.registry.registry import Registry
from tunegate.registry.version import VersionFolder
from tunegate.serving.corrections import Corrections
from tunegate.serving.fallback import FallbackClient
from tunegate.serving.loaded import Loaded, LoadedVersions, in_thread
from tunegate.serving.protocol import ApiError
from tunegate.serving.request_log import RequestLog
from tunegate.serving.scope_watch import ScopeWatch
from tunegate.serving.takeover_watch import TakeoverWatch
from tunegate.serving.version import ServedVersion, UnseenPrompt
from tunegate.store.endpoint import EndpointStatus
from tunegate.store.home import Home
from tunegate.store.process import Process
from tunegate.store.traffic import expire_requests, mask_logged_requests
from tunegate.wording import unquoted

_RETRY_SECONDS, _UPKEEP_SECONDS, _ASKING_SECONDS = 10, 600, 2


class Follower:
    def __init__(self, config: Config, name: str, url: str, say: Callable[[str], None]) -> None:
        self.pipeline = config.for_use(name)
        self._config = config.path
        self._url = url
        self._say = say
        self.champion: Loaded | None = None
        self.canary: Loaded | None = None
        self.has_started, self.requests = asyncio.Event(), 0
        self._home, self._versions = Home.of(self.pipeline), LoadedVersions(self.pipeline)
        self._undecided: int | None = None
        self._trained_on_erased: set[int] = set()
        self._has_tried_registry = False
        self._problems: dict[str, str] = {}
        self._failures: dict[object, tuple[float, str]] = {}
        self._posted: EndpointStatus | None = None
        self.log = RequestLog(self.pipeline)
        self.scope = ScopeWatch(self.pipeline)
        self.fallback = FallbackClient(settings) if (settings := self.pipeline.endpoint.fallback) else None
        self.takeover = TakeoverWatch(self.pipeline, self.log)
        self.corrections = Corrections(self.pipeline, self.log)
        self._pointed: Takeover | None = None
        self.unseen_prompts = Counter[UnseenPrompt]()

    @asynccontextmanager
    async def following(self) -> AsyncIterator[None]:
        loops = [
            ("champion", self._follow_pointer, 0.2),
            ("registry", self._follow_registry, 1),
            ("scope", self._post_scope, 1),
            ("upkeep", self._upkeep, _UPKEEP_SECONDS),
        ]
        if self.pipeline.endpoint.log:
            loops += [("log", self._write_log, 0.5), ("corrections", self.corrections.refresh, 1)]
        if self.pipeline.endpoint.canary:
            loops.append(("canary", self._try_canary, 0.25))
        if self.fallback:
            loops.append(("takeover", self.takeover.refresh, 0.1))
        tasks = [asyncio.create_task(self._repeat(*loop)) for loop in loops]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            await self.log.flush()
            with suppress(OSError):
                await self._post_scope()
            await self._versions.close()
            if self.fallback:
                await self.fallback.close()
            with suppress(TunegateError):  # the file is damaged
                if self._posted == EndpointStatus.of(self._home):
                    self._home.endpoint.unlink(missing_ok=True)

    async def choose(self, number: int | None, user: str) -> tuple[Loaded, dict[str, Any]]:
        """The version for a request, and for the log the draw between champion and canary, if there was one."""
        await self.has_started.wait()
        name, champion, canary = self.pipeline.name, self.champion, self.canary
        if number is not None:
            return await self._pinned(number), {}
        if champion is None:
            if problem := self._problems.get("champion") or self._problems.get("registry"):
                raise ApiError(503, f"{name} cannot answer. {problem}")
            raise ApiError(404, f"{name} has no champion yet. Train one with: tunegate run {name}", "model_not_found")
        if canary is None or canary.version.number == champion.version.number:
            return champion, {}
        is_drawn, draw = canary_draw(champion.version.number, canary.version, self.pipeline.endpoint.canary, user)
        if is_drawn and await self._knows_erased_rows(canary.version.number):
            return champion, {}
        return canary if is_drawn else champion, draw

    def note(self, subject: str, problem: str | None) -> None:
        """Show a problem in `status` and in the log, until the same subject has none."""
        if not problem:
            self._problems.pop(subject, None)
        elif problem != self._problems.get(subject):
            self._say(f"{self.pipeline.name}: {problem}")
            self._problems[subject] = problem

    async def _pinned(self, number: int) -> Loaded:
        is_champion = self.champion and self.champion.version.number == number
        try:
            if not is_champion and await self._knows_erased_rows(number):  # it may be loaded, and not be fetched
                raise _erased_error(number)
            loaded = await self._versions.get(number, partial(self._fetch, number))
        except InputError as error:
            raise ApiError(404, str(error), "model_not_found", "model") from None
        except Exception as error:
            raise ApiError(503, f"Version {number} cannot be loaded. {explained(error)}") from error
        # A champion may have been trained on erased rows, and must then go as soon as it is replaced.
        loaded.is_pinned = loaded is not self.champion
        return loaded

    async def _knows_erased_rows(self, number: int) -> bool:
        """Whether the version was trained on erased rows.

        Each request asks the registry, so that an erasure applies at once. In an outage, the last known answer is used.
        """
        if number not in self._trained_on_erased and "registry" not in self._problems:
            with suppress(Exception):  # the registry's loop tells of an outage, and loading of an unknown version
                version = await asyncio.wait_for(in_thread(lambda: self._registry.version(number)), _ASKING_SECONDS)
                if version.knows_erased_rows:
                    self._trained_on_erased.add(number)
        return number in self._trained_on_erased

    def _fetch(self, number: int) -> VersionFolder:
        registry = Registry.of(self.pipeline)
        if (version := registry.version(number)).knows_erased_rows:
            raise _erased_error(number)
        return registry.folder(version, repair=True)

    async def _repeat(self, subject: str, step: Callable[[], Awaitable[None]], pause: float) -> None:
        while True:
            try:
                await step()
                self.note(subject, None)
            except Exception as error:
                self.note(subject, unquoted(explained(error)))
            with suppress(OSError):  # a full disk must not end the serving
                self._post()
            await asyncio.sleep(pause)

    async def _follow_pointer(self) -> None:
        is_known = self._has_tried_registry  # until then, a missing pointer does not mean that there is no champion
        try:
            if pointer := read_pointer(self._home):
                is_known = True
                folder = VersionFolder(self._home.models / pointer.adapter_path)
                load = partial(self._versions.get, pointer.version, lambda: folder, pointer.files)
                stays = f", so version {self.champion.version.number} stays" if self.champion else ""
                failure = f"Version {pointer.version} does not load{stays}."
                fetched = folder.path.exists() and folder.path.stat().st_ctime  # a repaired copy is tried at once
                champion, takeover = await self._attempt((pointer.version, fetched), load, failure), pointer.takeover
            else:
                champion, takeover = None, Takeover()
            if self.fallback:
                await self.takeover.follow(champion, takeover)
            self.champion, self._pointed = champion, takeover
        finally:
            if is_known:
                self.has_started.set()
            await self._versions.unload_all_but([self.champion, self.canary])

    async def _follow_registry(self) -> None:
        try:
            try:
                champion, self._undecided = await in_thread(
                    partial(self._registry.serving, with_canary=bool(self.pipeline.endpoint.canary))
                )
            except Exception as error:
                raise TunegateError(
                    f"MLflow cannot be read, so a new champion may be missed. {explained(error)}"
                ) from error
            alias, served = champion and champion.number, self.champion
            # An erasure may have changed its labels, and a run its threshold.
            wanted = champion and (champion.number, champion.digests[-1], champion.takeover)
            is_served = wanted == (served and (served.version.number, served.files, self._pointed))
            is_served &= "champion" not in self._problems
            if not (is_served and self._has_tried_registry):
                fetch = partial(in_thread, lambda: Registry.of(self.pipeline).current_champion(repair=True))
                await self._attempt(("alias", alias), fetch, f"The champion, version {alias}, cannot be fetched.")
        finally:
            self._has_tried_registry = True

    @cached_property
    def _registry(self) -> Registry:
        return Registry(self._home)

    async def _try_canary(self) -> None:
        is_in_service = not self.fallback or (self._pointed and self._pointed.is_approved)
        if not (self.champion and is_in_service and (number := self._undecided)):
            self.canary = None
            return
        champion = self.champion.version.number
        confidence = self.pipeline.gate.confidence
        started = time.monotonic()
        result = await in_thread(
            lambda: judge_canary(self.log.traffic.canary_scores(champion, number), confidence or 0.95)
        )
        effort = time.monotonic() - started
        if result.verdict == "worse" or (self.canary and self.canary.version.number != number):
            self.canary = None
        if result.verdict:
            pipeline = Config(self._config).pipeline(self.pipeline.name)  # gate.approval may have been set since
            if decision := await in_thread(settle_canary, pipeline, champion, number, result):
                self._say(f"{pipeline.name}: {decision.sentence()}")
                await in_thread(publish_champion, pipeline)
        else:
            load = partial(self._versions.get, number, partial(self._fetch, number))
            self.canary = await self._attempt(number, load, f"The canary, version {number}, does not load.")
        await asyncio.sleep(min(10 * effort, _RETRY_SECONDS))

    async def _write_log(self) -> None:
        await self.log.flush()
        if problem := self.log.problem:
            raise TunegateError(problem)

    async def _post_scope(self) -> None:
        await in_thread(self.scope.post)

    async def _upkeep(self) -> None:
        with suppress(Exception):  # the registry's loop tells of an outage
            await in_thread(self._follow_erasures)
        await in_thread(expire_requests, self.pipeline)
        await in_thread(mask_logged_requests, self.pipeline)

    def _follow_erasures(self) -> None:
        registry = Registry.of(self.pipeline)
        self._trained_on_erased |= {each.number for each in registry.peek().versions.values() if each.knows_erased_rows}
        registry.renew_purged()

    async def _attempt(self, subject: object, work: Callable[[], Awaitable[Any]], failure: str) -> Any:
        """The result of `work`. After a failure, the same subject fails at once for the next `_RETRY_SECONDS`."""
        self._failures = {own: each for own, each in self._failures.items() if each[0] > time.monotonic()}
        if subject not in self._failures:
            try:
                return await work()
            except Exception as error:
                self._failures[subject] = time.monotonic() + _RETRY_SECONDS, explained(error)
        raise TunegateError(f"{failure} {self._failures[subject][1]}")

    def _post(self) -> None:
        """Write the file that `status` reads, and say so if other versions are served than before."""
        version, canary = (each and each.version.number for each in (self.champion, self.canary))
        process = self._posted.process if self._posted else Process.this()
        before = self._posted
        status = EndpointStatus(
            url=self._url,
            process=process,
            version=version,
            canary=canary,
            problems=[*self._problems.values()],
            unseen_system_prompts=self.unseen_prompts.total(),
            set_aside_system_prompts=self.unseen_prompts["set_aside"],
        )
        if status != before or not self._home.endpoint.exists():
            if (version, canary) != ((before.version, before.canary) if before else (None, None)):
                self._say(f"{self.pipeline.name}: the endpoint {status.standing()}")
            status.write(self._home.endpoint)
            self._posted = status


def canary_draw(champion: int, canary: ServedVersion, share: float, user: str) -> tuple[bool, dict[str, Any]]:
    """Whether the canary gets this user's requests, and what the log keeps of that."""
    drawn = key(f"{canary.name}/{user}")
    draw = {"champion": champion, "canary": canary.number, "canary_share": share, "drawn_for": drawn}
    return drawn < share * 2**63, draw


def _erased_error(number: int) -> InputError:
    return InputError(f"Version {number} was trained on erased rows, and is served only as the champion.")
