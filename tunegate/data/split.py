"""Splits the rendered records into the tables for training, early stopping and the gate."""

import json
import logging
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from tunegate.config.schema import Pipeline
from tunegate.config.training import EarlyStopping
from tunegate.data.accounting import MIN_ROWS
from tunegate.data.answers import label_of
from tunegate.data.ingest import Records
from tunegate.data.inventory import Inventory, prompt_keys
from tunegate.data.kinds import kind_of
from tunegate.data.ledger import Ledger, Passages, early_stopping_rows, hold_out, unseen_rows, whole_clusters
from tunegate.data.near_duplicates import is_template, near_duplicates
from tunegate.data.records import RECORDS, key, records_of, serialize
from tunegate.data.render import RENDERED, Examples
from tunegate.errors import InputError
from tunegate.store import tables
from tunegate.store.attachments import Attachments
from tunegate.store.home import Home
from tunegate.store.tables import Keys, Mask

logger = logging.getLogger(__name__)
_FEWEST_USED = 0.5
_TRAINED = tables.schema(id=pa.int64(), is_correction=pa.bool_())


class Splits(BaseModel):
    train: Path
    """The table of training examples."""
    validation: Path
    """The table of held-out records. They are not tokens, since each model that is scored renders them its own way."""
    attachments: Path | None
    """The pictures or token ids that the held-out records refer to."""
    watched: Path | None
    """Examples for early stopping and the search. The ledger has them as trained, so the gate never scores them."""
    watched_for: Literal["early_stopping", "search"] = "early_stopping"
    records: Records
    ledger: Path
    sides: str
    """A name for which rows are on which side. It is release 0.1.0's, so that its checkpoints are resumed."""
    inventory: Path
    trained: Path
    """The ids in `train`, and which of them are corrections. The ledger has more rows: all that are unfit to score."""
    train_rows: int
    watched_rows: int
    validation_rows: int
    set_aside_rows: int = 0
    """Rows that are neither trained on nor scored, since a near-duplicate is on the other side."""
    longest: int
    """The length of the longest training example."""

    def model_labelled(self) -> tuple[int, int]:
        """How many of the training rows have the teacher's answer, and how many of the held-out ones."""
        ids = self.records.model_labelled_ids()
        trained, held = (np.isin(tables.keys(tables.read(each), "id"), ids) for each in (self.trained, self.validation))
        return int(trained.sum()), int(held.sum())

    def counts(self) -> dict[str, int]:
        watched = {self.watched_for: self.watched_rows} if self.watched else {}
        set_aside = {"near_duplicates": self.set_aside_rows} if self.set_aside_rows else {}
        return {"train": self.train_rows, "validation": self.validation_rows} | watched | set_aside


