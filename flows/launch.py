"""Runs the flow from this process, on the Prefect server in PREFECT_API_URL or else on an embedded one."""

import logging
import os
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from tunegate.config.schema import Pipeline
from tunegate.errors import TunegateError
from tunegate.outcome import Outcome
from tunegate.store.home import Home
from tunegate.worker.lifeline import child

_SHUTDOWN_SECONDS = 20


def launch(pipeline: Pipeline, *, force: bool = False) -> Outcome:
    home = Home.of(pipeline)
    external = os.environ.get("PREFECT_API_URL")
    # The flow takes this lock too. Taking it first turns a second run away before any server is started.
    with home.sole_run(), nullcontext(external) if external else embedded_server(home) as url:
        from tunegate.flows.finetune import finetune

        with _reporting_to(url):
            outcome: Outcome = finetune(pipeline, force, return_state=True).result()  # type: ignore[assignment]
            return outcome


@contextmanager
def embedded_server(home: Home) -> Iterator[str]:
    """Prefect's own embedded server gives up on a slow start, guesses at a free port and survives its parent."""
    log = home.root / "logs" / "prefect.log"
    env = {
        "PREFECT_HOME": str(home.prefect),
        "PREFECT_SERVER_DATABASE_CONNECTION_URL": f"sqlite+aiosqlite:///{home.prefect / 'prefect.db'}",
    }
    home.prefect.mkdir(exist_ok=True)
    with home.lock("prefect").acquire() as starting, socket.create_server(("127.0.0.1", 0)) as listener:
        descriptor = listener.fileno()
        with child(
            "tunegate.flows.server",
            arguments=[str(descriptor)],
            log=log,
            env=env,
            grace=_SHUTDOWN_SECONDS,
            pass_fds=[descriptor],
            stdout=subprocess.PIPE,
        ) as server:
            import tunegate.flows.finetune  # noqa: F401  slow, so it is done while the server starts

            if not server.stdout or not server.stdout.readline():
                raise TunegateError(f"The embedded Prefect server did not start. Details: {log}")
            starting.release()  # the database is migrated, so the server of another pipeline may start
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/api"


@contextmanager
def _reporting_to(url: str) -> Iterator[None]:
    """Send the run and tunegate's log to this server, and see that all has arrived before it may stop."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogHandler
    from prefect.settings import temporary_settings

    logger, handler = logging.getLogger("tunegate"), APILogHandler()
    settings = {"api.url": url, "logging.to_api.when_missing_flow": "ignore"}
    with temporary_settings(settings):  # type: ignore[arg-type]
        logger.addHandler(handler)
        try:
            yield
        finally:
            logger.removeHandler(handler)
            handler.flush()
            EventsWorker.drain_all()
