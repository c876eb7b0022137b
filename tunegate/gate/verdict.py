"""The gate's decision: a pure function of the scores and the policy."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from pydantic import BaseModel

from tunegate.answers.base import FreeText
from tunegate.config.gate import Gate
from tunegate.config.metrics import JUDGE
from tunegate.gate.checks import apply_check
from tunegate.gate.findings import ROUNDING, Finding, change, figures, on_rows, spoken, unscored
from tunegate.gate.improvement import Evidence, judge_improvement
from tunegate.gate.scores import (
    ACCURACY,
    BASE,
    CANDIDATE,
    CHAMPION,
    CHOSEN_LOSS,
    LOSS,
    TAKEOVER,
    Predictions,
    ScoredSet,
    Scores,
)
from tunegate.gate.sequential import FIRST_LOOK, Looks
from tunegate.gate.statistics import chance_of_agreeing, compare
from tunegate.gate.takeover import as_scores
from tunegate.wording import quoted


class Verdict(BaseModel):
    findings: list[Finding]
    metrics: dict[str, dict[str, float | None]]
    baseline: int | None
    """The champion that the candidate was judged against."""
    looks: Looks | None = None
    undecided: bool = False
    """The candidate fails only because its gain is not proven, and later rows may prove it."""
    rows_needed: int | None = None
    refresh: bool = False
    """The candidate's gain is not proven, and gate.refresh accepts it."""
    about_takeover: str | None = None

    @property
    def passed(self) -> bool:
        return all(finding.passed for finding in self.findings)

    @property
    def reasons(self) -> list[str]:
        reasons = (finding.reason for finding in self.findings if finding.passed == self.passed)
        return list(filter(None, dict.fromkeys([*reasons, self.about_takeover if self.passed else None])))


def decide(policy: Gate, evidence: Evidence) -> Verdict:
    today, baselines = evidence.today, evidence.baselines()
    verdict = Verdict(
        findings=[], metrics=today.means(), baseline=evidence.champion, about_takeover=evidence.about_takeover
    )
    if parent := evidence.rolled_back_parent:
        reason = f"it continues the weights of {parent}, which has been rolled back. Train again with --force"
        verdict.findings.append(Finding(name="parent", passed=False, reason=reason))
    # Rows that have no expected answer have no loss.
    needed = [scores for model in (CANDIDATE, *baselines) if len(scores := today.scores(LOSS, model))]
    for scores in (*needed, today.scores(policy.metric, CANDIDATE, *baselines)):
        if problem := unscored("scores", scores, today.title):
            verdict.findings.append(problem)
            return verdict

    tested = policy, evidence
    if any(each.proof.threshold is not None for each in evidence.sampled.values()):
        shares = as_scores(evidence.sampled)
        for model in evidence.sampled:
            verdict.metrics[model] |= shares.means()[model]
        if problem := unscored("takeover", shares.scores(TAKEOVER, CANDIDATE), shares.title):
            verdict.findings.append(problem)
            return verdict
        tested = _by_takeover(policy, evidence, shares) if evidence.champion else tested
    gain = judge_improvement(*tested)
    others = list(_other_findings(policy, evidence, has_improved=gain.finding.passed))
    is_otherwise_sound = all(finding.passed for finding in (*verdict.findings, *others))
    verdict.looks, verdict.refresh, verdict.rows_needed = gain.looks, gain.is_refresh, gain.rows_needed
    may_wait = tested[0].wait > 0 and gain.looks is not None
    verdict.undecided = gain.is_unproven and may_wait and is_otherwise_sound
    if gain.is_unproven and not verdict.undecided:
        gain.finding.reason += ". Add rows, or promote it yourself"
    if (judge := evidence.judge) and judge.missing_votes and policy.metric == JUDGE:
        tries = f"{judge.missing_votes:,} of {judge.votes:,} tries"
        gain.finding.reason += f". The judge gave no readable verdict in {tries}, which count as losses"
    if evidence.simple_baseline:
        gain.finding.reason += f". {evidence.simple_baseline}"
    verdict.findings += [gain.finding, *others]
    return verdict


def _by_takeover(policy: Gate, evidence: Evidence, shares: ScoredSet) -> tuple[Gate, Evidence]:
    """Once a version has a threshold, the held-out rows are mostly hard cases, and the share taken over decides.

    No version waits for more of the sample: each further look would be another chance at a lucky threshold.
    """
    by_share = policy.model_copy(update={"metric": TAKEOVER, "min_improvement": 0.0, "wait": 0})
    return by_share, replace(evidence, today=shares, answers=FreeText())


def _other_findings(policy: Gate, evidence: Evidence, *, has_improved: bool) -> Iterator[Finding]:
    """All that the gate requires besides the improvement."""
    today, baselines = evidence.today, evidence.baselines()
    if evidence.answers.must_beat_commonest and today.predictions and not evidence.champion:
        commonest = evidence.answers.commonest(today.predictions.expected)
        if metric := evidence.answers.value_metric:
            yield _beats_commonest_values(policy, today, today.predictions, commonest, metric)
        else:
            yield _beats_commonest_label(policy, today, today.predictions, commonest)
    if evidence.champion or policy.min_improvement < 0:  # "not worse than" is no reason to ship a first adapter
        yield _beats_base(policy, today, baselines[BASE])
    if policy.likelihood_drop is not None:
        yield from (_stays_likely(policy, policy.likelihood_drop, today, *baseline) for baseline in baselines.items())
    if evidence.retained and policy.retention is not None:
        # Preference methods also face their reference: a champion that had another reference is easy to beat.
        for baseline, name in baselines.items():
            if (LOSS, baseline) in evidence.retained.row_scores:
                yield _retention(policy, policy.retention, evidence.retained, baseline, name, has_improved=has_improved)
    for place, check in enumerate(policy.checks):
        yield from apply_check(check, evidence.check_sets[place] if check.data else today, baselines, policy.confidence)