@dataclass(frozen=True)
class UsableRows:
    """The records that could be rendered, with all by which a ledger knows them."""

    records: Records
    kept: Mask
    """Which rows of the records' table these are."""
    ids: Keys
    groups: Keys
    clusters: Keys
    passages: Passages | None

    @classmethod
    def of(cls, examples: Examples, pipeline: Pipeline) -> Self:
        table = tables.read(examples.records.table)
        ids, groups = tables.keys(table, "id"), tables.keys(table, "group")
        kept = examples.usable_records()
        clusters, messages = near_duplicates(table, kept, Home.of(pipeline).renderings)
        passages = _passages(examples.records, kept, pipeline) if messages is None else _one_passage_each(messages)
        return cls(examples.records, kept, ids[kept], groups[kept], clusters, passages)

    @cached_property
    def inventory(self) -> Inventory:
        return Inventory.of(self.records, self.kept)

    def recognised_by(self, ledger: Ledger) -> Ledger:
        """The ledger, with each edited document or prompt in the split that has held much of its text."""
        return self.passages.recognise(self.ids, self.groups, ledger) if self.passages else ledger

    def unseen_by(self, ledgers: Iterable[Ledger]) -> Mask:
        corrections = Ledger(self.records.correction_ids())
        ledgers = [corrections, *map(self.recognised_by, ledgers)]
        return self.eligible(ledgers) & unseen_rows(self.ids, self.groups, self.clusters, ledgers)

    def eligible(self, ledgers: list[Ledger]) -> Mask:
        """The rows that the gate may score: none of the teacher's, if people have answered enough.

        People often label rows that have been trained on. So the teacher's held-out rows stay until others can replace
        them.
        """
        by_people = ~np.isin(self.ids, self.records.model_labelled_ids())
        usable = by_people & ~np.isin(self.ids, self.records.correction_ids())
        unseen = unseen_rows(self.ids, self.groups, self.clusters, [Ledger(), *ledgers])
        was_held = np.any([np.isin(self.groups, ledger.held) for ledger in (Ledger(), *ledgers)], axis=0)
        to_replace = min(MIN_ROWS, (was_held & unseen & ~by_people).sum())
        are_enough = usable.sum() >= MIN_ROWS and (usable & unseen).sum() >= to_replace
        return by_people if are_enough or self.records.given is not None else np.ones_like(by_people)

    def labels(self) -> Keys | None:
        found = map(label_of, records_of(tables.read(self.records.table), self.kept))
        return np.fromiter(map(key, found), np.int64) if self.records.has_labels else None


