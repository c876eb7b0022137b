"""Changes the champion, and records who did so, when and why.

A decision is made by appending it to the journal, and carried out afterwards. Whoever finds the last one not carried
out completes it, so a crash at any point leaves the old champion or the new one.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

from tunegate.config.schema import Pipeline
from tunegate.errors import InputError, TunegateError, brief
from tunegate.gate.sequential import Looks
from tunegate.registry.history import GATE, MLFLOW, Action, Decision, History, this_user
from tunegate.registry.journal import AliasMove
from tunegate.registry.mirror import Mirror, mirror_of, model_spec
from tunegate.registry.registry import CHALLENGER, CHAMPION
from tunegate.registry.version import GateResult, Origin, Version, VersionStatus
from tunegate.wording import escaped, versions_listed

logger = logging.getLogger(__name__)
_REASON_CHARACTERS = 800
_STATUSES: dict[Action, VersionStatus] = {
    "promoted": "promoted",
    "restored": "promoted",
    "rejected": "rejected",
    "passed": "passed",
    "withdrawn": "rolled_back",
}


class ConflictError(TunegateError):
    def __init__(self) -> None:
        super().__init__("Another decision was made at the same moment. Read the history, and try again.")


class Promoter:
    """One pipeline's champion, versions and history as they stand, and the only way to change the champion."""

    def __init__(self, mirror: Mirror) -> None:
        self._mirror, self._registry, self._journal = mirror, mirror.registry, mirror.registry.journal
        self.pipeline = mirror.pipeline
        self._read()

    @classmethod
    @contextmanager
    def open(cls, mirror: Mirror) -> Iterator[Self]:
        """While the block lasts, no other process on this machine changes the champion."""
        with mirror.lock:
            promoter = cls(mirror)
            promoter._catch_up()
            promoter._separate_rows()
            yield promoter

    def apply_verdict(
        self, candidate: Version, gate_result: GateResult, action: Action, *, undecided: bool = False
    ) -> None:
        """Act on the gate's verdict."""
        if candidate.number not in self.history.undecided:  # a new decision must never stand beside an old verdict
            self._registry.mark(candidate, "pending")
        self._registry.note_gate_result(candidate, gate_result)
        self._decide(
            action,
            candidate,
            GATE,
            gate_result.reasons[0],
            metrics=gate_result.metrics,
            mlflow_run_id=gate_result.run_id,
            undecided=undecided,
        )

    def close(self, number: int, reason: str, who: str | None = None) -> Decision:
        """Reject an undecided version for good."""
        if number not in self.undecided:
            others = f"only {versions_listed(self.undecided)}" if self.undecided else "nor is any other"
            raise InputError(f"Version {number} of {self.pipeline.name} is not undecided, {others}.")
        return self._decide("rejected", self.versions[number], who or this_user(), _checked(reason))

    def close_erased(self) -> None:
        """Reject the versions that may yet be promoted, and were trained on rows that have been erased since."""
        for number in {*self.undecided, self.challenger}:
            if number and self.versions[number].knows_erased_rows:
                self._decide("rejected", self.versions[number], GATE, "it was trained on rows that are now erased")

    def promote(self, number: int, reason: str, who: str | None = None) -> Decision:
        if number == self.champion:
            raise InputError(f"Version {number} is the champion already.")
        return self._decide("promoted", self._registry.version(number), who or this_user(), _checked(reason))

    def await_approval(self, number: int, reason: str, who: str) -> Decision:
        return self._decide("passed", self.versions[number], who, reason)

    def roll_back(self, reason: str, who: str | None = None) -> Decision:
        if not (targets := self.rollback_targets()):
            state = "has no champion" if self.champion is None else f"had no champion before version {self.champion}"
            if set(self.history.champions) - {self.champion}:
                state = "no longer has the files of any earlier champion"
            raise InputError(f"There is nothing to roll back to: {self.pipeline.name} {state}.")
        return self._decide("restored", self.versions[targets[0]], who or this_user(), _checked(reason))

    def rollback_targets(self) -> list[int]:
        """The versions that rollbacks would restore, newest first."""
        earlier = (self.versions.get(number) for number in self.history.champions[::-1] if number != self.champion)
        return [version.number for version in earlier if version and not version.is_removed]

    def standing(self) -> str:
        sentences = [f"Version {self.champion} is the champion." if self.champion else "There is no champion."]
        sentences += [f"A rollback would restore version {number}." for number in self.rollback_targets()[:1]]
        sentences += [f"Undecided: {versions_listed(self.undecided)}."] * bool(self.undecided)
        return " ".join(sentences + [f"Version {self.challenger} awaits approval."] * bool(self.challenger))

    def decision_of(self, run_id: str, number: int) -> Decision | None:
        """What this run decided about this version."""
        found = (decision for decision in self.history.decisions if decision.mlflow_run_id == run_id)
        return next((decision for decision in found if decision.version == number), None)

    def looks(self) -> dict[int, Looks]:
        results = {number: version.gate_result for number, version in self.versions.items()}
        return {number: result.looks for number, result in results.items() if result and result.looks}

    def continues_rolled_back(self, version: Version) -> bool:
        return version.continues and version.parent in self.history.rolled_back

    def _read(self) -> None:
        """The alias counts only if the journal has not grown while it was read."""
        while True:
            before = self._journal.read()
            self.aliases = self._registry.aliases()
            if self._journal.read() == before:
                break
        self.history, self._is_carried_out, self._moves = History(before.decisions), before.is_carried_out, before.moves
        self.champion, self.challenger = self.aliases.get(CHAMPION), self.aliases.get(CHALLENGER)
        self.versions = {version.number: version for version in self._registry.versions()}
        self.undecided = [number for number in self.history.undecided if number in self.versions]

    def _catch_up(self) -> None:
        while not self._is_carried_out or self.champion != self.history.champion:
            if not self._is_carried_out:
                self._carry_out(self.history.decisions[-1])
                continue
            is_late = any(move.version == self.champion for move in self._moves)
            if is_late and self.history.champion in (*self.versions, None):
                logger.warning("A stalled process gave the alias to version %d, which is undone.", self.champion)
                self._align_alias()
            else:
                self._journal.append(self._outside_change())
            self._read()
        for move in self._moves:
            if move.is_abandoned():
                self._journal.end_move(move)

    def _separate_rows(self) -> None:
        try:
            for version in self.versions.values():
                self._registry.separate_rows(version)
        except Exception as error:  # this user may only be allowed to read, and the next command tries again
            logger.warning("Rows could not be moved out of the models that MLflow serves: %s", brief(error))

    def _outside_change(self) -> Decision:
        """The decision that stands for a change of the alias outside tunegate."""
        head, reason = self.history.champion, "the alias was changed, and this is when tunegate saw it"
        if self.champion is None:
            promotion = next(decision for decision in reversed(self.history.decisions) if decision.version == head)
            return self._decision("withdrawn", promotion.version, promotion.fingerprint, MLFLOW, reason)
        action: Action = "restored" if self.champion in self.history.champions else "promoted"
        return self._decision(action, self.champion, self._registry.version(self.champion).fingerprint, MLFLOW, reason)

    def _decision(self, action: Action, number: int, fingerprint: str, who: str, reason: str, **more: Any) -> Decision:
        about = {"action": action, "version": number, "fingerprint": fingerprint, "previous": self.history.champion}
        return Decision.model_validate(
            about | more | {"sequence": self.history.next_sequence, "who": who, "reason": reason}
        )

    def _decide(self, action: Action, version: Version, who: str, reason: str, **more: Any) -> Decision:
        decision = self._decision(action, version.number, version.fingerprint, who, reason, **more)
        if decision.sets_champion:  # a version that cannot be loaded never gets the alias
            folder = self._mirror.folder(version, repair=True)
            self._registry.require_files(version, folder)
            model_spec(self.pipeline, folder)
            if version.knows_erased_rows:
                logger.warning("Version %d may repeat rows that have been erased since its training.", version.number)
        if who != GATE:  # a run has asked before it trained
            self._registry.require_writable(with_challenger=False)
        if not self._journal.append(decision):
            raise ConflictError
        self._read()
        self._catch_up()
        self._mirror.champion(repair=True)
        return decision

    def _carry_out(self, decision: Decision) -> None:
        registry, sentence = self._registry, escaped(decision.sentence())
        if version := self.versions.get(decision.version):
            if decision.sets_champion and decision.who != MLFLOW and self.champion == decision.previous:
                self._align_alias()
            if decision.action == "passed":
                registry.set_alias(CHALLENGER, version)
            registry.mark(version, "undecided" if decision.undecided else _STATUSES[decision.action], sentence)
        before, others = History(self.history.decisions[:-1]), self.versions.keys() - {decision.version}
        for number in others & (self.history.rolled_back - before.rolled_back):
            registry.mark(self.versions[number], "rolled_back", sentence)
        for number in others.intersection(before.undecided).difference(self.history.undecided):
            registry.mark(self.versions[number], "rejected", f"Closed while undecided. {sentence}")
        if (challenger := self.versions.get(self.challenger or 0)) and decision.action != "passed":
            is_settled = challenger.number == decision.version or (
                decision.sets_champion and challenger.number < decision.version
            )
            if is_settled or self.continues_rolled_back(challenger):
                registry.remove_alias(CHALLENGER)
        with suppress(TunegateError):  # damaged files must not block the rollback that gets rid of them
            self._mirror.champion(repair=True)
        self._journal.note_carried_out(decision)
        self._read()

    def _align_alias(self) -> None:
        """Give the alias to the history's champion.

        If this process stalls, others go on deciding, and its write then undoes theirs until it has looked again.
        So each write is announced, or another command would take it for a person's rollback in MLflow.
        """
        moves, head = list[AliasMove](), self.history.champion
        while True:
            if head is None:
                self._registry.remove_alias(CHAMPION)
            else:
                moves.append(self._journal.begin_move(head))
                self._registry.set_alias(CHAMPION, self._registry.version(head))
            written, head = head, History(self._journal.read().decisions).champion
            if written == head:
                break
        for move in moves:
            self._journal.end_move(move)


def _checked(reason: str) -> str:
    if not reason.strip() or len(reason) > _REASON_CHARACTERS:
        raise InputError(f"The reason takes a few words for the history, at most {_REASON_CHARACTERS} characters.")
    return reason.strip().encode(errors="backslashreplace").decode()


def is_rolled_back(pipeline: Pipeline, origin: Origin) -> bool:
    with Promoter.open(mirror_of(pipeline, origin)) as promoter:
        return origin.version in promoter.history.rolled_back
