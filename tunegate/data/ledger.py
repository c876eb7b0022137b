"""Decides which rows are held out, and remembers that from one version to the next."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa

from tunegate.data.blocks import Codes, window_hashes
from tunegate.errors import InputError
from tunegate.store import tables
from tunegate.store.tables import Keys, Mask

MIN_HELD_OUT_GROUPS = 2
_LEDGER = tables.schema(key=pa.int64(), trained=pa.bool_())
_ONE_IN = 512
_KNOWN_SHARE = 1 / 3


def _no_keys() -> Keys:
    return np.empty(0, np.int64)


@dataclass(frozen=True)
class Ledger:
    """The groups that a version, and the champions before it, trained on or held out."""

    trained: Keys = field(default_factory=_no_keys)
    """Groups, and also the ids of their rows, which still tell after `split.group_by` has changed."""
    held: Keys = field(default_factory=_no_keys)
    """Groups that stay held out, even if they were only chosen to top up a small set."""

    def saw(self, ids: Keys, groups: Keys) -> Mask:
        """The rows whose group has been trained on."""
        return np.isin(groups, groups[np.isin(ids, self.trained) | np.isin(groups, self.trained)])

    def with_trained(self, keys: Keys) -> "Ledger":
        return Ledger(np.union1d(self.trained, keys), self.held)

    def store(self, folder: Path) -> Path:
        keys = np.concatenate([self.trained, self.held])
        batch = pa.record_batch([keys, np.arange(len(keys)) < len(self.trained)], schema=_LEDGER)
        return tables.store(folder, _LEDGER, [batch])

    @classmethod
    def read(cls, path: Path) -> Self:
        table = tables.read(path)
        keys, trained = tables.keys(table, "key"), table["trained"].to_numpy()
        return cls(keys[trained], keys[~trained])


def hold_out(
    ids: Keys,
    groups: Keys,
    past: Ledger,
    *,
    share: float,
    most: int | None = None,
    given: Mask | None = None,
    clusters: Keys | None = None,
    labels: Keys | None = None,
    latest: Ledger | None = None,
    eligible: Mask | None = None,
) -> tuple[Mask, Ledger]:
    """Which rows are held out, and the ledger that follows.

    `given` marks rows that the user holds out. `clusters` are the groups with near-duplicates merged, and `labels` the
    hashes of the rows' labels. `latest` is the ledger of a version that is newer than the champion: a group that the
    champion does not know stays where that version had it. If only some rows are `eligible`, those make up the
    whole share, and other rows in their clusters are on neither side.
    """
    clusters, latest = groups if clusters is None else clusters, latest or Ledger()
    seen, eligible = past.saw(ids, groups), np.ones(len(ids), bool) if eligible is None else eligible
    if given is not None:
        held = given
    else:
        held = eligible & ~seen & np.isin(groups, np.union1d(past.held, latest.held))
        trained = seen | (~held & latest.saw(ids, groups))
        free = eligible & ~held & ~whole_clusters(clusters, trained)
        held |= free & whole_clusters(clusters, held)
        if labels is None:
            scarcity = len(np.unique(clusters)) / len(np.unique(clusters[eligible]))
            chosen = np.unique(clusters[eligible & (clusters < share * scarcity * 2**63)])[:most]
        else:
            chosen = _by_label(clusters, labels, held, free, min(share, (most or np.inf) / len(np.unique(clusters))))
        held |= free & np.isin(clusters, chosen)
        unseen = eligible & ~whole_clusters(clusters, seen)
        shortfall = max(0, MIN_HELD_OUT_GROUPS - len(np.unique(clusters[held & unseen])))
        held |= eligible & np.isin(clusters, np.unique(clusters[~held & unseen])[:shortfall])
    trained = ~held & (eligible | ~whole_clusters(clusters, held))
    if not trained.any():
        raise InputError(
            f"Nothing is left to train on: the rows form {len(np.unique(groups))} group(s), and all are held out.\n"
            "Rows that open with the same prompt share a group. Name a finer one in split.group_by, or add rows."
        )
    if len(np.unique(clusters[held & ~whole_clusters(clusters, seen)])) < MIN_HELD_OUT_GROUPS:
        raise InputError(
            f"Fewer than {MIN_HELD_OUT_GROUPS} groups of rows can be held out that the champion has not trained on.\n"
            f"Add new rows to data.{'source' if given is None else 'validation_source'}."
        )
    return held, Ledger(
        np.union1d(past.trained, np.append(groups[trained], ids[trained])), np.union1d(past.held, groups[held])
    )


def whole_clusters(clusters: Keys, rows: Mask) -> Mask:
    """These rows, and all that share a cluster with one of them."""
    return np.isin(clusters, clusters[rows])


def unseen_rows(ids: Keys, groups: Keys, clusters: Keys, ledgers: Iterable[Ledger]) -> Mask:
    """The rows that are fair evidence about these versions: none has trained on them, or on a near-duplicate."""
    return ~whole_clusters(clusters, np.any([ledger.saw(ids, groups) for ledger in ledgers], axis=0))


def _by_label(clusters: Keys, labels: Keys, held: Mask, free: Mask, share: float) -> Keys:
    """The free clusters with the lowest hashes that bring each label up to its share of held-out clusters.

    Labels that are too rare to have a share of their own are pooled.
    """
    order = np.lexsort((labels, clusters))
    first = order[np.unique(clusters[order], return_index=True)[1]]
    _, strata, sizes = np.unique(labels[first], return_inverse=True, return_counts=True)
    strata = np.where(sizes[strata] * share < 0.5, -1, strata)
    is_held = whole_clusters(clusters, held)[first]
    chosen = []
    for stratum in np.unique(strata):
        members = strata == stratum
        missing = int(members.sum() * share + 0.5) - int(is_held[members].sum())
        chosen.append(clusters[first][members & free[first] & ~is_held][: max(0, missing)])
    return np.concatenate(chosen)


def early_stopping_rows(groups: Keys, share: float, most: int | None) -> Mask:
    """The training rows that early stopping watches: the groups with the highest hashes."""
    distinct = np.unique(groups)
    if len(distinct) <= MIN_HELD_OUT_GROUPS or distinct[0] >= (1 - share) * 2**63:
        raise InputError("train.early_stopping would leave nothing to train on. Lower its share, or add rows.")
    count = min(int((distinct >= (1 - share) * 2**63).sum()), most or len(distinct))
    return np.isin(groups, distinct[-max(count, MIN_HELD_OUT_GROUPS) :])


@dataclass(frozen=True)
class Passages:
    """A sample of the hashes of each document's passages, by which a document is recognised after an edit."""

    keys: Keys
    owners: Keys
    """For each key, the row that has it."""
    rows: int

    @classmethod
    def of(cls, records: pa.Table, kept: Mask, codes_of: Callable[[Any], Codes]) -> Self:
        keys, counts = bytearray(), []
        for row in tables.rows(records.select(["record"]), kept):
            hashes = window_hashes(codes_of(json.loads(row["record"]))) >> np.uint64(1)
            sample = np.unique(hashes[(hashes < 2**63 // _ONE_IN) | (hashes == hashes.min(initial=2**63))])
            keys += sample.tobytes()
            counts.append(len(sample))
        return cls(np.frombuffer(keys, np.int64), np.repeat(np.arange(len(counts)), counts), len(counts))

    def recognise(self, ids: Keys, groups: Keys, past: Ledger) -> Ledger:
        """The ledger, with each new record in the split that has held much of its text."""
        is_new = ~np.isin(groups, past.held) & ~past.saw(ids, groups)
        trained = is_new & self._much_among(past.trained)
        held = is_new & ~trained & self._much_among(past.held)
        return Ledger(np.union1d(past.trained, ids[trained]), np.union1d(past.held, groups[held]))

    def enter(self, ledger: Ledger, held: Mask) -> Ledger:
        is_held = held[self.owners]
        return Ledger(np.union1d(ledger.trained, self.keys[~is_held]), np.union1d(ledger.held, self.keys[is_held]))

    def _much_among(self, known: Keys) -> Mask:
        found = np.bincount(self.owners, np.isin(self.keys, known), self.rows)
        much: Mask = (found > 0) & (found >= _KNOWN_SHARE * np.bincount(self.owners, minlength=self.rows))
        return much
