"""Chooses the rows to hold out, so that no version is ever judged on a row that it has trained on.

The unit is the cluster, so near-duplicates stay on one side. A cluster that an earlier version has placed stays where
it is, whatever the share is now. Of the others, those with the lowest hashes are held out, within each stratum if the
answers have classes. So neither the order of the rows nor the arrival of new ones moves a row across, and the share
is only met approximately.
"""

from typing import NamedTuple

import numpy as np

from tunegate.config.data import Split
from tunegate.data.ledger import Hashes, Ledger, RowKeys, seen_by
from tunegate.errors import InputError
from tunegate.store.tables import Keys, Mask
from tunegate.wording import counted

MIN_HELD_OUT_CLUSTERS = 2


class Sides(NamedTuple):
    """A row may be on neither side, if a near-duplicate of it is bound to the other."""

    held_out: Mask
    trained: Mask
    ledger: Ledger


def hold_out(
    rows: RowKeys,
    past: Ledger,
    settings: Split,
    *,
    given: Mask | None = None,
    strata: Keys | None = None,
    latest: Ledger | None = None,
    eligible: Mask | None = None,
) -> Sides:
    """`past` is the champion's ledger, and `given` marks the rows of `data.validation_source`.

    `latest` is the ledger of a version that is newer than the champion: a group that the champion does not know stays
    where that version had it. If only some rows are `eligible`, those make up the whole share.
    """
    eligible = np.ones(len(rows.ids), bool) if eligible is None else eligible
    was_trained, _ = past.sides(rows)
    held = _chosen(rows, past, latest or Ledger(), settings, strata, eligible) if given is None else given
    shares_a_cluster = rows.whole_clusters(held)
    trained = ~shares_a_cluster
    if given is None:  # earlier versions may have had a cluster on both sides
        trained |= ~held & eligible
    _require_rows_to_train_on(rows, trained, given)
    if len(np.unique(rows.clusters[held & ~rows.whole_clusters(was_trained)])) < MIN_HELD_OUT_CLUSTERS:
        raise InputError(
            f"Fewer than {MIN_HELD_OUT_CLUSTERS} groups of rows can be held out that the champion has not trained on.\n"
            f"Add new rows to data.{'source' if given is None else 'validation_source'}."
        )
    recognised = Hashes(ids=rows.ids[was_trained])
    ledger = Ledger(past.trained | rows.hashes(trained) | recognised, past.held_out | rows.hashes(held))
    # A given row that has been trained on stays in the table, where scoring leaves it out and says so.
    is_scored = held & (ledger.sides(rows)[0] | ~seen_by([ledger], rows))
    return Sides(is_scored, trained, ledger)


def _chosen(rows: RowKeys, past: Ledger, latest: Ledger, settings: Split, strata: Keys | None, eligible: Mask) -> Mask:
    clusters = rows.clusters
    (was_trained, was_held), (latest_trained, latest_held) = past.sides(rows), latest.sides(rows)
    held = eligible & ~was_trained & (was_held | latest_held)
    is_free = eligible & ~held & ~rows.whole_clusters(was_trained | (latest_trained & ~held))
    held |= is_free & rows.whole_clusters(held)

    share, count = settings.validation, len(np.unique(clusters))
    if strata is None:
        threshold = share * count / len(np.unique(clusters[eligible])) * 2**63
        chosen = np.unique(clusters[eligible & (clusters < threshold)])[: settings.max_groups]
    else:
        chosen = _stratified(rows, strata, held, is_free, min(share, (settings.max_groups or np.inf) / count))
    held |= is_free & np.isin(clusters, chosen)

    unseen = eligible & ~rows.whole_clusters(was_trained)
    shortfall = max(0, MIN_HELD_OUT_CLUSTERS - len(np.unique(clusters[held & unseen])))
    return held | (eligible & np.isin(clusters, np.unique(clusters[~held & unseen])[:shortfall]))


def _require_rows_to_train_on(rows: RowKeys, trained: Mask, given: Mask | None) -> None:
    if given is not None and 2 * trained.sum() < (~given).sum():
        raise InputError(
            f"{(~given & ~trained).sum():,} of the {(~given).sum():,} rows in data.source are near-duplicates of rows "
            "in data.validation_source, so a score on those would be inflated.\n"
            "Give other rows as data.validation_source, or leave that out."
        )
    if not trained.any():
        raise InputError(
            f"Nothing is left to train on: the rows form {counted(len(np.unique(rows.clusters)), 'group')}, and all "
            "are held out.\n"
            "Rows that open with nearly the same prompt share a group. Name a finer one in split.group_by, or add rows."
        )


def _stratified(rows: RowKeys, labels: Keys, held: Mask, free: Mask, share: float) -> Keys:
    """The free clusters with the lowest hashes that bring each label up to its share of held-out clusters.

    Labels that are too rare to have a share of their own are pooled.
    """
    clusters = rows.clusters
    order = np.lexsort((labels, clusters))
    first = order[np.unique(clusters[order], return_index=True)[1]]
    _, strata, sizes = np.unique(labels[first], return_inverse=True, return_counts=True)
    strata = np.where(sizes[strata] * share < 0.5, -1, strata)
    is_held = rows.whole_clusters(held)[first]
    chosen = []
    for stratum in np.unique(strata):
        members = strata == stratum
        missing = int(members.sum() * share + 0.5) - int(is_held[members].sum())
        chosen.append(clusters[first][members & free[first] & ~is_held][: max(0, missing)])
    return np.concatenate(chosen)


def early_stopping_rows(groups: Keys, share: float, most: int | None) -> Mask:
    """The training rows that early stopping watches: the groups with the highest hashes."""
    distinct = np.unique(groups)
    if len(distinct) <= MIN_HELD_OUT_CLUSTERS or distinct[0] >= (1 - share) * 2**63:
        raise InputError("train.early_stopping would leave nothing to train on. Lower its share, or add rows.")
    count = min(int((distinct >= (1 - share) * 2**63).sum()), most or len(distinct))
    return np.isin(groups, distinct[-max(count, MIN_HELD_OUT_CLUSTERS) :])
