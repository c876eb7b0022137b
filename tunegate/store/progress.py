"""What a pipeline's run is doing right now, in a file that other processes can read."""

import os
from typing import Any, Literal

import psutil
from pydantic import BaseModel

from tunegate.store.files import Stored
from tunegate.store.home import Home

Status = Literal[
    "idle",
    "preparing",
    "training",
    "evaluating",
    "promoted",
    "rejected",
    "skipped",
    "challenger",
    "failed",
    "interrupted",
]


class Progress(BaseModel):
    status: Status = "idle"
    step: int | None = None
    max_steps: int | None = None
    loss: float | None = None
    tokens_per_second: float | None = None
    seconds_left: float | None = None

    @property
    def is_active(self) -> bool:
        return self.status in ("preparing", "training", "evaluating")


class _Posted(Stored):
    progress: Progress
    pid: int
    process_started: float


def post(home: Home, status: Status, **figures: Any) -> None:
    process = psutil.Process()
    progress = Progress(status=status, **figures)
    _Posted(progress=progress, pid=process.pid, process_started=process.create_time()).write(home.progress)


def current(home: Home, *, only_own: bool = False) -> Progress:
    if not home.progress.exists():
        return Progress()
    posted = _Posted.read(home.progress)
    if only_own and posted.pid != os.getpid():
        return Progress()
    if posted.progress.is_active and not _is_alive(posted):
        return posted.progress.model_copy(update={"status": "interrupted"})
    return posted.progress


def _is_alive(posted: _Posted) -> bool:
    try:
        process = psutil.Process(posted.pid)
        # Process ids are reused, so the start time has to match as well.
        return process.status() != psutil.STATUS_ZOMBIE and abs(process.create_time() - posted.process_started) < 2
    except psutil.Error:
        return False
