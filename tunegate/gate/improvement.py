"""The gate's first requirement: a test of superiority over the baseline, or in some cases of non-inferiority.

The candidate is compared with the champion, or with the base model if there is none, on the same rows. It passes if the
lower confidence bound of its gain exceeds `gate.min_improvement`. Against a champion, the confidence level comes from
alpha spending over the looks at this version, and some kinds of answer have each row's loss capped.

Two cases pass a non-inferiority test instead, in which the lower bound only has to exceed minus a margin. One is a
champion that was trained on erased rows. The other is a refresh: the data has grown by `gate.refresh.growth`, and the
mean gain is positive and no tie. A candidate whose mean is good enough but whose bound is not is "unproven", with an
estimate of the rows that it would need, and `verdict.py` may leave it undecided.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from pydantic import BaseModel

from tunegate.answers.base import Answers, FreeText
from tunegate.config.gate import Gate, Refresh
from tunegate.gate.findings import ROUNDING, Finding, change, figures, on_rows, shown
from tunegate.gate.judge import JudgeSummary
from tunegate.gate.scores import ACCURACY, BASE, CANDIDATE, CHAMPION, LOSS, Predictions, ScoredSet, Scores
from tunegate.gate.sequential import Looks
from tunegate.gate.statistics import compare, measure
from tunegate.gate.takeover import OnSample
from tunegate.store.tables import Keys
from tunegate.wording import capitalised, counted

_TIE = 0.25
"""In standard errors. Refreshing on a smaller gain made production no fresher, and more often worse."""


class SimpleBaseline(BaseModel):
    """What a linear classifier gets on a language model's held-out labels, from the same training rows."""

    encoder: str | None
    """None if it read only n-grams."""
    rows: int
    accuracy: float
    own_accuracy: float
    is_clearly_better: bool

    def __str__(self) -> str:
        theirs, ours = figures(ACCURACY, self.accuracy, self.own_accuracy)
        name = "simple classifier" if self.encoder else "classifier of n-grams"
        advice = ", so try method: classify" if self.is_clearly_better else ""
        return f"A {name} gets {theirs} {on_rows(self.rows, 'held-out rows')}, where this version gets {ours}{advice}"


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
    answers: Answers = field(default_factory=FreeText)
    judge: JudgeSummary | None = None
    simple_baseline: SimpleBaseline | None = None
    growth: float = 0.0
    """The share by which the candidate's data is larger than the champion's."""
    is_undecided: bool = False
    replaces_erased: bool = False
    """The champion was trained on rows that have been erased since."""
    looks: Looks | None = None
    """The earlier looks at this version."""
    other_looks: Sequence[Looks] = ()
    """The looks at other versions. Those that were judged on the same rows share their error rate with this one."""
    sampled: Mapping[str, OnSample] = field(default_factory=dict)
    """If there is a fallback: the candidate and the champion on the random sample."""
    about_takeover: str | None = None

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
    today = evidence.today
    (baseline, name) = next(iter(evidence.baselines().items()))
    scores = today.scores(policy.metric, CANDIDATE, baseline)
    title = f"improves on {name}"
    looks = _looks(policy, evidence, scores.groups)
    means = compare(scores, baseline, None)
    confidence = 1 - looks.level if looks else policy.confidence
    limit = policy.min_improvement * scores.per_token
    capped = _capped(policy, evidence, scores) if looks else None
    found = compare(capped or scores, baseline, confidence, always_pad=not looks)

    reason = change(means, name, today.title)
    if evidence.answers.has_classes and today.predictions:
        opening = _accuracy_first(policy, evidence, today.predictions)
        says_it_all = policy.metric == ACCURACY and evidence.champion
        reason = f"{opening} {on_rows(means.rows, today.title)}" if says_it_all else f"{opening}; {reason}"
    elif headline := _values_first(policy, evidence):
        reason = f"{headline}; {reason}"
    else:
        reason += _accuracy_beside(policy, today, baseline)
    cap, how = evidence.answers.loss_cap, ""
    if capped:
        before, after = figures(LOSS, capped.mean(baseline), capped.mean(CANDIDATE))
        how = f", with each row's loss capped at {cap:g} ({before} before, {after} now)"
    if (found.value > ROUNDING) != (means.value > ROUNDING):
        reason += f", but {'fell' if found.value > ROUNDING else 'did not fall'} with each row's capped at {cap:g}"
    is_proven = found.at_least > limit + ROUNDING
    finding = Finding(name=title + how, passed=is_proven, reason=reason, estimate=found, limit=limit)
    if is_proven:
        return Improvement(finding, looks)

    margin = (policy.refresh or Refresh()).margin
    not_worse = -margin * scores.per_token
    if evidence.replaces_erased:
        finding.name = f"replaces {name}{how}"
        finding.limit = min(limit, not_worse)
        finding.passed, is_open = found.at_least > finding.limit, found.at_most > finding.limit
        if finding.passed:
            proof = "is provably not"
        elif is_open:
            proof = "may be"
        else:
            proof = "is"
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
    """The scores with each row's loss capped, or None if the uncapped scores decide.

    A mislabelled row costs a more confident model many nats, so a few of them would hide a gain on all the others.
    There is no cap if the champion's median loss reaches it, since it would hide the gain, nor with
    `gate.min_improvement`, which is stated in the uncapped loss.
    """
    cap = evidence.answers.loss_cap
    if cap is None or policy.metric != LOSS or policy.min_improvement or np.median(scores.totals[CHAMPION]) >= cap:
        return None
    return replace(scores, totals={model: np.minimum(each, cap) for model, each in scores.totals.items()})


