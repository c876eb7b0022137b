"""Serves the overview for `tunegate up`."""

import logging
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from threading import Lock, Thread

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route

from tunegate.config import deployed
from tunegate.config.loading import Config
from tunegate.errors import explained
from tunegate.store.process import LOOPBACK
from tunegate.worker.processes import serve

_RENEWAL_SECONDS = 60
_PATIENCE_SECONDS = 0.7


class CurrentPage:
    """Renders the page for each visit. A visit that would have to wait long for that gets the previous page."""

    def __init__(self, render: Callable[[], Response]) -> None:
        self._render, self._thread, self._lock = render, ThreadPoolExecutor(1), Lock()
        self._previous: Response | None = None
        self._next = self._thread.submit(self._renew)

    def get(self) -> Response:
        with self._lock:
            if self._next.running() or self._next.done():  # visits share a rendering that has not begun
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
    from tunegate.report.overview.page import as_html
    from tunegate.report.overview.standing import Reader

    reader = Reader()

    def render() -> Response:
        try:
            return HTMLResponse(as_html(reader.read(Config(config))), headers={"Cache-Control": "no-store"})
        except Exception as error:  # shown in place of the page, or an old page would pass for the present
            return PlainTextResponse(explained(error), 500)

    page = CurrentPage(render)
    Thread(target=page.keep_renewed, daemon=True).start()
    # Otherwise a web page could point its own name at this port, and read the overview.
    only_here = Middleware(TrustedHostMiddleware, allowed_hosts=[LOOPBACK, "localhost"])
    return Starlette(routes=[Route("/", lambda request: page.get())], middleware=[only_here])


if __name__ == "__main__":
    logging.getLogger("tunegate").setLevel(logging.ERROR)  # the page has the warnings
    serve(lambda: app(os.environ[deployed.FILE]))
