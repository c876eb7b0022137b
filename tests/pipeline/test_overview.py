"""One page for all pipelines."""

import itertools
import json
import os
import re
import subprocess
import sys
import threading
import time
from datetime import UTC, datetime, timedelta
from unittest.mock import patch

import pytest
import tiny
from browsing import plain
from starlette.testclient import TestClient
from versions import add_versions, roll_back

import tunegate
from tunegate.config.loading import Config
from tunegate.config.unattended import Schedule
from tunegate.pages.server import CurrentPage, app
from tunegate.registry.connection import connect
from tunegate.registry.run import Owner, Run
from tunegate.registry.store import Store
from tunegate.registry.tags import FLOW_RUN_URL
from tunegate.report.overview.page import as_html
from tunegate.report.overview.quality import Quality
from tunegate.report.overview.standing import Reader
from tunegate.store import progress
from tunegate.store.endpoint import EndpointStatus
from tunegate.store.exchanges import Exchange
from tunegate.store.process import Addresses, Process
from tunegate.store.traffic import Traffic


def text_of(project, days_later=0, reader=None):
    page = as_html((reader or Reader()).read(Config(project.config)), datetime.now(UTC) + timedelta(days_later, 1))
    return plain(page)


def test_a_new_project_has_a_page_and_gets_no_registry_for_it(project):
    assert project.invoke("overview").exit_code == 0
    assert (
        "tunegate run topics" in (project.home.root / "overview.html").read_text(),
        project.home.mlflow.exists(),
    ) == (True, False)
    assert project.invoke("overview", "--out", str(project.config)).exit_code == 2


def test_a_gain_is_drawn_against_the_champion_on_the_same_rows_with_its_interval(promoted):
    assert re.search(
        r"Nothing needs a person.*Champion Version 1.*Its accuracy when it was judged \d+%", text_of(promoted)
    )
    worse = promoted.run(train__max_steps=1)
    [standing] = Reader().read(Config(promoted.config))
    quality, scores = Quality.of(standing.registered, "loss"), worse.metrics
    first, mark = quality.marks
    assert first.y == pytest.approx(quality.zero)  # it had no champion to gain on
    gain = mark.judged.gain
    assert gain.value == pytest.approx(scores["candidate"]["accuracy"] - scores["champion"]["accuracy"])
    assert (gain.low < gain.value < gain.high < 0, quality.zero < mark.top < mark.y < mark.bottom) == (True, True)
    assert re.search(f"Last run Rejected.*decides by the loss.*for version 1 on {gain.rows} rows", text_of(promoted))
    add_versions(promoted, "undecided")
    progress.post(promoted.home, "rejected")
    assert "Last run Undecided" in text_of(promoted)


def test_what_needs_a_person_is_named_and_a_reader_follows_each_change(promoted):
    reader = Reader()
    assert "Nothing needs" in text_of(promoted, reader=reader)
    add_versions(promoted, "promoted")
    roll_back(promoted)
    add_versions(promoted, "passed undecided rejected rejected rejected")
    progress.post(promoted.home, "failed", error="<script>alert(1)</script> is no column", url="javascript:alert(1)")
    status = EndpointStatus(url="http://here/v1", process=Process.this(), version=2, canary=None, problems=["No log."])
    status.write(promoted.home.endpoint)
    others = "  next: {start_from: topics, data: {source: data}}\n  slip: {model: a, data: {sorce: b}}\n"
    promoted.write("pipelines.yaml", promoted.config.read_text() + others)
    text = text_of(promoted, reader=reader)
    expected = [
        "2 pipelines need a person",
        "The last run failed. <script>alert(1)</script> is no column",
        "Version 3 has passed, and awaits approval. tunegate promote topics 3",
        "The last 3 versions were rejected",
        "The endpoint serves version 2, and the champion is version 1",
        "The endpoint: No log.",
        "Undecided Version 4",
        "rolled back",
        'unknown key "data.sorce"',
        "tunegate run slip Next run Not known",
    ]
    assert [part for part in expected if part not in text] == []
    assert not re.search("<script|javascript:", as_html(reader.read(Config(promoted.config))))


