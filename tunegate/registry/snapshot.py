"""One pipeline's versions, aliases and history at one moment. It changes nothing."""

from dataclasses import dataclass, field
from functools import cached_property

from tunegate.gate.sequential import Looks
from tunegate.registry.history import Decision, History, Status
from tunegate.registry.journal import Contents
from tunegate.registry.store import CHALLENGER, CHAMPION, Store
from tunegate.registry.version import Version
from tunegate.wording import versions_listed


@dataclass(frozen=True)
class Snapshot:
    versions: dict[int, Version] = field(default_factory=dict)
    """By their numbers, oldest first."""
    aliases: dict[str, int] = field(default_factory=dict)
    journal: Contents = field(default_factory=lambda: Contents([], is_carried_out=True, moves=[]))

    @classmethod
    def read(cls, store: Store, earlier: "Snapshot | None" = None) -> "Snapshot":
        """Read the journal, the aliases and the versions.

        Listing versions is slow, so `earlier` is returned if no alias has moved and nothing was decided.
        """
        while True:  # the aliases count only if the journal has not grown while they were read
            journal, aliases = store.journal.read(), store.aliases()
            if store.journal.read() == journal:
                break
        if earlier and (earlier.journal, earlier.aliases) == (journal, aliases):
            return earlier
        return cls({version.number: version for version in store.versions()}, aliases, journal)

    @cached_property
    def history(self) -> History:
        return History(self.journal.decisions)

    @property
    def champion(self) -> int | None:
        return self.aliases.get(CHAMPION)

    @property
    def challenger(self) -> int | None:
        """The version that awaits approval."""
        return self.aliases.get(CHALLENGER)

    @property
    def undecided(self) -> list[int]:
        return [number for number in self.history.undecided if number in self.versions]

    @property
    def is_consistent(self) -> bool:
        """False if a crash has left a decision half carried out, or someone has moved the alias in MLflow."""
        return self.journal.is_carried_out and self.champion == self.history.champion

    def status(self, number: int) -> Status:
        status = self.history.statuses.get(number, "pending")
        has_lost_alias = status == "passed" and number != self.challenger and self.journal.is_carried_out
        return "declined" if has_lost_alias else status

    def rollback_targets(self) -> list[int]:
        """The versions that rollbacks would restore, newest first."""
        earlier = (self.versions.get(number) for number in self.history.champions[::-1] if number != self.champion)
        return [version.number for version in earlier if version and not version.is_removed]

    def standing(self) -> str:
        sentences = [f"Version {self.champion} is the champion." if self.champion else "There is no champion."]
        sentences += [f"A rollback would restore version {number}." for number in self.rollback_targets()[:1]]
        if self.undecided:
            sentences.append(f"Undecided: {versions_listed(self.undecided)}.")
        if self.challenger:
            sentences.append(f"Version {self.challenger} awaits approval.")
        return " ".join(sentences)

    def decision_of(self, run_id: str, number: int) -> Decision | None:
        """What this run decided about this version."""
        found = (decision for decision in self.history.decisions if decision.mlflow_run_id == run_id)
        return next((decision for decision in found if decision.version == number), None)

    def looks(self) -> dict[int, Looks]:
        results = {number: version.gate_result for number, version in self.versions.items()}
        return {number: result.looks for number, result in results.items() if result and result.looks}

    def continues_rolled_back(self, version: Version) -> bool:
        return version.continues and version.parent in self.history.rolled_back
