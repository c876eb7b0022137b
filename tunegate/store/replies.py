"""What a pipeline's teacher and judge have answered, in SQLite. A reply is on the disk when its call returns."""

import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from tunegate.store.files import atomic, remove, require_sound_sqlite

_SETUP = """
PRAGMA secure_delete=ON;
CREATE TABLE IF NOT EXISTS replies_1 (key TEXT PRIMARY KEY, server TEXT, at REAL, request TEXT, reply TEXT);
CREATE INDEX IF NOT EXISTS replies_1_at ON replies_1 (server, at);
"""  # the number is the format's


@dataclass(frozen=True)
class Replies:
    path: Path

    def find(self, keys: Iterable[str]) -> dict[str, str]:
        with self._open() as database:
            query = "SELECT key, reply FROM replies_1 WHERE key = ?"
            return dict(row for key in keys for row in database.execute(query, [key]))

    def add(self, key: str, server: str, request: str, reply: str) -> None:
        """The request is kept only so that a person's rows can be found and erased."""
        with self._open() as database:
            database.execute(
                "REPLACE INTO replies_1 VALUES (?, ?, ?, ?, ?)", [key, server, time.time(), request, reply]
            )

    def count(self, server: str, since: float) -> int:
        with self._open() as database:
            query = "SELECT count(*) FROM replies_1 WHERE server = ? AND at >= ?"
            return int(database.execute(query, [server, since]).fetchone()[0])

    @contextmanager
    def during_run(self) -> Iterator[None]:
        """For the block, `run_started` tells every process when it began."""
        with atomic(self._mark) as partial:
            partial.write_text(str(time.time()))
        try:
            yield
        finally:
            remove(self._mark)

    def run_started(self) -> float | None:
        return float(self._mark.read_text()) if self._mark.exists() else None

    @property
    def _mark(self) -> Path:
        return self.path.with_suffix(".started")

    def erase(self, is_erased: Callable[[str], bool]) -> None:
        if self.path.exists():
            with self._open() as database:
                rows = database.execute("SELECT key, request || ' ' || reply FROM replies_1")
                keys = [[key] for key, text in rows if is_erased(text)]
                database.executemany("DELETE FROM replies_1 WHERE key = ?", keys)

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        require_sound_sqlite(self.path, "Restore it from a backup, or delete it, and the server is asked again.")
        with closing(sqlite3.connect(self.path, timeout=60)) as database, database:
            database.executescript(_SETUP)
            yield database