def split(
    examples: Examples, past: Ledger, pipeline: Pipeline, origin: Ledger | None = None, latest: Ledger | None = None
) -> Splits:
    """The ledgers are the champion's, that of another pipeline's version to start from, and the latest version's."""
    records, rendered, rows = tables.read(examples.records.table), examples.table(), UsableRows.of(examples, pipeline)
    rendered_ids, ids = tables.keys(rendered, "id"), tables.keys(records, "id")
    past = past.with_trained(examples.records.correction_ids())
    if origin:
        past = past.with_trained(origin.trained)
        if not examples.records.grouped_by_prompt:  # the other pipeline knows rows by their prompts
            past = past.with_trained(ids[np.isin(prompt_keys(records), origin.trained)])
    held, trained, ledger = _assign_if_possible(rows, past, latest, pipeline)

    held_ids, other_ids = rows.ids[held], rows.ids[trained]
    if not examples.records.grouped_by_prompt:  # a check's own data may lack the column, and is grouped by prompt then
        ledger = ledger.with_trained(prompt_keys(records)[np.isin(ids, other_ids)])
    most, searches = pipeline.split.max_groups, bool(pipeline.train.candidates)
    stopping = pipeline.train.early_stopping or (EarlyStopping() if searches else None)
    most_watched = most and -(-most // 10)  # a tenth as many, since early stopping scores them many times
    watched = np.isin(
        rendered_ids,
        other_ids[early_stopping_rows(rows.clusters[trained], stopping.share, most_watched)] if stopping else [],
    )
    training = np.isin(rendered_ids, other_ids) & ~watched
    validation = store_for_scoring(examples, held_ids)
    folder, has_documents = validation.parent, bool(kind_of(pipeline).codes)
    stored = (rows.passages.enter(ledger, ~trained) if rows.passages else ledger).store(folder)
    return Splits(
        train=tables.store(folder, RENDERED, tables.select(rendered, training)),
        validation=validation,
        attachments=_attachments(validation, examples.records),
        watched=tables.store(folder, RENDERED, tables.select(rendered, watched)) if stopping else None,
        watched_for="search" if searches else "early_stopping",
        records=examples.records,
        ledger=stored,
        sides=stored.name if has_documents else ledger.store(folder).name,
        inventory=rows.inventory.store(folder),
        trained=_store_trained(folder, rendered_ids[training], examples.records),
        train_rows=int(training.sum()),
        watched_rows=int(watched.sum()),
        validation_rows=len(held_ids),
        set_aside_rows=int((~held & ~trained).sum()),
        longest=int(tables.keys(rendered, "longest")[training | watched].max()),
    )


def _store_trained(folder: Path, ids: Keys, records: Records) -> Path:
    columns = [ids, np.isin(ids, records.correction_ids())]
    return tables.store(folder, _TRAINED, [pa.record_batch(columns, schema=_TRAINED)])


def _assign_if_possible(
    rows: UsableRows, past: Ledger, latest: Ledger | None, pipeline: Pipeline
) -> tuple[Mask, Mask, Ledger]:
    """Where near-duplicates would leave little to train or to judge on, only groups are kept together."""
    if not np.array_equal(rows.clusters, rows.groups):
        with suppress(InputError):
            held, trained, ledger = _assign(rows, past, latest, pipeline)
            if (held | trained).mean() >= _FEWEST_USED:
                return held, trained, ledger
        logger.warning("Too many prompts are alike to keep near-duplicates on one side, so the scores may flatter.")
        rows = replace(rows, clusters=rows.groups, passages=None)
    return _assign(rows, past, latest, pipeline)


def _assign(rows: UsableRows, past: Ledger, latest: Ledger | None, pipeline: Pipeline) -> tuple[Mask, Mask, Ledger]:
    """The rows to hold out, the rows to train on, and the ledger that follows.

    A row whose near-duplicate is bound to the other side is in neither: by `data.validation_source`, or by a ledger.
    """
    past, latest = rows.recognised_by(past), latest and rows.recognised_by(latest)
    given = rows.records.given_held_out()
    given = None if given is None else given[rows.kept]
    used = np.ones(len(rows.ids), bool) if given is None else given | ~whole_clusters(rows.clusters, given)
    held, labels = np.zeros_like(used), rows.labels()
    held[used], ledger = hold_out(
        rows.ids[used],
        rows.groups[used],
        past,
        share=pipeline.split.validation,
        most=pipeline.split.max_groups,
        given=None if given is None else given[used],
        clusters=rows.clusters[used],
        labels=None if labels is None else labels[used],
        latest=latest,
        eligible=rows.eligible([past, latest] if latest else [past])[used],
    )
    seen = ledger.saw(rows.ids, rows.groups)
    scored = held & (seen | ~whole_clusters(rows.clusters, seen))
    trained = used & ~held & np.isin(rows.ids, ledger.trained)
    return scored, trained, ledger


def store_for_scoring(examples: Examples, ids: Keys) -> Path:
    """A table of these records less the turns that did not fit, so that every model is scored on the same ones."""
    records, rendered = tables.read(examples.records.table), examples.table().select(["id", "cut_at"])
    cuts = {row["id"]: row["cut_at"] for row in tables.rows(rendered, np.isin(tables.keys(rendered, "id"), ids))}

    def cut(row: dict[str, Any]) -> dict[str, Any]:
        if not (cut_at := cuts[row["id"]]):
            return row
        record = json.loads(row["record"])
        return row | {"record": serialize(record | {"messages": record["messages"][:cut_at]})}

    rows = tables.rows(records, np.isin(tables.keys(records, "id"), ids))
    return tables.store_rows(examples.records.table.parent, RECORDS, map(cut, rows))


def _passages(records: Records, kept: tables.Mask, pipeline: Pipeline) -> Passages | None:
    if not (codes := kind_of(pipeline).codes):
        return None
    attachments = Attachments(records.attachments)
    return Passages.of(tables.read(records.table), kept, lambda record: codes(record, attachments))


def _one_passage_each(messages: Keys) -> Passages:
    _, member_of, sizes = np.unique(messages, return_inverse=True, return_counts=True)
    owners = np.flatnonzero(~is_template(sizes, len(messages))[member_of])
    return Passages(messages[owners], owners, len(messages))


def _attachments(validation: Path, records: Records) -> Path | None:
    if not records.attachments:
        return None
    keys = [record["attachment"] for record in records_of(tables.read(validation)) if "attachment" in record]
    return Attachments(records.attachments).store(validation.parent, keys) if keys else None
