"""Turns a model's probability of its answer into the chance that it is right, and tells a message that is out of scope.

The first is Platt scaling, with one more term for how unlike the training rows the message is. A message is out of
scope if its familiarity is below a threshold that about 3% of the data's own unseen rows fall below. No off-topic rows
are needed for that.
"""

import math
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel
from scipy.special import betaincinv, expit, logit

from tunegate.store.tables import Mask, Values

PRECISIONS = (0.95, 0.99)
FALSE_ALARMS, MOST_FALSE_ALARMS = 0.03, 0.05
"""The share of rows like the training rows that is out of scope: the aim, and the most among the held-out rows."""
_ENOUGH_HELD_OUT = 500
_SUREST = 1e-6  # float32 tells no finer differences from certainty
_BOUNDS = [(0.01, None), (None, None), (0.25, None)]


class Prior(NamedTuple):
    """Of the slope, the intercept and the weight of novelty. With few rows, its mean mostly stands."""

    mean: tuple[float, float, float]
    spread: tuple[float, float, float]


OWN_PROBABILITY = Prior((1, 0, 2), (0.5, 1.5, 0.5))
TEMPERED_PROBABILITY = Prior((0.75, 0, 2), (0.2, 0.5, 0.5))
"""For a whole JSON answer. A model that has learnt few rows is too sure of it, and few are held out to show that."""


class Coverage(BaseModel):
    """The largest share of rows, most confident first, whose predictions reach the target `precision`."""

    precision: float
    share: float
    threshold: float | None
    """The lowest confidence among them. None if there are none."""
    proven_precision: float | None
    """The one-sided 95% Clopper-Pearson bound on their precision."""


class ScopeLimit(BaseModel):
    """The familiarity below which a message is out of scope."""

    threshold: float
    median: float
    rows: int
    """How many rows the two were taken from."""
    held_out: int
    flagged: int
    """The held-out rows that are below the threshold."""

    @classmethod
    def fit(cls, held_out: Values, out_of_fold: Values) -> Self:
        """A conformal quantile of the held-out rows' familiarity. If they are few, training rows' is pooled with it."""
        pooled = np.sort(held_out if len(held_out) >= _ENOUGH_HELD_OUT else np.append(held_out, out_of_fold))
        rank = int(FALSE_ALARMS * (len(pooled) + 1))
        threshold = pooled[rank - 1] if rank else pooled[0] / 2
        if (allowed := math.ceil(MOST_FALSE_ALARMS * len(held_out))) < len(held_out):
            threshold = min(threshold, np.sort(held_out)[allowed])
        median = float(np.median(pooled))
        threshold = min(threshold, median - 0.01) - 1e-5  # a row's familiarity depends on its batch by less than that
        flagged = int((held_out < threshold).sum())
        return cls(threshold=threshold, median=median, rows=len(pooled), held_out=len(held_out), flagged=flagged)

    def novelty(self, familiarity: ArrayLike) -> Values:
        """0 for the more familiar half of the rows, and 1 at the threshold."""
        return np.asarray(np.maximum(0, self.median - np.asarray(familiarity)) / (self.median - self.threshold))


class Calibration(BaseModel):
    slope: float = 1.0
    intercept: float = 0.0
    novelty_weight: float = 0.0
    scope: ScopeLimit | None = None
    rows: int = 0
    coverage: list[Coverage] = []

    @classmethod
    def fit(
        cls,
        log_probabilities: Values,
        right: Mask,
        scope: ScopeLimit | None = None,
        familiarities: ArrayLike = 0,
        prior: Prior = OWN_PROBABILITY,
    ) -> Self:
        """Logistic regression on the log-odds and the squared novelty, with a Gaussian prior."""
        from scipy.optimize import minimize  # slow to import

        odds = _log_odds(log_probabilities)
        novelty = scope.novelty(familiarities) if scope else 0
        signs = np.where(right, 1, -1)

        def cost(line: Values) -> float:
            penalty = np.square((line - prior.mean) / prior.spread).sum() / 2
            return float(np.logaddexp(0, -signs * (line[0] * odds + line[1] - line[2] * novelty**2)).sum() + penalty)

        slope, intercept, weight = minimize(cost, prior.mean, bounds=_BOUNDS).x
        fitted = cls(slope=slope, intercept=intercept, novelty_weight=weight, scope=scope, rows=len(right))
        confidences = fitted._confidences(log_probabilities, familiarities)
        floor = 0.5 if scope else 0  # a lower threshold would let through messages that are out of scope
        fitted.coverage = [_coverage(confidences, right, precision, floor) for precision in PRECISIONS if len(right)]
        return fitted

    def confidence(self, log_probability: float, familiarity: float = 0) -> float:
        return float(self._confidences(np.array(log_probability), familiarity))

    def is_out_of_scope(self, familiarity: float) -> bool | None:
        return familiarity < self.scope.threshold if self.scope else None

    def _confidences(self, log_probabilities: Values, familiarities: ArrayLike) -> Values:
        """Out of scope, the chance is halved: the fit knows only rows that have a right answer among the labels."""
        novelty = self.scope.novelty(familiarities) if self.scope and self.novelty_weight else 0
        chances = expit(self.slope * _log_odds(log_probabilities) + self.intercept - self.novelty_weight * novelty**2)
        return np.asarray(np.where(novelty > 1, chances / 2, chances), float)


def _log_odds(log_probabilities: Values) -> Values:
    odds: Values = logit(np.exp(log_probabilities).clip(_SUREST, 1 - _SUREST))
    return odds


def _coverage(confidences: Values, right: Mask, precision: float, floor: float) -> Coverage:
    order = np.argsort(-confidences)
    descending = confidences[order]
    hits = right[order].cumsum()
    counts = np.arange(1, len(order) + 1)
    is_cut = np.append(descending[1:] < descending[:-1], True)  # no threshold parts equal confidences
    precise = np.flatnonzero(is_cut & (descending >= floor) & (hits >= precision * counts - 1e-9))
    if not len(precise):
        return Coverage(precision=precision, share=0, threshold=None, proven_precision=None)
    at = precise[-1]
    bound = betaincinv(hits[at], counts[at] - hits[at] + 1, 0.05)
    return Coverage(
        precision=precision, share=counts[at] / len(order), threshold=descending[at], proven_precision=bound
    )