def _beats_commonest_label(policy: Gate, scored: ScoredSet, predictions: Predictions, label: str) -> Finding:
    """Require a higher accuracy than the majority-class baseline.

    A model that has only learnt the format of the labels beats the base model, but fails this.
    """
    count = int((predictions.expected == label).sum())
    answers = predictions.answers[CANDIDATE]
    rows = len(predictions.expected)
    right = int((answers == predictions.expected).sum())
    ours, trivial = figures(ACCURACY, right / rows, count / rows)
    reason = f"accuracy is {ours} {on_rows(rows, scored.title)}, and {trivial} by always answering {quoted(label, 60)}"
    passed = right > count or right == rows  # a few rows cannot show more than that all are right
    if passed and right < rows and policy.confidence:
        chance = chance_of_agreeing(predictions.expected, answers, scored.groups)
        passed = chance <= (1 - policy.confidence) * FIRST_LOOK
        reason += "" if passed else ", which may be chance"
    if not passed:
        reason += ". Check that the labels belong to their rows, train for longer, or add rows"
    return Finding(name="beats the commonest label", passed=passed, reason=reason)


def _beats_commonest_values(
    policy: Gate, scored: ScoredSet, predictions: Predictions, commonest: str, metric: str
) -> Finding:
    """The same for JSON answers, by the F1 of their values."""
    given = predictions.answers[CANDIDATE]
    both = replace(predictions, answers={CANDIDATE: given, BASE: np.full(len(given), commonest, object)})
    found = compare(both.f1_scores(metric, scored.groups, [CANDIDATE, BASE]), BASE, policy.confidence)
    ours, trivial = figures(metric, found.candidate, found.baseline or 0)
    where = on_rows(found.rows, scored.title)
    reason = f"{spoken(metric)} is {ours} {where}, and {trivial} by always answering {quoted(commonest, 120)}"
    passed = found.at_least > ROUNDING or bool((given == predictions.expected).all())
    if not passed:
        reason += ", which may be chance" if found.value > ROUNDING else ""
        reason += ". Check that the answers belong to their rows, train for longer, or add rows"
    return Finding(name="beats the commonest answer", passed=passed, reason=reason)


def _beats_base(policy: Gate, scored: ScoredSet, name: str) -> Finding:
    found = compare(scored.scores(policy.metric, CANDIDATE, BASE), BASE, policy.confidence)
    reason = change(found, name, scored.title)
    return Finding(name=f"beats {name}", passed=found.value > ROUNDING, reason=reason, estimate=found, limit=0)


def _stays_likely(policy: Gate, allowance: float, scored: ScoredSet, baseline: str, name: str) -> Finding:
    """Require that the loss on the chosen answers rises by at most `allowance` over the baseline's.

    A preference loss also falls when both answers become unlikely, and the model then writes neither.
    """
    scores = scored.scores(CHOSEN_LOSS, CANDIDATE, baseline)
    title = f"the chosen answers stay as likely as under {name}"
    if problem := unscored(title, scores, scored.title):
        return problem
    found = compare(scores, baseline, policy.confidence)
    passed = found.value >= -allowance - ROUNDING
    reason = change(found, name, scored.title)
    if not passed:
        reason += (
            f", more than gate.likelihood_drop allows ({allowance:g}). Lower train.learning_rate, or raise train.beta"
        )
    return Finding(name=title, passed=passed, reason=reason, estimate=found, limit=-allowance)


def _retention(
    policy: Gate, allowance: float, scored: ScoredSet, baseline: str, name: str, *, has_improved: bool
) -> Finding:
    """Test for forgetting: fail if the champion's held-out rows provably worsened by more than `allowance`."""
    scores = _retained_scores(scored, baseline)
    title = "retention" if baseline == CHAMPION else f"retention, against {name}"
    if problem := unscored(title, scores, scored.title):
        return problem
    found = compare(scores, baseline, policy.confidence)
    limit = -allowance * scores.per_token
    where = scored.title.replace("the champion", "it") if baseline == CHAMPION else scored.title
    passed = found.at_most >= limit - ROUNDING
    reason = change(found, name, where)
    if not passed and has_improved:  # otherwise it would be rejected all the same
        reason += ". If those answers were changed on purpose, set gate.retention: null for one run"
    if unclear := passed and has_worsened(scored, baseline, allowance):
        reason += ", too few to tell that from chance"
    return Finding(name=title, passed=passed, unclear=unclear, reason=reason, estimate=found, limit=limit)


def _retained_scores(retained: ScoredSet, baseline: str) -> Scores:
    """By the accuracy if that was asked for, and otherwise by the loss."""
    return retained.scores(ACCURACY if (ACCURACY, baseline) in retained.row_scores else LOSS, CANDIDATE, baseline)


def has_worsened(retained: ScoredSet, baseline: str, allowance: float) -> bool:
    """Whether these rows worsened by more than they may, clearly or not."""
    scores = _retained_scores(retained, baseline)
    return compare(scores, baseline, None).value < -allowance * scores.per_token - ROUNDING
