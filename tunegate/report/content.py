"""All that a report says, whatever its format: the verdict, the training, and what has changed."""

import math
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple, Self

from tunegate.answers.base import Answers
from tunegate.answers.calibration import FALSE_ALARMS, Calibration, Coverage
from tunegate.config.methods import METHODS
from tunegate.config.metrics import JUDGE
from tunegate.config.schema import Pipeline
from tunegate.evaluation.corrections import CorrectionScores
from tunegate.evaluation.highlights import Case, Highlights
from tunegate.gate.findings import PERCENTAGES, Finding, shown, spoken
from tunegate.gate.judge import JudgeSummary
from tunegate.gate.scores import BASE, CANDIDATE, CHAMPION, TAKEOVER
from tunegate.gate.takeover import Proof, percent
from tunegate.gate.verdict import Verdict
from tunegate.inspection.changes import Changes
from tunegate.outcome import Outcome
from tunegate.pipeline.fingerprint import RunPlan
from tunegate.pipeline.revisit import Judgement
from tunegate.registry.registry import Registry
from tunegate.registry.version import Report, Search
from tunegate.report.mistakes import Mistakes
from tunegate.training.job import Curves
from tunegate.wording import capitalised, counted, duration, excerpt

_SAMPLES = 4
ROLLOUT_MEASURES = {
    "reward": "Reward",
    "answer_tokens": "Tokens in an answer",
    "kl": "Distance from the reference (KL a token)",
}


class Gallery(NamedTuple):
    title: str
    metric: str
    cases: list[Case]


class OtherVersion(NamedTuple):
    number: int
    is_undecided: bool
    reason: str

    @property
    def status(self) -> str:
        return "undecided" if self.is_undecided else "rejected"


