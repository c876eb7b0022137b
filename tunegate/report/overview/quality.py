"""A pipeline's quality over its versions.

Each version was scored on other rows, so its score says nothing beside another's. What can be drawn on one scale is its
gain over the champion of its day, since both were scored on the same rows.
"""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from tunegate.gate.findings import PERCENTAGES, shown, spoken
from tunegate.gate.scores import ACCURACY, BASE, CANDIDATE, CHAMPION, FIELD_F1, MICRO_F1, TAKEOVER, is_loss
from tunegate.registry.history import Status
from tunegate.registry.version import Gain, Version
from tunegate.report.content import figure
from tunegate.report.html import even_ticks
from tunegate.report.overview.standing import Registered
from tunegate.wording import counted

_DRAWN = 40
_SPOKEN = {"passed": "awaits approval", "rolled_back": "rolled back", "pending": "not judged"}


class Judged(NamedTuple):
    """A version's scores in one metric."""

    version: Version
    status: Status
    metric: str
    score: float | None
    baseline_score: float | None
    gain: Gain | None
    has_champion: bool
    is_overruled: bool

    @classmethod
    def of(cls, version: Version, status: Status, metric: str, is_overruled: bool) -> Self:
        result = version.gate_result
        metrics = result.metrics if result else {}
        baseline = CHAMPION if CHAMPION in metrics else BASE
        ours, theirs = (metrics.get(model, {}).get(metric) for model in (CANDIDATE, baseline))
        gain = result.gains.get(metric) if result else None
        return cls(version, status, metric, ours, theirs, gain, baseline == CHAMPION, is_overruled)

    @property
    def spoken_status(self) -> str:
        is_against = self.is_overruled and self.status == "promoted"
        return "promoted against the gate" if is_against else _SPOKEN.get(self.status, self.status)

    @property
    def drawn_gain(self) -> Gain | None:
        """A first champion stands at zero, since its gain over the base model would flatten all later ones."""
        if self.has_champion:
            return self.gain
        return Gain(value=0, low=None, high=None, rows=0) if self.status in ("promoted", "rolled_back") else None

    @property
    def baseline(self) -> str:
        number = self.version.gate_result and self.version.gate_result.baseline
        if number:
            return f"version {number}"
        return "the champion" if self.has_champion else "the base"

    def scores(self) -> str:
        if self.score is None:
            return "not measured"
        against = (
            f" against {shown(self.metric, self.baseline_score)} for {self.baseline}"
            if self.baseline_score is not None
            else ""
        )
        rows = f" on {counted(self.gain.rows, 'row')}" if self.gain and self.gain.rows else ""
        return f"{shown(self.metric, self.score)}{against}{rows}"

    def interval(self) -> str:
        if not (gain := self.gain):
            return ""
        value, low, high = (signed(each, self.metric) for each in (gain.value, gain.low, gain.high))
        return value if gain.low is None or gain.high is None else f"{value} ({low} to {high})"


class Mark(NamedTuple):
    """Places are percentages of the chart, from its top left."""

    judged: Judged
    x: float
    y: float
    top: float
    bottom: float


@dataclass(frozen=True)
class Quality:
    metric: str
    versions: dict[int, Judged]
    marks: list[Mark]
    zero: float
    gains: dict[float, str]
    numbers: dict[float, int]
    """The ticks of each axis, by where they stand."""
    rollbacks: dict[float, str]

    @classmethod
    def of(cls, registered: Registered, gate_metric: str) -> Self:
        metric, overruled = _unit(registered, gate_metric), registered.now.history.overruled
        versions = {
            number: Judged.of(version, registered.now.status(number), metric, number in overruled)
            for number, version in registered.now.versions.items()
        }
        drawn = [(each, gain) for each in versions.values() if (gain := each.drawn_gain)][-_DRAWN:]
        if not (measured := [gain for each, gain in drawn if each.has_champion]):
            return cls(metric, versions, [], 0, {}, {}, {})
        low, high = _range(measured)

        def down(value: float) -> float:
            return round(float(np.clip(100 * (high - value) / (high - low), 0, 100)), 1)

        width = 100 / len(drawn)
        marks = [
            Mark(
                each,
                round((at + 0.5) * width, 2),
                down(gain.value),
                *(down(gain.value if end is None else end) for end in (gain.high, gain.low)),
            )
            for at, (each, gain) in enumerate(drawn)
        ]
        rollbacks = {}
        for decision in (each for each in registered.now.history.decisions if each.action == "restored"):
            if earlier := [
                mark.x
                for mark in marks
                if (made := mark.judged.version.created) and made.replace(microsecond=0) <= decision.at
            ]:
                rollbacks[round(earlier[-1] + width / 2, 2)] = decision.sentence()
        gains = {down(tick): signed(tick, metric) if tick else "0" for tick in even_ticks(low, high, 6)}
        numbers = {mark.x: mark.judged.version.number for mark in marks[:: -(len(marks) // 8 + 1)]}
        return cls(metric, versions, marks, down(0), gains, numbers, rollbacks)

    @property
    def title(self) -> str:
        what = f"Fall in {spoken(self.metric)}" if is_loss(self.metric) else f"Gain in {spoken(self.metric)}"
        return f"{what}{', in points,' if self.metric in PERCENTAGES else ''} against the champion of the day"

    def summary(self) -> str:
        counts = Counter(mark.judged.spoken_status for mark in self.marks)
        return ", ".join(f"{count} {status}" for status, count in counts.most_common())


def signed(gain: float | None, metric: str) -> str:
    return figure(gain, metric, signed=True).removesuffix("%")


def _unit(registered: Registered, gate_metric: str) -> str:
    """The metric to chart. Instead of a loss, that is an F1 or else the accuracy, if it was measured."""
    results = (each.gate_result for each in reversed(registered.now.versions.values()) if each.gate_result)
    measured = next((result.metrics.get(CANDIDATE, {}) for result in results), {})
    if TAKEOVER in measured:
        return TAKEOVER
    plainer = (metric for metric in (FIELD_F1, MICRO_F1, ACCURACY) if measured.get(metric) is not None)
    return next(plainer, gate_metric) if is_loss(gate_metric) else gate_metric


def _range(gains: list[Gain]) -> tuple[float, float]:
    """The limits of the chart's vertical axis.

    One broken version must not flatten all the others, so a far outlier is drawn at the edge.
    """
    ends = np.array([[0, *(gain.value if end is None else end for end in (gain.low, gain.high))] for gain in gains])
    reach = 4 * float(np.median(np.abs(ends).max(axis=1))) or np.inf
    low = max(float(ends.min()), -reach)
    high = min(float(ends.max()), reach)
    margin = 0.08 * ((high - low) or 1)
    return low - margin, high + margin
