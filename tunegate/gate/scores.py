"""Scores of several models on the same rows."""

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tunegate.config.metrics import JUDGE
from tunegate.store.tables import Keys, Mask, Texts, Values

CANDIDATE, CHAMPION, BASE = "candidate", "champion", "base"
LOSS, LOSS_PER_BYTE, BITS_PER_BYTE = "loss", "loss_per_byte", "bits_per_byte"
PREFERENCE_ACCURACY, CHOSEN_LOSS = "preference_accuracy", "chosen_loss"
ACCURACY, TAKEOVER = "accuracy", "takeover"
F1_OF_LABELS = MICRO_F1, MACRO_F1, FIELD_F1 = "micro_f1", "macro_f1", "field_f1"
"""`field_f1` is the micro F1 of a JSON answer's values."""
Counts = NDArray[np.float64]


class RowScores(NamedTuple):
    """One model's metric on each row. NaN where it is missing."""

    totals: Values
    weights: Values
    """The row's trained tokens or bytes for a loss, and otherwise its answers, which plain text has none of."""


@dataclass(frozen=True)
class Scores:
    """One metric, on one scale for all the models."""

    metric: str
    groups: Keys
    weights: Values
    totals: dict[str, Values]
    per_token: float = 1.0
    """The factor that converts a margin to this metric. Margins on a loss are stated per token."""
    is_same_text: bool = True
    label_counts: dict[str, Counts] | None = None
    """For an F1 of labels, which is no mean of independent scores: each model's `Predictions.counts`."""

    def __len__(self) -> int:
        return len(self.groups)

    def mean(self, model: str) -> float:
        return float(self.totals[model].sum() / self.weights.sum()) if len(self) else float("nan")

    def gains(self, baseline: str) -> Values:
        """How much better the candidate is on each row."""
        difference = self.totals[CANDIDATE] - self.totals[baseline]
        return -difference if is_loss(self.metric) else difference


@dataclass(frozen=True)
class Predictions:
    """Each row's last answer as it should be and as each model gave it, normalised."""

    expected: Texts
    answers: dict[str, Texts]
    compared: Callable[[str, str], tuple[Set[Any], Set[Any]]] = lambda expected, given: ({expected}, {given})
    """As `Answers.compared`."""

    def only(self, rows: Mask) -> "Predictions":
        answers = {model: own[rows] for model, own in self.answers.items()}
        return Predictions(self.expected[rows], answers, self.compared)

    def counts(self, model: str, metric: str = MACRO_F1) -> Counts:
        """Of shape (rows, 2, labels): twice the true positives, and the expected plus the answered.

        Summed over the rows, their ratio is each label's F1. The labels are the expected ones. For micro F1 all labels
        count as one, so that it is the macro F1 of these counts.
        """
        pairs = list(map(self.compared, self.expected, self.answers[model]))
        columns = {label: at for at, label in enumerate(sorted({label for wanted, _ in pairs for label in wanted}))}
        counts = np.zeros((len(pairs), 2, len(columns) if metric == MACRO_F1 else 1))
        for row, (wanted, given) in zip(counts, pairs, strict=True):
            for label in (*wanted, *given):
                if (column := columns.get(label) if metric == MACRO_F1 else 0) is not None:
                    row[:, column] += label in wanted and label in given, 1
        return counts

    def f1_scores(self, metric: str, groups: Keys, models: Sequence[str]) -> Scores:
        counts = {model: self.counts(model, metric) for model in models}
        totals = {model: macro_f1_by_row(each) for model, each in counts.items()}
        return Scores(metric, groups, np.ones(len(groups)), totals, label_counts=counts)


@dataclass(frozen=True)
class ScoredSet:
    """An eval set with every score that was measured on it."""

    title: str
    """The rows' name in a sentence, as in "held-out rows"."""
    groups: Keys
    row_scores: dict[tuple[str, str], RowScores]
    """The scores, by metric and model. From the judge, a baseline has its share of the wins over the candidate."""
    slice_values: dict[str, NDArray[np.object_]] = field(default_factory=dict)
    """The rows' values in each column that a check slices by."""
    predictions: Predictions | None = None

    def scores(self, metric: str, *models: str) -> Scores:
        """One metric for these models, on the rows where it has any weight.

        Models that cut the same text into different tokens have their losses compared per byte.
        """
        scale = self.row_scores[metric, models[0]].weights
        per_token, is_same_text = 1.0, True
        if metric == LOSS and self.tokens_differ(*models):
            tokens, metric = scale.sum(), LOSS_PER_BYTE
            scale = self.row_scores[metric, models[0]].weights
            per_token = tokens / scale.sum()
            apart = (np.abs(self.row_scores[metric, model].weights - scale).sum() for model in models)
            is_same_text = max(apart) <= 0.01 * scale.sum()
        rows = scale != 0
        totals = {model: self.row_scores[metric, model].totals[rows] for model in models}
        if metric == JUDGE and models[0] == CANDIDATE != models[-1]:
            totals[CANDIDATE] = scale[rows] - totals[models[-1]]
        if metric in F1_OF_LABELS and self.predictions and all(np.isfinite(each).all() for each in totals.values()):
            return self.predictions.only(rows).f1_scores(metric, self.groups[rows], models)
        return Scores(metric, self.groups[rows], scale[rows], totals, per_token, bool(is_same_text))

    def tokens_differ(self, *models: str) -> bool:
        counts = np.array([self.row_scores[LOSS, model].weights for model in models])
        return bool(models and np.isfinite(counts).all() and (counts != counts[0]).any())

    def means(self) -> dict[str, dict[str, float | None]]:
        """For each model, each metric. None stands for a missing or non-finite score."""
        found: dict[str, dict[str, float | None]] = {}
        per_byte = self.tokens_differ(*(model for metric, model in self.row_scores if metric == LOSS))
        for metric, model in self.row_scores:
            if metric != LOSS_PER_BYTE or per_byte:
                mean = self.scores(metric, model).mean(model)
                found.setdefault(model, {})[metric] = mean if np.isfinite(mean) else None
        return found

    def slices(self, column: str) -> dict[str, "ScoredSet"]:
        values = self.slice_values[column]
        return {value: self.only(values == value) for value in np.unique(values)}

    def only(self, rows: Mask) -> "ScoredSet":
        row_scores = {
            name: RowScores(totals[rows], weights[rows]) for name, (totals, weights) in self.row_scores.items()
        }
        return ScoredSet(
            self.title, self.groups[rows], row_scores, {}, self.predictions and self.predictions.only(rows)
        )


def is_loss(metric: str) -> bool:
    """Lower is better for a loss, and higher for all else."""
    return metric in (LOSS, LOSS_PER_BYTE, BITS_PER_BYTE, CHOSEN_LOSS)


def macro_f1(counts: Counts) -> Counts:
    """From sums of `Predictions.counts`, with any leading axes. A label that is not in them is left out."""
    hits, sizes = counts[..., 0, :], counts[..., 1, :]
    mean: Counts = (hits / np.maximum(sizes, 1)).sum(axis=-1) / np.maximum((sizes > 0).sum(axis=-1), 1)
    return mean


def macro_f1_by_row(counts: Counts) -> Counts:
    """Each row's part in the macro F1, scaled so that their mean is the macro F1."""
    parts: Counts = (
        (counts[:, 0] / counts[:, 1].sum(axis=0).clip(min=1)).sum(axis=1) * len(counts) / max(counts.shape[2], 1)
    )
    return parts