def _looks(policy: Gate, evidence: Evidence, groups: Keys) -> Looks | None:
    """The looks at the candidate, this one included. None for a first version, and if only the means are compared."""
    if not (policy.confidence and evidence.champion):
        return None
    test = (evidence.champion, policy.metric, policy.confidence)
    earlier = evidence.looks
    if earlier and (earlier.champion, earlier.metric, earlier.confidence) == test:
        return earlier.again(groups)
    return Looks.begin(*test, groups, evidence.other_looks)


def _accuracy_first(policy: Gate, evidence: Evidence, predictions: Predictions) -> str:
    """The candidate's accuracy with its interval, and the rows that it gets right and wrong unlike the champion."""
    found = measure(evidence.today.scores(ACCURACY, CANDIDATE), (1 + (policy.confidence or 0.95)) / 2)
    value, low, high = (shown(ACCURACY, each) for each in (found.value, found.at_least, found.at_most))
    clause = f"accuracy is {value} ({low} to {high})"
    if not evidence.champion:
        return clause
    ours, theirs = (predictions.answers[model] == predictions.expected for model in (CANDIDATE, CHAMPION))
    gained, lost = int((ours & ~theirs).sum()), int((theirs & ~ours).sum())
    before = shown(ACCURACY, evidence.today.scores(ACCURACY, CHAMPION).mean(CHAMPION))
    return (
        f"{clause} against version {evidence.champion}'s {before}, "
        f"with {counted(gained, 'row')} newly right and {lost:,} newly wrong"
    )


def _values_first(policy: Gate, evidence: Evidence) -> str | None:
    """The scores of the values in JSON answers, and the champion's F1 unless the gate's own clause has that."""
    found, metric = evidence.today.predictions, evidence.answers.value_metric
    headline = evidence.answers.headline(found.expected, found.answers[CANDIDATE]) if found else None
    if headline and metric and evidence.champion and policy.metric != metric:
        before = shown(metric, evidence.today.scores(metric, CHAMPION).mean(CHAMPION))
        return f"{headline}, against version {evidence.champion}'s F1 of {before}"
    return headline


def _accuracy_beside(policy: Gate, scored: ScoredSet, baseline: str) -> str:
    """A clause with the accuracy, if that was measured and is not the gate's metric."""
    if policy.metric == ACCURACY or (ACCURACY, CANDIDATE) not in scored.row_scores:
        return ""
    now = scored.scores(ACCURACY, CANDIDATE).mean(CANDIDATE)
    if baseline != CHAMPION:
        return f" (accuracy {shown(ACCURACY, now)})"
    before, after = figures(ACCURACY, scored.scores(ACCURACY, CHAMPION).mean(CHAMPION), now)
    return f" (accuracy {after} for both)" if before == after else f" (accuracy from {before} to {after})"
