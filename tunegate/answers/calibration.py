"""Turns a model's probability of its label into the chance that the label is right, by Platt scaling."""

from typing import Self

import numpy as np
from pydantic import BaseModel
from scipy.special import betaincinv, expit, logit

from tunegate.store.tables import Mask, Values

PRECISIONS = (0.95, 0.99)
_SUREST = 1e-6  # float32 tells no finer differences from certainty
_PRIOR_MEAN, _PRIOR_SPREAD = np.array([1.0, 0.0]), np.array([0.5, 1.5])
"""Of the slope and the intercept. With few rows, or no wrong one, the model's own probability mostly stands."""


class Coverage(BaseModel):
    """The largest share of rows, most confident first, whose predictions reach the target `precision`."""

    precision: float
    share: float
    threshold: float | None
    """The lowest confidence among them. None if there are none."""
    proven_precision: float | None
    """The one-sided 95% Clopper-Pearson bound on their precision."""


class Calibration(BaseModel):
    slope: float = 1.0
    intercept: float = 0.0
    rows: int = 0
    coverage: list[Coverage] = []

    @classmethod
    def fit(cls, log_probabilities: Values, right: Mask) -> Self:
        """Fit the slope and intercept by logistic regression on the log-odds, with a Gaussian prior."""
        from scipy.optimize import minimize  # slow to import

        odds = _log_odds(log_probabilities)
        signs = np.where(right, 1, -1)

        def cost(line: Values) -> float:
            prior = np.square((line - _PRIOR_MEAN) / _PRIOR_SPREAD).sum() / 2
            return float(np.logaddexp(0, -signs * (line[0] * odds + line[1])).sum() + prior)

        slope, intercept = minimize(cost, _PRIOR_MEAN, bounds=[(0.01, None), (None, None)]).x
        confidences = expit(slope * odds + intercept)
        coverage = [_coverage(confidences, right, precision) for precision in PRECISIONS if len(right)]
        return cls(slope=slope, intercept=intercept, rows=len(right), coverage=coverage)

    def confidence(self, log_probability: float) -> float:
        return float(expit(self.slope * _log_odds(np.array(log_probability)) + self.intercept))


def _log_odds(log_probabilities: Values) -> Values:
    odds: Values = logit(np.exp(log_probabilities).clip(_SUREST, 1 - _SUREST))
    return odds


def _coverage(confidences: Values, right: Mask, precision: float) -> Coverage:
    order = np.argsort(-confidences)
    descending = confidences[order]
    hits = right[order].cumsum()
    counts = np.arange(1, len(order) + 1)
    is_cut = np.append(descending[1:] < descending[:-1], True)  # no threshold parts equal confidences
    precise = np.flatnonzero(is_cut & (hits >= precision * counts - 1e-9))
    if not len(precise):
        return Coverage(precision=precision, share=0, threshold=None, proven_precision=None)
    at = precise[-1]
    bound = betaincinv(hits[at], counts[at] - hits[at] + 1, 0.05)
    return Coverage(
        precision=precision, share=counts[at] / len(order), threshold=descending[at], proven_precision=bound
    )
