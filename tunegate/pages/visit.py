"""One request for a pipeline's page, and how a page is rendered."""

from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from typing import Any
from urllib.parse import urlencode

from jinja2 import ChoiceLoader, Environment, PackageLoader
from starlette.responses import HTMLResponse, RedirectResponse, Response

from tunegate.config.schema import Pipeline
from tunegate.errors import InputError
from tunegate.report.html import templates
from tunegate.report.overview.page import pages_of
from tunegate.wording import counted, printable

Form = dict[str, list[str]]


class StaleError(InputError):
    """The page that a form came from no longer shows how things stand."""


@cache
def _templates() -> Environment:
    loaders = [PackageLoader("tunegate.pages", "."), PackageLoader("tunegate.report", ".")]
    pages = templates().overlay(loader=ChoiceLoader(loaders))
    pages.globals = pages.globals | {"counted": counted, "local_time": _local_time, "is_served": True}
    return pages


def rendered(template: str, status: int = 200, **values: Any) -> Response:
    return HTMLResponse(printable(_templates().get_template(template).render(**values)), status)


def _local_time(at: datetime | float) -> str:
    return f"{(at if isinstance(at, datetime) else datetime.fromtimestamp(at, UTC)).astimezone():%Y-%m-%d %H:%M}"


@dataclass(frozen=True)
class Visit:
    pipeline: Pipeline
    page: str
    who: str
    query: Form
    form: Form
    problem: str | None
    """With pipelines.yaml."""
    refusal: InputError | None = None
    """Why the form was not taken. The page then shows it again, as it was filled in."""

    def field(self, name: str) -> str:
        return next(iter(self.form.get(name, ())), "")

    def option(self, name: str) -> str:
        return next(iter(self.query.get(name, ())), "")

    def number(self, name: str, default: int | None = None) -> int:
        """From the form, or else from the query."""
        text = self.field(name) or self.option(name)
        if text.isascii() and text.isdecimal() and len(text) < 10:
            return int(text)
        if default is None:
            raise InputError(f"The form has no {name}. Reload the page.")
        return default

    def url(self, page: str | None = None, **query: object) -> str:
        given = urlencode({name: value for name, value in query.items() if value})
        return f"/pipelines/{self.pipeline.name}/{page or self.page}" + (f"?{given}" if given else "")

    def render(self, **values: Any) -> Response:
        status = 409 if isinstance(self.refusal, StaleError) else 400 if self.refusal else 200
        return rendered(f"{self.page}.html", status, visit=self, pages=pages_of(self.pipeline), **values)

    def done(self, **query: object) -> RedirectResponse:
        """Back to the page, so that reloading it does not send the form again."""
        return RedirectResponse(self.url(self.page, **query), 303)
