"""Parquet and Arrow files."""

import json
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tunegate.data.formats.sheet import (
    MAX_RECORD_CHARACTERS,
    File,
    Row,
    Sheet,
    require_modest_inflation,
    too_large,
)
from tunegate.data.shapes.values import as_structure
from tunegate.errors import InputError, brief

_BATCH_ROWS, _BATCH_BYTES = 256, 2**26
_VALUE_BYTES = 32  # about what the smallest value takes in Python
_SCANNED_BYTES = 2**28
_COMPRESSED_FRAMES = (0xFD2FB528, 0x184D2204)  # how zstd and LZ4 begin


def read_parquet(file: File, array: str | None = None) -> Iterator[Sheet]:
    def batches() -> Iterator[pa.RecordBatch]:
        with pq.ParquetFile(file.path) as parquet:
            groups = [parquet.metadata.row_group(at) for at in range(parquet.num_row_groups)]
            chunks = [group.column(at) for group in groups for at in range(group.num_columns)]
            unpacked = sum(chunk.total_uncompressed_size for chunk in chunks)
            require_modest_inflation(file.name, file.path.stat().st_size, unpacked)
            _require_modest_decoding(file, _VALUE_BYTES * sum(chunk.num_values for chunk in chunks))
            for at, group in enumerate(groups):
                decoded = sum(_repeated_bytes(file, parquet, at))
                _require_modest_decoding(file, decoded)
                size = _BATCH_ROWS if _is_even(group, decoded) else 1
                yield from parquet.iter_batches(size, row_groups=[at])

    yield Sheet(file.name, _rows(file, batches(), array))


