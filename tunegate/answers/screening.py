"""Detects new rows whose answers are broken, as opposed to rows that are only hard or about a new topic.

The champion scores badly on all three kinds, so a low score alone proves nothing. What marks broken rows is that their
prompts resemble the old ones while their answers do not fit. Prompts are compared as TF-IDF vectors of character
n-grams: the new ones are "alike" if a nearest-centroid classifier separates them from the old with a low ROC AUC.

For labels, the evidence is the "clear" rows: those where a nearest-centroid model of the old rows is confident and
predicts the same label as the champion. That model reads the prompts' embeddings too, if there is an encoder.
The given labels of the clear rows are tested for a swapped pair, and for agreement near chance, each with Fisher's
exact test against the usual agreement. A single new label on nearly all rows is reported too.

For free text, alike prompts are broken if nearly all have one answer that was rare before, or if the champion's losses
are far above its held-out losses (Mann-Whitney U). Preferences count as swapped if the champion's accuracy is
significantly below chance, and about the mirror image of its held-out accuracy.
"""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from tunegate.answers.leave_one_out import Embeddings, Vectors, centroid_similarities, joined, vectorize
from tunegate.store.tables import Mask, Texts, Values
from tunegate.wording import quoted

FEWEST_ROWS = 8
_SIGNIFICANCE = 1e-3
_UNSURE_SHARE = 0.3
"""The share of the old rows on which the centroid model counts as unsure."""
_NEAR_CHANCE = 0.4
"""Labels are broken if the champion keeps less than this share of its lead over chance."""
_SWAPPED_SHARE, _DEFAULT_SHARE = 0.7, 0.8
_ALIKE_AUC = 0.7


@dataclass(frozen=True)
class TextRows:
    prompts: Texts
    expected: Texts
    embeddings: Embeddings | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class AnsweredRows(TextRows):
    """Rows that the champion has not trained on, and what it makes of them."""

    losses: Values
    answers: Texts | None
    """None unless the answers are labels."""
    prefers_chosen: Mask | None = None
    """None unless the rows are pairs, or answers that are marked as good."""
    are_marked: bool = False

    @property
    def right(self) -> Mask:
        return np.asarray(self.answers == self.expected) if self.prefers_chosen is None else self.prefers_chosen


def diagnose_texts(old: TextRows, held_out: AnsweredRows, new: AnsweredRows) -> str | None:
    """What is wrong with new rows of free text. `old` is the champion's data, with its held-out rows."""
    if not _are_alike(vectorize([*old.prompts, *new.prompts]), len(old.prompts)):
        return None
    commonest, all_the_same = _dominant_answer(new)
    if all_the_same and (old.expected == commonest).mean() <= 1 - _DEFAULT_SHARE:
        return f"{all_the_same}, although their prompts are like the old ones"
    return _misplaced_texts(held_out, new)


def diagnose_labels(old: TextRows, held_out: AnsweredRows, new: AnsweredRows) -> str | None:
    """What is wrong with new rows of labels: one default label for all, two that are swapped, or shuffled ones."""
    assert new.answers is not None
    vectors = vectorize([*old.prompts, *new.prompts])
    is_alike = _are_alike(vectors, len(old.prompts))
    commonest, all_the_same = _dominant_answer(new)
    if old.embeddings is not None and new.embeddings is not None:
        vectors = joined(vectors, np.vstack([old.embeddings, new.embeddings]))
    clear, usual_share, usual_right = _clear_rows(vectors, old, held_out, new, is_alike)
    known = np.isin(new.expected, old.expected)
    if all_the_same and commonest not in old.expected:
        is_default = is_alike and clear.mean() >= usual_share / 2
        return f"{all_the_same}, which is new, although their prompts are like the old ones" if is_default else None
    # Rows that were collected because the champion got them wrong are seldom clear.
    if not known.any() or clear[known].mean() < usual_share / 2:
        return None
    expected, answers = new.expected[clear & known], new.answers[clear & known]
    if pair := _swapped(expected, answers, usual_right):
        return f"the labels {quoted(pair[0], 60)} and {quoted(pair[1], 60)} seem to be swapped"
    if _is_near_chance(expected, answers, usual_right):
        shuffled = "their labels do not fit their prompts, as if shuffled or shifted by a row"
        return all_the_same or shuffled
    return None


def _dominant_answer(new: TextRows) -> tuple[str, str | None]:
    """The commonest answer, and a clause that says so if nearly all the rows have it."""
    [(commonest, count)] = Counter(new.expected).most_common(1)
    if count < _DEFAULT_SHARE * len(new.expected):
        return commonest, None
    how_many = "all" if count == len(new.expected) else f"{count:,}"
    return commonest, f"{how_many} of them have the answer {quoted(commonest, 60)}"


