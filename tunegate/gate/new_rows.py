"""Tells new rows whose answers are broken from new rows that are only hard, or about something new.

The champion does badly on all three. But broken rows have prompts like the old ones, so the evidence is the new rows
that leave no doubt: those where the champion and a lexical model of the old rows agree.
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from tunegate.data.lexical import Vectors, centroid_similarities, vectorize
from tunegate.gate.classification import Texts
from tunegate.gate.scores import Values
from tunegate.store.tables import Mask
from tunegate.wording import quoted

FEWEST_ROWS = 8
_SIGNIFICANCE = 1e-3
_UNSURE_SHARE = 0.3
"""The share of the old rows on which the lexical model counts as unsure."""
_NEAR_CHANCE = 0.4
"""Labels are broken if the champion keeps less than this share of its lead over chance."""
_SWAPPED_SHARE, _DEFAULT_SHARE = 0.7, 0.8
_ALIKE_AUC = 0.7


@dataclass(frozen=True)
class Rows:
    prompts: Texts
    expected: Texts


@dataclass(frozen=True)
class AnsweredRows(Rows):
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


def diagnose(old: Rows, held_out: AnsweredRows, new: AnsweredRows) -> str | None:
    """What is wrong with the new rows, if they look broken. `old` is the champion's data, with its held-out rows."""
    if len(new.prompts) < FEWEST_ROWS or not len(held_out.prompts):
        return None
    if new.prefers_chosen is not None:
        return _swapped_pairs(held_out, new)
    vectors = vectorize([*old.prompts, *new.prompts])
    is_alike = _separation(vectors, len(old.prompts)) < _ALIKE_AUC
    [(commonest, count)] = Counter(new.expected).most_common(1)
    is_one_answer = count >= _DEFAULT_SHARE * len(new.expected)
    how_many = "all" if count == len(new.expected) else f"{count:,}"
    all_the_same = f"{how_many} of them have the answer {quoted(commonest, 60)}"
    if new.answers is None:
        is_usual = (old.expected == commonest).mean() > 1 - _DEFAULT_SHARE
        if is_alike and is_one_answer and not is_usual:
            return f"{all_the_same}, although their prompts are like the old ones"
        return _misplaced_texts(held_out, new) if is_alike else None
    clear, usual_share, usual_right = _clear_rows(vectors, old, held_out, new, is_alike)
    known = np.isin(new.expected, old.expected)
    if is_one_answer and commonest not in old.expected:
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
        return all_the_same if is_one_answer else shuffled
    return None


def _separation(vectors: Vectors, old_count: int) -> float:
    """How well the new prompts can be told from the old, as the area under the ROC curve. A half is not at all."""
    from sklearn.metrics import roc_auc_score  # slow to import

    is_new = np.arange(vectors.shape[0]) >= old_count
    return float(roc_auc_score(is_new, np.diff(centroid_similarities(vectors, is_new.astype(np.intp), 2))[:, 0]))


def _clear_rows(
    vectors: Vectors, old: Rows, held_out: AnsweredRows, new: AnsweredRows, is_alike: bool
) -> tuple[Mask, float, Mask]:
    """The new rows that leave no doubt, the usual share of such rows, and which of the old ones are labelled so.

    Where the words say less about the label than the champion knows, rows are clear if they are like the old ones.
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
    confusions = Counter(pair for pair in zip(expected, answers, strict=True) if pair[0] != pair[1])
    for (first, second), count in confusions.most_common():
        crossed, rows = count + confusions[second, first], np.isin(answers, [first, second])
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
    from scipy.stats import fisher_exact

    counts = [[each.sum(), (~each).sum()] for each in (right, usual_right)]
    return bool(fisher_exact(counts, alternative="less").pvalue < _SIGNIFICANCE)


def _swapped_pairs(held_out: AnsweredRows, new: AnsweredRows) -> str | None:
    """On hard pairs the champion guesses. On swapped ones it does clearly worse than that."""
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
