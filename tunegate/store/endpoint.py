"""What a running endpoint serves of a pipeline, and how it logs, in files that other commands can read."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple, Self

from tunegate.config.endpoint import Log
from tunegate.config.schema import Pipeline
from tunegate.errors import TunegateError
from tunegate.store.files import Posted
from tunegate.store.home import Home
from tunegate.store.process import Process
from tunegate.wording import counted


class EndpointStatus(Posted):
    url: str
    process: Process
    version: int | None
    canary: int | None
    problems: list[str]
    unseen_system_prompts: int = 0
    """How many requests had a system prompt that their version was not trained on."""
    set_aside_system_prompts: int = 0
    """How many of those were answered under the trained one instead."""

    @classmethod
    def of(cls, home: Home) -> Self | None:
        found = cls.read(home.endpoint) if home.endpoint.exists() else None
        return None if found is None or found.process.has_ended() else found

    @classmethod
    def has_died(cls, home: Home) -> bool:
        """Whether the endpoint's process has ended without a clean shutdown.

        An endpoint that is stopped removes the file, and one that is killed leaves it.
        """
        return cls.of(home) is None and home.endpoint.exists()

    def about_system_prompts(self) -> Iterator[str]:
        unseen = "a system prompt that the version was not trained on"
        if used := self.unseen_system_prompts - self.set_aside_system_prompts:
            yield f"{counted(used, 'request')} had {unseen}, and the gate has not judged such answers."
        if self.set_aside_system_prompts:
            yield f"{counted(self.set_aside_system_prompts, 'request')} had {unseen}. That was set aside."

    def standing(self) -> str:
        serving = f"serves version {self.version}" if self.version else "serves no version"
        return f"{serving}, and version {self.canary} as a canary" if self.canary else serving


class RecentScope(Posted):
    """Which of a champion's latest requests were out of scope."""

    version: int
    flags: str = ""
    """A 1 or a 0 for each request, oldest first."""
    has_risen: bool = False

    @classmethod
    def of(cls, home: Home) -> Self | None:
        """A damaged file counts as none, and the next request replaces it."""
        with suppress(TunegateError):
            return cls.read(home.recent_scope) if home.recent_scope.exists() else None
        return None

    def __str__(self) -> str:
        return (
            f"The share of requests that are out of scope has risen: {self.flags.count('1')} of the last "
            f"{len(self.flags)} are unlike the rows that version {self.version} learnt from. Add rows of their topics."
        )


class Learnt(NamedTuple):
    """Which of the fallback's answers training reads: those of these calls, from this time on."""

    calls: list[int] | None = None
    """None stands for all."""
    since: float = 0.0


class _LogSettings(Posted):
    log: Log


def log_settings(pipeline: Pipeline) -> Log | None:
    """The settings that the pipeline's requests are stored under, also if its log has been switched off since."""
    path = Home.of(pipeline).log_settings
    return pipeline.endpoint.log or (_LogSettings.read(path).log if path.exists() else None)


def begin_log(pipeline: Pipeline) -> None:
    """Have runs read the log's corrections, also of a pipeline that logs no requests."""
    if not log_settings(pipeline):
        _LogSettings(log=Log()).write(Home.of(pipeline).log_settings)


def remember_log_settings(pipeline: Pipeline) -> None:
    if pipeline.endpoint.log:
        _LogSettings(log=pipeline.endpoint.log).write(Home.of(pipeline).log_settings)
