"""The report as one page with SVG charts, which loads nothing and runs no script."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Self

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from tunegate.gate.findings import Finding, spoken
from tunegate.gate.scores import ACCURACY
from tunegate.report.content import ROLLOUT_MEASURES, ReportContent, figure, interval
from tunegate.store.tables import Values
from tunegate.training.job import Curves
from tunegate.wording import capitalised, excerpt, printable

_MOST_POINTS = 200
_SMALLEST_LOSS = 1e-4
Points = list[tuple[float, float]]


def as_html(content: ReportContent, links: Mapping[str, str | None]) -> str:
    page = templates().get_template("page.html").render(content=content, charts=_charts(content), links=links)
    return printable(page)


@cache
def templates() -> Environment:
    pages = Environment(
        loader=PackageLoader("tunegate.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters.update(capitalised=capitalised, figure=figure, interval=interval, spoken=spoken, whisker=Whisker.of)
    pages.filters.update(percent=partial(figure, metric=ACCURACY), excerpt=excerpt)
    return pages


def _charts(content: ReportContent) -> dict[str, "Chart"]:
    """The training charts by title: the loss, or for GRPO, whose loss is uninformative, the rollouts' statistics."""
    own = content.curves
    champion = content.champion_curves or Curves()
    watched = [(float(step), loss) for step, loss in own.watched.items()]
    if "reward" not in own.measures:
        lines = {"champion": _thinned(champion.losses), "candidate": _thinned(own.losses), "watched": watched}
        return {"Loss, on a logarithmic scale": Chart.of(lines, is_logarithmic=True)}
    return {
        title: Chart.of(
            {
                "champion": _thinned(champion.measures.get(name, [])),
                "candidate": _thinned(own.measures[name]),
                "watched": [(step, -loss) for step, loss in watched if name == "reward"],
            }
        )
        for name, title in ROLLOUT_MEASURES.items()
    }


@dataclass(frozen=True)
class Whisker:
    """An estimate and its bounds beside the limit, each as a percentage of the width."""

    value: float
    low: float
    high: float
    limit: float

    @classmethod
    def of(cls, finding: Finding, beside: Sequence[Finding] = ()) -> Self | None:
        """On one scale with the findings `beside` it."""
        if not (marks := _marks(finding)).size:
            return None
        shared = np.concatenate([marks, *map(_marks, beside)])
        finite = shared[np.isfinite(shared)]
        span = max(np.ptp(finite), 1e-4)
        middle = (finite.min() + finite.max()) / 2
        return cls(*np.clip(50 + 84 * (marks - middle) / span, 0, 100).round(1).tolist())


def _marks(finding: Finding) -> Values:
    found, limit = finding.estimate, finding.limit
    return np.array([] if found is None or limit is None else [found.value, found.at_least, found.at_most, limit])


@dataclass(frozen=True)
class Chart:
    """Figures by step, in a square of side 100 whose origin is at the top left."""

    lines: dict[str, Points]
    steps: dict[float, str]
    values: dict[float, str]
    """The ticks of each axis, by where they stand."""

    @classmethod
    def of(cls, series: dict[str, Points], *, is_logarithmic: bool = False) -> Self:
        def scaled(value: float) -> float:
            return math.log10(max(value, _SMALLEST_LOSS)) if is_logarithmic else value

        xs, ys = zip(*((x, scaled(y)) for each in series.values() for x, y in each), strict=True)
        margin = 0.05 if is_logarithmic else 0.05 * ((max(ys) - min(ys)) or abs(ys[0]) or 1)
        last = max(*xs, 1)
        bottom = min(ys) - margin
        top = max(ys) + margin

        def across(step: float) -> float:
            return round(100 * step / float(last), 2)

        def down(value: float) -> float:
            return round(100 * float((top - scaled(value)) / (top - bottom)), 2)

        ticks = _logarithmic_ticks(bottom, top) if is_logarithmic else even_ticks(bottom, top, 5)
        return cls(
            lines={name: [(across(x), down(y)) for x, y in each] for name, each in series.items() if each},
            steps={across(step): f"{step:,.0f}" for step in even_ticks(0, last, 8) if step.is_integer()},
            values={down(tick): f"{tick:g}" for tick in ticks},
        )


def even_ticks(low: float, high: float, most: int) -> list[float]:
    power = 10.0 ** math.floor(math.log10((high - low) / most))
    stride = next(n * power for n in (1, 2, 5, 10) if (high - low) / (n * power) <= most)
    return [n * stride for n in range(math.ceil(low / stride), math.floor(high / stride) + 1)]


def _logarithmic_ticks(bottom: float, top: float) -> list[float]:
    decades = top - bottom
    within: tuple[float, ...]
    if decades > 3:
        within = (1,)
    elif decades > 1:
        within = (1, 2, 5)
    else:
        within = (1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 7, 8, 9)
    ticks = (n * 10.0**power for power in range(math.floor(bottom), math.ceil(top)) for n in within)
    return [tick for tick in ticks if max(bottom, math.log10(_SMALLEST_LOSS)) <= math.log10(tick) <= top]


def _thinned(losses: list[float]) -> Points:
    """A curve's points, downsampled to at most `_MOST_POINTS` by averaging consecutive steps."""
    runs = np.array_split(np.arange(len(losses)), min(len(losses), _MOST_POINTS)) if losses else []
    values = np.array(losses)
    return [(float(run.mean()) + 1, float(values[run].mean())) for run in runs]
