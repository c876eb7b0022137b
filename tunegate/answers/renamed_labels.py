"""Finds a label that one export calls by another name than the rest. A model would learn both, and mix them up.

Two labels are suspects if no batch of rows has both, although the earlier one is common enough that the later one's
batches should have it. That also happens when one topic ends and another begins, so their prompts decide: on average,
the later label's rows must be nearest to the earlier label's TF-IDF centroid, and almost as near as its own rows are.

Files that each have other topics always yield a few such pairs among many. So at least half of the later batches' rows
must have a label that the earlier batches have too, or one that is very like one of theirs.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tunegate.answers.leave_one_out import centroid_similarities, vectorize
from tunegate.store.tables import Keys, Mask, Texts

_FEWEST_ROWS = 3
_FEWEST_EXPECTED = 3
"""A label that a batch should have this many rows of is missing by chance one time in twenty."""
_ALIKE, _VERY_ALIKE = 0.65, 0.85
"""The mean similarity to a centroid, as a share of that of its own rows."""
_ROWS_OF_A_LABEL, _MOST_ROWS, _MOST_CELLS = 100, 10_000, 10**7


@dataclass(frozen=True)
class RenamedLabel:
    old: str
    new: str
    old_rows: Mask
    new_rows: Mask
    taken_share: float
    """The share of the new label's rows whose nearest centroid is the old one's."""


def renamed_labels(
    labels: Texts, batches: Keys, prompts: Callable[[Mask], list[str]], settled: Collection[str]
) -> Iterator[RenamedLabel]:
    """`batches` numbers each row's export, oldest first. Two labels that are both `settled` are not compared."""
    names, classes = np.unique(labels, return_inverse=True)
    batches = np.unique(batches, return_inverse=True)[1]
    if len(names) * max(len(names), batches.max() + 1) > _MOST_CELLS:
        return
    counts = np.zeros((len(names), batches.max() + 1))
    np.add.at(counts, (classes, batches), 1)
    suspects = _suspects(counts)
    is_settled = np.isin(names, list(settled))
    suspects &= ~np.outer(is_settled, is_settled)
    if not suspects.any():
        return
    sampled = _stratified(classes, max(2 * _FEWEST_ROWS, min(_ROWS_OF_A_LABEL, _MOST_ROWS // len(names))))
    own = classes[sampled]
    similarities = centroid_similarities(vectorize(prompts(sampled)), own, len(names))
    alike = []
    for old, new in zip(*np.nonzero(suspects), strict=True):
        earlier = counts[:, counts[old] > 0].any(axis=1)
        to_earlier = np.where(earlier, similarities[own == new], -1)
        likeness = to_earlier[:, old].mean() / max(similarities[own == old, old].mean(), 1e-6)
        if earlier.sum() > 1 and to_earlier.mean(axis=0).argmax() == old and likeness >= _ALIKE:
            alike.append((old, new, likeness, earlier, float((to_earlier.argmax(axis=1) == old).mean())))
    is_very_alike = np.isin(np.arange(len(names)), [new for _, new, likeness, *_ in alike if likeness >= _VERY_ALIKE])
    for old, new, _, earlier, share in alike:
        later = counts[:, counts[new] > 0].sum(axis=1)
        if 2 * later[earlier | is_very_alike].sum() >= later.sum():
            yield RenamedLabel(names[old], names[new], classes == old, classes == new, share)


def _suspects(counts: NDArray[np.float64]) -> Mask:
    """From the rows of each label in each batch, a mask of shape (earlier label, later label)."""
    present = (counts > 0).astype(float)
    sizes, batch_rows = counts.sum(axis=1), present @ counts.sum(axis=0)
    expected = np.outer(sizes / batch_rows, batch_rows)
    first = present.argmax(axis=1)
    is_common = sizes >= _FEWEST_ROWS
    are_apart = (present @ present.T == 0) & (first[:, None] < first)
    found: Mask = are_apart & (expected >= _FEWEST_EXPECTED) & np.outer(is_common, is_common)
    return found


def _stratified(classes: Keys, size: int) -> Mask:
    """At most `size` rows of each class, evenly spaced."""
    chosen = np.zeros(len(classes), bool)
    for rows in np.split(classes.argsort(kind="stable"), np.cumsum(np.bincount(classes))[:-1]):
        chosen[rows[:: -(-len(rows) // size)]] = True
    return chosen
