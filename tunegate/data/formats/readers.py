"""The reader for each kind of file. A compressed file is unpacked first."""

import gzip
import os
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path, PurePath

from tunegate.data.formats.columnar import read_arrow, read_parquet
from tunegate.data.formats.delimited import read_delimited
from tunegate.data.formats.json_rows import read_json
from tunegate.data.formats.prose import read_markdown, read_text
from tunegate.data.formats.sheet import File, Row, Sheet, cut_short, require_modest_count, require_modest_inflation
from tunegate.data.formats.workbook import read_workbook
from tunegate.errors import InputError, TransientError, brief
from tunegate.store.files import scratch

_VERSION = attrgetter("st_ino", "st_size", "st_mtime_ns")
_VALUES_A_BYTE = 30
Reader = Callable[[File], Iterator[Sheet]]


@dataclass(frozen=True)
class Readers:
    by_suffix: Mapping[str, Reader]
    folder: Callable[[File], Sheet | None] = lambda folder: None
    """The reader for a local folder whose files are rows."""

    @property
    def reads_class_folders(self) -> bool:
        """A method that reads each text file as a document has no use for labels."""
        return self.by_suffix.get(".txt") is read_text

    def of(self, name: str) -> Reader | None:
        return self.by_suffix.get(PurePath(name.lower().removesuffix(".gz")).suffix)

    def adding(self, more: Mapping[str, Reader]) -> "Readers":
        return replace(self, by_suffix={**self.by_suffix, **more})


ROWS = Readers(
    {
        ".jsonl": read_json,
        ".ndjson": read_json,
        ".json": read_json,
        ".csv": read_delimited,
        ".tsv": read_delimited,
        ".xlsx": read_workbook,
        ".xlsm": read_workbook,
        ".parquet": read_parquet,
        ".arrow": read_arrow,
        ".txt": read_text,
        ".md": read_markdown,
        ".markdown": read_markdown,
    }
)


def read_file(file: File, readers: Readers, temporary: Path) -> Iterator[Sheet]:
    """The file's sheets. The rows of each end in an error if the file has been written to meanwhile."""
    reader = readers.of(file.name)
    if reader is None:
        raise InputError(f"{file.name}: unknown kind of file. Save it as one of {', '.join(readers.by_suffix)}.")
    try:
        before = file.path.stat()
        with file.path.open("rb") as stream:
            is_packed = stream.read(2) == b"\x1f\x8b"
    except (PermissionError, FileNotFoundError) as error:
        raise InputError(f"{file.name}: cannot be read: {error.strerror}.") from error

    def watched(rows: Iterator[Row]) -> Iterator[Row]:
        with _unchanged(file, before):
            for count, row in enumerate(rows, 1):
                require_modest_count(file.name, before.st_size, count, "rows", for_each_byte=1)
                yield row

    with _unchanged(file, before), scratch(temporary) as unpacked:
        if is_packed:
            _unpack(file, unpacked)
        for sheet in reader(replace(file, path=unpacked) if is_packed else file):
            yield replace(sheet, rows=watched(sheet.rows))


@contextmanager
def _unchanged(file: File, before: os.stat_result) -> Iterator[None]:
    """Raise a transient error if the file is modified during the block, since the read may have been partial.

    This compares the inode, size and modification time. A digest would miss an export that rewrites the same bytes.
    """

    def require_unchanged() -> None:
        if not file.path.exists() or _VERSION(file.path.stat()) != _VERSION(before):
            raise TransientError(
                f"{file.name} has changed while it was being read.\n"
                "Try again once it is complete. An export should write to another name, and then rename the file."
            )

    try:
        yield
    except InputError:
        require_unchanged()
        raise
    require_unchanged()


def _unpack(file: File, target: Path) -> None:
    try:
        with gzip.open(file.path) as source, target.open("wb") as sink:
            packed = file.path.stat().st_size
            values = 0
            while block := source.read(2**20):
                sink.write(block)
                values += sum(map(block.count, b"\n\r,[{"))
                require_modest_inflation(file.name, packed, sink.tell())
                require_modest_count(file.name, packed, values, "lines and values", for_each_byte=_VALUES_A_BYTE)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise cut_short(file.name, brief(error).lower()) from error