def _require_modest_decoding(file: File, decoded: int) -> None:
    """Guard against decompression bombs. Decoded values get 4 times the limit, as padding and system prompts repeat."""
    require_modest_inflation(file.name, file.path.stat().st_size, decoded // 4)


def _repeated_bytes(file: File, parquet: pq.ParquetFile, group: int) -> Iterator[int]:
    """The decoded size of each dictionary-encoded or fixed-length column. The metadata counts repeated values once.

    A very large column's size is extrapolated from its first batch, since reading it holds its dictionary in memory.
    """
    columns = parquet.metadata.row_group(group)
    for at, chunk in enumerate(map(columns.column, range(columns.num_columns))):
        if chunk.physical_type == "FIXED_LEN_BYTE_ARRAY":
            yield chunk.num_values * parquet.schema.column(at).length
        elif chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page:
            path = chunk.path_in_schema
            is_large = chunk.total_uncompressed_size > _SCANNED_BYTES
            with pq.ParquetFile(file.path, metadata=parquet.metadata, read_dictionary=[path]) as encoded:
                size = _BATCH_ROWS if is_large else max(1, columns.num_rows)
                for batch in islice(encoded.iter_batches(size, row_groups=[group], columns=[path]), 1):
                    yield _decoded_bytes(batch.to_struct_array()) * columns.num_rows // max(1, len(batch))


def _is_even(group: pq.RowGroupMetaData, decoded: int) -> bool:
    """Whether a batch of the usual size is sure to fit. A delta encoding may repeat all of a column in each row."""
    chunks = map(group.column, range(group.num_columns))
    deltas = sum(chunk.total_uncompressed_size for chunk in chunks if "DELTA_BYTE_ARRAY" in chunk.encodings)
    return (decoded // max(1, group.num_rows) + deltas) * min(_BATCH_ROWS, group.num_rows) <= 4 * _BATCH_BYTES


def read_arrow(file: File, array: str | None = None) -> Iterator[Sheet]:
    def batches() -> Iterator[pa.RecordBatch]:
        require_modest_inflation(file.name, file.path.stat().st_size, _compressed_bytes(file))
        with pa.memory_map(str(file.path)) as source:
            is_stream = source.read(6) != b"ARROW1"
            source.seek(0)
            if is_stream:
                yield from pa.ipc.open_stream(source)
            else:
                reader = pa.ipc.open_file(source)
                yield from map(reader.get_batch, range(reader.num_record_batches))

    yield Sheet(file.name, _rows(file, batches(), array))


def _compressed_bytes(file: File) -> int:
    """What an Arrow file's compressed buffers unpack to. pyarrow tells that only by unpacking them.

    Such a buffer starts at a multiple of 8, with that size and then a frame of zstd or LZ4.
    """
    total = 0
    with file.path.open("rb") as stream:
        while len(words := np.fromfile(stream, "<i8", 2**20)):
            sizes = words[:-1][np.isin(words[1:] & 0xFFFFFFFF, _COMPRESSED_FRAMES)]
            total += int(sizes[(sizes > 0) & (sizes < 2**40)].sum())
    return total


def _decoded_bytes(values: pa.Array) -> int:
    """The size of the values once each is written out, where a dictionary, a run or a view shares them."""
    kind = values.type
    own = _VALUE_BYTES * len(values)
    if isinstance(values, pa.ExtensionArray):
        return _decoded_bytes(values.storage)
    if isinstance(values, pa.DictionaryArray) and not pa.types.is_nested(kind.value_type):
        is_text = kind.value_type in (pa.string(), pa.binary(), pa.large_string(), pa.large_binary())
        lengths = pc.binary_length(values.dictionary).take(values.indices) if is_text else pa.array([0])
        return own + (pc.sum(lengths).as_py() or 0)
    if isinstance(values, pa.DictionaryArray | pa.RunEndEncodedArray):
        shared = values.dictionary if isinstance(values, pa.DictionaryArray) else values.values
        return len(values) * _decoded_bytes(shared) // max(1, len(shared))
    if isinstance(values, pa.StructArray):
        return own + sum(map(_decoded_bytes, values.flatten()))
    if isinstance(values, pa.MapArray):
        start, end = (values.offsets[at].as_py() for at in (0, -1))
        return own + _decoded_bytes(values.values[start:end])
    if pa.types.is_nested(kind) and not pa.types.is_union(kind):
        return own + _decoded_bytes(values.flatten())
    if isinstance(values, pa.StringViewArray | pa.BinaryViewArray):  # each view starts with its length
        views = np.frombuffer(values.buffers()[1], "<i4")[4 * values.offset :: 4][: len(values)]
        return own + int(views.sum(dtype=np.int64))
    return own + int(values.nbytes)


def _rows(file: File, batches: Iterable[pa.RecordBatch], array: str | None) -> Iterator[Row]:
    """The table's rows. The column `array` stays in numpy, as it has too many numbers to convert."""
    number = unpacked = 0
    try:
        for batch in batches:
            features = _features(batch.schema)
            for part in (batch.slice(start, _BATCH_ROWS) for start in range(0, len(batch), _BATCH_ROWS)):
                unpacked += (size := _decoded_bytes(part.to_struct_array()))
                _require_modest_decoding(file, unpacked)
                for piece in [part] if size <= _BATCH_BYTES else (part.slice(at, 1) for at in range(len(part))):
                    if size > _BATCH_BYTES and _decoded_bytes(piece.to_struct_array()) > _BATCH_BYTES:
                        raise too_large(file.name, number + 1)
                    for row in _as_dictionaries(piece, array):
                        number += 1
                        if _characters(row) > MAX_RECORD_CHARACTERS:
                            raise too_large(file.name, number)
                        yield number, {name: _restore(value, features.get(name)) for name, value in row.items()}
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{file.name}: damaged or cut short: {brief(error)}\nExport it again.") from error


def _as_dictionaries(batch: pa.RecordBatch, array: str | None) -> Iterator[dict[str, Any]]:
    arrays = {name: batch[name] for name in batch.schema.names if name == array}
    for at, row in enumerate(batch.drop_columns([*arrays]).to_pylist(maps_as_pydicts="strict")):
        yield row | {name: _as_array(column.slice(at, 1)) for name, column in arrays.items()}


def _as_array(cell: pa.Array) -> np.ndarray | None:
    """The cell as an array, or None for nested lists that are ragged or have gaps."""
    shape = []
    if isinstance(cell, pa.FixedShapeTensorArray) and not cell.null_count:
        return np.asarray(cell.to_numpy_ndarray()[0])
    cell = cell.storage if isinstance(cell, pa.ExtensionArray) else cell
    while isinstance(cell, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        if cell.null_count or len(lengths := cell.value_lengths().unique()) != 1:
            return None
        shape.append(lengths[0].as_py())
        cell = cell.flatten()
    return None if cell.null_count else cell.to_numpy(zero_copy_only=False).reshape(shape)


def _features(schema: pa.Schema) -> dict[str, Any]:
    """How the `datasets` library describes the columns, if it wrote the file."""
    described = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    features: dict[str, Any] = described.get("info", {}).get("features", {})
    return features


def _restore(value: Any, feature: Any) -> Any:
    """Undo the columnar encoding: turn class ids back into names, parse JSON cells, and drop null struct fields."""
    feature = feature[0] if isinstance(feature, list) else feature
    feature = feature if isinstance(feature, dict) else {}
    if feature.get("_type") == "ClassLabel" and isinstance(value, int):
        return feature["names"][value] if 0 <= value < len(feature["names"]) else None
    if feature.get("_type") == "Json" and isinstance(value, str):
        return as_structure(value, "a JSON cell")
    if isinstance(value, dict):
        return {key: _restore(item, feature.get(key)) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_restore(item, feature.get("feature", feature)) for item in value]
    return value


def _characters(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 0
