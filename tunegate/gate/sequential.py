"""Group-sequential testing: keeps the gate's false-promotion rate bounded when a version is tested repeatedly.

A version is compared with the champion when it has been trained, and again whenever new held-out rows arrive. Each
comparison is a look. Testing every look at the full error rate (alpha, which is 1 - confidence) would sooner or later
promote a version that is no better. So the looks share one budget, by Lan and DeMets' alpha spending. The first look
spends `FIRST_LOOK` of it. If that look had n0 groups, all looks up to n groups may together spend

    budget - (budget - first look's level) * (n0 / n) ** 3

This approaches the budget without reaching it, so the number of looks need not be fixed in advance. Looks on nested
rows are correlated, and `_nominal_level` uses that to turn each increment into a less strict significance level.

Retraining until a version passes on the same rows (a reroll) is multiple testing too, so rerolls get shrinking shares
of alpha. The shares of a first try and all its rerolls add up to twice alpha.

The price is power: every look is stricter than a single test would be, and late looks have little alpha left. The
levels rest on a normal approximation, and the overlap of two sets of rows is estimated from at most 32 of their groups.
"""

from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np
from pydantic import BaseModel
from scipy.special import ndtr, ndtri

from tunegate.store.tables import Keys

FIRST_LOOK = 0.4
"""The share of the error rate that a version's first look may spend."""
_SPENDING_POWER = 3  # most of the rest goes to the next few looks, while a version is still fresh
_SAME_ROWS = 0.95
_SAMPLE = 32
# The integration grid's number of points, and how many standard deviations it reaches.
_GRID, _FAR = 400, 8.0


class GroupSample(BaseModel):
    """A sketch of a set of groups: its size, and evenly spaced members from which to estimate overlaps."""

    size: int
    members: list[int]

    @classmethod
    def of(cls, groups: Keys) -> Self:
        distinct = np.unique(groups)
        stride = -(-len(distinct) // _SAMPLE)  # rounded up
        return cls(size=len(distinct), members=distinct[::stride].tolist())

    def shared_with(self, groups: Keys) -> int:
        """About how many of the set's groups are among these."""
        return round(self.size * float(np.isin(self.members, groups).mean()))


class Look(BaseModel):
    groups: int
    seen: int
    """The groups of this look and all earlier ones. It exceeds `groups` once rows have left the data."""
    level: float
    """The nominal one-sided significance level of this look's confidence bound."""


class Looks(BaseModel):
    """The looks at one version against one champion."""

    champion: int
    metric: str
    confidence: float
    budget: float
    """The total alpha that all the looks may spend."""
    taken: list[Look]
    first: GroupSample
    last: GroupSample

    @classmethod
    def begin(cls, champion: int, metric: str, confidence: float, groups: Keys, others: Iterable["Looks"]) -> Self:
        """Take a version's first look.

        Each earlier version that first met this champion on nearly the same rows lowers this look's level. Each that
        met it on exactly the same rows also lowers the budget for the later looks.
        """
        rows = GroupSample.of(groups)
        earlier = [each.first for each in others if each.champion == champion]
        nearly_the_same = sum(each.shared_with(groups) >= _SAME_ROWS * rows.size for each in earlier)
        look = Look(groups=rows.size, seen=rows.size, level=(1 - confidence) * FIRST_LOOK * _share(nearly_the_same))
        budget = (1 - confidence) * _share(earlier.count(rows))
        return cls(
            champion=champion, metric=metric, confidence=confidence, budget=budget, taken=[look], first=rows, last=rows
        )

    @property
    def level(self) -> float:
        return self.taken[-1].level

    def again(self, groups: Keys) -> Self:
        """Add a look at these groups. If none of them is new, the last look still applies and no alpha is spent."""
        rows = GroupSample.of(groups)
        last = self.taken[-1]
        seen = last.seen + rows.size - self.last.shared_with(groups)
        if seen <= last.seen:
            return self
        # Earlier looks are known to be correlated with this one only if it has all their rows.
        nested = [look for look in self.taken if look.seen - look.groups == seen - rows.size]
        level = _nominal_level(nested, rows.size, self._spent(seen) - self._spent(last.seen))
        look = Look(groups=rows.size, seen=seen, level=level)
        return self.model_copy(update={"taken": [*self.taken, look], "last": rows})

    def _spent(self, seen: int) -> float:
        """The alpha-spending function: the cumulative alpha after this many groups. It never reaches the budget."""
        first = self.taken[0]
        whole = self.budget
        return float(whole - (whole - first.level) * (first.seen / seen) ** _SPENDING_POWER)


def _share(rerolls: int) -> float:
    """The share of alpha after this many earlier tries: 1, 1/3, 1/6, … The series adds up to 2."""
    return 2 / ((rerolls + 1) * (rerolls + 2))


def _nominal_level(earlier: Sequence[Look], groups: int, chance: float) -> float:
    """The significance level at which this look spends exactly `chance` of alpha.

    `chance` is the probability, under the null hypothesis, of failing all the `earlier` looks and passing this one. The
    summed gain is modelled as a Gaussian random walk over the groups. Its distribution is integrated numerically from
    look to look, each time without the part that crossed that look's boundary.
    """
    from scipy.optimize import brentq  # slow to import

    sums = np.zeros(1)
    masses = np.ones(1)
    before = 0
    for look in earlier:
        edges = np.linspace(-_FAR, -ndtri(look.level), _GRID) * look.groups**0.5
        masses = np.diff(ndtr((edges[:, None] - sums) / (look.groups - before) ** 0.5), axis=0) @ masses
        sums = (edges[1:] + edges[:-1]) / 2
        before = look.groups

    def excess(bound: float) -> float:
        return float(masses @ ndtr((sums - bound * groups**0.5) / (groups - before) ** 0.5)) - chance

    return float(ndtr(-brentq(excess, -_FAR, _FAR))) if excess(_FAR) < 0 else chance
