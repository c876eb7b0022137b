"""The overview as one page, which loads nothing and runs no script."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

from tunegate.config.schema import Pipeline
from tunegate.errors import explained
from tunegate.registry.version import Version
from tunegate.report.html import templates
from tunegate.report.overview.attention import concerns
from tunegate.report.overview.quality import Quality
from tunegate.report.overview.standing import Standing
from tunegate.store.process import LOOPBACK, Addresses
from tunegate.wording import counted, printable, span

_LOCAL_PREFECT = re.compile(rf"^http://{re.escape(LOOPBACK)}:\d+(?=/v2/runs/)")


def pages_of(pipeline: Pipeline) -> dict[str, str]:
    """The titles of the pipeline's pages under `tunegate up`, by their paths."""
    pages = {"review": "Review", "topics": "New topics", "decide": "Decide", "try": "Try"}
    return pages if pipeline.traits.is_chat else {"decide": "Decide"}


class _Card(NamedTuple):
    name: str
    has_concerns: bool
    html: str


def as_html(
    standings: list[Standing], now: datetime | None = None, up: Addresses | None = None, problem: str | None = None
) -> str:
    """The pipelines that need a person come first. `up` has the addresses, if `tunegate up` serves the page."""
    page = _Page({each.name: each for each in standings}, now or datetime.now(UTC), up)
    cards = sorted(map(page.card, standings), key=lambda card: not card.has_concerns)
    return printable(
        templates()
        .get_template("overview/page.html")
        .render(cards=cards, now=page.now, counted=counted, problem=problem)
    )


@dataclass(frozen=True)
class _Page:
    standings: Mapping[str, Standing]
    now: datetime
    up: Addresses | None

    def card(self, own: Standing) -> _Card:
        """A pipeline that cannot be drawn gets a card with the error, and hides no other."""
        try:
            return self._drawn(own)
        except Exception as error:
            errors = [*own.errors, f"This could not be drawn. {explained(error)}"]
            return self._drawn(Standing(own.name, own.configured_at, errors=errors))

    pages_of = staticmethod(pages_of)

    def relative(self, time: datetime) -> str:
        return f"in {span(time - self.now)}" if time > self.now else f"{span(self.now - time)} ago"

    def link(self, url: str | None) -> str | None:
        """The URL if it is HTTP or HTTPS, with a local Prefect link moved to Prefect's current port.

        The scheme is checked because anyone who may edit a tag in MLflow can set these URLs.
        """
        if not (url and url.startswith(("http://", "https://", "/reports/"))):
            return None
        return _LOCAL_PREFECT.sub(self.up.prefect, url) if self.up else url

    def report_link(self, own: Standing, version: Version) -> str | None:
        run = own.registered.report_run(version)
        return f"/reports/{own.name}/{run}" if self.up and run else own.registered.report_url(version)

    def _drawn(self, own: Standing) -> _Card:
        found = concerns(own, self.standings, self.now, is_up=self.up is not None)
        quality = Quality.of(own.registered, own.pipeline.gate.metric if own.pipeline else "loss")
        template = templates().get_template("overview/pipeline.html")
        html = template.render(page=self, own=own, concerns=found, quality=quality, counted=counted)
        return _Card(own.name, bool(found), html)