def test_an_approval_and_a_cancel_need_no_person_afterwards(promoted):
    add_versions(promoted, "passed passed")
    progress.post(promoted.home, "challenger")
    assert re.findall(r"Version (\d) has passed, and awaits", text_of(promoted)) == ["3"]
    promoted.json("promote", "3", "--reason", "Approved.")
    assert "awaits approval" not in text_of(promoted).lower()
    progress.post(promoted.home, "interrupted")
    assert "The last run was interrupted" in text_of(promoted)
    progress.note_cancelled(promoted.home)
    assert re.search("Nothing needs a person.*Last run Cancelled", text_of(promoted))


def test_a_schedule_that_does_not_run_and_data_that_does_not_grow_are_noticed(promoted):
    promoted.set(schedule="{interval: 1w}")
    assert "Nothing needs a person" in text_of(promoted, 6)
    assert "has not run for 15 days. tunegate up" in text_of(promoted, 15)
    for days, is_noticed in ((14, False), (28, True)):
        progress.post(promoted.home, "skipped")
        os.utime(promoted.home.progress, (time.time() + days * 86400,) * 2)
        assert ("stopped growing" in text_of(promoted, days)) == is_noticed


def test_a_schedule_that_never_ran_and_a_killed_endpoint_are_noticed(project):
    project.set(schedule="{interval: 1w}")
    assert ("never run" in text_of(project, 6), "never run" in text_of(project, 15)) == (False, True)
    ended = subprocess.run(
        [sys.executable, "-c", "from tunegate.store.process import Process as P; print(P.this().model_dump_json())"],
        capture_output=True,
        check=True,
    )
    status = EndpointStatus(
        url="", process=Process.model_validate_json(ended.stdout), version=1, canary=None, problems=[]
    )
    status.write(project.home.endpoint)
    assert "The endpoint has ended without being stopped. tunegate endpoint topics" in text_of(project)


@pytest.mark.slow
def test_a_stale_chain_is_noticed(promoted):
    own = "  next: {start_from: topics, data: {source: more.jsonl}, gate: {confidence: null}}\n"
    promoted.write("pipelines.yaml", promoted.config.read_text() + own)
    promoted.write("more.jsonl", [row | {"completion": "old"} for row in tiny.pairs(260)[160:]])
    outcome = tunegate.run("next", config=promoted.config)
    assert outcome.outcome == "promoted", outcome.reasons
    assert "stale" not in text_of(promoted)
    add_versions(promoted, "promoted")
    assert "stale: it was not trained from version 2 of topics. tunegate run next" in text_of(promoted)


def test_traffic_is_counted_by_week(project):
    project.set(endpoint="{log: true}")
    traffic = Traffic.of(project.pipeline())
    for number, (days, confidence) in enumerate([(1, 0.9), (2, 0.7), (9, 0.5)]):
        at = time.time() - days * 86400
        traffic.record(Exchange(id=str(number), at=at, version=1, chat={"a": 1}, answer={}, confidence=confidence))
    traffic.add_feedback({"0": ("fruit", None), "1": (None, 0.25)})
    assert "Last 7 days 2 80% 1 0.25, from 1 score The 7 before 1 50% 0 none" in text_of(project)


@pytest.mark.parametrize(
    ("schedule", "due"),
    [
        ({"interval": "1w"}, "2026-04-05T23:00"),
        ({"cron": "0 3 * * 1", "timezone": "Europe/Lisbon"}, "2026-04-06T02:00"),
    ],
)
def test_the_next_run_is_when_prefect_would_start_it(schedule, due):
    own = Schedule(**{"timezone": "Europe/Lisbon"} | schedule)
    assert own.after(datetime(2026, 4, 1, tzinfo=UTC)) == datetime.fromisoformat(f"{due}Z")


