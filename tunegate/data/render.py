"""Renders records into examples. A record is rendered once for each tokenizer, template and length."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel

from tunegate.config.schema import Pipeline
from tunegate.data.accounting import DROPS, Account, RowError, place
from tunegate.data.examples import Example, Rendered, Rendering, Shown, longest_answer
from tunegate.data.ingest import Records
from tunegate.errors import InputError
from tunegate.records import Record
from tunegate.store import tables
from tunegate.store.cache import cache_key
from tunegate.store.home import Home
from tunegate.store.parallel import map_rows

RENDERED = tables.schema(
    id=pa.int64(),
    tokens=pa.list_(pa.list_(pa.int32())),
    trained=pa.list_(pa.list_(pa.bool_())),
    longest=pa.int32(),
    cut_at=pa.int32(),
    remarks=pa.list_(pa.string()),
    reason=pa.string(),
    detail=pa.string(),
)


class Renderer(Protocol):
    def render(self, records: list[Record]) -> list[Rendered | RowError]: ...

    def show(self, record: Record, examples: list[Example]) -> list[Shown]: ...


class Examples(BaseModel):
    records: Records
    parts: list[Path]
    """Tables that hold each of the records exactly once, and perhaps others."""
    account: Account
    remarks: dict[str, int]
    newly_rendered: int

    def table(self) -> pa.Table:
        return tables.read(*self.parts)

    def usable_records(self) -> tables.Mask:
        """The rows of the records' table that could be rendered."""
        ids = tables.keys(tables.read(self.records.table), "id")
        return np.isin(ids, tables.keys(self.table(), "id")[self.usable()])

    def usable(self) -> tables.Mask:
        """Which rows of `table()` belong to these records and can be trained on."""
        table = self.table()
        return _wanted(table, self.records) & ~_failed(table)

    def longest(self) -> int:
        """The tokens of the longest usable example."""
        return int(self.table()["longest"].to_numpy()[self.usable()].max(initial=0))

    def longest_answer(self) -> int:
        return longest_answer(self.table().select(["trained"]).filter(self.usable()))


def render(
    pipeline: Pipeline, records: Records, rendering: Rendering, make: Callable[[Rendering], Renderer]
) -> Examples:
    """Tokenize the records that are not in the cache yet, and account for those that cannot be rendered.

    A renderer is only made if there is a new record, which spares loading the tokenizer.
    """
    home = Home.of(pipeline)
    folder = home.renderings / cache_key(pipeline.method, rendering.digest())
    parts = _disjoint(tables.parts(folder))
    table = tables.read(records.table)
    missing = ~np.isin(tables.keys(table, "id"), tables.keys(tables.read(*parts), "id") if parts else [])
    if missing.any():
        batches = map_rows(
            partial(_rendered, make(rendering)), table.select(["id", "record", "source", "line"]), missing
        )
        parts.append(tables.store(folder, RENDERED, batches))

    rendered = tables.read(*parts)
    wanted = _wanted(rendered, records)
    drops = tables.store_rows(home.tables, DROPS, _drops(rendered, wanted, table))
    account = records.account.less(drops)
    account.settle(pipeline.data.max_dropped, home.dropped)
    remarks = Counter[str]()
    for batch in tables.select(rendered.select(["remarks"]), wanted):
        remarks.update(pc.list_flatten(batch["remarks"]).to_pylist())
    return Examples(records=records, parts=parts, account=account, remarks=remarks, newly_rendered=int(missing.sum()))


def _disjoint(parts: list[Path]) -> list[Path]:
    """The parts that share no record. Two processes may have rendered a record at once, and it must be trained once."""
    chosen, seen = [], np.empty(0, np.int64)
    for part in parts:
        ids = tables.keys(tables.read(part), "id")
        if not np.isin(ids, seen).any():
            chosen.append(part)
            seen = np.concatenate([seen, ids])
    return chosen


def _wanted(rendered: pa.Table, records: Records) -> tables.Mask:
    return np.isin(tables.keys(rendered, "id"), tables.keys(tables.read(records.table), "id"))


def _failed(rendered: pa.Table) -> tables.Mask:
    return np.asarray(rendered["reason"].is_valid().to_numpy(), bool)


def _rendered(renderer: Renderer, rows: list[dict[str, Any]]) -> pa.RecordBatch:
    def table_row(row: dict[str, Any], result: Rendered | RowError) -> dict[str, Any]:
        if isinstance(result, Rendered):
            return {
                "id": row["id"],
                "tokens": [example.tokens for example in result.examples],
                "trained": [example.trained for example in result.examples],
                "longest": result.longest,
                "cut_at": result.cut_at,
                "remarks": result.remarks,
            }
        if result.fatal:
            raise InputError(f"{place(row['source'], row['line'])}: {result.detail}")
        return {"id": row["id"], "longest": 0, "reason": result.reason, "detail": result.detail}

    results = renderer.render([json.loads(row["record"]) for row in rows])
    return pa.RecordBatch.from_pylist([table_row(*each) for each in zip(rows, results, strict=True)], schema=RENDERED)


def _drops(rendered: pa.Table, wanted: tables.Mask, records: pa.Table) -> Iterator[dict[str, Any]]:
    failed = wanted & _failed(rendered)
    why = {row["id"]: row for row in tables.rows(rendered.select(["id", "reason", "detail"]), failed)}
    for row in tables.rows(records.select(["id", "source", "line"]), np.isin(tables.keys(records, "id"), list(why))):
        yield row | why[row["id"]]
