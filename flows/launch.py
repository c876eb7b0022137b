"""Runs the flow from this process: on the server in PREFECT_API_URL, that of `tunegate up`, or an embedded one."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from importlib import import_module
from typing import Any, cast

from tunegate.config.schema import Pipeline
from tunegate.errors import TunegateError
from tunegate.flows import services
from tunegate.outcome import Outcome
from tunegate.registry.uris import require_supported_registry, server_uri
from tunegate.store.home import Home
from tunegate.store.process import Addresses, listen, url_of


def launch(pipeline: Pipeline, *, force: bool = False) -> Outcome:
    require_supported_registry()
    home = Home.of(pipeline)
    external = os.environ.get("PREFECT_API_URL")
    up = Addresses.of(home)
    running = external or (f"{up.prefect}/api" if up.are_up(home) else None)
    # The flow would wait for this lock. Taking it first turns a second run away before any server is started.
    with home.sole_run(), nullcontext(running) if running else embedded_server(home, _warm_up) as url:
        from prefect import tags

        from tunegate.flows.finetune import finetune
        from tunegate.flows.recovery import run_tags

        with reporting_to(url, ui_url=None if external else up.prefect_pages), tags(*run_tags(pipeline.name)):
            ended: Any = finetune(pipeline, force, return_state=True)
            try:
                return cast(Outcome, ended.result(_sync=True))  # also inside an event loop, as in a notebook
            except TunegateError as error:
                original = error.original or error
            raise original  # the caller may see the rows that it quotes


def _warm_up(home: Home) -> None:
    """Import and open what every run needs, while the server starts."""
    import_module("tunegate.flows.finetune")
    from tunegate.registry.connection import connect

    if not (server_uri() or home.mlflow.exists()):
        connect(home)
    if not home.models.exists():  # a first run is not skipped
        import_module("transformers.models.auto.tokenization_auto")


@contextmanager
def embedded_server(home: Home, meanwhile: Callable[[Home], None] = lambda home: None) -> Iterator[str]:
    with (
        listen() as listener,
        services.prefect_server(home, listener, with_ui=False, meanwhile=lambda: meanwhile(home)),
    ):
        url = f"{url_of(listener)}/api"
        listener.close()  # nothing restarts this server, so if it dies the run must be refused, not kept waiting
        yield url


@contextmanager
def reporting_to(url: str, ui_url: str | None = None) -> Iterator[None]:
    """Report to this Prefect server, and flush all logs and events before the block ends."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogHandler
    from prefect.settings import temporary_settings

    settings = {"api.url": url, "logging.to_api.when_missing_flow": "ignore"} | ({"ui_url": ui_url} if ui_url else {})
    with temporary_settings(settings):  # type: ignore[arg-type]
        try:
            yield
        finally:
            with ThreadPoolExecutor(1) as aside:  # inside an event loop, neither would wait
                aside.submit(APILogHandler().flush).result()
                aside.submit(EventsWorker.drain_all).result()
