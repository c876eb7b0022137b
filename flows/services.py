"""Starts the servers and the runner as child processes, and keeps them going for `up` and `serve`.

Nothing here imports Prefect, so they start without delay.
"""

import os
import re
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from tunegate.config import deployed
from tunegate.config.loading import home_of
from tunegate.errors import InputError, TunegateError
from tunegate.store.files import require_sound_sqlite
from tunegate.store.home import Home
from tunegate.store.process import LOOPBACK, OVERVIEW_PORT, Addresses, Process, listen, url_of
from tunegate.worker.processes import Service

Say = Callable[[str], None]
_RESTART_PAUSE_SECONDS = 5
_EVERYWHERE = re.compile(r"//(0\.0\.0\.0|\[::\]):")
"""The addresses that listen on every interface, and that no link can lead to."""


def up(
    config: Path,
    prefect_port: int,
    mlflow_port: int,
    endpoint_port: int | None,
    overview_port: int | None,
    host: str,
    on_ready: Callable[[Addresses], None],
    say: Say,
) -> NoReturn:
    _require_own_server("PREFECT_API_URL", prefect_port)
    _require_own_server("MLFLOW_TRACKING_URI", mlflow_port)
    home = Home.at(home_of(config))
    already = f"tunegate is up already, at {Addresses.of(home).prefect}"
    with home.alone("up", already), ExitStack() as stack:
        for_prefect = stack.enter_context(listen(prefect_port, "--prefect-port"))
        for_mlflow = stack.enter_context(listen(mlflow_port, "--mlflow-port"))
        addresses = Addresses(prefect=url_of(for_prefect), mlflow=url_of(for_mlflow))
        for_overview = stack.enter_context(_overview_listener(overview_port, host))
        addresses.overview = _EVERYWHERE.sub(f"//{socket.gethostname()}:", url_of(for_overview))
        endpoints = []
        if endpoint_port is not None:
            for_endpoint = stack.enter_context(listen(endpoint_port, "--endpoint-port", host))
            addresses.endpoint = f"{url_of(for_endpoint)}/v1"
            endpoints.append(stack.enter_context(endpoint_server(home, config, for_endpoint, say)))
        addresses.post(home)  # for the links of the overview, which reads the registry while the servers start
        overview = stack.enter_context(overview_server(home, config, for_overview))
        mlflow = stack.enter_context(mlflow_server(home, for_mlflow))
        prefect = stack.enter_context(prefect_server(home, for_prefect, with_ui=True))
        mlflow.wait_until_ready()
        addresses.process = Process.this()  # from now on, other commands use these servers
        addresses.post(home)
        # Runs write to MLflow's store directly, as they do when nothing is up, and so never depend on its server.
        env = {
            "PREFECT_API_URL": f"{addresses.prefect}/api",
            "PREFECT_UI_URL": addresses.prefect_pages,
            "MLFLOW_TRACKING_URI": "",
        }
        runner = stack.enter_context(runner_service(home, config, "up", env, say))
        on_ready(addresses)
        for service in (runner, overview, *endpoints):
            service.wait_until_ready()
        _keep_going([prefect, mlflow, runner, overview, *endpoints], say)


def serve(config: Path, project: str, say: Say) -> NoReturn:
    with runner_service(Home.at(home_of(config)), config, project, {}, say) as runner:
        runner.wait_until_ready()
        _keep_going([runner], say)


def _keep_going(running: list[Service], say: Say) -> NoReturn:
    while True:
        time.sleep(0.5)
        for service in filter(Service.has_ended, running):
            say(f"{service.name} has ended, and is started again. Details: {service.log}")
            time.sleep(_RESTART_PAUSE_SECONDS)
            try:
                service.restart()
            except TunegateError as error:
                say(str(error))


def _overview_listener(port: int | None, host: str) -> socket.socket:
    """Unless a port was asked for, any will do if the usual one is taken."""
    if port is None:
        with suppress(InputError):
            return listen(OVERVIEW_PORT, host=host)
    return listen(port or 0, "--overview-port", host)


def _require_own_server(variable: str, port: int) -> None:
    url = os.environ.get(variable, "").replace("localhost", LOOPBACK).rstrip("/").removesuffix("/api")
    if url not in ("", f"http://{LOOPBACK}:{port}"):
        raise InputError(
            f"{variable} names another server, and `up` starts its own.\n"
            "Unset it, or run the pipelines on existing servers with: tunegate serve"
        )


@contextmanager
def prefect_server(
    home: Home, listener: socket.socket, *, with_ui: bool, meanwhile: Callable[[], object] = lambda: None
) -> Iterator[Service]:
    """Run Prefect's server as a child process.

    Prefect's own embedded server is not used: it times out on a slow start, guesses at a free port and outlives its
    parent.
    """
    env = {
        "PREFECT_HOME": str(home.prefect),
        "PREFECT_SERVER_DATABASE_CONNECTION_URL": f"sqlite+aiosqlite:///{home.prefect_database}",
        "PREFECT_SERVER_UI_ENABLED": str(with_ui),
        "PREFECT_SERVER_UI_API_URL": "/api",
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(home.prefect / "ui"),  # the package's folder may be read-only
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": url_of(listener),  # by default, any web page could call it
    }
    home.prefect.mkdir(exist_ok=True)
    require_sound_sqlite(home.prefect_database, f"Delete {home.prefect}. Only Prefect's list of past runs is lost.")
    server = Service("The Prefect server", "tunegate.flows.server", home.service_log("prefect"), env, listener)
    with home.lock("prefect").acquire() as migrating, server:
        meanwhile()
        server.wait_until_ready()
        migrating.release()  # the database is migrated, so the server of another pipeline may start
        yield server


def mlflow_server(home: Home, listener: socket.socket) -> Service:
    env = {"TUNEGATE_HOME": str(home.root), "MLFLOW_TRACKING_URI": "", "MLFLOW_REGISTRY_URI": ""}
    return Service("The MLflow server", "tunegate.registry.server", home.service_log("mlflow"), env, listener)


def overview_server(home: Home, config: Path, listener: socket.socket) -> Service:
    env = _project_env(home, config) | {"MLFLOW_TRACKING_URI": ""}
    return Service("The overview", "tunegate.pages.server", home.service_log("overview"), env, listener)


def endpoint_server(home: Home, config: Path, listener: socket.socket, say: Say) -> Service:
    env = _project_env(home, config) | {"TUNEGATE_ENDPOINT_URL": f"{url_of(listener)}/v1", "MLFLOW_TRACKING_URI": ""}
    return Service("The endpoint", "tunegate.serving.server", home.service_log("endpoint"), env, listener, say)


def runner_service(home: Home, config: Path, project: str, env: dict[str, str], say: Say) -> Service:
    env = {
        **env,
        **_project_env(home, config),
        "TUNEGATE_PROJECT": project,
        "PYTHONSAFEPATH": "1",  # Prefect starts each run with -m, and the user's files must not shadow a library
        "PYTHONIOENCODING": "utf-8",
        "PREFECT_LOGGING_TO_API_WHEN_MISSING_FLOW": "ignore",
    }
    return Service("The runner", "tunegate.flows.runner", home.service_log("runner"), env, on_line=say)


def _project_env(home: Home, config: Path) -> dict[str, str]:
    return {deployed.FILE: str(config.absolute()), "TUNEGATE_HOME": str(home.root)}
