"""Estimates a model's metric, or its paired difference from a baseline, with one-sided confidence bounds.

Rows of one split group are correlated, so they are summed and each group counts as one observation. The estimate is a
weighted mean, and its standard error comes from the leave-one-group-out jackknife. Held-out sets are often small and
skewed, and no single interval is reliable there. So `compare` computes several, and takes the lowest lower bound and
the highest upper bound:

- Student's t interval.
- The interval from inverting a paired sign-flip permutation test.
- For a proportion such as accuracy, a margin for failures that are too rare to be in the sample (the rule of three).
- For other metrics, the t bound after adding one pessimistic pseudo-observation.

Macro F1 is not a mean over rows, so it has its own permutation test, with the same margin for unseen failures. For a
single model, `measure` uses Clopper-Pearson bounds for a proportion, the bootstrap for macro F1, and otherwise t.

The price is power: the bounds are conservative, so a small real improvement needs more rows to be shown. Resampling has
a fixed seed, so the same scores give the same bounds. docs/gate.md has the simulation behind the bounds.
"""

import math
from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from pydantic import BaseModel
from scipy.special import betaincinv, ndtri, stdtrit

from tunegate.gate.scores import CANDIDATE, Counts, Scores, is_loss, macro_f1
from tunegate.store.tables import Keys, Texts, Values

_POWER = 0.8
_UNSEEN_LOSS = 2 / 3  # with less, equal candidates passed more often than the confidence allows
_SMALL_SAMPLE = 30
_SUBSETS, _MOST_CONFIDENT = 9999, 0.9999  # beyond that, a permutation test would take minutes
_RESAMPLES = 1999
_CELLS_AT_ONCE = 2**23
Bounds = tuple[float, float]


class Estimate(BaseModel, ser_json_inf_nan="strings"):
    metric: str
    rows: int
    groups: int
    candidate: float
    baseline: float | None = None
    value: float
    """The improvement on the baseline, or without a baseline the candidate's own mean."""
    at_least: float
    """The lower bound. Each of the two bounds is one-sided."""
    at_most: float
    standard_error: float

    def rows_needed(self, margin: float, confidence: float) -> int:
        """About how many rows a test needs for 80% power, if the true improvement is the observed one."""
        by_spread = ((ndtri(confidence) + ndtri(_POWER)) * self.standard_error / (self.value - margin)) ** 2
        groups = [2.0 * self.groups, by_spread * self.groups if math.isfinite(by_spread) else 0]
        if not is_loss(self.metric):  # the minimum for the permutation test, and for the margin of `_unseen`
            groups += [-math.log2(1 - confidence), -math.log(1 - confidence) / (self.value - margin)]
        return math.ceil(max(groups) * self.rows / self.groups)


def compare(scores: Scores, baseline: str, confidence: float | None, *, always_pad: bool = True) -> Estimate:
    """The weighted mean of the paired differences, with the most conservative of the bounds that apply.

    Without `always_pad`, the pessimistic pseudo-observation is added only to a small sample.
    """
    gains, weights = _by_group(scores, scores.gains(baseline))
    mean, error = _mean_and_error(gains, weights)
    bounds = [(mean, mean)]
    if confidence and scores.label_counts:
        differences = _macro_f1_differences(scores, scores.label_counts, baseline, confidence)
        reach = max(_tails(differences, confidence)[1], _unseen(len(gains), confidence))
        error = differences.std()
        bounds.append((mean - reach, mean + reach))
    elif confidence:
        bounds.append(_t_bounds(mean, error, len(gains), confidence))
        exact = _sign_flip_bounds(gains, weights, confidence)
        # With too few groups, the permutation bounds are infinite. A loss then relies on the t bounds, since a few
        # continuous values do show their variance. Other metrics cannot: a few right answers in a row show none.
        if math.isfinite(exact[0]) or not is_loss(scores.metric):
            bounds.append(exact)
        if _is_share(scores):
            unseen = _unseen(len(gains), confidence)
            bounds.append((mean - unseen, mean + unseen))
        elif math.isfinite(exact[0]) and (always_pad or len(gains) < _SMALL_SAMPLE):
            bounds.append((_bound_after_a_bad_group(gains, weights, confidence), mean))
    return _estimate(scores, baseline, mean, error, len(gains), bounds)


