"""The decisions about a model's versions, and the line of champions that follows from them."""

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
Status = Literal["pending", "undecided", "passed", "promoted", "rejected", "declined", "superseded", "rolled_back"]
"""Where a version stands. It follows from the history, and the version's tag `verdict` only shows it.

`pending` is not judged yet, `undecided` awaits later rows, and `passed` awaits approval. `promoted` is or was the
champion. `rejected` is the gate's word, and `declined` that of a person or the canary's test. `superseded` was still
waiting when another version passed.
"""
_WAITING = ("undecided", "passed")
GATE, CANARY, MLFLOW = "the gate", "the canary's test", "someone in MLflow"


class Decision(Stored):
    """One entry of the history: a change of a version's status, by the gate or by a person."""

    sequence: int
    action: Action
    """`passed` awaits approval, `restored` is a rollback to `version`, and `withdrawn` leaves no champion."""
    version: int
    fingerprint: str
    """The version's fingerprint, kept here since the version may be deleted."""
    previous: int | None
    """The champion before this decision."""
    who: str
    at: datetime = Field(default_factory=lambda: datetime.now(UTC).replace(microsecond=0))
    reason: str
    metrics: dict[str, dict[str, float | None]] | None = None
    mlflow_run_id: str | None = None
    undecided: bool = False
    """Marks a rejection that later rows may overturn."""
    occasion: str | None = Field(None, exclude_if=lambda occasion: occasion is None)
    """Who has started the run, and why, if a person has said so."""
    overrules: bool = Field(False, exclude=True)
    """Whether a person has promoted a version that the gate had not passed. `History` fills it in."""

    @property
    def sets_champion(self) -> bool:
        return self.action in ("promoted", "restored")

    @property
    def status(self) -> Status:
        """The status that it gives its version."""
        if self.action == "rejected":
            if self.undecided:
                return "undecided"
            return "rejected" if self.who == GATE else "declined"
        if self.sets_champion:
            return "promoted"
        return "passed" if self.action == "passed" else "rolled_back"

    @property
    def news(self) -> News:
        """The notification for a decision outside a run."""
        if self.action == "passed":
            return "challenger"
        return self.action if self.action in ("promoted", "rejected") else "rolled_back"

    def sentence(self) -> str:
        return f"{self.headline()}: {self.reason.rstrip('.')} ({self.who}, {self.at:%Y-%m-%d %H:%M} UTC)."

    def headline(self) -> str:
        if self.undecided:
            return f"Left version {self.version} undecided"
        if self.overrules:
            return f"Overruled the gate, and promoted version {self.version}"
        words = {
            "rejected": "Rejected" if self.who == GATE else "Closed",
            "restored": f"Rolled back from version {self.previous} to" if self.previous else "Restored",
            "passed": "Passed, for a person to approve,",
            "withdrawn": "Withdrew",
        }
        return f"{words.get(self.action, self.action.capitalize())} version {self.version}"


class History:
    def __init__(self, decisions: Iterable[Decision]) -> None:
        self.decisions: list[Decision] = []
        self.champions: list[int] = []
        """The versions that rollbacks would restore, oldest first, and then the champion if there is one."""
        self.champion: int | None = None
        self.rolled_back: set[int] = set()
        """Champions that a person has gone back from, and not returned to."""
        self.statuses: dict[int, Status] = {}
        """Of each version that there is a decision about."""
        has_passed = set[int]()
        for decision in sorted(decisions, key=lambda decision: decision.sequence):
            if decision.action in ("promoted", "passed"):
                overrules = decision.who not in (GATE, CANARY) and decision.version not in has_passed
                decision = decision.model_copy(update={"overrules": True}) if overrules else decision
                has_passed.add(decision.version)
            self.decisions.append(decision)
            rolled_back = self.rolled_back
            self._follow_champions(decision)
            self._follow_statuses(decision, self.rolled_back - rolled_back)

    @property
    def undecided(self) -> list[int]:
        """The versions that go on collecting evidence, oldest first."""
        return sorted(number for number, status in self.statuses.items() if status == "undecided")

    @property
    def next_sequence(self) -> int:
        return self.decisions[-1].sequence + 1 if self.decisions else 1

    @property
    def overruled(self) -> set[int]:
        return {decision.version for decision in self.decisions if decision.overrules}

    def rollback_of(self, fingerprint: str) -> Decision | None:
        """The last decision about a rolled-back version that has this fingerprint."""
        found = (decision for decision in reversed(self.decisions) if decision.version in self.rolled_back)
        return next((decision for decision in found if decision.fingerprint == fingerprint), None)

    def beyond(self, wait: int) -> list[int]:
        """The undecided versions that have to give way to `wait` newer ones."""
        return self.undecided[: max(0, len(self.undecided) - wait)]

    def _follow_statuses(self, decision: Decision, rolled_back: set[int]) -> None:
        """Update the statuses for one decision. `rolled_back` has the versions that it rolled back.

        A version that passes supersedes the older ones that wait. A rollback declines all undecided versions, since
        they may have the same fault.
        """
        for number, status in self.statuses.items():
            is_overtaken = number < decision.version and decision.status in ("passed", "promoted")
            if number in rolled_back:
                self.statuses[number] = "rolled_back"
            elif status == "undecided" and rolled_back:
                self.statuses[number] = "declined"
            elif status in _WAITING and (is_overtaken or status == decision.action == "passed"):
                self.statuses[number] = "superseded"
        self.statuses[decision.version] = decision.status

    def _follow_champions(self, decision: Decision) -> None:
        version = decision.version
        self.champion = version if decision.sets_champion else self.champion
        if decision.action == "withdrawn":
            self.champion, self.champions, self.rolled_back = None, self.champions[:-1], self.rolled_back | {version}
        elif decision.action == "restored" and version in self.champions:
            end = self.champions.index(version) + 1
            self.rolled_back = self.rolled_back.union(self.champions[end:]) - {version}
            self.champions = self.champions[:end]
        elif decision.sets_champion:
            newer = {number for number in self.champions if number > version}
            self.rolled_back = (self.rolled_back | newer) - {version}
            self.champions = [*(number for number in self.champions if number != version), version]


def this_user() -> str:
    try:
        name = getpass.getuser()
    except (KeyError, OSError):  # a container may run under a number that has no name
        name = f"user {os.getuid()}"
    return f"{name}@{socket.gethostname()}"
