"""Digests, and writes that a reader sees whole or not at all."""

import hashlib
import json
import math
import os
import shutil
import sqlite3
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ValidationError

from tunegate.errors import TunegateError, brief
from tunegate.wording import excerpt

DIGEST_LENGTH = 32
_CHUNK = 2**20
_FULL_BELOW_BYTES = 2**23  # a write that fails frees what it had written
_POSTED_BYTES, _CHECKED_BYTES = 8192, 2**28
_sound: set[Path] = set()


def digest_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:DIGEST_LENGTH]


def digest(value: Any) -> str:
    """The digest of anything that JSON can hold."""
    return digest_bytes(json.dumps(value, sort_keys=True).encode())


def digest_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:DIGEST_LENGTH]


def digest_files(folder: Path, patterns: Iterable[str] = ("**/*",)) -> str:
    """The digest of the names and contents of a folder's files."""
    files = {path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}
    return digest({path.relative_to(folder).as_posix(): digest_file(path) for path in files})


def flush(path: Path) -> None:
    """Call fsync on a file, or on a folder and everything in it."""
    for each in [*path.rglob("*"), path]:
        descriptor = os.open(each, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def remove(path: Path) -> None:
    """Remove a file, a link or a folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def compact_sqlite(database: str | Path) -> None:
    """Rewrite a database, so that deleted rows are gone from its free pages and its journal too."""
    with closing(sqlite3.connect(database, timeout=60)) as connection:
        connection.executescript("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)")


def require_sound_sqlite(database: Path, remedy: str) -> None:
    """Refuse a damaged database. Unless it is large, each process reads all of it once, and then only its schema."""
    if not database.exists():
        return
    reads_all = database not in _sound and database.stat().st_size < _CHECKED_BYTES
    check = "PRAGMA quick_check(1)" if reads_all else "SELECT 'ok' FROM sqlite_master"
    try:
        with closing(sqlite3.connect(database, timeout=60)) as connection:
            [problem] = connection.execute(check).fetchone() or ["ok"]
    except sqlite3.OperationalError:  # a lock or a full disk, which the caller will meet and report
        return
    except sqlite3.DatabaseError as error:
        problem = str(error)
    if problem != "ok":
        raise TunegateError(f"{database} is damaged: {excerpt(problem)}\n{remedy}")
    _sound.add(database)


def is_disk_full(folder: Path) -> bool:
    """On a full disk, SQLite may report an I/O error, and a server that uses it only an internal error."""
    try:
        return shutil.disk_usage(folder).free < _FULL_BELOW_BYTES
    except OSError:
        return False


def size_of(path: Path) -> int:
    """The bytes of a file, or of all the files in a folder."""
    return sum(each.lstat().st_size for each in (path, *path.rglob("*")) if each.is_file())


def make_once(target: Path, write: Callable[[Path], object]) -> None:
    """Have `write` make a file or a folder of the cache, unless it is there with the size that it was made with."""
    stamp = target.with_name(f"{target.name}.size")
    if not (target.exists() and stamp.exists() and stamp.read_bytes() == b"%d" % size_of(target)):
        with atomic(target) as partial, atomic(stamp) as size:
            write(partial)
            size.write_bytes(b"%d" % size_of(partial))
            if target.is_dir():
                remove(target)
    for path in (target, stamp):
        path.touch()  # which spares it from the clean-up


@contextmanager
def scratch(folder: Path) -> Iterator[Path]:
    """An unused path in `folder`. Whatever is left there afterwards is removed."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f".partial-{uuid.uuid4().hex}"
    try:
        yield path
    finally:
        remove(path)


@contextmanager
def atomic(target: Path) -> Iterator[Path]:
    """A path to write a file or a folder to. It becomes `target` only if the block succeeds."""
    with scratch(target.parent) as partial:
        yield partial
        flush(partial)
        partial.replace(target)


@contextmanager
def reserving(path: Path, size: int) -> Iterator[None]:
    """Keep `size` bytes of the disk from others until the block ends."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("wb") as file:
            for _ in range(math.ceil(size / _CHUNK)):
                file.write(os.urandom(_CHUNK))  # zeros would take no room on a file system that compresses
        yield
    finally:
        remove(path)


class Stored(BaseModel):
    """A JSON document that later releases must be able to read."""

    format: Literal[1] = 1
    remedy: ClassVar[str] = "Upgrade tunegate, or restore that from a backup."

    def write(self, path: Path) -> None:
        with atomic(path) as partial:
            partial.write_text(self.model_dump_json(indent=2) + "\n", encoding="utf-8")

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.parse(path.read_bytes(), str(path))

    @classmethod
    def parse(cls, text: str | bytes, place: str) -> Self:
        try:
            return cls.model_validate_json(text)
        except ValidationError as error:
            problem = f"{place} is damaged, or was written by a newer tunegate: {brief(error)}"
            raise TunegateError(f"{problem}\n{cls.remedy}") from error


class Posted(Stored):
    """A document in which a process says how it is doing. It has to get through when the disk is full, too."""

    remedy: ClassVar[str] = "Delete that file. Nothing is lost, and it is written again."

    def write(self, path: Path) -> None:
        """Write atomically, or in place if the disk is full. The file is padded, so that it needs no new space then."""
        content = self.model_dump_json(indent=2).encode().ljust(_POSTED_BYTES)
        try:
            with atomic(path) as partial:
                partial.write_bytes(content)
        except OSError:
            with path.open("r+b") as file:
                file.write(content)
                file.truncate()
