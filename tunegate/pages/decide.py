"""The versions that wait for a person, the champion, and the history. Each decision takes a reason."""

import logging
from contextlib import suppress
from typing import NamedTuple, get_args

from starlette.background import BackgroundTask
from starlette.responses import Response

from tunegate import notify
from tunegate.config.schema import Pipeline
from tunegate.errors import InputError, explained
from tunegate.export.publish import publish_champion
from tunegate.pages.visit import StaleError, Visit
from tunegate.pipeline.by_hand import Wish, announce, carry_out
from tunegate.registry.history import GATE, Decision
from tunegate.registry.registry import Registry
from tunegate.registry.run import Run
from tunegate.registry.snapshot import Snapshot
from tunegate.registry.version import Version
from tunegate.registry.writer import checked_reason
from tunegate.report.changed_answers import CHANGED_ANSWERS, ChangedAnswers
from tunegate.report.overview.scheduler import Scheduler
from tunegate.report.overview.standing import Registered
from tunegate.store import progress
from tunegate.store.home import Home
from tunegate.store.process import Addresses

logger = logging.getLogger(__name__)
_LISTED_DECISIONS = 200
_ENDINGS = {"skipped": "skipped, since nothing had changed", "challenger": "its version passed the gate"}
_ACTIONS = {"promote": "promoted", "close": "rejected", "rollback": "restored"}


class Waiting(NamedTuple):
    version: Version
    has_passed: bool
    is_undecided: bool
    report_run: str | None
    changed: ChangedAnswers | None


def show(visit: Visit) -> Response:
    home, registry = Home.of(visit.pipeline), Registry.of(visit.pipeline)
    registered = Registered(now := registry.peek())
    numbers = [
        number for number in (now.challenger, *reversed(now.undecided), _just_rejected(now)) if number in now.versions
    ]
    waiting = [_waiting(home, registered, now.versions[number]) for number in numbers if number]
    champion = registered.champion
    proof = champion.takeover.proof if champion and not champion.takeover.is_approved else None
    return visit.render(
        waiting=waiting,
        champion=champion,
        report_run=champion and registered.report_run(champion),
        may_take_over=bool(visit.pipeline.endpoint.fallback and proof and proof.is_free_text),
        rollback_to=next(iter(now.rollback_targets()), None),
        sequence=now.history.next_sequence,
        decisions=now.history.decisions[::-1][:_LISTED_DECISIONS],
        last_run=(last := progress.last_run(home)),
        ending=last
        and ("cancelled" if last.was_cancelled else _ENDINGS.get(last.progress.status, last.progress.status)),
        run_mark=_run_mark(home),
    )


def act(visit: Visit) -> Response:
    wish = next((each for each in get_args(Wish) if each == visit.field("wish")), None)
    if visit.field("wish") == "run":
        return _run_now(visit)
    if not wish:
        raise InputError("The form does not say what to do. Reload the page.")
    pipeline, sequence = visit.pipeline, visit.number("sequence")
    version = None if wish == "rollback" else visit.number("version")
    with Registry.of(pipeline).writing() as writer:
        if writer.now.history.next_sequence != sequence:
            _require_repeated(writer.now, sequence, wish, version, visit.field("reason"))
            return visit.done()
        decision = carry_out(pipeline, writer, wish, version, visit.field("reason"), visit.who)
    response = visit.done()
    response.background = BackgroundTask(_follow_up, pipeline, decision)
    return response


def _require_repeated(now: Snapshot, sequence: int, wish: Wish, version: int | None, reason: str) -> None:
    """A double click finds its own decision in the history. Any other means that the person has not seen all."""
    since = [each for each in now.history.decisions if each.sequence >= sequence]
    if not (
        since
        and (since[0].action, since[0].reason) == (_ACTIONS[wish], reason.strip())
        and version in (None, since[0].version)
    ):
        happened = f" {since[-1].headline()}." if since else ""
        raise StaleError(f"Nothing was decided, since things have changed after this page was opened.{happened}")


def _run_now(visit: Visit) -> Response:
    home, occasion = (
        Home.of(visit.pipeline),
        f"{visit.who} has started the run: {checked_reason(visit.field('reason'))}",
    )
    with home.lock(f"starting-{home.name}"):
        if not progress.current(home).is_active:
            if visit.field("run") != _run_mark(home):
                raise StaleError("Nothing was started, since there has been a run after this page was opened.")
            Scheduler(Addresses.of(home)).start(home.name, occasion)
    return visit.done(started=1)


def _run_mark(home: Home) -> str:
    return last.at.isoformat() if (last := progress.last_run(home)) else "none"


def _just_rejected(now: Snapshot) -> int | None:
    """Corrections are no evidence at the gate, so a person may want the version whose only gain they are."""
    newest = now.versions[max(now.versions)] if now.versions else None
    if not newest or newest.is_removed or now.status(newest.number) != "rejected":
        return None
    is_by_the_gate = all(each.who == GATE for each in now.history.decisions if each.version == newest.number)
    return newest.number if is_by_the_gate else None


def _waiting(home: Home, registered: Registered, version: Version) -> Waiting:
    now, run, changed = registered.now, registered.report_run(version), None
    with suppress(Exception):  # release 0.2.0 stored none, and erasing withdraws them
        changed = ChangedAnswers.parse(Run(home, run).read_text(CHANGED_ANSWERS), CHANGED_ANSWERS) if run else None
    return Waiting(version, version.number == now.challenger, version.number in now.undecided, run, changed)


def _follow_up(pipeline: Pipeline, decision: Decision) -> None:
    announce(pipeline, decision)
    try:
        if decision.sets_champion:
            publish_champion(pipeline)
    except Exception as error:
        logger.error("%s", explained(error))
        notify.send(pipeline.notify, pipeline.name, "failed", explained(error))
