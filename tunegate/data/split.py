"""Splits the rendered records into the tables for training, early stopping and the gate."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from tunegate.answers import AnyAnswers
from tunegate.answers.spelling import json_object
from tunegate.config.data import Split
from tunegate.config.schema import Pipeline
from tunegate.config.training import EarlyStopping
from tunegate.data.accounting import MIN_ROWS
from tunegate.data.hold_out import Sides, early_stopping_rows, hold_out
from tunegate.data.ingest import Records
from tunegate.data.kinds import kind_of
from tunegate.data.ledger import Hashes, Inventory, Ledger, Passages, RowKeys, seen_by
from tunegate.data.render import RENDERED, Examples
from tunegate.records import RECORDS, answer_of, key, records_of, serialize, words
from tunegate.store import tables
from tunegate.store.attachments import Attachments
from tunegate.store.files import digest_bytes
from tunegate.store.home import Home
from tunegate.store.tables import Keys, Mask

_WORDS_IN_A_VALUE = 3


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
    """The digest of which rows are trained on and watched, whatever their order in the files."""
    train_rows: int
    watched_rows: int
    validation_rows: int
    set_aside_rows: int = 0
    """Rows that are neither trained on nor scored, since a near-duplicate is on the other side."""
    longest: int
    """The length of the longest training example."""

    def inventory(self) -> Inventory:
        return Ledger.read(self.ledger).inventory

    def learnt_answers(self) -> AnyAnswers:
        """What a version that is trained on this split knows of its answers, such as their labels."""
        table, inventory = tables.read(self.records.table), self.inventory()
        usable, trained = (np.isin(tables.keys(table, "id"), ids) for ids in (inventory.ids, inventory.learnt))
        return self.records.answers.learnt(records_of(table, usable), records_of(table, trained))

    def model_labelled(self) -> tuple[int, int]:
        """How many of the training rows have the teacher's answer, and how many of the held-out ones."""
        ids, held_out = self.records.model_labelled_ids(), tables.keys(tables.read(self.validation), "id")
        return int(np.isin(self.inventory().learnt, ids).sum()), int(np.isin(held_out, ids).sum())

    def counts(self) -> dict[str, int]:
        watched = {self.watched_for: self.watched_rows} if self.watched else {}
        set_aside = {"near_duplicates": self.set_aside_rows} if self.set_aside_rows else {}
        return {"train": self.train_rows, "validation": self.validation_rows} | watched | set_aside


def keys_of(pipeline: Pipeline, table: pa.Table, attachments: list[Path], rows: Mask | None = None) -> RowKeys:
    """The hashes of a pipeline's records."""
    codes, stored = kind_of(pipeline).codes, Attachments(attachments)
    codes_of = (lambda record: codes(record, stored)) if codes else None
    return RowKeys.of(table, rows, Home.of(pipeline).renderings, codes_of)


