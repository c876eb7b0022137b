"""The layout of the state folder, and the locks in it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from filelock import BaseFileLock, FileLock, Timeout

from tunegate.config.schema import Pipeline
from tunegate.errors import AlreadyRunningError, InputError


@dataclass(frozen=True)
class Home:
    """The state folder, as one pipeline sees it."""

    root: Path
    name: str

    @classmethod
    def of(cls, pipeline: Pipeline) -> Self:
        ignore = pipeline.home / ".gitignore"
        if not pipeline.home.is_dir():
            try:
                pipeline.home.mkdir(parents=True, exist_ok=True)
                ignore.write_text("*\n")
            except OSError as error:
                raise InputError(
                    f"Cannot create the state folder {pipeline.home}: {error.strerror}.\n"
                    "Set TUNEGATE_HOME to a folder that you can write to."
                ) from error
        return cls(pipeline.home, pipeline.name)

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
    def work(self) -> Path:
        return self.root / "work" / self.name

    @property
    def models(self) -> Path:
        return self.root / "models" / self.name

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

    def lock(self, purpose: str) -> BaseFileLock:
        """A lock that its thread may take again, and that the system releases when its owner dies."""
        return FileLock(self.root / "locks" / f"{purpose}.lock", is_singleton=True)

    @contextmanager
    def sole_run(self) -> Iterator[None]:
        try:
            held = self.lock(f"run-{self.name}").acquire(blocking=False)
        except Timeout:
            raise AlreadyRunningError(
                f"{self.name} is already running. Follow it with: tunegate status {self.name}"
            ) from None
        with held:
            yield
