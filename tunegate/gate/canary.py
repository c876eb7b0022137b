"""A sequential test of a canary against the champion, on the scores that their live answers get.

It is a test by betting. If the versions are equal, a score says nothing about which of them gave the answer. So a bet
that good scores go with the canary is fair, and by Ville's inequality its wealth ever grows k-fold with a chance of at
most 1 in k. That holds however often the test is read, and also if the scores drift over time.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from scipy.special import logsumexp

from tunegate.store.tables import Values

Verdict = Literal["better", "worse"] | None
_GAINS = (0.03, 0.1, 0.2)
_STAKE = 0.25
"""The share of the initial wealth that is bet on each effect size in `_GAINS`.

The rest is held back, since the bet is only approximately fair if one version's answers are scored more often.
"""
_HARM = 0.1
_MOST_AT_STAKE = 0.5
_EVIDENCE_OF_HARM = (4, 20)
"""The limits on the growth in wealth that stops a canary as harmful.

They are low because stopping an equally good canary costs little, and because a canary with a small share of the
traffic would take too long to give stronger evidence.
"""
_NATS_OF_HARM = 15
"""Multiplied by share * (1 - share), the log-wealth that stops a canary, within the limits above.

That is about the evidence that 500 scores give of a drop of 0.1, if the mean score is near 0.5.
"""


class CanaryResult(NamedTuple):
    verdict: Verdict
    counts: tuple[int, int]
    """The number of scores of the canary and of the champion, up to the verdict."""
    means: tuple[float, float]

    def reason(self, champion: int) -> str:
        other = f"version {champion}" if champion else "the fallback"
        return (
            f"as a canary, its mean score was {self.means[0]:.2f} on {self.counts[0]:,} requests, and that of "
            f"{other} was {self.means[1]:.2f} on {self.counts[1]:,}"
        )


def judge_canary(observed: Sequence[tuple[bool, float, float]], confidence: float) -> CanaryResult:
    """Run the test on the scores in their order, and stop at the first verdict.

    Each observation is (whether the canary answered, the probability of routing to it, the score from 0 to 1).
    """
    arms, shares, scores = np.array(observed, float).reshape(-1, 3).T
    wealths = [_log_wealth(arms, shares, scores, gain) for gain in _GAINS]
    is_better = logsumexp(wealths, axis=0, b=_STAKE) >= -math.log(1 - confidence) if len(arms) else arms > 0
    needed = np.clip(_NATS_OF_HARM * shares * (1 - shares), *np.log(_EVIDENCE_OF_HARM))
    is_worse = _log_wealth(arms, shares, 1 - scores, _HARM) >= needed
    end = int(min(np.flatnonzero(is_better | is_worse) + 1, default=len(arms)))
    verdict: Verdict = "worse" if is_worse[:end].any() else "better" if is_better[:end].any() else None
    ours, theirs = (scores[:end][arms[:end] == arm] for arm in (1, 0))
    return CanaryResult(verdict, (len(ours), len(theirs)), (_mean(ours), _mean(theirs)))


def _mean(scores: Values) -> float:
    return float(scores.mean()) if len(scores) else math.nan


def _log_wealth(arms: Values, shares: Values, scores: Values, gain: float) -> Values:
    """The log-wealth after each score, from Kelly bets sized for this gain. Each bet uses only earlier scores."""
    counts = np.arange(1, len(scores) + 1)
    mean = (0.5 + scores.cumsum() - scores) / counts
    squares = np.square(scores - mean)
    variance = (0.25 + squares.cumsum() - squares) / counts
    bets = np.minimum(gain / variance, _MOST_AT_STAKE / np.maximum((1 - shares) * mean, shares * (1 - mean)))
    wealth: Values = np.log1p(bets * (arms - shares) * (scores - mean)).cumsum()
    return wealth
