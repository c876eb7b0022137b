"""The limits in `gate.checks`."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from tunegate.config.gate import Check
from tunegate.gate.findings import PERCENTAGES, ROUNDING, Finding, change, figures, on_rows, spoken, unscored
from tunegate.gate.scores import CANDIDATE, ScoredSet
from tunegate.gate.statistics import compare, measure
from tunegate.wording import counted, quoted


@dataclass(frozen=True)
class _Limit:
    metric: str
    value: float
    is_ceiling: bool = False
    baseline: str | None = None
    baseline_name: str = ""

    @property
    def name(self) -> str:
        if self.baseline:
            return f"{spoken(self.metric)} at most {-self.value:g} worse than {self.baseline_name}"
        return f"{spoken(self.metric)} at {'most' if self.is_ceiling else 'least'} {self._as_typed(self.value)}"

    def _as_typed(self, limit: float) -> str:
        return f"{limit * 100:g}%" if self.metric in PERCENTAGES else f"{limit:g}"

    def apply(self, scored: ScoredSet, confidence: float | None, *, only_if_clear: bool) -> Finding:
        scores = scored.scores(self.metric, CANDIDATE, *filter(None, [self.baseline]))
        if problem := unscored(self.name, scores, scored.title):
            return problem
        found = compare(scores, self.baseline, confidence) if self.baseline else measure(scores, confidence)
        limit = self.value * scores.per_token
        meets = self._admits(found.value, limit)
        at_best = found.at_least if self.is_ceiling else found.at_most
        passed = self._admits(at_best, limit) if only_if_clear else meets
        if self.baseline:
            reason = change(found, self.baseline_name, scored.title)
            breach = f"more than max_regression allows ({-self.value:g})"
        else:
            value = figures(self.metric, found.value, limit)[0]
            reason = f"{spoken(self.metric)} is {value} {on_rows(found.rows, scored.title)}"
            breach = f"{'above the maximum' if self.is_ceiling else 'below the minimum'} of {self._as_typed(limit)}"
        reason = reason if passed else f"{reason}, {breach}"
        unclear = passed and not meets
        return Finding(name=self.name, passed=passed, unclear=unclear, reason=reason, estimate=found, limit=limit)

    def _admits(self, value: float, limit: float) -> bool:
        return value <= limit + ROUNDING if self.is_ceiling else value >= limit - ROUNDING


def apply_check(
    check: Check, scored: ScoredSet, baselines: Mapping[str, str], confidence: float | None
) -> Iterator[Finding]:
    """The findings of one check. `max_regression` applies to the base too, so small regressions cannot add up.

    Over all rows, the point estimate is compared with the limit. A slice is small and one of many, so it fails only if
    its confidence bound is beyond the limit, with a Bonferroni correction over all slices and limits.
    """
    limits = [
        _Limit(check.metric, value, is_ceiling)
        for value, is_ceiling in ((check.min, False), (check.max, True))
        if value is not None
    ]
    if check.max_regression is not None:
        limits += [_Limit(check.metric, -check.max_regression, False, *baseline) for baseline in baselines.items()]
    slices = scored.slices(check.by) if check.by else {}
    slices = {value: part for value, part in slices.items() if len(part.scores(check.metric, CANDIDATE))}
    for limit in limits:
        whole = limit.apply(scored, confidence, only_if_clear=False)
        yield whole
        if check.by and whole.estimate:
            shared = confidence and 1 - (1 - confidence) / (len(slices) * len(limits))
            yield _in_each_slice(limit, check.by, slices, shared)


def _in_each_slice(limit: _Limit, column: str, slices: dict[str, ScoredSet], confidence: float | None) -> Finding:
    found = []
    for value, part in slices.items():
        titled = replace(part, title=f"{part.title} where {column} is {quoted(value, 60)}")
        found.append(limit.apply(titled, confidence, only_if_clear=True).model_copy(update={"name": value}))

    def room(finding: Finding) -> tuple[bool, float]:
        """The sort key: failed slices first, and then by their margin to the limit."""
        if finding.estimate is None or finding.limit is None:  # the slice could not be scored
            return finding.passed, -math.inf
        return finding.passed, (finding.estimate.value - finding.limit) * (-1 if limit.is_ceiling else 1)

    found.sort(key=room)
    failed = sum(not finding.passed for finding in found)
    unclear = sum(finding.unclear for finding in found)
    if failed:
        reason = f"{found[0].reason} (failed: {failed} of {counted(len(found), 'slice')})"
    else:
        reason = f"none of {counted(len(found), 'slice')} by {column} clearly misses {limit.name}"
        if unclear:
            reason += f" ({unclear} of them may, on too few rows to tell)"
    return Finding(name=f"{limit.name}, by {column}", passed=not failed, reason=reason, slices=found)