def _are_alike(vectors: Vectors, old_count: int) -> bool:
    """Whether a nearest-centroid classifier can hardly tell the new prompts from the old, by its ROC AUC."""
    from sklearn.metrics import roc_auc_score  # slow to import

    is_new = np.arange(vectors.shape[0]) >= old_count
    margins = np.diff(centroid_similarities(vectors, is_new.astype(np.intp), 2))[:, 0]
    return bool(roc_auc_score(is_new, margins) < _ALIKE_AUC)


def _clear_rows(
    vectors: Vectors, old: TextRows, held_out: AnsweredRows, new: AnsweredRows, is_alike: bool
) -> tuple[Mask, float, Mask]:
    """Find the new rows on which a confident centroid model and the champion predict the same label.

    Returns their mask, the share of such rows to expect in sound data, and a baseline: for each old row on which the
    centroid model is confident, whether it is right. If the centroid model is much less accurate than the champion,
    either all new rows are clear or none, by `is_alike`, and the baseline is the champion's on its held-out rows.
    """
    labels, classes = np.unique(old.expected, return_inverse=True)
    if len(labels) < 2:
        return np.zeros(len(new.prompts), bool), 1, held_out.right
    similarities = centroid_similarities(vectors, np.append(classes, np.full(len(new.prompts), -1)), len(labels))
    guesses, margins = labels[similarities.argmax(axis=1)], np.diff(np.sort(similarities)[:, -2:])[:, 0]
    is_sure = margins >= np.quantile(margins[: len(classes)], _UNSURE_SHARE)
    usual_right = (guesses[: len(classes)] == old.expected)[is_sure[: len(classes)]]
    if usual_right.mean() < held_out.right.mean() - 0.2:
        return np.full(len(new.prompts), is_alike), 1, held_out.right
    clear = is_sure[len(classes) :] & (guesses[len(classes) :] == new.answers)
    return clear, (1 - _UNSURE_SHARE) * min(usual_right.mean(), held_out.right.mean()), usual_right


def _swapped(expected: Texts, answers: Texts, usual_right: Mask) -> tuple[str, str] | None:
    """Two labels that are confused in both directions, if that explains most of the disagreement."""
    confusions = Counter(pair for pair in zip(expected, answers, strict=True) if pair[0] != pair[1])
    for (first, second), count in confusions.most_common():
        crossed = count + confusions[second, first]
        rows = np.isin(answers, [first, second])
        # The pair must account for most mistakes, or shuffled labels would be taken for a swap.
        is_most = crossed >= _SWAPPED_SHARE * rows.sum() and 2 * crossed > confusions.total()
        if crossed > count and is_most and _is_worse((expected == answers)[rows], usual_right):
            return first, second
    return None


def _is_near_chance(expected: Texts, answers: Texts, usual_right: Mask) -> bool:
    right = expected == answers
    if not len(right):
        return False
    chance = (expected[:, None] == answers).mean()
    return right.mean() <= chance + _NEAR_CHANCE * (usual_right.mean() - chance) and _is_worse(right, usual_right)


def _is_worse(right: Mask, usual_right: Mask) -> bool:
    """Whether accuracy is significantly below the usual accuracy, by a one-sided Fisher's exact test."""
    from scipy.stats import fisher_exact

    counts = [[each.sum(), (~each).sum()] for each in (right, usual_right)]
    return bool(fisher_exact(counts, alternative="less").pvalue < _SIGNIFICANCE)


def diagnose_preferences(held_out: AnsweredRows, new: AnsweredRows) -> str | None:
    """Describe the problem if the new preferences seem to be swapped, or return None.

    On hard pairs the champion guesses. On swapped ones it does clearly worse than that.
    """
    from scipy.stats import binomtest

    is_below_chance = binomtest(int(new.right.sum()), len(new.right), alternative="less").pvalue < _SIGNIFICANCE
    is_mirrored = new.right.mean() <= 1 - held_out.right.mean() + 0.1 < 0.5
    swapped = "good and bad marks" if new.are_marked else "chosen and rejected answers"
    return f"their {swapped} seem to be swapped" if is_below_chance and is_mirrored else None


def _misplaced_texts(held_out: AnsweredRows, new: AnsweredRows) -> str | None:
    from scipy.stats import mannwhitneyu

    is_high = np.median(new.losses) > np.quantile(held_out.losses, 0.9)
    if is_high and mannwhitneyu(new.losses, held_out.losses, alternative="greater").pvalue < _SIGNIFICANCE:
        return "their answers do not fit their prompts, as if shuffled or shifted by a row"
    return None