def measure(scores: Scores, confidence: float | None, model: str = CANDIDATE) -> Estimate:
    """One model's own mean. A proportion gets Clopper-Pearson bounds, which are valid at 0 and at 1 too."""
    totals, weights = _by_group(scores, scores.totals[model])
    mean, error = _mean_and_error(totals, weights)
    bounds = [(mean, mean)]
    if confidence and scores.label_counts:
        unseen = _unseen(len(totals), confidence)
        low, high = _tails(_macro_f1_resampled(scores, scores.label_counts[model]), min(confidence, 0.999))
        bounds.append((max(0, min(low, mean - unseen)), min(1, max(high, mean + unseen))))
    elif confidence and _is_share(scores):
        count = weights.sum() ** 2 / (weights**2).sum()  # Kish's effective sample size
        hits, misses = mean * count, (1 - mean) * count
        low = betaincinv(hits, misses + 1, 1 - confidence) if hits > 0 else 0.0
        bounds.append((low, betaincinv(hits + 1, misses, confidence) if misses > 0 else 1.0))
    elif confidence:
        low, high = _t_bounds(mean, error, len(totals), confidence)
        bounds.append((max(low, 0) if is_loss(scores.metric) else low, high))
    return _estimate(scores, None, mean, error, len(totals), bounds)


def chance_of_agreeing(expected: Texts, answers: Texts, groups: Keys) -> float:
    """The permutation p-value for the null hypothesis that the answers ignore the prompt, on one row per group."""
    _, rows = np.unique(groups, return_index=True)
    _, codes = np.unique([expected[rows], answers[rows]], return_inverse=True)
    wanted, given = codes.reshape(2, -1)
    draw = np.random.default_rng(0)
    right = (wanted == given).sum()
    as_often = sum(int((draw.permutation(wanted) == given).sum() >= right) for _ in range(_RESAMPLES))
    return (1 + as_often) / (_RESAMPLES + 1)


def _estimate(
    scores: Scores, baseline: str | None, mean: float, error: float, groups: int, bounds: list[Bounds]
) -> Estimate:
    return Estimate(
        metric=scores.metric,
        rows=len(scores),
        groups=groups,
        candidate=scores.mean(CANDIDATE) if baseline else mean,
        baseline=scores.mean(baseline) if baseline else None,
        value=mean,
        at_least=min(low for low, _ in bounds),
        at_most=max(high for _, high in bounds),
        standard_error=error,
    )


def _by_group(scores: Scores, values: Values) -> tuple[Values, Values]:
    _, member_of = np.unique(scores.groups, return_inverse=True)
    return np.bincount(member_of, values).astype(float), np.bincount(member_of, scores.weights).astype(float)


def _is_share(scores: Scores) -> bool:
    """Whether the metric is a proportion: no loss, and between 0 and 1 on every row."""
    within = (((totals >= 0) & (totals <= scores.weights)).all() for totals in scores.totals.values())
    return not is_loss(scores.metric) and all(within)


def _mean_and_error(totals: Values, weights: Values) -> tuple[float, float]:
    """The weighted mean and its jackknife standard error.

    Unlike the delta method's error for a ratio, the jackknife's stays large when one heavy group dominates the mean.
    """
    mean = float(totals.sum() / weights.sum())
    if len(totals) < 2:
        return mean, math.inf
    without_each = (totals.sum() - totals) / (weights.sum() - weights)
    return mean, math.sqrt((len(totals) - 1) * without_each.var())


def _t_bounds(mean: float, error: float, count: int, confidence: float) -> Bounds:
    reach = float(stdtrit(count - 1, confidence)) * error if count > 1 else math.inf
    return mean - reach, mean + reach


