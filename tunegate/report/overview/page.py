"""The overview as one page, which loads nothing and runs no script."""

from datetime import UTC, datetime

from tunegate.report.html import templates
from tunegate.report.overview.attention import concerns
from tunegate.report.overview.quality import Quality
from tunegate.report.overview.standing import Standing
from tunegate.wording import counted, printable, span


def as_html(standings: list[Standing], now: datetime | None = None) -> str:
    """The pipelines that need a person come first."""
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

    page = templates().get_template("overview/page.html")
    helpers = {"relative": relative, "counted": counted, "link": _link}
    return printable(page.render(cards=sorted(cards, key=lambda card: not card[1]), now=at, **helpers))


def _link(url: str | None) -> str | None:
    """Anyone who may edit a tag in MLflow chooses these addresses."""
    return url if url and url.startswith(("http://", "https://")) else None
