"""What about a pipeline needs a person."""

from collections.abc import Iterator, Mapping
from datetime import datetime, timedelta
from itertools import pairwise, takewhile
from statistics import median
from typing import NamedTuple

from tunegate.config.unattended import Schedule
from tunegate.report.overview.standing import Standing
from tunegate.wording import excerpt, span

_QUIET_PERIODS, _REJECTIONS = 3, 3
_GRACE, _SILENCE = timedelta(hours=1), timedelta(days=1)


class Concern(NamedTuple):
    text: str
    command: str | None = None
    url: str | None = None
    page: str | None = None
    """The page of `tunegate up` that stands in for the command."""


def concerns(own: Standing, others: Mapping[str, Standing], now: datetime, *, is_up: bool) -> list[Concern]:
    return [*map(Concern, own.errors), *_of_runs(own, now, is_up), *_of_versions(own, others), *_of_the_endpoint(own)]


def _of_runs(own: Standing, now: datetime, is_up: bool) -> Iterator[Concern]:
    """A pause and a cancel are a person's own doing, and need none."""
    last, deployment = own.last_run, own.deployment
    schedule = own.pipeline.schedule if own.pipeline and not (deployment and deployment.is_paused) else None
    remedy = (None, deployment and deployment.url) if is_up or deployment else ("tunegate up", None)
    if not last:
        if schedule and own.is_complete and now > _due_after(schedule, own.configured_at)[-1] + _GRACE:
            yield Concern("It is scheduled, and has never run.", *remedy)
        return
    if last.progress.status in ("failed", "interrupted") and not last.was_cancelled:
        ending = "failed" if last.progress.status == "failed" else "was interrupted"
        yield Concern(f"The last run {ending}. {excerpt(last.error or '', 400)}".strip(), url=last.url)
    elif last.error:  # its progress file is damaged
        yield Concern(last.error)
    if last.progress.is_active and now - last.at > _SILENCE:
        yield Concern(f"The last run has not ended, and last reported {span(now - last.at)} ago.", url=last.url)
    if not (schedule and own.runs_here) or last.progress.is_active:
        return
    first, second = _due_after(schedule, last.at)
    created = [each.created for each in own.registered.now.versions.values() if each.created][-10:]
    if now > second + _GRACE:
        yield Concern(f"It is scheduled, and has not run for {span(now - last.at)}.", *remedy)
    elif last.progress.status == "skipped" and created:
        # A schedule may well look for new data more often than that comes.
        usual = median([(later - earlier).total_seconds() for earlier, later in pairwise(created)] or [7 * 86400])
        if (now - created[-1]).total_seconds() > _QUIET_PERIODS * max(usual, (second - first).total_seconds()):
            quiet = span(now - created[-1])
            yield Concern(f"The data has stopped growing: nothing is new for {quiet}.", f"tunegate check {own.name}")


def _due_after(schedule: Schedule, time: datetime) -> tuple[datetime, datetime]:
    first = schedule.after(time)
    return first, schedule.after(first)


def _of_versions(own: Standing, others: Mapping[str, Standing]) -> Iterator[Concern]:
    registered, name = own.registered, own.name
    if number := registered.now.challenger:
        yield Concern(
            f"Version {number} has passed, and awaits approval.",
            f"tunegate promote {name} {number} --reason TEXT",
            page="decide",
        )
    lost = list(
        takewhile(
            lambda each: registered.now.status(each.number) == "rejected", reversed(registered.now.versions.values())
        )
    )
    if len(lost) >= _REJECTIONS or (lost and not registered.champion):
        text = f"The last {len(lost)} versions were rejected." if lost[1:] else "Its last version was rejected."
        report = registered.report_url(lost[0])
        yield Concern(text if registered.champion else f"{text} There is no champion.", url=report)
    if not (champion := registered.champion):
        return
    if champion.knows_erased_rows:
        yield Concern("The champion may have been trained on rows that have been erased.", f"tunegate status {name}")
    upstream = own.pipeline and own.pipeline.upstream and others.get(own.pipeline.upstream.name)
    if (
        upstream
        and (now := upstream.registered.champion)
        and champion.origin != f"models:/{upstream.name}/{now.number}"
    ):
        text = f"The champion is stale: it was not trained from version {now.number} of {upstream.name}."
        yield Concern(text, f"tunegate run {name}", page="decide")


def _of_the_endpoint(own: Standing) -> Iterator[Concern]:
    endpoint, champion = own.endpoint, own.registered.champion
    if own.endpoint_has_died:
        yield Concern("The endpoint has ended without being stopped.", f"tunegate endpoint {own.name}")
    if endpoint and champion and endpoint.version != champion.number:
        yield Concern(f"The endpoint {endpoint.standing()}, and the champion is version {champion.number}.")
    if own.savings and own.savings.is_broken:
        yield Concern(own.savings.standing, f"tunegate run {own.name}", page="decide")
    if (recent := own.recent_scope) and recent.has_risen and champion and recent.version == champion.number:
        command = f"tunegate feedback {own.name} --out to-label.xlsx"
        is_logged = own.pipeline and own.pipeline.endpoint.log
        yield Concern(str(recent), command, page="topics") if is_logged else Concern(str(recent))
    yield from (Concern(f"The endpoint: {problem}") for problem in (endpoint.problems if endpoint else []))
