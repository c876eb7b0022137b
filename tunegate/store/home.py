"""The layout of the state folder, and the locks in it."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from filelock import BaseFileLock, FileLock, Timeout

from tunegate.config.schema import Pipeline
from tunegate.errors import AlreadyRunningError, InputError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Home:
    """The state folder, as one pipeline sees it."""

    root: Path
    name: str

    @classmethod
    def of(cls, pipeline: Pipeline) -> Self:
        return cls.at(pipeline.home, pipeline.name)

    @classmethod
    def at(cls, root: Path, name: str = "") -> Self:
        if not root.is_dir():
            try:
                root.mkdir(parents=True, exist_ok=True)
                (root / ".gitignore").write_text("*\n")
            except OSError as error:
                raise InputError(
                    f"Cannot create the state folder {root}: {error.strerror}.\n"
                    "Set TUNEGATE_HOME to a folder that you can write to."
                ) from error
        return cls(root, name)

    @property
    def cache(self) -> Path:
        """Anything in it can be made again."""
        return self.root / "cache" / self.name

    @property
    def tables(self) -> Path:
        return self.cache / "tables"

    @property
    def results(self) -> Path:
        return self.cache / "results"

    @property
    def renderings(self) -> Path:
        return self.cache / "renderings"

    @property
    def attachments(self) -> Path:
        return self.renderings / "attachments"

    @property
    def tensorboard(self) -> Path:
        return self.root / "tensorboard" / self.name

    @property
    def work(self) -> Path:
        return self.root / "work" / self.name

    @property
    def models(self) -> Path:
        return self.root / "models" / self.name

    @property
    def exports(self) -> Path:
        return self.root / "exports" / self.name

    @property
    def progress(self) -> Path:
        return self.root / "progress" / f"{self.name}.json"

    @property
    def log(self) -> Path:
        return self.root / "logs" / f"{self.name}.log"

    @property
    def report(self) -> Path:
        """A copy of the last report."""
        return self.root / "reports" / f"{self.name}.html"

    @property
    def dropped(self) -> Path:
        return self.root / "logs" / f"{self.name}.dropped.jsonl"

    @property
    def mlflow(self) -> Path:
        return self.root / "mlflow"

    @property
    def prefect(self) -> Path:
        return self.root / "prefect"

    def service_log(self, service: str) -> Path:
        return self.root / "logs" / "services" / f"{service}.log"

    def lock(self, purpose: str) -> BaseFileLock:
        """A lock that its thread may take again, and that the system releases when its owner dies."""
        return FileLock(self.root / "locks" / f"{purpose}.lock", is_singleton=True)

    def is_locked(self, purpose: str) -> bool:
        try:
            with self.lock(purpose).acquire(blocking=False):
                return False
        except Timeout:
            return True

    @contextmanager
    def in_turn(self, purpose: str, waiting: str) -> Iterator[None]:
        """Hold a lock, and say so if that means waiting for it."""
        try:
            held = self.lock(purpose).acquire(blocking=False)
        except Timeout:
            logger.warning("%s", waiting)
            held = self.lock(purpose).acquire(poll_interval=0.5)
        with held:
            yield

    @contextmanager
    def alone(self, purpose: str, refusal: str) -> Iterator[None]:
        try:
            held = self.lock(purpose).acquire(blocking=False)
        except Timeout:
            raise AlreadyRunningError(refusal) from None
        with held:
            yield

    def sole_run(self, *, wait: bool = False) -> AbstractContextManager[None]:
        purpose, running = f"run-{self.name}", f"{self.name} is already running."
        if wait:
            return self.in_turn(purpose, f"{running} This run waits for that one.")
        return self.alone(purpose, f"{running} Follow it with: tunegate status {self.name}")