def test_a_visit_gets_a_fresh_page_or_if_that_is_slow_the_previous_one():
    numbers, is_quick = itertools.count(1), threading.Event()
    is_quick.set()
    page = CurrentPage(lambda: is_quick.wait() and next(numbers))
    with patch("tunegate.pages.server._PATIENCE_SECONDS", 60):
        first = page.get()
        assert page.get() == first + 1
    is_quick.clear()
    try:
        assert page.get() == first + 1
    finally:
        is_quick.set()


def test_a_visit_during_the_first_rendering_gets_that_page():
    numbers, has_begun, may_end = itertools.count(1), threading.Event(), threading.Event()

    def render():
        has_begun.set()
        may_end.wait()
        return next(numbers)

    page = CurrentPage(render)
    has_begun.wait()
    with patch("tunegate.pages.server.wait", lambda *_: may_end.set()):
        assert page.get() == 1


def test_under_up_the_links_follow_its_ports_and_a_report_is_served(promoted):
    registry = Store(promoted.home)
    connect(promoted.home).set_model_version_tag(
        "topics", "1", FLOW_RUN_URL, "http://127.0.0.1:4200/v2/runs/flow-run/a"
    )
    Addresses(prefect="http://127.0.0.1:18420", overview="http://localhost").post(promoted.home)
    client = TestClient(app(str(promoted.config)), "http://localhost")
    links = {text: url for url, text in re.findall(r'<a href="(.*?)">(\w+)</a>', client.get("/").text)}
    assert links["Prefect"] == "http://127.0.0.1:18420/v2/runs/flow-run/a"
    assert "Promoted version 1" in client.get(links["report"]).text
    for wrong in ("topics/0123", f"other/{registry.version(1).run_id}"):
        assert client.get(f"/reports/{wrong}").status_code == 404


def test_a_champion_that_a_rollback_restored_says_so(promoted):
    add_versions(promoted, "promoted")
    assert "Champion Version 2 took over" in text_of(promoted)
    promoted.json("rollback", "--reason", "It was <rude>.")
    assert re.search(r"Champion Version 1 restored by a rollback [\w ]+ ago It was <rude>", text_of(promoted))


def test_a_run_that_hangs_is_noticed_after_a_day_and_a_killed_one_at_once(promoted):
    def open_run(**process):
        owner = Owner(flow_run_id=str(process), process=Process.this().model_copy(update=process))
        Run.open(promoted.home, owner, name="a run", flow_run_url=None)

    progress.post(promoted.home, "evaluating")
    assert re.search("Nothing needs a person.*Running last reported 22 hours ago", text_of(promoted, 0.9))
    assert "has not ended, and last reported 3 days ago" in text_of(promoted, 3)
    progress.post(promoted.home, "skipped")
    open_run(machine="another")
    assert "has not ended, and last reported 3 days ago" in text_of(promoted, 3)
    open_run(started=-1)
    assert "The last run was interrupted" in text_of(promoted)


@pytest.mark.parametrize(("reasons", "problem"), [([], "could not be drawn"), (7, "could not be read in full")])
def test_a_damaged_pipeline_hides_no_other_and_is_not_said_to_have_no_champion(promoted, reasons, problem):
    add_versions(promoted, "undecided")
    client = connect(promoted.home)
    tags = client.get_model_version("topics", "2").tags
    [name] = (name for name, value in tags.items() if '"reasons"' in value)
    client.set_model_version_tag("topics", "2", name, json.dumps(json.loads(tags[name]) | {"reasons": reasons}))
    promoted.write("pipelines.yaml", promoted.config.read_text() + "  other: {model: a, data: {source: data}}\n")
    expected = f"1 pipeline needs a person.*{problem}.*Champion Not known.*other sft Champion None yet"
    assert re.search(expected, text_of(promoted))
