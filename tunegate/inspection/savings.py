"""How much the champion has taken over from the fallback lately, how often they differ, and what that has saved."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import Self

from pydantic import BaseModel

from tunegate.answers.value_scores import Share
from tunegate.config.schema import Pipeline
from tunegate.config.servers import Prices
from tunegate.gate.takeover import Watch, percent
from tunegate.pipeline.takeover import watched
from tunegate.registry.version import Version
from tunegate.store.traffic import Flow, Traffic
from tunegate.wording import counted

DAYS = 7
_REASONS = {
    "sampled": "sampled",
    "asked": "asked for it",
    "unproven": "before a takeover",
    "broken": "while the bound was broken",
    "other_call": "of other calls",
    "unreadable": "unreadable here",
    "out_of_scope": "out of scope",
    "unsure": "unsure",
}


class Savings(BaseModel):
    """The requests are those of the last `DAYS`. The disagreement is that of the champion since its first proof."""

    fallback: str
    max_disagreement: float
    threshold: float | None
    """The one in force."""
    standing: str
    is_broken: bool
    requests: int
    answered_here: int
    passed_on: dict[str, int]
    """By the reason."""
    during_outages: int
    sampled: int
    disagreement: tuple[float, float, float] | None
    """With the ends of its 95% interval."""
    seconds_here: float | None
    seconds_there: float | None
    """Means."""
    has_prices: bool
    saved: float | None
    """In the currency of the prices. None without them, and if no reply has had `usage`."""

    @classmethod
    def of(cls, pipeline: Pipeline, champion: Version | None, flows: list[Flow]) -> Self:
        fallback, traffic = pipeline.endpoint.fallback, Traffic.of(pipeline)
        assert fallback
        watch = watched(pipeline, traffic, champion.number, champion.takeover.proof) if champion else Watch()
        here, there = ([each for each in flows if each.is_local == is_local] for is_local in (True, False))
        passed_on = sum((Counter({str(each.route): each.requests}) for each in there), Counter[str]())
        return cls(
            fallback=fallback.model,
            max_disagreement=fallback.max_disagreement,
            threshold=watch.threshold,
            standing=_standing(pipeline, champion, watch) if champion else "There is no champion to take over yet.",
            is_broken=watch.breach is not None,
            requests=sum(each.requests for each in flows),
            answered_here=sum(each.requests for each in here),
            passed_on=dict(passed_on.most_common()),
            during_outages=sum(each.requests for each in here if each.route == "outage"),
            sampled=watch.requests,
            disagreement=Share.of(watch.differing, watch.requests, watch.requests),
            seconds_here=_mean_seconds(here),
            seconds_there=_mean_seconds(there),
            has_prices=fallback.prices is not None,
            saved=_saved(here, there, fallback.prices) if fallback.prices else None,
        )

    def figures(self) -> dict[str, tuple[str, str]]:
        """By its title, each figure and what it rests on."""
        found = {}
        if self.requests:
            outages = f", {self.during_outages:,} of them while the fallback was down" if self.during_outages else ""
            of_all = f"{self.answered_here:,} of {counted(self.requests, 'request')} in {DAYS} days{outages}"
            found["Answered here"] = f"{self.answered_here / self.requests:.0%}", of_all
        if self.disagreement:
            value, low, high = map(percent, self.disagreement)
            sample = f"on {counted(self.sampled, 'sampled request')}, under a bound of {percent(self.max_disagreement)}"
            found["Disagreement"] = value, f"{low} to {high} {sample}"
        for title, seconds in {"Latency here": self.seconds_here, "Latency there": self.seconds_there}.items():
            if seconds is not None:
                found[title] = f"{1000 * seconds:,.0f} ms", "on average"
        if self.saved is not None:
            found["Saved"] = (
                f"{self.saved:,.2f}" if self.saved >= 0.1 else f"{self.saved:.2g}",
                "at the fallback's prices",
            )
        elif self.has_prices and self.answered_here:
            found["Saved"] = "not known", "no reply has had usage, which a stream needs include_usage for"
        return found

    def reasons(self) -> str:
        return ", ".join(f"{count:,} {_REASONS.get(route, route)}" for route, count in self.passed_on.items())


def recent_flows(pipeline: Pipeline) -> list[Flow]:
    return Traffic.of(pipeline).flows(time.time() - DAYS * 86400)


def _standing(pipeline: Pipeline, champion: Version, watch: Watch) -> str:
    takeover = champion.takeover
    name, proof = f"Version {champion.number}", takeover.proof
    assert pipeline.endpoint.fallback
    if watch.breach:
        return watch.breach.sentence(champion.number)
    if takeover.is_approved:
        return f"{name} writes free text, and a person has let it take over."
    if proof and proof.is_free_text:
        command = f"tunegate promote {pipeline.name} {champion.number} --reason TEXT"
        return f"{name} writes free text, which has no threshold. To let it take over: {command}"
    if not proof or (proof.threshold is not None and not proof.holds_for(pipeline.endpoint.fallback)):
        return f"{name} has no proof under these settings, so it takes over nothing until the next run."
    if watch.threshold == proof.threshold:
        return f"{name}: {proof}."
    now = "nothing" if watch.threshold is None else f"only from a confidence of {watch.threshold:.3g}"
    return f"{name} answers {now} for now, since the latest sampled requests are unlike those of its proof."


def _mean_seconds(flows: Sequence[Flow]) -> float | None:
    return sum(each.seconds for each in flows) / sum(each.requests for each in flows) if flows else None


def _saved(here: Sequence[Flow], there: Sequence[Flow], prices: Prices) -> float | None:
    """Each request that was answered here is worth the fallback's mean charge for its kind of call.

    The champion's own token counts would not do: it has another tokenizer, and may not read the system prompt.
    """
    if not (priced := [each for each in there if each.priced]):
        return None
    total = 0.0
    for flow in here:
        alike = [each for each in priced if each.call == flow.call] or priced
        alike = [each for each in alike if each.route == "sampled"] or alike
        charged = sum(each.prompt_tokens * prices.input + each.answer_tokens * prices.output for each in alike) / 1e6
        total += flow.requests * charged / sum(each.priced for each in alike)
    return total
