"""The pages of `tunegate up`, by HTTP in the test's process and in Chromium."""

import html
import re
import shutil
import time
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright
from projects import NAME
from starlette.testclient import TestClient

from tunegate.pages.server import app
from tunegate.store.endpoint import begin_log
from tunegate.store.exchanges import Exchange
from tunegate.store.traffic import Traffic

MARKUP = '"><script>document.title = "run"</script><img src=x> **a** {{ 7 * 7 }}'
_OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


class Pages(TestClient):
    def __init__(self, project):
        super().__init__(app(str(project.config)), base_url=f"http://127.0.0.1/pipelines/{NAME}/")

    def text(self, page):
        response = self.get(page)
        assert response.status_code == 200, plain(response.text)
        return plain(response.text)

    def values(self, page, name):
        """Of the page's fields and buttons of that name, each once."""
        found = re.findall(rf'name="{name}" value="([^"]*)"', self.get(page).text)
        return list(dict.fromkeys(map(html.unescape, found)))

    def submit(self, page, status=200, **form):
        response = self.post(page, data=form)
        assert response.status_code == status, plain(response.text)
        return plain(response.text)


def plain(page):
    return " ".join(html.unescape(re.sub(r"(?s)<style.*?</style>|<[^>]+>", " ", page)).split())


def log(project, id_, text, answer="fruit", **more):
    """Logs a request, as the endpoint would."""
    begin_log(project.pipeline())
    messages = [{"role": "system", "content": "Name the topic."}, {"role": "user", "content": text}]
    own = {"version": 1, "confidence": 0.9, "answer": {"role": "assistant", "content": answer}} | more
    Traffic.of(project.pipeline()).record(Exchange(id=id_, at=time.time(), chat={"messages": messages}, **own))


def corrections(project):
    return {each.id: each.correction for each in Traffic.of(project.pipeline()).corrected()}


@contextmanager
def browser(seconds=180):
    with sync_playwright() as playwright:
        assert shutil.which("chromium"), "install Chromium"
        chromium = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_OFFLINE)
        page = chromium.new_page(viewport={"width": 1280, "height": 1000})
        page.route(lambda url: not url.startswith("http://127.0.0.1:"), lambda route: route.abort())
        page.set_default_timeout(1000 * seconds)
        expect.set_options(timeout=1000 * seconds)
        yield page
