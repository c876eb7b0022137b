"""Serves the overview, the reports and each pipeline's pages, for `tunegate up`."""

import logging
import os
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path
from threading import Lock, Thread
from urllib.parse import parse_qs

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, Response
from starlette.routing import Route

from tunegate.config import deployed
from tunegate.config.loading import Config, home_of
from tunegate.config.schema import Pipeline
from tunegate.errors import InputError, explained
from tunegate.pages import decide, review, topics, trying
from tunegate.pages.access import Guard, visitor
from tunegate.pages.visit import Form, Visit, rendered
from tunegate.registry.connection import connect
from tunegate.registry.run import Run
from tunegate.report.overview.page import as_html, pages_of
from tunegate.report.overview.standing import Reader
from tunegate.store.home import Home
from tunegate.store.process import Addresses
from tunegate.worker.processes import serve

_RENEWAL_SECONDS = 60
_PATIENCE_SECONDS = 0.7
_MOST_FORM_BYTES, _MOST_FIELDS = 2**20, 5000
Handler = Callable[[Visit], Response]
_PAGES: dict[str, tuple[Handler, Handler]] = {
    "review": (review.show, review.act),
    "topics": (topics.show, topics.act),
    "decide": (decide.show, decide.act),
    "try": (trying.show, trying.act),
}
_REPORTS_POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'none'; form-action 'none'"
)
"""Whoever may write to MLflow can change a stored report."""
_OWN_LINKS = re.compile(r'(?s)<body>(\s*<nav id="links".*?</nav>)?')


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


class Site:
    def __init__(self, path: Path) -> None:
        self._path, self._home, self._reader = path, Home.at(home_of(path)), Reader()
        self._last_readable: Config | None = None
        connect(self._home)  # the first connection takes a second, which no visit should have to wait for
        self.overview = CurrentPage(self._render_overview)

    def report(self, request: Request) -> Response:
        """MLflow's UI shows a report too, but slowly and in a narrow frame."""
        pipeline, _ = self._pipeline(request)
        try:
            page = Run(Home.of(pipeline), request.path_params["run"]).read_text("report.html")
        except Exception as error:
            raise HTTPException(404, f"The report cannot be read. {explained(error)}") from error
        links = {"/": "Overview", f"/pipelines/{pipeline.name}/decide": "Decisions since"}
        nav = "".join(f'<a href="{url}">{text}</a> ' for url, text in links.items())
        linked = _OWN_LINKS.sub(f'<body><nav aria-label="Related pages">{nav}</nav>', page, count=1)
        return HTMLResponse(linked, headers={"Content-Security-Policy": _REPORTS_POLICY})

    async def page(self, request: Request) -> Response:
        form = await _form_of(request) if request.method == "POST" else None
        return await run_in_threadpool(self._page, request, form)

    def _page(self, request: Request, form: Form | None) -> Response:
        (pipeline, problem), name = self._pipeline(request), request.path_params["page"]
        if name not in pages_of(pipeline):
            raise HTTPException(404, "There is no such page.")
        show, act = _PAGES[name]
        visit = Visit(pipeline, name, visitor(request), parse_qs(request.url.query), form or {}, problem)
        try:
            return show(visit) if form is None else act(visit)
        except InputError as error:
            return show(replace(visit, refusal=error))

    def _config(self) -> tuple[Config, str | None]:
        """While the file cannot be read, the pages go by the last one that could, and say so."""
        try:
            self._last_readable = Config(self._path)
        except InputError as error:
            if not self._last_readable:
                raise
            return self._last_readable, f"Runs fail until pipelines.yaml is mended. {error}"
        return self._last_readable, None

    def _pipeline(self, request: Request) -> tuple[Pipeline, str | None]:
        (config, problem), name = self._config(), request.path_params["name"]
        if name not in config.names:
            raise HTTPException(404, "There is no such pipeline.")
        try:
            return config.pipeline(name), problem
        except InputError as error:
            return config.for_use(name), problem or f"Runs fail until pipelines.yaml is mended. {error}"

    def _render_overview(self) -> Response:
        try:
            config, problem = self._config()
            return HTMLResponse(as_html(self._reader.read(config), up=Addresses.of(self._home), problem=problem))
        except Exception as error:  # shown in place of the page, or an old page would pass for the present
            return _failure(None, error)


async def _form_of(request: Request) -> Form:
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > _MOST_FORM_BYTES:
            raise HTTPException(413, f"The form has more than {_MOST_FORM_BYTES:,} bytes, which is the limit.")
    try:
        fields = parse_qs(body.decode(errors="replace"), keep_blank_values=True, max_num_fields=_MOST_FIELDS)
    except ValueError:
        raise HTTPException(413, f"The form has more than {_MOST_FIELDS:,} fields, which is the limit.") from None
    return {name: [each.replace("\r\n", "\n") for each in values] for name, values in fields.items()}


def _failure(request: Request | None, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return rendered("failure.html", error.status_code, message=error.detail)
    return rendered("failure.html", 503 if isinstance(error, InputError) else 500, message=explained(error))


def app(config: str) -> Starlette:
    site = Site(Path(config))
    routes = [
        Route("/", lambda request: site.overview.get()),
        Route("/keys.js", lambda request: FileResponse(Path(__file__).with_name("keys.js"))),
        Route("/reports/{name}/{run}", site.report),
        Route("/pipelines/{name}/{page}", site.page, methods=["GET", "POST"]),
    ]
    Thread(target=site.overview.keep_renewed, daemon=True).start()
    handlers = dict.fromkeys((HTTPException, InputError, Exception), _failure)
    return Starlette(routes=routes, middleware=[Middleware(Guard)], exception_handlers=handlers)


if __name__ == "__main__":
    logging.getLogger("tunegate").setLevel(logging.ERROR)  # the pages have the warnings
    serve(lambda: app(os.environ[deployed.FILE]))
