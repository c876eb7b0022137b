"""What a pipeline's run is doing right now, in a file that other processes can read."""

import os
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Literal

from pydantic import BaseModel

from tunegate.errors import TunegateError
from tunegate.store.files import Posted
from tunegate.store.home import Home
from tunegate.store.process import Process
from tunegate.wording import duration, unquoted

Status = Literal[
    "idle",
    "preparing",
    "training",
    "evaluating",
    "publishing",
    "promoted",
    "rejected",
    "skipped",
    "challenger",
    "failed",
    "interrupted",
]
_DOING = {
    "preparing": "Preparing the data",
    "training": "Loading the model",
    "evaluating": "Scoring the held-out rows",
    "publishing": "Publishing the champion",
}


class Progress(BaseModel):
    status: Status = "idle"
    step: int | None = None
    max_steps: int | None = None
    loss: float | None = None
    tokens_per_second: float | None = None
    seconds_left: float | None = None

    @property
    def is_active(self) -> bool:
        return self.status in _DOING

    def __str__(self) -> str:
        if self.step is None:
            return _DOING.get(self.status, "")
        return (
            f"step {self.step}/{self.max_steps}  loss {self.loss:.3f}  {self.tokens_per_second:,.0f} tokens/s  "
            f"{duration(self.seconds_left or 0)} left"
        )


class LastRun(BaseModel):
    progress: Progress
    at: datetime
    error: str | None
    url: str | None
    """Its page in Prefect."""
    was_cancelled: bool = False
    """Whether it was a person who interrupted it."""


class _Posted(Posted):
    progress: Progress
    process: Process
    error: str | None = None
    url: str | None = None
    was_cancelled: bool = False


_urls = dict[Home, str | None]()
"""Of the run that this process has going, which only its first post is told."""


def post(home: Home, status: Status, *, error: str | None = None, url: str | None = None, **figures: Any) -> Progress:
    progress = Progress(status=status, **figures)
    url = _urls[home] = url if status == "preparing" else url or _urls.get(home)
    with suppress(OSError):  # a full disk must not end the run here
        _Posted(progress=progress, process=Process.this(), error=error and unquoted(error), url=url).write(
            home.progress
        )
    return progress


def note_cancelled(home: Home) -> None:
    if (last := last_run(home)) and last.progress.status == "interrupted":
        with suppress(OSError):
            _Posted(progress=last.progress, process=Process.this(), url=last.url, was_cancelled=True).write(
                home.progress
            )


def last_run(home: Home, *, only_own: bool = False) -> LastRun | None:
    """The run that is going on here, or else the last one."""
    if not home.progress.exists():
        return None
    at = datetime.fromtimestamp(home.progress.stat().st_mtime, UTC)
    try:
        posted = _Posted.read(home.progress)
    except TunegateError as error:
        return LastRun(progress=Progress(), at=at, error=str(error), url=None)
    if only_own and posted.process.pid != os.getpid():
        return None
    if posted.progress.is_active and posted.process.has_ended():
        posted.progress.status = "interrupted"
    return LastRun(
        progress=posted.progress, at=at, error=posted.error, url=posted.url, was_cancelled=posted.was_cancelled
    )


def current(home: Home, *, only_own: bool = False) -> Progress:
    return found.progress if (found := last_run(home, only_own=only_own)) else Progress()
