"""A paper is rows to be scored. Once they are, it is read back as an exam."""

import json
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from tunegate.data.ingest import Records
from tunegate.data.records import key
from tunegate.data.sides import Ledger
from tunegate.gate.scores import Exam, Readings
from tunegate.store import tables
from tunegate.wording import counted

logger = logging.getLogger(__name__)
READINGS = tables.schema(metric=pa.string(), model=pa.string(), id=pa.int64(), total=pa.float64(), weight=pa.float64())
Row = dict[str, Any]


class Paper(BaseModel):
    title: str
    rows: list[Row]
    labels: list[str] = []
    wanted: dict[str, list[str]]
    """The metrics of each model, besides its loss."""

    @classmethod
    def of(
        cls,
        title: str,
        records: Path,
        wanted: dict[str, list[str]],
        *,
        unseen_by: Iterable[Ledger],
        labels_from: Records | None = None,
    ) -> Self:
        """The rows that none of the models has trained on."""
        table = tables.read(records)
        ids, groups = tables.keys(table, "id"), tables.keys(table, "group")
        seen = np.any([ledger.saw(ids, groups) for ledger in unseen_by], axis=0)
        if seen.any():
            logger.warning("%d of the %s have been trained on.", seen.sum(), title)
        rows, columns = list(tables.rows(table, ~seen)), labels_from.labels if labels_from else []
        if labels_from and columns:  # a version's own rows were stored before today's checks were written
            source = tables.read(labels_from.table).select(["id", "labels"])
            labels = {row["id"]: row["labels"] for row in tables.rows(source, np.isin(tables.keys(source, "id"), ids))}
            rows = [row | {"labels": labels[row["id"]]} for row in rows]
        # A record that has lost its last turns is another record to score.
        return cls(title=title, rows=[row | {"id": key(row["record"])} for row in rows], labels=columns, wanted=wanted)

    def less(self, unreadable: set[int]) -> "Paper":
        if unreadable:
            logger.warning(
                "Of the %s, %s cannot be read by every model, and will not be scored.",
                self.title,
                counted(len(unreadable), "row"),
            )
        return self.model_copy(update={"rows": [row for row in self.rows if row["id"] not in unreadable]})


class Marked(BaseModel):
    """A paper that has been scored, on disk."""

    title: str
    rows: Path
    labels: list[str]
    columns: list[tuple[str, str]]
    """Each metric and model that was to be measured."""
    readings: Path

    def exam(self) -> Exam:
        rows = list(tables.rows(tables.read(self.rows)))
        found = {
            (each["metric"], each["model"], each["id"]): (each["total"], each["weight"])
            for each in tables.rows(tables.read(self.readings))
        }

        def readings(metric: str, model: str) -> Readings:
            pairs = [found.get((metric, model, row["id"]), (np.nan, np.nan)) for row in rows]
            return Readings(*np.array(pairs, float).reshape(-1, 2).T)

        labels = {name: np.array([row["labels"][at] for row in rows], object) for at, name in enumerate(self.labels)}
        groups = np.array([row["group"] for row in rows], np.int64)
        return Exam(self.title, groups, {column: readings(*column) for column in self.columns}, labels)


def record_of(row: Row) -> Any:
    return json.loads(row["record"])