def _bound_after_a_bad_group(gains: Values, weights: Values, confidence: float) -> float:
    """The lower t bound after adding one pessimistic pseudo-observation.

    A model may be a little better on most rows and much worse on a few, which a small sample can miss. The added group
    is a regression of `_UNSEEN_LOSS` times the largest absolute difference in the sample.
    """
    largest = np.abs(gains).argmax()
    padded = np.append(gains, -_UNSEEN_LOSS * abs(gains[largest])), np.append(weights, weights[largest])
    return _t_bounds(*_mean_and_error(*padded), len(gains) + 1, confidence)[0]


def _sign_flip_bounds(gains: Values, weights: Values, confidence: float) -> Bounds:
    """Bounds from inverting the paired sign-flip permutation test: quantiles of the means of subsets of groups."""
    sums = _subset_sums(np.stack([gains, weights], axis=1), confidence)
    sums = sums[sums[:, 1] > 0]
    return _tails(sums[:, 0] / sums[:, 1], confidence)


def _macro_f1_differences(scores: Scores, counts: dict[str, Counts], baseline: str, confidence: float) -> Values:
    """The permutation distribution of the difference in macro F1, from swapping the models' answers by group."""
    ours, theirs = (_counts_by_group(scores, counts[model]) for model in (CANDIDATE, baseline))
    traded = _subset_sums((ours - theirs).reshape(len(ours), -1), confidence).reshape(-1, *ours.shape[1:])
    return macro_f1(ours.sum(axis=0) - traded) - macro_f1(theirs.sum(axis=0) + traded)


def _macro_f1_resampled(scores: Scores, counts: Counts) -> Values:
    """The bootstrap of one model's macro F1."""
    by_group = _counts_by_group(scores, counts)
    chances = np.full(len(by_group), 1 / len(by_group))
    return macro_f1(np.tensordot(np.random.default_rng(0).multinomial(len(by_group), chances, _RESAMPLES), by_group, 1))


def _counts_by_group(scores: Scores, counts: Counts) -> Counts:
    distinct, member_of = np.unique(scores.groups, return_inverse=True)
    sums = np.zeros((len(distinct), *counts.shape[1:]))
    np.add.at(sums, member_of, counts)
    return sums


def _unseen(groups: int, confidence: float) -> float:
    """The highest failure rate that a sample of this size may miss entirely. At 95%, it is about 3 / groups."""
    return float(1 - (1 - confidence) ** (1 / groups))


def _tails(values: Values, confidence: float) -> Bounds:
    """The quantiles of a permutation test, which are infinite if it has too few permutations to reject."""
    values = np.sort(values)
    rank = math.floor(round((1 - min(confidence, _MOST_CONFIDENT)) * (len(values) + 1), 9))
    return (float(values[rank - 1]), float(values[-rank])) if rank else (-math.inf, math.inf)


def _subset_sums(values: Values, confidence: float) -> Values:
    """The sums of the rows of `values` over many subsets."""
    count = len(values)
    wanted = max(_SUBSETS, math.ceil(20 / (1 - min(confidence, _MOST_CONFIDENT))))
    subsets = _kept_subsets(count, wanted) if count * wanted <= _CELLS_AT_ONCE else _subsets(count, wanted)
    return np.concatenate([block @ values for block in subsets])


def _subsets(count: int, wanted: int) -> Iterator[Values]:
    """Blocks of rows of 0 and 1: all subsets if there are at most `wanted`, and otherwise that many at random."""
    if count <= math.log2(wanted + 1):
        yield (np.arange(1, 2**count)[:, None] >> np.arange(count) & 1).astype(float)
        return
    draw = np.random.default_rng(0)
    size = max(1, _CELLS_AT_ONCE // count)
    for at in range(0, wanted, size):
        yield draw.integers(2, size=(min(size, wanted - at), count), dtype=bool).astype(float)


@lru_cache(maxsize=2)
def _kept_subsets(count: int, wanted: int) -> list[Values]:
    """`_subsets`, cached because one verdict compares the same groups several times."""
    return list(_subsets(count, wanted))
