"""The result of one requirement of the gate, and helpers that put scores into words."""

import math

from pydantic import BaseModel

from tunegate.config.metrics import JUDGE
from tunegate.gate.scores import ACCURACY, FIELD_F1, TAKEOVER, Scores
from tunegate.gate.statistics import Estimate

ROUNDING = 1e-5  # packing changes the order of sums, so two copies of one model differ by about this much
PERCENTAGES = (ACCURACY, FIELD_F1, JUDGE, TAKEOVER)
_SPOKEN = {
    JUDGE: "share of the judge's wins",
    TAKEOVER: "share taken over",
    "token_f1": "token F1",
    "rouge_l": "ROUGE-L",
    "micro_f1": "micro F1",
    "macro_f1": "macro F1",
    FIELD_F1: "F1 of the values",
    "json_fields": "share of right JSON fields",
    "json_valid": "valid JSON",
    "chosen_loss": "loss on the chosen answers",
}


class Finding(BaseModel):
    name: str
    passed: bool
    reason: str
    estimate: Estimate | None = None
    limit: float | None = None
    """The limit that the estimate was held against."""
    unclear: bool = False
    """The value misses the limit, but on too few rows to fail."""
    slices: list["Finding"] = []

    @property
    def result(self) -> str:
        if self.unclear:
            return "unclear"
        return "passed" if self.passed else "failed"


def spoken(metric: str) -> str:
    return _SPOKEN.get(metric, metric if ":" in metric else metric.replace("_", " "))


def shown(metric: str, value: float, more_digits: int = 0) -> str:
    """An accuracy or a win rate as a percentage, and other scores with three digits. Only a perfect one is 100%."""
    if metric in PERCENTAGES:
        return f"{value:.{more_digits or (2 if 0.995 <= value < 1 else 0)}%}"
    return f"{value:.{3 + more_digits}g}"


def figures(metric: str, first: float, second: float) -> tuple[str, str]:
    """Two scores with as many digits as it takes to tell them apart."""
    more = next((n for n in range(6) if shown(metric, first, n) != shown(metric, second, n)), 0)
    return shown(metric, first, more), shown(metric, second, more)


def on_rows(count: int, title: str) -> str:
    noun = title.replace("rows", "row", 1) if count == 1 else title
    return f"on {count:,} {noun}"


def change(found: Estimate, baseline: str, title: str) -> str:
    assert found.baseline is not None
    metric = spoken(found.metric)
    where = on_rows(found.rows, title)
    if found.metric == JUDGE:
        ours, theirs = figures(JUDGE, found.candidate, found.baseline)
        return f"the judge gave it {ours} of the wins, and {baseline} {theirs}, {where}"
    if abs(found.value) <= ROUNDING:
        return f"{metric} stayed at {shown(found.metric, found.baseline)} ({baseline}) {where}"
    before, after = figures(found.metric, found.baseline, found.candidate)
    direction = "rose" if found.candidate > found.baseline else "fell"
    return f"{metric} {direction} from {before} ({baseline}) to {after} {where}"


def unscored(name: str, scores: Scores, title: str) -> Finding | None:
    """A failed finding if there are no rows, a score is missing or not finite, or the losses cover different text."""
    if not len(scores):
        return Finding(
            name=name, passed=False, reason=f"{spoken(scores.metric)} can be measured on none of the {title}"
        )
    for model in scores.totals:
        if not math.isfinite(scores.mean(model)):
            reason = f"the {model} has a missing or non-finite {spoken(scores.metric)} on the {title}"
            return Finding(name=name, passed=False, reason=reason)
    if not scores.is_same_text:
        reason = (
            f"the losses cannot be compared on the {title}, because one model's template leaves out text that the "
            "other's trains, such as reasoning. For one run, use only metrics of the answers, and set "
            "gate.retention: null"
        )
        return Finding(name=name, passed=False, reason=reason)
    return None
