"""The commands that have pipelines run and serve without anyone there."""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from tunegate import notify
from tunegate.cli.doctor import check_mlflow, check_server
from tunegate.cli.terminal import DEFAULT_CONFIG, ConfigFile, err, out, working
from tunegate.config import deployed
from tunegate.config.loading import Config
from tunegate.errors import InputError
from tunegate.registry.uris import require_supported_registry
from tunegate.serving.access import API_KEY, require_guarded, served_names
from tunegate.store.process import (
    ENDPOINT_PORT,
    LOOPBACK,
    MLFLOW_PORT,
    OVERVIEW_PORT,
    PREFECT_PORT,
    Addresses,
    listen,
    url_of,
)
from tunegate.wording import printable

Port = Annotated[int, typer.Option(min=0, max=65535, metavar="P", help="On 127.0.0.1. 0 takes any free one.")]
Project = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Tells this file's deployments from others'. Default: its folder and name."),
]


def up(
    prefect_port: Port = PREFECT_PORT,
    mlflow_port: Port = MLFLOW_PORT,
    endpoint_port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, metavar="P", help=f"Default: {ENDPOINT_PORT}, if a pipeline has `endpoint`."),
    ] = None,
    overview_port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, metavar="P", help=f"Default: {OVERVIEW_PORT}, or any if that is taken."),
    ] = None,
    host: Annotated[
        str, typer.Option(metavar="H", help=f"For the pages and the endpoint. Any other than loopback needs {API_KEY}.")
    ] = LOOPBACK,
    config: ConfigFile = DEFAULT_CONFIG,
) -> None:
    """Start the overview, both UIs, the scheduler and the endpoint on this machine, until Ctrl-C."""

    def on_ready(addresses: Addresses) -> None:
        print_line(f"Overview {addresses.overview}            see how the models are doing, review and decide")
        print_line(f"Prefect  {addresses.prefect}            start and follow runs")
        print_line(f"MLflow   {addresses.mlflow}/#/models   browse the models")
        if addresses.endpoint:
            print_line(f"Endpoint {addresses.endpoint}         ask the champions, with any OpenAI client")
        print_line("Ctrl-C stops all.")

    with _until_stopped(config) as print_line:
        from tunegate.flows import services

        file = Config(config)
        require_guarded(host)
        if endpoint_port is None and any("endpoint" in file.written(name) for name in file.names):
            endpoint_port = ENDPOINT_PORT
        if endpoint_port is not None:
            served_names(file, [])  # refuses a file that has nothing to serve
        err.print("Starting Prefect and MLflow.", style="dim")
        ports = prefect_port, mlflow_port, endpoint_port, overview_port
        services.up(config.expanduser(), *ports, host, on_ready, lambda line: print_line(_timed(line)))


def endpoint(
    names: Annotated[list[str] | None, typer.Argument(metavar="[NAME]...", help="Pipelines. Default: all.")] = None,
    host: Annotated[str, typer.Option(metavar="H", help=f"Any other than loopback needs {API_KEY}.")] = LOOPBACK,
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="P", help="0 takes any free one.")] = ENDPOINT_PORT,
    config: ConfigFile = DEFAULT_CONFIG,
) -> None:
    """Serve the champions to OpenAI clients, and follow each promotion and rollback, until Ctrl-C."""
    with _until_stopped(None) as print_line:
        file = Config(config)
        served = served_names(file, names or [])
        require_guarded(host)
        with listen(port, "--port", host) as listener:
            print_line(f"Endpoint {url_of(listener)}/v1   for {', '.join(served)}. Ctrl-C stops it.")
            from tunegate.serving import server

            server.run(file, served, listener, lambda line: print_line(_timed(line)))


def serve(project: Project = None, config: ConfigFile = DEFAULT_CONFIG) -> None:
    """Run the pipelines on this machine, for the Prefect server in PREFECT_API_URL, until Ctrl-C."""
    with _until_stopped(config) as print_line:
        from tunegate.flows import services

        _require_variable("PREFECT_API_URL")
        print_line(f"Prefect: {check_server('PREFECT_API_URL')}\nMLflow: {check_mlflow()}")
        services.serve(config.expanduser(), project or _project(config), lambda line: print_line(_timed(line)))


def deploy(
    work_pool: Annotated[str, typer.Option(metavar="POOL", help="The pool whose workers run the pipelines.")],
    project: Project = None,
    config: ConfigFile = DEFAULT_CONFIG,
) -> None:
    """Hand the pipelines to the workers of the Prefect server in PREFECT_API_URL."""
    with working():
        file = Config(config)
        pipelines = [file.pipeline(name) for name in file.names]
        _require_variable("PREFECT_API_URL")
        _require_variable("MLFLOW_TRACKING_URI")
        require_supported_registry()
        check_server("PREFECT_API_URL")
        from tunegate.flows import deployments
        from tunegate.flows.launch import reporting_to

        with reporting_to(os.environ["PREFECT_API_URL"]):
            sentences = deployments.deploy(file, pipelines, project or _project(config), work_pool)
    for pipeline in pipelines:
        out.print(sentences.pop(pipeline.name))
        if pipeline.notify:
            out.print(f"  Workers need {pipeline.notify.url_env} to send notifications.")
        if pipeline.endpoint.log:
            out.print(f"  Workers need the endpoint's {pipeline.endpoint.log.url_env} to train on its corrections.")
        if deployed.has_secret(file, pipeline.name):
            out.print(
                f"  A source's URL may hold a secret, so its settings were not sent. Workers need {deployed.FILE}."
            )
    for about_a_retired_one in sentences.values():
        out.print(printable(about_a_retired_one))


@contextmanager
def _until_stopped(config: Path | None) -> Iterator[Callable[[str], None]]:
    """Run the block until Ctrl-C or SIGTERM. Yields a function that prints a line to standard output.

    Mistakes in `config` are refused first, while someone is looking.
    """
    stdout = sys.stdout
    for stop in (signal.SIGINT, signal.SIGTERM):  # a shell has a command in the background ignore the first
        signal.signal(stop, signal.default_int_handler)
    with working(), suppress(KeyboardInterrupt):
        if config:
            file = Config(config)
            for name in file.names:
                notify.check(file.pipeline(name).notify)
        yield lambda line: print(printable(line), file=stdout, flush=True)
    out.print("Stopped.")


def _timed(line: str) -> str:
    return f"{datetime.now():%Y-%m-%d %H:%M:%S}  {line}"


def _project(config: Path) -> str:
    return f"{config.expanduser().absolute().parent.resolve().name}/{config.name}"


def _require_variable(variable: str) -> None:
    if not os.environ.get(variable):
        raise InputError(f"Set {variable} to the server's address. For servers on this machine, use: tunegate up")
