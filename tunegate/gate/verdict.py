"""The decision: a pure function of scores and policy."""

import math

from pydantic import BaseModel

from tunegate.config.schema import Gate
from tunegate.gate.scores import BASE, CANDIDATE, CHAMPION, Scores
from tunegate.gate.statistics import Comparison, compare

_ROUNDING = 1e-5  # packing changes the order of sums, so two copies of one model differ by about this much
_BASE_NAME = "the base model"


class Check(BaseModel):
    name: str
    passed: bool
    reason: str
    comparison: Comparison | None = None


class Verdict(BaseModel):
    checks: list[Check]
    metrics: dict[str, dict[str, float | None]]
    rival: int | None
    """The champion that the candidate was judged against."""

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    @property
    def reasons(self) -> list[str]:
        return [check.reason for check in self.checks if check.passed == self.passed]


def decide(policy: Gate, today: Scores, *, champion: int | None = None, retained: Scores | None = None) -> Verdict:
    """`retained` are the scores on the rows that the champion was judged on."""
    means = {model: today.mean(model) for model in today.losses}
    metrics = {model: {"loss": mean if math.isfinite(mean) else None} for model, mean in means.items()}
    name = f"version {champion}"
    if unscored := _unscored(today, "held-out rows"):
        checks = [unscored]
    elif champion is None:
        checks = [_improves(policy, today, BASE, _BASE_NAME)]
        if checks[0].passed and policy.min_improvement < 0:  # "not worse than" is no reason to ship a first adapter
            checks.append(_beats_base(today))
    else:
        checks = [_improves(policy, today, CHAMPION, name), _beats_base(today)]
        if policy.retention is not None and retained is not None:
            checks.append(_retains(policy, policy.retention, retained, name))
    return Verdict(checks=checks, metrics=metrics, rival=champion)


def _unscored(scores: Scores, rows: str) -> Check | None:
    if not len(scores):
        return Check(name="scores", passed=False, reason=f"none of the {rows} can be scored by both models")
    for model in (CANDIDATE, *scores.losses):
        if not math.isfinite(scores.mean(model)):
            return Check(
                name="scores", passed=False, reason=f"the {model} has a missing or non-finite loss on the {rows}"
            )
    return None


def _improves(policy: Gate, scores: Scores, rival: str, name: str) -> Check:
    found = compare(scores, rival, policy.confidence)
    margin = policy.min_improvement + _ROUNDING
    passed, reason = found.at_least > margin, _change(found, name)
    if not passed and found.improvement > margin and policy.confidence:
        needed = float(f"{found.rows_needed(margin, policy.confidence):.2g}")
        reason += f", too few to tell that from chance: about {needed:,.0f} would be needed"
    elif not passed and found.improvement > _ROUNDING:
        reason += f", which is less than gate.min_improvement ({policy.min_improvement:g})"
    return Check(name=f"improves on {name}", passed=passed, reason=reason, comparison=found)


def _beats_base(scores: Scores) -> Check:
    found = compare(scores, BASE, None)
    passed = found.improvement > _ROUNDING
    return Check(name="beats the base model", passed=passed, reason=_change(found, _BASE_NAME), comparison=found)


def _retains(policy: Gate, allowance: float, scores: Scores, name: str) -> Check:
    if not len(scores):
        reason = f"retention was not checked: none of the rows that {name} was judged on is still held out"
        return Check(name="retention", passed=True, reason=reason)
    if unscored := _unscored(scores, f"rows that {name} was judged on"):
        return unscored
    found = compare(scores, CHAMPION, policy.confidence)
    passed, reason = found.at_most >= -allowance, _change(found, name, "rows that it was judged on")
    if not passed:
        reason += ". If those answers were changed on purpose, set gate.retention: null for one run"
    return Check(name="retention", passed=passed, reason=reason, comparison=found)


def _change(found: Comparison, rival: str, rows: str = "held-out rows") -> str:
    where = f"on {found.rows:,} {rows}"
    if abs(found.improvement) <= _ROUNDING:
        return f"loss stayed at {found.rival:.3g} ({rival}) {where}"
    digits = next(n for n in range(3, 18) if f"{found.rival:.{n}g}" != f"{found.candidate:.{n}g}")
    verb = "fell" if found.improvement > 0 else "rose"
    return f"loss {verb} from {found.rival:.{digits}g} ({rival}) to {found.candidate:.{digits}g} {where}"
