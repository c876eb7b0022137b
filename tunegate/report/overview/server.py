"""Serves the overview for `tunegate up`."""

import logging
import os
import time
from threading import Lock, Thread

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route

from tunegate.config import deployed
from tunegate.config.loading import Config
from tunegate.errors import InputError
from tunegate.store.process import LOOPBACK
from tunegate.worker.processes import serve

_WARM_SECONDS = 120


def app(config: str) -> Starlette:
    """Each request reads the state afresh. A thread reads it too, so that no request waits for all the versions."""
    from tunegate.report.overview.page import as_html
    from tunegate.report.overview.standing import Reader

    reader, reading = Reader(), Lock()

    def page(request: Request | None = None) -> Response:
        try:
            with reading:
                return HTMLResponse(as_html(reader.read(Config(config))), headers={"Cache-Control": "no-store"})
        except InputError as error:
            return PlainTextResponse(str(error), 500)

    def keep_warm() -> None:
        while True:
            page()
            time.sleep(_WARM_SECONDS)

    Thread(target=keep_warm, daemon=True).start()
    # Otherwise a web page could point its own name at this port, and read the overview.
    only_here = Middleware(TrustedHostMiddleware, allowed_hosts=[LOOPBACK, "localhost"])
    return Starlette(routes=[Route("/", page)], middleware=[only_here])


if __name__ == "__main__":
    logging.getLogger("tunegate").setLevel(logging.ERROR)  # the page has the warnings
    serve(lambda: app(os.environ[deployed.FILE]))
