"""Arrow files, written in a stream, named by their content and read through a memory map."""

import mmap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tunegate.errors import TunegateError
from tunegate.store.files import digest_file, flush, remove, scratch

T = TypeVar("T")
Keys = NDArray[np.int64]
Mask = NDArray[np.bool_]
Values = NDArray[np.float64]
Texts = NDArray[np.object_]

_FORMAT = {b"tunegate.format": b"1"}
_BATCH_ROWS, _RESIDENT_BATCHES = 1024, 64
_PAGED_FROM_BYTES = 16 << 20
_mappings: WeakValueDictionary[int, mmap.mmap] = WeakValueDictionary()


def schema(**columns: pa.DataType) -> pa.Schema:
    return pa.schema(columns.items(), metadata=_FORMAT)


def chunks(items: Iterable[T], size: int = _BATCH_ROWS) -> Iterator[list[T]]:
    iterator = iter(items)
    while chunk := list(islice(iterator, size)):
        yield chunk


def batches(layout: pa.Schema, rows: Iterable[dict[str, Any]], size: int = _BATCH_ROWS) -> Iterator[pa.RecordBatch]:
    return (pa.RecordBatch.from_pylist(chunk, schema=layout) for chunk in chunks(rows, size))


def write(path: Path, layout: pa.Schema, content: Iterable[pa.RecordBatch]) -> None:
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_stream(file, layout) as writer:
        for batch in content:
            if batch.num_rows:
                writer.write_batch(batch)


def store(folder: Path, layout: pa.Schema, content: Iterable[pa.RecordBatch]) -> Path:
    """Write a table into `folder`, under the digest of its bytes."""
    with scratch(folder) as partial:
        write(partial, layout, content)
        return _named(partial)


@contextmanager
def storing(folder: Path, layout: pa.Schema) -> Iterator[pa.RecordBatchStreamWriter]:
    """A writer for batches that come one by one. The table is stored as by `store`, unless it stays empty."""
    with scratch(folder) as partial:
        with pa.OSFile(str(partial), "wb") as file, pa.ipc.new_stream(file, layout) as writer:
            yield writer
            has_rows = writer.stats.num_record_batches
        if has_rows:
            _named(partial)


def _named(partial: Path) -> Path:
    flush(partial)
    return partial.replace(partial.with_name(f"{digest_file(partial)}.arrow"))


def store_rows(folder: Path, layout: pa.Schema, rows: Iterable[dict[str, Any]]) -> Path:
    return store(folder, layout, batches(layout, rows))


def parts(folder: Path) -> list[Path]:
    """The tables in a folder of the cache. A damaged one is removed, so that its rows are made again.

    Asking marks the folder as used, which spares it from the clean-up.
    """
    folder.mkdir(parents=True, exist_ok=True)
    folder.touch()
    for path in folder.glob("*.arrow"):
        if not _has_its_digest(path, path.stat().st_size, path.stat().st_mtime_ns):
            remove(path)
    return sorted(folder.glob("*.arrow"))


@lru_cache(maxsize=4096)
def _has_its_digest(path: Path, size: int, modified: int) -> bool:
    """Whether the file's content matches the digest in its name.

    A stream that is cut between two batches reads without an error. The size and the time only key the cache.
    """
    return digest_file(path) == path.stem


def read(*paths: Path) -> pa.Table:
    found = list(map(_mapped, paths))
    for path, table in zip(paths, found, strict=True):
        if table.schema.metadata != _FORMAT:
            raise TunegateError(f"{path} was written by a newer tunegate. Upgrade tunegate to read it.")
    return pa.concat_tables(found)


def _mapped(path: Path) -> pa.Table:
    """Read a table through a memory map.

    Only a large table gets a mapping that can be paged out, since each such mapping holds a file descriptor.
    """
    if path.stat().st_size < _PAGED_FROM_BYTES:
        return pa.ipc.open_stream(pa.memory_map(str(path))).read_all()
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    _mappings[id(mapping)] = mapping
    reader = pa.ipc.open_stream(pa.py_buffer(mapping))
    return pa.Table.from_batches(_paged_out(reader), reader.schema)


def _paged_out(items: Iterable[T]) -> Iterator[T]:
    """The items, while the pages of mapped tables go back to the system, so that a scan takes little memory."""
    for number, item in enumerate(items, 1):
        yield item
        if not number % _RESIDENT_BATCHES:
            for mapping in filter(None, (reference() for reference in _mappings.valuerefs())):
                mapping.madvise(mmap.MADV_DONTNEED)


def keys(table: pa.Table, column: str) -> Keys:
    chunks = (chunk.to_numpy(zero_copy_only=False).astype(np.int64) for chunk in _paged_out(table[column].chunks))
    return np.concatenate([np.empty(0, np.int64), *chunks])


def select(table: pa.Table, keep: Mask) -> Iterator[pa.RecordBatch]:
    """The rows where `keep` holds, one batch in memory at a time."""
    start = 0
    for batch in _paged_out(table.to_batches()):
        wanted = keep[start : start + batch.num_rows]
        start += batch.num_rows
        if wanted.any():
            yield batch.filter(pa.array(wanted))


def rows(table: pa.Table, keep: Mask | None = None) -> Iterator[dict[str, Any]]:
    for batch in _paged_out(table.to_batches()) if keep is None else select(table, keep):
        yield from batch.to_pylist()
