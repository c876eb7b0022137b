"""Parquet and Arrow files."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tunegate.data.formats.sheet import (
    MAX_RECORD_CHARACTERS,
    File,
    Row,
    Sheet,
    insist_on_modest_inflation,
    too_large,
)
from tunegate.data.shapes.values import as_structure
from tunegate.errors import InputError, brief

_BATCH_ROWS = 256


def read_parquet(file: File) -> Iterator[Sheet]:
    def batches() -> Iterator[pa.RecordBatch]:
        with pq.ParquetFile(file.path) as parquet:
            groups = (parquet.metadata.row_group(at) for at in range(parquet.num_row_groups))
            insist_on_modest_inflation(file.name, file.path.stat().st_size, sum(g.total_byte_size for g in groups))
            yield from parquet.iter_batches(_BATCH_ROWS)

    yield Sheet(file.name, _rows(file, batches()))


def read_arrow(file: File) -> Iterator[Sheet]:
    def batches() -> Iterator[pa.RecordBatch]:
        with pa.memory_map(str(file.path)) as source:
            is_stream = source.read(6) != b"ARROW1"
            source.seek(0)
            if is_stream:
                yield from pa.ipc.open_stream(source)
            else:
                reader = pa.ipc.open_file(source)
                yield from map(reader.get_batch, range(reader.num_record_batches))

    yield Sheet(file.name, _rows(file, batches()))


def _rows(file: File, batches: Iterable[pa.RecordBatch]) -> Iterator[Row]:
    number = unpacked = 0
    try:
        for batch in batches:
            unpacked += batch.nbytes
            insist_on_modest_inflation(file.name, file.path.stat().st_size, unpacked)
            features = _features(batch.schema)
            for start in range(0, len(batch), _BATCH_ROWS):
                for row in batch.slice(start, _BATCH_ROWS).to_pylist(maps_as_pydicts="strict"):
                    number += 1
                    if _characters(row) > MAX_RECORD_CHARACTERS:
                        raise too_large(file.name, number)
                    yield number, {name: _restore(value, features.get(name)) for name, value in row.items()}
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{file.name}: damaged or cut short: {brief(error)}\nExport it again.") from error


def _features(schema: pa.Schema) -> dict[str, Any]:
    """How the `datasets` library describes the columns, if it wrote the file."""
    described = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    features: dict[str, Any] = described.get("info", {}).get("features", {})
    return features


def _restore(value: Any, feature: Any) -> Any:
    """Undo what a columnar file does to a value: class names become numbers, and objects gain each other's keys."""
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
