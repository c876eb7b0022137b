"""The only way to change the registry. It records who changed the champion, when and why.

A decision is made by appending it to the journal, and carried out afterwards. Whoever finds the last one not carried
out completes it, so a crash at any point leaves the old champion or the new one.
"""

import logging
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from tunegate.errors import InputError, TunegateError, brief
from tunegate.registry.history import GATE, MLFLOW, Action, Decision, History, this_user
from tunegate.registry.journal import AliasMove
from tunegate.registry.mirror import Mirror
from tunegate.registry.snapshot import Snapshot
from tunegate.registry.store import CHALLENGER, CHAMPION, Store
from tunegate.registry.version import GateResult, Version, VersionFolder
from tunegate.store.files import digest_files, scratch
from tunegate.wording import escaped, versions_listed

logger = logging.getLogger(__name__)
_REASON_CHARACTERS = 800
_REMEMBERED_DIGESTS = 100  # which fit in a tag


class ConflictError(TunegateError):
    def __init__(self) -> None:
        super().__init__("Another decision was made at the same moment. Read the history, and try again.")


class Writer:
    def __init__(self, store: Store, mirror: Mirror) -> None:
        self._store = store
        self._journal = store.journal
        self._mirror = mirror
        self._name = mirror.home.name
        self.now = Snapshot.read(store)
        """The registry as it stands, read again after each decision."""

    def catch_up(self) -> None:
        """Complete what a crash has left, record changes that were made in MLflow, and migrate old versions."""
        self._catch_up()
        self._separate_rows()

    def apply_verdict(
        self,
        candidate: Version,
        gate_result: GateResult,
        action: Action,
        *,
        undecided: bool = False,
        occasion: str | None = None,
    ) -> None:
        """Act on the gate's verdict."""
        self._store.note_gate_result(candidate, gate_result)
        self._decide(
            action,
            candidate,
            GATE,
            gate_result.reasons[0],
            metrics=gate_result.metrics,
            mlflow_run_id=gate_result.run_id,
            undecided=undecided,
            occasion=occasion,
        )

    def close(self, number: int, reason: str, who: str | None = None) -> Decision:
        """Decline a version that is undecided, or awaits approval."""
        if number not in (*self.now.undecided, self.now.challenger):
            others = f"only {versions_listed(self.now.undecided)}" if self.now.undecided else "nor is any other"
            raise InputError(f"Version {number} of {self._name} is not undecided, {others}.")
        return self._decide("rejected", self.now.versions[number], who or this_user(), checked_reason(reason))

    def close_erased(self) -> None:
        """Reject the versions that may yet be promoted, and were trained on rows that have been erased since."""
        for number in {*self.now.undecided, self.now.challenger}:
            if number and self.now.versions[number].knows_erased_rows:
                self._decide("rejected", self.now.versions[number], GATE, "it was trained on rows that are now erased")

    def promote(self, number: int, reason: str, who: str | None = None, *, has_fallback: bool = False) -> Decision:
        """With a fallback, this is also how a person lets free text take over, even if it is the champion already."""
        version, reason = self._store.version(number), checked_reason(reason)
        approves = has_fallback and not version.takeover.is_approved and self._writes_free_text(version)
        if number == self.now.champion and not approves:
            raise InputError(f"Version {number} is the champion already.")
        decision = self._decide("promoted", version, who or this_user(), reason)
        if approves:
            self.note_takeover(number, is_approved=True)
        return decision

    def await_approval(self, number: int, reason: str, who: str) -> Decision:
        return self._decide("passed", self.now.versions[number], who, reason)

    def roll_back(self, reason: str, who: str | None = None) -> Decision:
        if not (targets := self.now.rollback_targets()):
            state = (
                "has no champion"
                if self.now.champion is None
                else f"had no champion before version {self.now.champion}"
            )
            if set(self.now.history.champions) - {self.now.champion}:
                state = "no longer has the files of any earlier champion"
            raise InputError(f"There is nothing to roll back to: {self._name} {state}.")
        return self._decide("restored", self.now.versions[targets[0]], who or this_user(), checked_reason(reason))

    def register(self, folder: VersionFolder, run_id: str) -> Version:
        version = self._store.register(folder, run_id)
        self._read()
        return version

    def note_gate_result(self, version: Version, gate_result: GateResult) -> None:
        self._store.note_gate_result(version, gate_result)

    def note_report(self, number: int, run_id: str) -> None:
        self._store.note_report(self._store.version(number), run_id)

    def note_takeover(self, number: int, **changes: Any) -> None:
        self._store.note_takeover(self._store.version(number), **changes)
        if number == self.now.champion:
            self._mirror.champion(repair=True)  # whose pointer the endpoint reads it from

    def note_erasure(self, number: int, **changes: Any) -> None:
        self.now.versions[number] = self._store.note_erasure(self._store.version(number), **changes)

    def replace_rows(self, version: Version, replacements: dict[str, Path]) -> None:
        """Replace files that have the text of rows, here and in the registry.

        Each new digest is recorded before its file is sent, so the registry's copy is valid wherever this stops.
        """
        with scratch(self._mirror.path(version).parent) as copy:
            shutil.copytree(self._mirror.folder(version, repair=True).path, copy)
            for name, content in replacements.items():
                shutil.copyfile(content, copy / name)
                purged = [*version.erasure.purged, digest_files(copy)][-_REMEMBERED_DIGESTS:]
                version = self._store.note_erasure(version, purged=purged)
                self._store.replace_rows(version, copy / name)
        if self._mirror.fetch(version) != version.digests[-1]:
            raise TunegateError(
                f"MLflow still has the erased rows of version {version.number}. It must let them be overwritten."
            )

    def remove_files(self, version: Version) -> None:
        self._store.remove_files(version)

    def _writes_free_text(self, version: Version) -> bool:
        return not self._mirror.folder(version, repair=True).answers().has_confidence

    def _read(self) -> None:
        self.now = Snapshot.read(self._store)

    def _catch_up(self) -> None:
        while not self.now.is_consistent:
            if not self.now.journal.is_carried_out:
                self._carry_out(self.now.history.decisions[-1])
                continue
            is_late = any(move.version == self.now.champion for move in self.now.journal.moves)
            if is_late and self.now.history.champion in (*self.now.versions, None):
                logger.warning("A stalled process gave the alias to version %d, which is undone.", self.now.champion)
                self._align_alias()
            else:
                self._journal.append(self._outside_change())
            self._read()
        for move in self.now.journal.moves:
            if move.is_abandoned():
                self._journal.end_move(move)

    def _separate_rows(self) -> None:
        try:
            for version in self.now.versions.values():
                self._store.separate_rows(version)
        except Exception as error:  # this user may only be allowed to read, and the next command tries again
            logger.warning("Rows could not be moved out of the models that MLflow serves: %s", brief(error))

    def _outside_change(self) -> Decision:
        """The decision that stands for a change of the alias outside tunegate."""
        head, reason = self.now.history.champion, "the alias was changed, and this is when tunegate saw it"
        if self.now.champion is None:
            promotion = next(decision for decision in reversed(self.now.history.decisions) if decision.version == head)
            return self._decision("withdrawn", promotion.version, promotion.fingerprint, MLFLOW, reason)
        action: Action = "restored" if self.now.champion in self.now.history.champions else "promoted"
        return self._decision(
            action, self.now.champion, self._store.version(self.now.champion).fingerprint, MLFLOW, reason
        )

    def _decision(self, action: Action, number: int, fingerprint: str, who: str, reason: str, **more: Any) -> Decision:
        about = {"action": action, "version": number, "fingerprint": fingerprint, "previous": self.now.history.champion}
        return Decision.model_validate(
            about | more | {"sequence": self.now.history.next_sequence, "who": who, "reason": reason}
        )

    def _decide(self, action: Action, version: Version, who: str, reason: str, **more: Any) -> Decision:
        decision = self._decision(action, version.number, version.fingerprint, who, reason, **more)
        if decision.sets_champion:  # a version that cannot be loaded never gets the alias
            folder = self._mirror.folder(version, repair=True)
            self._store.require_files(version, folder)
            self._mirror.spec(folder)
            if version.knows_erased_rows:
                logger.warning("Version %d may repeat rows that have been erased since its training.", version.number)
        champion = self.now.versions.get(self.now.champion or 0)
        if action == "promoted" and champion and champion.takeover.is_approved and self._writes_free_text(version):
            self.note_takeover(version.number, is_approved=True)
        if who != GATE:  # a run has asked before it trained
            self._store.require_writable(with_challenger=False)
        if not self._journal.append(decision):
            raise ConflictError
        self._read()
        self._catch_up()
        self._mirror.champion(repair=True)
        return next(each for each in self.now.history.decisions if each.sequence == decision.sequence)

    def _carry_out(self, decision: Decision) -> None:
        store, sentence = self._store, escaped(decision.sentence())
        if version := self.now.versions.get(decision.version):
            if decision.sets_champion and decision.who != MLFLOW and self.now.champion == decision.previous:
                self._align_alias()
            if decision.action == "passed":
                store.set_alias(CHALLENGER, version)
            store.mark(version, decision.status, sentence)
        before = History(self.now.history.decisions[:-1]).statuses
        for number in self.now.versions.keys() - {decision.version}:
            if (status := self.now.history.statuses.get(number)) and status != before.get(number):
                headline = sentence if status == "rolled_back" else f"{status.capitalize()} while it waited. {sentence}"
                store.mark(self.now.versions[number], status, headline)
        if (challenger := self.now.versions.get(self.now.challenger or 0)) and decision.action != "passed":
            if self.now.history.statuses.get(challenger.number) != "passed":
                store.remove_alias(CHALLENGER)
            elif self.now.continues_rolled_back(challenger):
                store.remove_alias(CHALLENGER)
                store.mark(
                    challenger, "declined", f"Declined, since it continues a version that was rolled back. {sentence}"
                )
        with suppress(TunegateError):  # damaged files must not block the rollback that gets rid of them
            self._mirror.champion(repair=True)
        self._journal.note_carried_out(decision)
        self._read()

    def _align_alias(self) -> None:
        """Point the champion alias at the history's champion, and repeat until the history has not changed meanwhile.

        If this process stalls, its late write can undo another's decision until the loop corrects it. So each write is
        announced in the journal, or another command would mistake it for a person's rollback in MLflow.
        """
        moves, head = list[AliasMove](), self.now.history.champion
        while True:
            if head is None:
                self._store.remove_alias(CHAMPION)
            else:
                moves.append(self._journal.begin_move(head))
                self._store.set_alias(CHAMPION, self._store.version(head))
            written, head = head, History(self._journal.read().decisions).champion
            if written == head:
                break
        for move in moves:
            self._journal.end_move(move)


def checked_reason(reason: str) -> str:
    if not reason.strip() or len(reason) > _REASON_CHARACTERS:
        raise InputError(f"The reason takes a few words for the history, at most {_REASON_CHARACTERS} characters.")
    return reason.strip().encode(errors="backslashreplace").decode()
