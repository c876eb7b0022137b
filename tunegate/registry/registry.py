"""The way into the registry: a snapshot to read, a writer to change it, and the mirror's verified folders."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from tunegate.config.schema import Pipeline
from tunegate.errors import InputError, brief
from tunegate.registry.connection import Pages
from tunegate.registry.history import History
from tunegate.registry.mirror import Mirror, is_base
from tunegate.registry.pointer import read_pointer
from tunegate.registry.snapshot import Snapshot
from tunegate.registry.store import CHAMPION
from tunegate.registry.version import Origin, Version, VersionFolder
from tunegate.registry.writer import Writer
from tunegate.store.home import Home

logger = logging.getLogger(__name__)


class Registry(Mirror):
    """One pipeline's versions. It lasts for one step or command."""

    @classmethod
    def of(cls, pipeline: Pipeline) -> Self:
        local = pipeline.root / Path(pipeline.model.id).expanduser() if pipeline.model.id else None
        base = str(local.resolve()) if local and local.is_dir() else None
        return cls(Home.of(pipeline), base, pipeline.endpoint.system_prompt)

    def snapshot(self) -> Snapshot:
        """The registry as it stands. If a crash or an edit in MLflow has left it inconsistent, that is mended first."""
        now = self.peek()
        if now.is_consistent and all(version.has_rows_apart for version in now.versions.values()):
            return now
        with self.writing() as writer:
            return writer.now

    def peek(self, earlier: Snapshot | None = None) -> Snapshot:
        """A snapshot, without repairing any inconsistency. Returns `earlier` if no alias or decision has changed."""
        return Snapshot.read(self._store, earlier)

    @contextmanager
    def writing(self) -> Iterator[Writer]:
        """While the block lasts, no other process on this machine changes the registry."""
        with self._lock:
            writer = Writer(self._store, self)
            writer.catch_up()
            yield writer

    def version(self, number: int) -> Version:
        return self._store.version(number)

    def serving(self, *, with_canary: bool) -> tuple[Version | None, int | None]:
        """The champion and the newest undecided version. It is quick enough to be asked every second."""
        undecided = History(self._store.journal.read().decisions).undecided if with_canary else []
        return self._store.champion(), max(undecided, default=None)

    def current_champion(self, *, repair: bool = False) -> Version | None:
        """The champion, mirrored. If the alias has been moved, that enters the history before anything is served."""
        pointer = read_pointer(self.home, ignore_damaged=repair)
        if (pointer and pointer.version) != self._store.aliases().get(CHAMPION):
            try:
                self.snapshot()
            except Exception as error:  # a server may be allowed to read the registry and nothing more
                logger.warning("The change of champion could not be recorded: %s", brief(error))
        return self.champion(repair=repair)

    def find(self, number: int | None) -> Version:
        """The version with this number, or else the champion."""
        version = self.current_champion() if number is None else self.version(number)
        if version is None:
            raise InputError(f"{self.home.name} has no champion yet. Train one with: tunegate run {self.home.name}")
        return version

    def resolve(self, number: int | None = None, expected_base: str | None = None) -> VersionFolder:
        """The verified folder of the version with this number, or else the champion's."""
        version = self.find(number)
        folder = self.folder(version)
        if expected_base is not None and not is_base(folder, expected_base):
            trained_on = f"was trained on {folder.report().base.id}, not {expected_base}"
            raise InputError(f"Version {version.number} of {self.home.name} {trained_on}.")
        return folder

    def is_rolled_back(self, origin: Origin) -> bool:
        return origin.version in Registry(Home(self.home.root, origin.pipeline)).snapshot().history.rolled_back

    def made_by(self, run_id: str) -> Version | None:
        return self._store.made_by(run_id)

    def started_from(self) -> set[int]:
        """The versions that other pipelines need as their origin."""
        return self._store.started_from()

    def size(self, version: Version) -> int:
        """The bytes of the version's files in MLflow."""
        return self._store.size(version)

    def pages(self) -> Pages:
        return self._store.pages()

    def require_writable(self, *, with_challenger: bool) -> None:
        self._store.require_writable(with_challenger=with_challenger)