@dataclass(frozen=True)
class UsableRows:
    """The records that could be rendered, with their hashes."""

    records: Records
    kept: Mask
    """Which rows of the records' table these are."""
    keys: RowKeys

    @classmethod
    def of(cls, examples: Examples, pipeline: Pipeline) -> Self:
        records, kept = examples.records, examples.usable_records()
        return cls(records, kept, keys_of(pipeline, tables.read(records.table), records.attachments, kept))

    @cached_property
    def inventory(self) -> Inventory:
        return Inventory.of(self.records, self.kept)

    def unseen_by(self, ledgers: Iterable[Ledger]) -> Mask:
        """The rows that are fair evidence about these versions."""
        ledgers = [Ledger(Hashes(ids=self.records.correction_ids())), *ledgers]
        return self.eligible(ledgers) & ~seen_by(ledgers, self.keys)

    def eligible(self, ledgers: list[Ledger]) -> Mask:
        """The rows that the gate may score: none of the teacher's, if people have answered enough.

        People often label rows that have been trained on. So the teacher's held-out rows stay until others can replace
        them.
        """
        by_people = ~np.isin(self.keys.ids, self.records.model_labelled_ids())
        if by_people.all() or self.records.given is not None:
            return by_people
        usable = by_people & ~np.isin(self.keys.ids, self.records.correction_ids())
        unseen = ~seen_by(ledgers, self.keys)
        was_held = np.any([ledger.sides(self.keys)[1] for ledger in (Ledger(), *ledgers)], axis=0)
        to_replace = min(MIN_ROWS, (was_held & unseen & ~by_people).sum())
        are_enough = usable.sum() >= MIN_ROWS and (usable & unseen).sum() >= to_replace
        return by_people if are_enough else np.ones_like(by_people)

    def strata(self) -> Keys | None:
        """The hash of each row's class. None if the answers have no classes."""
        if not self.records.answers.has_classes:
            return None
        found = map(self.records.answers.stratum, records_of(tables.read(self.records.table), self.kept))
        return np.fromiter(map(key, found), np.int64)

    def sides(self, past: Ledger, latest: Ledger | None, origin: Ledger | None, settings: Split) -> Sides:
        """Corrections are always trained on, and what the origin has trained on is never held out."""
        prompts, given = self.inventory.prompts, self.records.given_held_out()
        past = past.with_trained(Hashes(ids=self.records.correction_ids()))
        if origin:
            past = past.with_trained(origin.trained)
            if len(prompts):  # the other pipeline knows rows by their prompts
                past = past.with_trained(Hashes(ids=self.keys.ids[np.isin(prompts, origin.trained.groups)]))
        given = None if given is None else given[self.kept]
        held, trained, ledger = hold_out(
            self.keys if given is None else self._with_forms_apart(given),
            past,
            settings,
            given=given,
            strata=self.strata(),
            latest=latest,
            eligible=self.eligible([past, latest] if latest else [past]),
        )
        if len(prompts):  # a check's own data may lack the column, and is then grouped by prompt
            ledger = ledger.with_trained(Hashes(groups=prompts[trained]))
        return Sides(held, trained, ledger)

    def _with_forms_apart(self, given: Mask) -> RowKeys:
        """The keys, with filled-in forms not merged if `data.validation_source` would otherwise take most of the data.

        Such prompts differ only in a value that is to be extracted. Each has its own short answer, so none gives
        another's away.
        """
        keys = self.keys
        if 2 * (~keys.whole_clusters(given)).sum() >= (~given).sum():
            return keys
        answers = [answer_of(record) for record in records_of(tables.read(self.records.table), self.kept)]
        is_value = np.array(
            [len(words(each)) <= _WORDS_IN_A_VALUE or json_object(each) is not None for each in answers]
        )
        pairs = np.stack([keys.clusters, np.fromiter(map(key, answers), np.int64)], axis=1)
        _, member_of, sizes = np.unique(pairs, axis=0, return_inverse=True, return_counts=True)
        is_form = ~keys.whole_clusters(~is_value | (sizes[member_of] > 1))
        kept = ~is_form[keys.passages.owners]
        passages = Passages(keys.passages.keys[kept], keys.passages.owners[kept])
        return replace(keys, clusters=np.where(is_form, keys.groups, keys.clusters), passages=passages)


def split(
    examples: Examples, past: Ledger, pipeline: Pipeline, origin: Ledger | None = None, latest: Ledger | None = None
) -> Splits:
    """The ledgers are the champion's, that of another pipeline's version to start from, and the latest version's."""
    rows, rendered = UsableRows.of(examples, pipeline), examples.table()
    held, trained, ledger = rows.sides(past, latest, origin, pipeline.split)
    trained_ids, rendered_ids = rows.keys.ids[trained], tables.keys(rendered, "id")

    searches = bool(pipeline.train.candidates)
    stopping = pipeline.train.early_stopping or (EarlyStopping() if searches else None)
    watched = np.zeros(len(rendered), bool)
    if stopping:
        most = pipeline.split.max_groups
        most_watched = most and math.ceil(most / 10)  # since early stopping scores them many times
        is_watched = early_stopping_rows(rows.keys.clusters[trained], stopping.share, most_watched)
        watched = np.isin(rendered_ids, trained_ids[is_watched])
    training = np.isin(rendered_ids, trained_ids) & ~watched

    learnt = np.sort(rendered_ids[training])
    inventory = replace(
        rows.inventory, learnt=learnt, corrections=np.intersect1d(learnt, rows.records.correction_ids())
    )
    validation = store_for_scoring(examples, rows.keys.ids[held])
    folder = validation.parent
    return Splits(
        train=tables.store(folder, RENDERED, tables.select(rendered, training)),
        validation=validation,
        attachments=_attachments(validation, examples.records),
        watched=tables.store(folder, RENDERED, tables.select(rendered, watched)) if stopping else None,
        watched_for="search" if searches else "early_stopping",
        records=examples.records,
        ledger=replace(ledger, inventory=inventory).store(folder),
        sides=digest_bytes(learnt.tobytes() + b"watched" + np.sort(rendered_ids[watched]).tobytes()),
        train_rows=int(training.sum()),
        watched_rows=int(watched.sum()),
        validation_rows=int(held.sum()),
        set_aside_rows=int((~held & ~trained).sum()),
        longest=int(tables.keys(rendered, "longest")[training | watched].max()),
    )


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


def _attachments(validation: Path, records: Records) -> Path | None:
    if not records.attachments:
        return None
    keys = [record["attachment"] for record in records_of(tables.read(validation)) if "attachment" in record]
    return Attachments(records.attachments).store(validation.parent, keys) if keys else None