@dataclass(frozen=True)
class ReportContent:
    names: dict[str, str]
    """The name of the candidate, of the champion if there was one, and of the base."""
    outcome: Outcome
    verdict: Verdict
    confidence: float | None
    report: Report
    curves: Curves
    champion_curves: Curves | None
    changes: Changes | None
    highlights: Highlights | None
    forgotten: Highlights | None
    rows_title: str
    answers: Answers
    mistakes: Mistakes | None
    calibration: Calibration | None
    others: list[OtherVersion]
    judge: JudgeSummary | None
    search: Search | None
    proofs: dict[str, Proof]
    """By the model, if there is a fallback."""
    against_fallback: JudgeSummary | None
    corrections: CorrectionScores | None

    @classmethod
    def of(cls, pipeline: Pipeline, plan: RunPlan, judgements: list[Judgement], outcome: Outcome) -> Self:
        """The report is about the outcome's version, and lists the other versions that the run has judged."""
        registry = Registry.of(pipeline)
        records = plan.eval_plan.records
        [chosen] = (each for each in judgements if each.version.number == outcome.version)
        comparison, verdict = chosen.comparison, chosen.verdict
        candidate = registry.folder(comparison.candidate)
        champion = registry.folder(comparison.champion) if comparison.champion else None
        names = {CANDIDATE: f"Version {outcome.version}"}
        if verdict.baseline:
            names[CHAMPION] = f"Version {verdict.baseline}"
        names[BASE] = capitalised(candidate.report().base_name.removeprefix("the "))
        return cls(
            names=names,
            outcome=outcome,
            verdict=verdict,
            confidence=pipeline.gate.confidence,
            report=candidate.report(),
            curves=candidate.curves(),
            champion_curves=champion.curves() if champion else None,
            changes=Changes.between(champion, candidate, records.table, _SAMPLES) if champion else None,
            highlights=comparison.highlights,
            forgotten=comparison.forgotten,
            rows_title=comparison.today.title,
            answers=records.answers,
            mistakes=Mistakes.of(comparison.today, records.answers, names),
            calibration=candidate.answers().calibration,
            judge=comparison.today.judge,
            search=candidate.search(),
            proofs={model: own.proof for model, own in comparison.sampled.items()},
            corrections=comparison.corrections,
            against_fallback=comparison.against_fallback,
            others=[
                OtherVersion(each.version.number, each.version.number in outcome.undecided, each.verdict.reasons[0])
                for each in sorted(judgements, key=lambda each: -each.version.number)
                if each is not chosen
            ],
        )

    @property
    def baseline(self) -> str:
        return self.names.get(CHAMPION, self.names[BASE])

    def scores(self) -> dict[str, list[str]]:
        """For each metric, a cell for each model in `names`."""
        models = [self.verdict.metrics[model] for model in self.names]
        return {
            spoken(metric): [figure(own[metric], metric) if metric in own else "not measured" for own in models]
            for metric, mean in models[0].items()
            if metric != TAKEOVER  # which is measured on other rows
            and (mean is not None or METHODS[self.report.method].reads != "prompts")  # which may have no loss
        }

    def galleries(self) -> list[Gallery]:
        today, forgotten = self.highlights, self.forgotten
        if today is None:
            return []
        better, worse = ("it won", "it lost") if today.metric == JUDGE else ("improved most", "worsened most")
        found = [
            Gallery(f"Rows that {better}", today.metric, today.better),
            Gallery(f"Rows that {worse}", today.metric, today.worse),
        ]
        if forgotten and _texts(forgotten.worse) != _texts(today.worse):
            title = f"Rows that worsened most, of those that {self.baseline.lower()} was judged on"
            found.append(Gallery(title, forgotten.metric, forgotten.worse))
        return found

    def coverage(self) -> list[list[str]]:
        """A table, with its header, of the share of messages that can be handled automatically."""
        header = ["For a precision of", "Share of messages", "With a confidence from", "Precision that the rows prove"]
        rows = [_coverage_row(each) for each in self.calibration.coverage] if self.calibration else []
        return [header, *rows] if rows and not self.proofs else []  # with a fallback, the rows are mostly hard cases

    def about_coverage(self) -> str:
        return (
            f"Of {counted(self.calibration.rows if self.calibration else 0, 'held-out row')}, surest first. "
            "The last column is a 95% lower bound, which is far below the aim when the rows are few."
        )

    def about_scope(self) -> str | None:
        if not (scope := self.calibration and self.calibration.scope):
            return None
        features = "its embedding and its n-grams" if self.report.traits.is_classifier else "its n-grams"
        measure = f"is the cosine of {features} to the nearest label's centroid, less most of its mean over all labels"
        if self.answers.value_metric:
            measure = "falls with the share of its words, and pairs of words, that the training rows lack"
        others = scope.rows - scope.held_out
        pooled = f", and {counted(others, 'training row')}, each measured without itself" if others else ""
        return (
            f"A message's familiarity {measure}. Below {scope.threshold:.2f} it is out of scope, and the median is "
            f"{scope.median:.2f}. That threshold is set so that about {FALSE_ALARMS:.0%} of messages like the data "
            "fall below it, from "
            f"{counted(scope.held_out, 'held-out row')}{pooled}. It flags {scope.flagged:,} of the held-out rows. "
            "No off-topic message was tried, so the share of those that it catches is not known."
        )

    def is_wrong(self, case: Case, answer: str) -> bool:
        """Whether to mark an answer as wrong.

        Free text may differ from the expected answer and be right, so it is never marked.
        """
        return self.mistakes is not None and self.answers.normalise(answer) != self.answers.normalise(case.expected)

    def training(self) -> str:
        report, done = self.report, self.report.training
        start = report.start or report.base_name
        if not done.learning_rate:
            return (
                f"Fitted on {report.trained_on} in {duration(done.seconds)}, on the frozen encoder {report.base.name}."
            )
        kept = f" Early stopping kept step {done.best_step:,}." if done.best_step else ""
        return (
            f"Trained from {start} on {report.trained_on}: {counted(done.steps, 'step')} in "
            f"{duration(done.seconds)} on the {done.device.upper()}, at a peak rate of {done.learning_rate:.2g}.{kept}"
        )

    def about_rollouts(self) -> str | None:
        """A sentence on how GRPO's rollouts changed from the first tenth of the steps to the last."""
        if "reward" not in (measures := self.curves.measures):
            return None
        count = max(1, len(measures["reward"]) // 10)
        reward, length, distance = (
            " to ".join(f"{round(fmean(part), 3):.3g}" for part in (measures[name][:count], measures[name][-count:]))
            for name in ROLLOUT_MEASURES
        )
        return (
            f"From the first steps to the last, the rollouts' reward went from {reward}, their length from {length} "
            f"tokens, and their distance from the reference from {distance} nats a token."
        )

    def about_corrections(self) -> str | None:
        if not (found := self.corrections):
            return None
        of_all = counted(found.corrections, "past correction")
        tried = of_all if found.tried == found.corrections else f"{found.tried:,} that were tried of the {of_all}"
        before = f", and {self.baseline.lower()} gets {found.right[CHAMPION]:,}" if CHAMPION in found.right else ""
        return (
            f"{self.names[CANDIDATE]} gets {found.right[CANDIDATE]:,} of {tried} right{before}. "
            "Corrections are trained on, so they are no evidence at the gate."
        )

    def takeover(self) -> list[list[str]]:
        """A table, with its header, of what each version's threshold takes over."""
        rows = [
            [
                self.names[model],
                f"{proof.threshold:.4g}",
                f"{proof.share:.0%}",
                f"{percent(proof.disagreement)}, at most {percent(proof.at_most)}",
                f"{proof.requests:,}, with {proof.messages:,} distinct and new",
            ]
            for model, proof in self.proofs.items()
            if proof.threshold is not None
        ]
        return (
            [["", "From a confidence of", "Answers", "Requests that differ", "Sampled requests"], *rows] if rows else []
        )

    def about_takeover(self) -> list[str]:
        if not (said := self.verdict.about_takeover):
            return []
        return [f"{capitalised(said)}.", *self.about_judge(self.against_fallback)]

    def about_judge(self, judge: JudgeSummary | None) -> list[str]:
        if not judge:
            return []
        unequal = judge.pairs - judge.identical
        (ours, theirs) = judge.mean_characters
        length = (
            f"The longer answer won {judge.longer_won:,} of the {judge.decided:,} decided pairs of unequal length. "
        )
        length += f"{self.names[CANDIDATE]} writes {ours:,.0f} characters on average, and the other {theirs:,.0f}."
        if judge.share_if_not_longer is not None:
            rows = counted(judge.not_longer, "row")
            length += f" On the {rows} where it is not longer, it has {judge.share_if_not_longer:.0%} of the wins."
        return [
            f"{self.names[CANDIDATE]} won {judge.won:,}, lost {judge.lost:,} and tied "
            f"{unequal - judge.won - judge.lost:,} of {counted(unequal, 'pair')} of different answers. "
            f"On {counted(judge.identical, 'row')}, the answers were the same.",
            f"The order of the answers changed the judge's mind on {judge.changed_by_order:,} of those pairs. "
            f"Of its {counted(judge.votes, 'verdict')}, {judge.missing_votes:,} failed or could not be read.",
            f"The judge may merely prefer length, so read its reasons. {length}" if judge.may_prefer_length else length,
        ]

    def trials(self) -> list[list[str]]:
        """A table, with its header, of the candidates of a search."""
        if not (search := self.search):
            return []
        sign, measured = (-1, "Reward") if "reward" in self.curves.measures else (1, "Loss")
        rows = (
            [
                each.name,
                search.outcome_of(each) + (f": {excerpt(each.error, 160)}" if each.error else ""),
                f"{each.steps:,}",
                figure(None if each.watched_loss is None else sign * each.watched_loss),
            ]
            for each in search.trials
        )
        return [
            ["Candidate", "Outcome", "Steps", f"{measured} on {self.report.split['search']:,} rows set aside"],
            *rows,
        ]

    def about_intervals(self) -> str:
        meaning = "A signed figure is the candidate's improvement, so above zero is better."
        if self.confidence:
            meaning += f" Each end of an interval holds with {self.confidence * 100:g}% confidence."
        if looks := self.verdict.looks:
            meaning += (
                f" The improvement's are taken at {(1 - looks.level) * 100:.4g}%, since all looks at a version "
                f"share one error rate, and this is look {len(looks.taken)}."
            )
        if any("capped at" in finding.name for finding in self.verdict.findings):
            meaning += (
                f" The test counts no row's loss as more than {self.answers.loss_cap:g}, or a few mislabelled rows "
                "would hide a gain on all the others. The scores are the plain losses, and so may be higher."
            )
        return meaning


def _coverage_row(coverage: Coverage) -> list[str]:
    """The threshold and the proven precision are rounded down, so that both still hold."""
    cells = [f"{coverage.precision:.0%}", f"{coverage.share:.0%}"]
    if coverage.threshold is None:
        return [*cells, "", ""]
    threshold = math.floor(coverage.threshold * 1e4) / 1e4
    proven = math.floor((coverage.proven_precision or 0) * 1e3) / 1e3
    return [*cells, f"{threshold:g}", f"{proven:.1%}"]


def _texts(cases: list[Case]) -> set[tuple[str, str]]:
    return {(case.prompt, case.expected) for case in cases}


def figure(value: float | None, metric: str = "", signed: bool = False) -> str:
    if value is None or math.isnan(value):
        return "none"
    if metric in PERCENTAGES and math.isfinite(value):
        return f"{round(value, 3) + 0.0:+.1%}" if signed else shown(metric, value)
    return format(round(value, 6) + 0.0, "+.3g" if signed else ".3g").replace("inf", "∞")


def interval(finding: Finding) -> str:
    """The measured value, and its bounds if it has any."""
    found = finding.estimate
    if found is None:
        return ""
    value, low, high = (
        figure(each, found.metric, found.baseline is not None) for each in (found.value, found.at_least, found.at_most)
    )
    return value if found.at_least == found.at_most else f"{value} ({low} to {high})"
