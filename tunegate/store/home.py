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
class _Location:
    template: str

    def __get__(self, home: "Home", owner: type) -> Path:
        return home.root / self.template.format(name=home.name)


@dataclass(frozen=True)
class Home:
    """The state folder, as one pipeline sees it."""

    root: Path
    name: str

    cache = _Location("cache/{name}")
    """The folder of all that can be made again."""
    tables = _Location("cache/{name}/tables")
    results = _Location("cache/{name}/results")
    renderings = _Location("cache/{name}/renderings")
    attachments = _Location("cache/{name}/renderings/attachments")
    tensorboard = _Location("tensorboard/{name}")
    work = _Location("work/{name}")
    models = _Location("models/{name}")
    exports = _Location("exports/{name}")
    replies = _Location("replies/{name}.db")
    """What the teacher and the judge have answered. It has been paid for, so it is no part of the cache."""
    progress = _Location("progress/{name}.json")
    log = _Location("logs/{name}.log")
    dropped = _Location("logs/{name}.dropped.jsonl")
    refused = _Location("logs/{name}.refused.jsonl")
    """The new rows that last looked broken."""
    report = _Location("reports/{name}.html")
    """A copy of the last report."""
    predictions = _Location("cache/{name}/predictions")
    erased = _Location("cache/{name}/erased")
    """The digest of the list in `data.exclude` that the stored copies were last purged of."""
    endpoint = _Location("endpoint/{name}.json")
    recent_scope = _Location("endpoint/{name}.scope.json")
    log_settings = _Location("endpoint/{name}.log.json")
    corrected = _Location("endpoint/{name}.corrected")
    """When its corrections last changed."""
    suspects = _Location("cache/{name}/suspects.json")
    breach = _Location("endpoint/{name}.breach")
    """The proof whose breach people were last told of."""
    traffic = _Location("endpoint/traffic.db")
    gguf_bases = _Location("endpoint/gguf")
    mlflow = _Location("mlflow")
    prefect = _Location("prefect")
    prefect_database = _Location("prefect/prefect.db")
    overview = _Location("overview.html")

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

    def version(self, number: int) -> Path:
        return self.models / "versions" / str(number)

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
            logger.info("%s", waiting)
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
