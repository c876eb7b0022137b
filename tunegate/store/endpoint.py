"""What a running endpoint serves of a pipeline, in a file that `status` can read."""

from typing import Self

from tunegate.store.files import Stored
from tunegate.store.home import Home
from tunegate.store.process import Process


class EndpointStatus(Stored):
    url: str
    process: Process
    version: int | None
    canary: int | None
    problems: list[str]

    @classmethod
    def of(cls, home: Home) -> Self | None:
        found = cls.read(home.endpoint) if home.endpoint.exists() else None
        return None if found is None or found.process.has_ended() else found

    @classmethod
    def has_died(cls, home: Home) -> bool:
        """An endpoint that is stopped removes the file, and one that is killed leaves it."""
        return cls.of(home) is None and home.endpoint.exists()

    def standing(self) -> str:
        serving = f"serves version {self.version}" if self.version else "serves no version"
        return serving + f", and version {self.canary} as a canary" * bool(self.canary)
