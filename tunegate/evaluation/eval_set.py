"""The rows that models are scored on: only those that none of them has trained on."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from tunegate.config.data import Data
from tunegate.config.schema import Pipeline
from tunegate.data.ingest import Records
from tunegate.data.ledger import Ledger, RowKeys, seen_by
from tunegate.data.relabelling import Change, with_changed_answers
from tunegate.data.split import keys_of
from tunegate.records import Row, key, with_masks
from tunegate.store import tables
from tunegate.store.tables import Keys, Mask
from tunegate.wording import counted

logger = logging.getLogger(__name__)
FEWEST_ROWS_LEFT = 5


class EvalSet(BaseModel):
    """Rows to score, and what to measure of each model on them."""

    title: str
    rows: list[Row]
    slice_by: list[str] = []
    wanted: dict[str, list[str]]
    """The metrics of each model, besides its loss."""

    @classmethod
    def of(
        cls,
        title: str,
        records: Path,
        wanted: dict[str, list[str]],
        *,
        unseen_by: Iterable[Ledger] = (),
        sliced_from: Records | None = None,
    ) -> Self:
        """An eval set from a table that a split has made, such as a version's held-out rows."""
        table = tables.read(records)
        keys = RowKeys.of(table)
        rows = _rows(title, table, keys.clusters, seen_by(unseen_by, keys))
        slice_by = sliced_from.slice_by if sliced_from else []
        if sliced_from and slice_by:  # a version's own rows were stored before today's checks were written
            source = tables.read(sliced_from.table).select(["id", "labels"])
            is_wanted = np.isin(tables.keys(source, "id"), keys.ids)
            values = {row["id"]: row["labels"] for row in tables.rows(source, is_wanted)}
            rows = [row | {"labels": values[row["id"]]} for row in rows]
        # A record that has lost its last turns is another record to score.
        rows = [row | {"id": key(row["record"])} for row in rows]
        return cls(title=title, rows=rows, slice_by=slice_by, wanted=wanted)

    @classmethod
    def of_other_data(
        cls,
        title: str,
        records: Records,
        wanted: dict[str, list[str]],
        *,
        unseen_by: Iterable[Ledger],
        pipeline: Pipeline,
        training_data: Records | None,
    ) -> Self:
        """An eval set from the user's own file. It is empty if so much has been trained on that too little is left."""
        own = tables.read(records.table)
        is_alike = training_data and training_data.grouped_by_prompt == records.grouped_by_prompt
        keys = keys_beside(pipeline, own, records.attachments, training_data if is_alike else None)
        clusters, seen = keys.clusters[: len(own)], seen_by(unseen_by, keys)[: len(own)]
        rows = _rows(title, own, clusters, seen)
        is_too_little = len(rows) < min(FEWEST_ROWS_LEFT, seen.sum())
        return cls(title=title, rows=[] if is_too_little else rows, slice_by=records.slice_by, wanted=wanted)

    def with_answers(self, change: Change) -> "EvalSet":
        return self.model_copy(update={"rows": [with_changed_answers(row, change) for row in self.rows]})

    def masked(self, data: Data) -> "EvalSet":
        return self.model_copy(update={"rows": [with_masks(row, data.redact, data.system_prompt) for row in self.rows]})

    def less(self, unreadable: set[int]) -> "EvalSet":
        if unreadable:
            logger.warning(
                "Of the %s, %s cannot be read by every model, and will not be scored.",
                self.title,
                counted(len(unreadable), "row"),
            )
        return self.model_copy(update={"rows": [row for row in self.rows if row["id"] not in unreadable]})


def keys_beside(pipeline: Pipeline, own: pa.Table, attachments: list[Path], training_data: Records | None) -> RowKeys:
    """The keys of these rows and then of the training data, whose near-duplicates are so found among them."""
    beside, columns = [training_data] if training_data else [], ["id", "group", "record"]
    both = pa.concat_tables(each.select(columns) for each in (own, *(tables.read(each.table) for each in beside)))
    return keys_of(pipeline, both, [*attachments, *(path for each in beside for path in each.attachments)])


def _rows(title: str, table: pa.Table, clusters: Keys, seen: Mask) -> list[Row]:
    """The unseen rows. Near-duplicates are one observation to the statistics, so they are one group."""
    if seen.any():
        logger.info("%d of the %s, or rows like them, have been trained on, and are left out.", seen.sum(), title)
    return [
        row | {"group": group} for row, group in zip(tables.rows(table, ~seen), clusters[~seen].tolist(), strict=True)
    ]
