"""Serves the overview, and the reports that it links to, for `tunegate up`."""

import logging
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from threading import Lock, Thread

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route

from tunegate.config import deployed
from tunegate.config.loading import Config, home_of
from tunegate.errors import explained
from tunegate.store.home import Home
from tunegate.store.process import LOOPBACK, Addresses
from tunegate.worker.processes import serve

_RENEWAL_SECONDS = 60
_PATIENCE_SECONDS = 0.7
_HEADERS = {"Cache-Control": "no-store", "Content-Security-Policy": "script-src 'none'"}


class CurrentPage:
    """Renders the page for each visit. A visit that would have to wait long for that gets the previous page."""

    def __init__(self, render: Callable[[], Response]) -> None:
        self._render = render
        self._thread = ThreadPoolExecutor(1)
        self._lock = Lock()
        self._previous: Response | None = None
        self._next = self._thread.submit(self._renew)

    def get(self) -> Response:
        with self._lock:
            # Visits share the first rendering, and any other that has not begun.
            if self._previous and (self._next.running() or self._next.done()):
                self._next = self._thread.submit(self._renew)
            fresh = self._next
        wait([fresh], _PATIENCE_SECONDS)
        return fresh.result() if fresh.done() or not self._previous else self._previous

    def keep_renewed(self) -> None:
        while True:
            time.sleep(_RENEWAL_SECONDS)
            self.get()

    def _renew(self) -> Response:
        self._previous = self._render()
        return self._previous


def app(config: str) -> Starlette:
    from tunegate.registry.connection import connect
    from tunegate.registry.run import Run
    from tunegate.report.overview.page import as_html
    from tunegate.report.overview.standing import Reader

    reader, root = Reader(), home_of(Path(config))
    connect(Home.at(root))  # the first connection takes a second, which no visit should have to wait for

    def render() -> Response:
        try:
            return HTMLResponse(as_html(reader.read(Config(config)), up=Addresses.of(Home.at(root))), headers=_HEADERS)
        except Exception as error:  # shown in place of the page, or an old page would pass for the present
            return PlainTextResponse(explained(error), 500)

    def report(request: Request) -> Response:
        """MLflow's UI shows a report too, but slowly and in a narrow frame."""
        name, run = request.path_params["name"], request.path_params["run"]
        try:
            if name not in Config(config).names:
                return PlainTextResponse("There is no such pipeline.", 404)
            return HTMLResponse(Run(Home.at(root, name), run).read_text("report.html"), headers=_HEADERS)
        except Exception as error:
            return PlainTextResponse(f"The report cannot be read. {explained(error)}", 404)

    page = CurrentPage(render)
    routes = [Route("/", lambda request: page.get()), Route("/reports/{name}/{run}", report)]
    Thread(target=page.keep_renewed, daemon=True).start()
    # Otherwise a web page could point its own name at this port, and read the overview.
    only_here = Middleware(TrustedHostMiddleware, allowed_hosts=[LOOPBACK, "localhost"])
    return Starlette(routes=routes, middleware=[only_here])


if __name__ == "__main__":
    logging.getLogger("tunegate").setLevel(logging.ERROR)  # the page has the warnings
    serve(lambda: app(os.environ[deployed.FILE]))
