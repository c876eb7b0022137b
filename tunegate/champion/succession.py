"""Changes the champion, and records who did so, when and why.

MLflow has no transactions. So a change is first noted as an intent, then the alias moves, and the event is recorded
last. Whoever next finds the alias ahead of the history completes the change.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from tunegate.champion.history import GATE, MLFLOW, Action, Event, History, this_user
from tunegate.champion.mirror import Mirror
from tunegate.champion.version import Decision, Standing, Version
from tunegate.errors import InputError
from tunegate.tracking.registry import CHALLENGER, CHAMPION
from tunegate.wording import escaped

_REASON_CHARACTERS = 2000


class Succession:
    def __init__(self, mirror: Mirror) -> None:
        self._mirror, self._registry = mirror, mirror.registry
        self._read()

    @classmethod
    @contextmanager
    def open(cls, mirror: Mirror) -> Iterator[Self]:
        """While the block lasts, no other process on this machine changes the champion."""
        with mirror.lock:
            succession = cls(mirror)
            succession._catch_up()
            yield succession

    def enact(self, candidate: Version, decision: Decision, action: Action) -> None:
        """Act on the gate's verdict. A run does so once, however often this is called."""
        if self.event_of(decision.run_id):
            return
        self._registry.mark(candidate, "pending")  # so that a new decision never stands beside an old verdict
        self._registry.note_decision(candidate, decision)
        event = self._event(action, candidate, GATE, decision.reasons[0], decision.run_id)
        if action == "promoted":
            self._crown(event)
            return
        if action == "passed":
            self._registry.set_alias(CHALLENGER, candidate)
        elif self.challenger == candidate.number:
            self._registry.remove_alias(CHALLENGER)
        self._record(event)

    def promote(self, number: int, reason: str) -> Event:
        version = self._registry.version(number)
        if number == self.champion:
            raise InputError(f"Version {number} is the champion already.")
        return self._crown(self._event("promoted", version, this_user(), _checked(reason)))

    def roll_back(self, reason: str) -> Event:
        if self.champion is None or len(self.history.line) < 2:
            state = "has no champion" if self.champion is None else f"had no champion before version {self.champion}"
            raise InputError(f"There is nothing to roll back to: {self._mirror.home.name} {state}.")
        return self._crown(self._event("restored", self.versions[self.history.line[-2]], this_user(), _checked(reason)))

    def event_of(self, run_id: str) -> Event | None:
        return next((event for event in self.history.events if event.mlflow_run_id == run_id), None)

    def _read(self) -> None:
        self.aliases = self._registry.aliases()
        self.champion, self.challenger = self.aliases.get(CHAMPION), self.aliases.get(CHALLENGER)
        self.versions = {version.number: version for version in self._registry.versions()}
        self.history = History(event for version in self.versions.values() for event in version.events)

    def _catch_up(self) -> None:
        if self.champion is not None and self.champion != self.history.head:
            version = self._registry.version(self.champion)
            event = version.intent
            if event is None or event.sequence != self.history.next_sequence:
                action: Action = "restored" if version.number in self.history.line else "promoted"
                event = self._event(action, version, MLFLOW, "the alias was moved, and this is when tunegate saw it")
                event.previous = self.history.head
            self._complete(event)

    def _event(self, action: Action, version: Version, who: str, reason: str, run_id: str | None = None) -> Event:
        return Event(
            sequence=self.history.next_sequence,
            action=action,
            version=version.number,
            previous=self.champion,
            who=who,
            reason=reason,
            mlflow_run_id=run_id,
        )

    def _crown(self, event: Event) -> Event:
        version = self.versions[event.version]
        self._mirror.folder(version, repair=True)  # a version whose files are not whole never gets the alias
        self._registry.note_intent(version, event)
        self._registry.set_alias(CHAMPION, version)
        self._mirror.champion(repair=True)
        self._complete(event)
        return event

    def _complete(self, event: Event) -> None:
        if event.action == "restored":
            for number in set(self.history.line) - set(self.history.line_after(event)):
                self._registry.mark(self.versions[number], "rolled_back", _sentence(event))
        if self.challenger is not None and self.challenger <= event.version:
            self._registry.remove_alias(CHALLENGER)
        self._record(event)

    def _record(self, event: Event) -> None:
        version = self.versions[event.version]
        standing: Standing = "promoted" if event.action == "restored" else event.action
        self._registry.mark(version, standing, _sentence(event))
        self._registry.record(version, event)
        self._read()


def _sentence(event: Event) -> str:
    return escaped(f"{event.headline()}: {event.reason.rstrip('.')} ({event.who}, {event.at:%Y-%m-%d %H:%M} UTC).")


def _checked(reason: str) -> str:
    if not reason.strip() or len(reason) > _REASON_CHARACTERS:
        raise InputError(f"--reason takes a few words for the history, at most {_REASON_CHARACTERS:,} characters.")
    return reason.strip().encode(errors="backslashreplace").decode()
