"""The rows that `audit` suspects, for the review. A fix is a correction, and so wins over the row in its file."""

import time
from concurrent.futures import Future
from contextlib import suppress
from threading import Lock, Thread
from typing import NamedTuple

from tunegate.config.schema import Pipeline
from tunegate.errors import TunegateError, explained
from tunegate.inspection.audit import Suspect, Suspects, audit
from tunegate.store.exchanges import FALLBACK, Exchange
from tunegate.store.files import digest
from tunegate.store.home import Home

_audits, _starting = dict[Home, Future[object]](), Lock()


class Auditing(NamedTuple):
    is_running: bool
    failure: str | None
    finished_at: float | None


def suspects_of(pipeline: Pipeline) -> list[tuple[Suspect, Exchange]]:
    """Those of the last audit, each with the row that its fix is logged as."""
    found = []
    with suppress(OSError, TunegateError):  # the list is in the cache
        for suspect, chat in Suspects.read(Home.of(pipeline).suspects).rows:
            id_, answer = f"suspect-{digest([pipeline.name, chat])}", {"role": "assistant", "content": suspect.answer}
            row = Exchange(id=id_, at=time.time(), version=FALLBACK, route="audited", chat=chat, answer=answer)
            found += [(suspect, row)] if chat["messages"] else []
    return found


def auditing(pipeline: Pipeline) -> Auditing:
    home = Home.of(pipeline)
    running = _audits.get(home)
    failure = running.exception() if running and running.done() else None
    finished_at = home.suspects.stat().st_mtime if home.suspects.exists() else None
    return Auditing(bool(running and not running.done()), explained(failure) if failure else None, finished_at)


def start_audit(pipeline: Pipeline) -> None:
    """In a thread that does not keep the server from ending."""
    fresh = Future[object]()

    def run() -> None:
        try:
            fresh.set_result(audit(pipeline))
        except Exception as error:
            fresh.set_exception(error)

    with _starting:
        if not auditing(pipeline).is_running:
            _audits[Home.of(pipeline)] = fresh
            Thread(target=run, daemon=True).start()
