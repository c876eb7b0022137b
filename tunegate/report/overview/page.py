"""The overview as one page, which loads nothing and runs no script."""

import re
from datetime import UTC, datetime

from tunegate.registry.version import Version
from tunegate.report.html import templates
from tunegate.report.overview.attention import concerns
from tunegate.report.overview.quality import Quality
from tunegate.report.overview.standing import Standing
from tunegate.store.process import LOOPBACK, Addresses
from tunegate.wording import counted, printable, span

_LOCAL_PREFECT = re.compile(rf"^http://{re.escape(LOOPBACK)}:\d+(?=/v2/runs/)")


def as_html(standings: list[Standing], now: datetime | None = None, up: Addresses | None = None) -> str:
    """The pipelines that need a person come first. `up` has the addresses, if `tunegate up` serves the page."""
    at, by_name = now or datetime.now(UTC), {each.name: each for each in standings}
    cards = [
        (
            own,
            concerns(own, by_name, at),
            Quality.of(own.registered, own.pipeline.gate.metric if own.pipeline else "loss"),
        )
        for own in standings
    ]

    def relative(time: datetime) -> str:
        return f"in {span(time - at)}" if time > at else f"{span(at - time)} ago"

    def link(url: str | None) -> str | None:
        """Anyone who may edit a tag in MLflow chooses these addresses. And Prefect's port may have changed since."""
        if not (url and url.startswith(("http://", "https://"))):
            return None
        return _LOCAL_PREFECT.sub(up.prefect, url) if up else url

    def report_link(own: Standing, version: Version) -> str | None:
        run = own.registered.report_run(version)
        return f"{up.overview}/reports/{own.name}/{run}" if up else own.registered.pages.report(run)

    page = templates().get_template("overview/page.html")
    helpers = {"relative": relative, "counted": counted, "link": link, "report_link": report_link}
    return printable(page.render(cards=sorted(cards, key=lambda card: not card[1]), now=at, **helpers))
