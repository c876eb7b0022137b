"""Runs the endpoint: in this process for `tunegate endpoint`, and as a module for `tunegate up`."""

import gc
import os
import socket
from collections.abc import Callable

import uvicorn
from starlette.applications import Starlette

from tunegate.config import deployed
from tunegate.config.loading import Config
from tunegate.serving.access import api_key, served_names
from tunegate.serving.app import EndpointApp
from tunegate.serving.follower import Follower
from tunegate.store.process import url_of
from tunegate.worker.processes import serve

_DRAIN_SECONDS = 40
# The next poll is the retry. MLflow's own would wait for minutes after an outage has ended.
_IMPATIENT = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "10"}


def make_app(config: Config, names: list[str], url: str, say: Callable[[str], None]) -> Starlette:
    for name, value in _IMPATIENT.items():
        os.environ.setdefault(name, value)
    gc.freeze()  # a collection holds up all requests, and need not walk through the libraries
    return EndpointApp([Follower(config, name, url, say) for name in names], api_key()).app()


def run(config: Config, names: list[str], listener: socket.socket, say: Callable[[str], None]) -> None:
    """Serve until SIGTERM or SIGINT, and then finish the requests that have begun."""
    app = make_app(config, names, f"{url_of(listener)}/v1", say)
    uvicorn.Server(uvicorn.Config(app, log_level="error", timeout_graceful_shutdown=_DRAIN_SECONDS)).run([listener])


if __name__ == "__main__":
    file = Config(os.environ[deployed.FILE])
    lines = os.fdopen(os.dup(1), "w", buffering=1)
    address = os.environ["TUNEGATE_ENDPOINT_URL"]
    serve(lambda: make_app(file, served_names(file, []), address, lambda line: print(line, file=lines)), _DRAIN_SECONDS)
