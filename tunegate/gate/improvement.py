"""The gate's first requirement: the candidate is provably better than the baseline, or may do with being not worse."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tunegate.config.gate import Gate, Refresh
from tunegate.gate.findings import ROUNDING, Finding, change, figures, shown
from tunegate.gate.judge import JudgeSummary
from tunegate.gate.scores import ACCURACY, BASE, CANDIDATE, CHAMPION, LOSS, ScoredSet, Scores
from tunegate.gate.sequential import Looks
from tunegate.gate.statistics import compare
from tunegate.store.tables import Keys
from tunegate.wording import capitalised

LOSS_CAP = 3.0
"""The most that one label's loss counts, in nats. The model then gives the label a chance of 5%, and is wrong."""
_TIE = 0.25
"""In standard errors. Refreshing on a smaller gain made production no fresher, and more often worse."""


@dataclass(frozen=True)
class Evidence:
    today: ScoredSet
    champion: int | None = None
    retained: ScoredSet | None = None
    """The rows that the champion was judged on."""
    check_sets: dict[int, ScoredSet] = field(default_factory=dict)
    """The rows of each check that has its own, by its place in `gate.checks`."""
    base_name: str = "the base model"
    rolled_back_parent: str | None = None
    has_labels: bool = False
    judge: JudgeSummary | None = None
    growth: float = 0.0
    """The share by which the candidate's data is larger than the champion's."""
    is_undecided: bool = False
    replaces_erased: bool = False
    """The champion was trained on rows that have been erased since."""
    looks: Looks | None = None
    """The earlier looks at this version."""
    other_looks: Sequence[Looks] = ()
    """The looks at other versions, of which those on the same rows make this one a reroll."""

    def baselines(self) -> dict[str, str]:
        """The name of each baseline in a sentence. The first is the baseline to beat."""
        return ({CHAMPION: f"version {self.champion}"} if self.champion else {}) | {BASE: self.base_name}


@dataclass(frozen=True)
class Improvement:
    finding: Finding
    looks: Looks | None
    is_refresh: bool = False
    is_unproven: bool = False
    """There are too few rows to tell, and the mean is better by the margin, or was at the first look."""
    rows_needed: int | None = None


def judge_improvement(policy: Gate, evidence: Evidence) -> Improvement:
    today, (baseline, name) = evidence.today, next(iter(evidence.baselines().items()))
    scores, title = today.scores(policy.metric, CANDIDATE, baseline), f"improves on {name}"
    looks, means = _looks(policy, evidence, scores.groups), compare(scores, baseline, None)
    confidence, limit = 1 - looks.level if looks else policy.confidence, policy.min_improvement * scores.per_token
    capped = _capped(policy, evidence, scores) if looks else None
    found = compare(capped or scores, baseline, confidence, always_pad=not looks)

    reason = change(means, name, today.title) + _accuracy_beside(policy, today, baseline)
    how = ""
    if capped:
        before, after = figures(LOSS, capped.mean(baseline), capped.mean(CANDIDATE))
        how = f", with each row's loss capped at {LOSS_CAP:g} ({before} before, {after} now)"
    if (found.value > ROUNDING) != (means.value > ROUNDING):
        reason += f", but {'fell' if found.value > ROUNDING else 'did not fall'} with each row's capped at {LOSS_CAP:g}"
    is_proven = found.at_least > limit + ROUNDING
    finding = Finding(name=title + how, passed=is_proven, reason=reason, estimate=found, limit=limit)
    if is_proven:
        return Improvement(finding, looks)

    margin = (policy.refresh or Refresh()).margin
    not_worse = -margin * scores.per_token
    if evidence.replaces_erased:
        finding.name, finding.limit = f"replaces {name}{how}", min(limit, not_worse)
        finding.passed, is_open = found.at_least > finding.limit, found.at_most > finding.limit
        proof = "is provably not" if finding.passed else "may be" if is_open else "is"
        finding.reason += (
            f". {capitalised(name)} was trained on erased rows, and this one {proof} worse by more than {margin:g}"
        )
        return Improvement(finding, looks, is_unproven=is_open and not finding.passed)
    if evidence.is_undecided and looks and found.value <= limit + ROUNDING < found.at_most:
        finding.reason += ", too few to rule out a gain"
        return Improvement(finding, looks, is_unproven=True)
    if found.value <= limit + ROUNDING or not confidence:
        if found.value > ROUNDING:
            finding.reason += f", which is less than gate.min_improvement ({policy.min_improvement:g})"
        return Improvement(finding, looks)

    has_grown = policy.refresh and evidence.champion and evidence.growth >= policy.refresh.growth - ROUNDING
    is_no_tie = found.value > max(ROUNDING, _TIE * found.standard_error)
    if has_grown and is_no_tie and found.at_least > not_worse:
        reason += f". This is a refresh and no proven gain: the data has grown by {evidence.growth:.0%}"
        reason += f", and it is provably not worse by more than {margin:g}"
        finding = Finding(name=f"refreshes {name}{how}", passed=True, reason=reason, estimate=found, limit=not_worse)
        return Improvement(finding, looks, is_refresh=True)
    needed_rows = float(f"{found.rows_needed(limit + ROUNDING, confidence):.2g}")
    finding.reason += f", too few to tell that from chance: about {needed_rows:,.0f} would be needed"
    return Improvement(finding, looks, is_unproven=True, rows_needed=int(needed_rows))


def _capped(policy: Gate, evidence: Evidence, scores: Scores) -> Scores | None:
    """The losses of labels, capped. None where the plain scores decide.

    A mislabelled row costs a sharper model many nats, so a few of them would hide a gain on all the others. The cap
    would itself hide a gain on a champion that is mostly wrong, and a margin is stated in the plain loss.
    """
    if not (evidence.has_labels and policy.metric == LOSS) or policy.min_improvement:
        return None
    if np.median(scores.totals[CHAMPION]) >= LOSS_CAP:
        return None
    return replace(scores, totals={model: np.minimum(each, LOSS_CAP) for model, each in scores.totals.items()})


def _looks(policy: Gate, evidence: Evidence, groups: Keys) -> Looks | None:
    """The looks at the candidate, this one included. None if it is judged once, at the gate's whole error rate."""
    if not (policy.wait and policy.confidence and evidence.champion):
        return None
    test, earlier = (evidence.champion, policy.metric, policy.confidence), evidence.looks
    if earlier and (earlier.champion, earlier.metric, earlier.confidence) == test:
        return earlier.again(groups)
    return Looks.begin(*test, groups, evidence.other_looks)


def _accuracy_beside(policy: Gate, scored: ScoredSet, baseline: str) -> str:
    """A clause with the accuracy, if that was measured and is not the gate's metric."""
    if policy.metric == ACCURACY or (ACCURACY, CANDIDATE) not in scored.row_scores:
        return ""
    now = scored.scores(ACCURACY, CANDIDATE).mean(CANDIDATE)
    if baseline != CHAMPION:
        return f" (accuracy {shown(ACCURACY, now)})"
    before, after = figures(ACCURACY, scored.scores(ACCURACY, CHAMPION).mean(CHAMPION), now)
    return f" (accuracy {after} for both)" if before == after else f" (accuracy from {before} to {after})"
