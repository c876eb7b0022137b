"""How much better one model is than another on the same rows, and how sure that is."""

import math

import numpy as np
from pydantic import BaseModel
from scipy.special import ndtri, stdtrit

from tunegate.gate.scores import CANDIDATE, Scores

_POWER = 0.8


class Comparison(BaseModel, ser_json_inf_nan="strings"):
    rows: int
    groups: int
    rival: float
    candidate: float
    at_least: float
    """One-sided confidence bounds on the improvement."""
    at_most: float
    standard_error: float

    @property
    def improvement(self) -> float:
        return self.rival - self.candidate

    def rows_needed(self, margin: float, confidence: float) -> int:
        """About how many rows would show an improvement of this size four times in five."""
        factor = ((ndtri(confidence) + ndtri(_POWER)) * self.standard_error / (self.improvement - margin)) ** 2
        return max(2 * self.rows, math.ceil(self.rows * factor) if math.isfinite(factor) else 0)


def compare(scores: Scores, rival: str, confidence: float | None) -> Comparison:
    """A paired t bound on the token-weighted mean. Rows of one group are alike, so a group is one observation."""
    _, member_of = np.unique(scores.groups, return_inverse=True)
    gains = np.bincount(member_of, scores.losses[rival] - scores.losses[CANDIDATE])
    weights = np.bincount(member_of, scores.weights)
    count, improvement = len(gains), gains.sum() / weights.sum()
    error = reach = math.inf
    if count > 1:
        # The jackknife, unlike the usual formula for a ratio, stays wide when one long group decides the mean.
        without_each = (gains.sum() - gains) / (weights.sum() - weights)
        error = math.sqrt((count - 1) * without_each.var())
        reach = float(stdtrit(count - 1, confidence or 0.5)) * error
    if confidence is None:
        reach = 0.0
    return Comparison(
        rows=len(scores),
        groups=count,
        rival=scores.mean(rival),
        candidate=scores.mean(CANDIDATE),
        at_least=improvement - reach,
        at_most=improvement + reach,
        standard_error=error,
    )
