"""Every decision about a model's versions, and the line of champions that follows from them."""

import getpass
import os
import socket
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Literal

from pydantic import Field

from tunegate.config.unattended import News
from tunegate.store.files import Stored

Action = Literal["promoted", "rejected", "passed", "restored", "withdrawn"]
GATE, MLFLOW = "the gate", "someone in MLflow"


class Event(Stored):
    sequence: int
    action: Action
    """`passed` awaits approval, `restored` is a rollback to `version`, and `withdrawn` leaves no champion."""
    version: int
    fingerprint: str
    """Of the version, whose entry may be deleted."""
    previous: int | None
    """The champion before it."""
    who: str
    at: datetime = Field(default_factory=lambda: datetime.now(UTC).replace(microsecond=0))
    reason: str
    metrics: dict[str, dict[str, float | None]] | None = None
    mlflow_run_id: str | None = None

    @property
    def crowns(self) -> bool:
        return self.action in ("promoted", "restored")

    @property
    def news(self) -> News:
        """For a person's decision."""
        return "promoted" if self.action == "promoted" else "rolled_back"

    def sentence(self) -> str:
        return f"{self.headline()}: {self.reason.rstrip('.')} ({self.who}, {self.at:%Y-%m-%d %H:%M} UTC)."

    def headline(self) -> str:
        words = {
            "restored": f"Rolled back from version {self.previous} to" if self.previous else "Restored",
            "passed": "Passed, for a person to approve,",
            "withdrawn": "Withdrew",
        }
        return f"{words.get(self.action, self.action.capitalize())} version {self.version}"


class History:
    def __init__(self, events: Iterable[Event]) -> None:
        self.events = sorted(events, key=lambda event: event.sequence)
        self.line: list[int] = []
        """The versions that rollbacks would restore, oldest first, and then the champion if there is one."""
        self.head: int | None = None
        """The champion."""
        self.deposed: set[int] = set()
        """Champions that a person has gone back from, and not returned to."""
        for event in self.events:
            self._follow(event)

    @property
    def next_sequence(self) -> int:
        return self.events[-1].sequence + 1 if self.events else 1

    def deposed_with(self, fingerprint: str) -> Event | None:
        """The last decision about a deposed version that has this fingerprint."""
        found = (event for event in reversed(self.events) if event.version in self.deposed)
        return next((event for event in found if event.fingerprint == fingerprint), None)

    def _follow(self, event: Event) -> None:
        version = event.version
        self.head = version if event.crowns else self.head
        if event.action == "withdrawn":
            self.head, self.line, self.deposed = None, self.line[:-1], self.deposed | {version}
        elif event.action == "restored" and version in self.line:
            end = self.line.index(version) + 1
            self.line, self.deposed = self.line[:end], self.deposed.union(self.line[end:]) - {version}
        elif event.crowns:
            self.deposed = self.deposed.union(number for number in self.line if number > version) - {version}
            self.line = [*(number for number in self.line if number != version), version]


def this_user() -> str:
    try:
        name = getpass.getuser()
    except (KeyError, OSError):  # a container may run under a number that has no name
        name = f"user {os.getuid()}"
    return f"{name}@{socket.gethostname()}"
