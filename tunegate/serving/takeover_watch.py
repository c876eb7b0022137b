"""Knows what the champion may answer in the fallback's place just now, and tells people once if its bound breaks."""

import asyncio
import time
from typing import NamedTuple

from tunegate.config.schema import Pipeline
from tunegate.errors import TunegateError, explained
from tunegate.gate.canary import judge_canary
from tunegate.gate.takeover import Takeover, Watch
from tunegate.pipeline.takeover import tell_of_breach, watched
from tunegate.serving.loaded import Loaded, in_thread
from tunegate.serving.request_log import RequestLog
from tunegate.store.exchanges import FALLBACK

_READING_SECONDS, _LONGEST_PAUSE, _RETELLING_SECONDS = 10, 10, 300


class Allowance(NamedTuple):
    champion: Loaded
    takeover: Takeover
    watch: Watch = Watch()
    canary_share: float = 0.0
    """Of free text that no person has approved yet."""
    problem: str | None = None

    @property
    def takes_over(self) -> bool:
        return self.watch.threshold is not None or self.takeover.is_approved


class TakeoverWatch:
    """All of it follows from the log, so a restart or a second endpoint comes to the same result."""

    def __init__(self, pipeline: Pipeline, log: RequestLog) -> None:
        self._pipeline, self._log, self._turn = pipeline, log, asyncio.Lock()
        self.now: Allowance | None = None
        self._tells_from = 0.0

    async def follow(self, champion: Loaded | None, takeover: Takeover) -> None:
        """A new champion or proof applies only once the log has been read for it."""
        if not (self.now and (self.now.champion, self.now.takeover) == (champion, takeover)):
            async with self._turn:
                self.now = await self._read(champion, takeover) if champion else None

    async def refresh(self) -> None:
        started = time.monotonic()
        async with self._turn:
            self.now = self.now and await self._read(self.now.champion, self.now.takeover)
        effort = time.monotonic() - started
        if self.now and (breach := self.now.watch.breach) and time.monotonic() > self._tells_from:
            self._tells_from = time.monotonic() + _RETELLING_SECONDS
            if await in_thread(tell_of_breach, self._pipeline, self.now.champion.version.number, breach):
                self._tells_from = 0
        await asyncio.sleep(min(10 * effort, _LONGEST_PAUSE))
        if self.now and self.now.problem:
            raise TunegateError(self.now.problem)

    async def _read(self, champion: Loaded, takeover: Takeover) -> Allowance:
        try:
            return await asyncio.wait_for(in_thread(self._allowance, champion, takeover), _READING_SECONDS)
        except Exception as error:
            problem = f"The sample cannot be read, so the fallback answers all. {explained(error)}"
            return Allowance(champion, takeover, problem=problem)

    def _allowance(self, champion: Loaded, takeover: Takeover) -> Allowance:
        pipeline, number = self._pipeline, champion.version.number
        if champion.version.answers.has_confidence:
            if self._log.is_down:  # a breach would go unseen
                raise TunegateError("Requests are not being logged.")
            return Allowance(champion, takeover, watched(pipeline, self._log.traffic, number, takeover.proof))
        if takeover.is_approved or not pipeline.endpoint.canary:
            return Allowance(champion, takeover)
        result = judge_canary(self._log.traffic.canary_scores(FALLBACK, number), pipeline.gate.confidence or 0.95)
        if result.verdict == "worse":
            return Allowance(champion, takeover, problem=f"Version {number} was stopped: {result.reason(FALLBACK)}.")
        return Allowance(champion, takeover, canary_share=pipeline.endpoint.canary)
