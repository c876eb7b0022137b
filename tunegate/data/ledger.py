"""A version's ledger: the hashes of its rows, which answer "has this version seen this row?".

A new export may renumber, regroup or reword its rows, so a row is known in four ways:

- its **id** is the hash of the whole record;
- its **group** is the hash of its prompt, or of its value in `split.group_by`;
- its **passages** are the hash of its message without greetings and reference numbers or, for a document, a sample of
  the hashes of its 32-character windows;
- its **cluster** joins the groups whose prompts are near-duplicates. Clusters are found anew among the rows at hand.

The ledger has the first three for all that a version and its predecessors were trained on or held out. It holds no
text. `seen_by` is the only test of whether a row is unfit to score a version on.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa

from tunegate.data.blocks import Codes, window_hashes
from tunegate.data.ingest import Records
from tunegate.data.near_duplicates import is_template, near_duplicates
from tunegate.records import key, opening, records_of
from tunegate.store import tables
from tunegate.store.tables import Keys, Mask

_ONE_IN = 512  # of a document's windows are kept
_KNOWN_SHARE = 1 / 3


def _no_keys() -> Keys:
    return np.empty(0, np.int64)


@dataclass(frozen=True)
class Passages:
    keys: Keys = field(default_factory=_no_keys)
    owners: Keys = field(default_factory=_no_keys)
    """For each key, the index of the row that has it."""

    @classmethod
    def of_messages(cls, messages: Keys) -> Self:
        """One passage for each row, unless so many rows have it that it is a template."""
        _, member_of, sizes = np.unique(messages, return_inverse=True, return_counts=True)
        owners = np.flatnonzero(~is_template(sizes, len(messages))[member_of])
        return cls(messages[owners], owners)

    @classmethod
    def of_documents(cls, documents: Iterable[Codes]) -> Self:
        keys, counts = bytearray(), []
        for codes in documents:
            hashes = window_hashes(codes) >> np.uint64(1)
            sample = np.unique(hashes[(hashes < 2**63 // _ONE_IN) | (hashes == hashes.min(initial=2**63))])
            keys += sample.tobytes()
            counts.append(len(sample))
        return cls(np.frombuffer(keys, np.int64), np.repeat(np.arange(len(counts)), counts))

    def mostly_among(self, known: Keys, rows: int) -> Mask:
        """The rows that have enough of their passages among these to be an edit of a known row."""
        found = np.bincount(self.owners, np.isin(self.keys, known), rows)
        enough: Mask = (found > 0) & (found >= _KNOWN_SHARE * np.bincount(self.owners, minlength=rows))
        return enough


@dataclass(frozen=True)
class RowKeys:
    """Some rows, with all their hashes."""

    ids: Keys
    groups: Keys
    clusters: Keys
    passages: Passages = Passages()
    is_known_by_passages: bool = True
    """False for conversations under `split.group_by`: there, the same message in a new group is a new row."""

    @classmethod
    def of(
        cls,
        table: pa.Table,
        rows: Mask | None = None,
        cache: Path | None = None,
        codes_of: Callable[[Any], Codes] | None = None,
    ) -> Self:
        """The keys of these rows of a table of records. `codes_of` is given for documents."""
        rows = np.ones(len(table), bool) if rows is None else rows
        ids, groups = tables.keys(table, "id")[rows], tables.keys(table, "group")[rows]
        if codes_of:
            return cls(ids, groups, groups, Passages.of_documents(map(codes_of, records_of(table, rows))))
        clusters, messages, are_grouped_by_prompt = near_duplicates(table, rows, cache)
        passages = Passages() if messages is None else Passages.of_messages(messages)
        return cls(ids, groups, clusters, passages, are_grouped_by_prompt)

    def whole_clusters(self, rows: Mask) -> Mask:
        """These rows, and all that share a cluster with one of them."""
        return np.isin(self.clusters, self.clusters[rows])

    def hashes(self, rows: Mask) -> "Hashes":
        return Hashes(self.ids[rows], self.groups[rows], self.passages.keys[rows[self.passages.owners]])


@dataclass(frozen=True)
class Hashes:
    """The rows on one side of the split."""

    ids: Keys = field(default_factory=_no_keys)
    groups: Keys = field(default_factory=_no_keys)
    passages: Keys = field(default_factory=_no_keys)

    def __or__(self, other: "Hashes") -> "Hashes":
        return Hashes(*(np.union1d(keys, getattr(other, name)) for name, keys in vars(self).items()))


@dataclass(frozen=True)
class Inventory:
    """The rows that one version was made from, on both sides, to compare with another version's."""

    ids: Keys = field(default_factory=_no_keys)
    groups: Keys = field(default_factory=_no_keys)
    prompts: Keys = field(default_factory=_no_keys)
    """The group that each row has without `split.group_by`. Empty if that is not set."""
    learnt: Keys = field(default_factory=_no_keys)
    """The ids of the training split. Early stopping's rows are not in it, although they count as trained on."""
    corrections: Keys = field(default_factory=_no_keys)
    """The ids of the corrections among those."""

    @classmethod
    def of(cls, records: Records, rows: Mask) -> Self:
        table = tables.read(records.table)
        prompts = _no_keys() if records.grouped_by_prompt else prompt_keys(table)[rows]
        return cls(tables.keys(table, "id")[rows], tables.keys(table, "group")[rows], prompts)

    def absent_from(self, other: "Inventory") -> Mask:
        return ~np.isin(self.ids, other.ids)

    def replacing(self, earlier: "Inventory") -> Mask:
        """The new rows whose prompt has lost a row: as a rule, an old prompt with another answer."""
        have_prompts = len(self.prompts) and len(earlier.prompts)
        ours, theirs = (self.prompts, earlier.prompts) if have_prompts else (self.groups, earlier.groups)
        return self.absent_from(earlier) & np.isin(ours, theirs[earlier.absent_from(self)])

    def added_since(self, earlier: "Inventory") -> Mask:
        return self.absent_from(earlier) & ~self.replacing(earlier)


