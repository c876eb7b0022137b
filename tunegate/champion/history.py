"""Every decision about a model's versions, and the line of champions that follows from them."""

import getpass
import os
import socket
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Literal

from pydantic import Field

from tunegate.store.files import Stored

Action = Literal["promoted", "rejected", "passed", "restored"]
GATE, MLFLOW = "the gate", "someone in MLflow"


class Event(Stored):
    sequence: int
    """Orders the events, since clocks may differ between machines."""
    action: Action
    """`passed` awaits a person's approval. `restored` is a rollback to `version`."""
    version: int
    previous: int | None
    """The champion before it."""
    who: str
    at: datetime = Field(default_factory=lambda: datetime.now(UTC).replace(microsecond=0))
    reason: str
    mlflow_run_id: str | None = None

    def headline(self) -> str:
        words = {"restored": f"Rolled back from version {self.previous} to", "passed": "Awaiting approval of"}
        return f"{words.get(self.action, self.action.capitalize())} version {self.version}"


class History:
    def __init__(self, events: Iterable[Event]) -> None:
        self.events = sorted(events, key=lambda event: (event.sequence, event.at))
        self.line: list[int] = []
        """The champion, preceded by the versions that rollbacks would restore."""
        for event in self.events:
            self.line = self.line_after(event)

    @property
    def head(self) -> int | None:
        return self.line[-1] if self.line else None

    @property
    def next_sequence(self) -> int:
        return self.events[-1].sequence + 1 if self.events else 1

    def line_after(self, event: Event) -> list[int]:
        if event.action == "restored" and event.version in self.line:
            return self.line[: self.line.index(event.version) + 1]
        if event.action in ("promoted", "restored"):
            earlier = self.line if event.previous else []  # a champion whose alias was removed is not restored
            return [*(number for number in earlier if number != event.version), event.version]
        return self.line


def this_user() -> str:
    try:
        name = getpass.getuser()
    except (KeyError, OSError):  # a container may run under a number that has no name
        name = f"user {os.getuid()}"
    return f"{name}@{socket.gethostname()}"