@dataclass(frozen=True)
class Ledger:
    trained: Hashes = Hashes()
    held_out: Hashes = Hashes()
    """A group here stays held out, even if it was only chosen to top up a small set."""
    inventory: Inventory = Inventory()

    def sides(self, rows: RowKeys) -> tuple[Mask, Mask]:
        """The rows whose group has been trained on, and those whose group has been held out. A row may be both.

        A row that is known by neither its id nor its group is on the side that has had its passages.
        """
        is_known = np.isin(rows.ids, self.trained.ids) | np.isin(rows.groups, self.trained.groups)
        trained, held = np.isin(rows.groups, rows.groups[is_known]), np.isin(rows.groups, self.held_out.groups)
        if rows.is_known_by_passages:
            is_new = ~trained & ~held
            was_trained = is_new & rows.passages.mostly_among(self.trained.passages, len(rows.ids))
            was_held = is_new & ~was_trained & rows.passages.mostly_among(self.held_out.passages, len(rows.ids))
            trained |= np.isin(rows.groups, rows.groups[was_trained])
            held |= np.isin(rows.groups, rows.groups[was_held])
        return trained, held

    def with_trained(self, hashes: Hashes) -> "Ledger":
        return replace(self, trained=self.trained | hashes)

    def store(self, folder: Path) -> Path:
        """A table of one row, with a list of hashes in each column, as in `trained.ids`."""
        columns = {f"{part}.{name}": keys for part, own in vars(self).items() for name, keys in vars(own).items()}
        layout = tables.schema(**dict.fromkeys(columns, pa.large_list(pa.int64())))
        lists = [pa.LargeListArray.from_arrays([0, len(keys)], pa.array(keys, pa.int64())) for keys in columns.values()]
        return tables.store(folder, layout, [pa.record_batch(lists, schema=layout)])

    @classmethod
    def read(cls, path: Path) -> Self:
        table, parts = tables.read(path), defaultdict[str, dict[str, Keys]](dict)
        for column in table.column_names:
            part, _, name = column.partition(".")
            parts[part][name] = table[column][0].values.to_numpy()
        return cls(Hashes(**parts["trained"]), Hashes(**parts["held_out"]), Inventory(**parts["inventory"]))


def seen_by(ledgers: Iterable[Ledger], rows: RowKeys) -> Mask:
    """The rows that one of these versions has trained on: themselves, their group, a rewording or a near-duplicate."""
    trained = np.zeros(len(rows.ids), bool)
    for ledger in ledgers:
        trained |= ledger.sides(rows)[0]
    return rows.whole_clusters(trained)


def prompt_keys(records: pa.Table) -> Keys:
    """The group that each record would have without `split.group_by`."""
    return np.fromiter((key(opening(record)) for record in records_of(records)), np.int64)
