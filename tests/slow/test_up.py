"""`tunegate up`, as a browser and a schedule use it."""

import json
import re
import signal
import time
from contextlib import contextmanager
from datetime import UTC, datetime
from types import SimpleNamespace

import httpx
import pytest
from browsing import MARKUP, browser, corrections, log
from playwright.sync_api import expect
from projects import STEPS, Project, wait_for
from servers import Prefect, family, have_ended, running, unattended
from versions import add_versions, verdicts

import tunegate
from tunegate.registry.connection import connect
from tunegate.store import progress

pytestmark = pytest.mark.slow


@contextmanager
def up(project, *options):
    with unattended(project, "up", "--prefect-port", "0", "--mlflow-port", "0", *options) as (process, said):
        overview, prefect, mlflow = re.findall(r"http://127.0.0.1:\d+", said())[:3]
        yield SimpleNamespace(
            overview=overview, process=process, said=said, ui=prefect, mlflow=mlflow, api=Prefect(f"{prefect}/api")
        )


def mlflow_states(project):
    client = connect(project.home)
    return [run.info.status for run in client.search_runs([client.get_experiment_by_name("topics").experiment_id])]


def in_training(project, stack):
    """A long run that has a checkpoint, and all processes at that time."""
    project.home.progress.unlink(missing_ok=True)
    run = stack.api.start(epochs=40)
    wait_for(lambda: (progress.current(project.home).step or 0) > 25)
    return run, family(stack.process)


def test_a_run_from_the_form_is_promoted_and_found_in_the_registry(project, quick_workers_elsewhere):
    with up(project) as stack, browser() as page:
        page.goto(f"{stack.ui}/v2/deployments/deployment/{stack.api.deployment()['id']}/run")
        expect(page.get_by_text("The LoRA rank, which sets")).to_be_visible()
        page.get_by_label("rank (Optional)").fill("8")
        with page.expect_response("**/create_flow_run"):  # the page's requests move only while Playwright waits
            page.get_by_role("button", name="Submit").click()
        page.goto("about:blank")  # an open page keeps a core busy
        [run] = stack.api.runs()
        assert stack.api.end_of(run["id"])["name"] == "Completed"
        assert f"topics: The run {run['name']} has started. {stack.ui}/v2/runs/flow-run/{run['id']}" in stack.said()
        page.goto(f"{stack.ui}/v2/runs/flow-run/{run['id']}?tab=Artifacts")
        expect(page.get_by_text("Completed").first).to_be_visible()
        expect(page.get_by_text("topics-verdict").first).to_be_visible()
        shown = stack.api.artifacts(run["id"])
        steps = stack.api.post("/task_runs/filter", sort="EXPECTED_START_TIME_ASC")
        assert [step["name"].rpartition("-")[0] for step in steps] == STEPS
        assert (float(shown["training"]["data"]), "Promoted version 1" in shown["verdict"]["data"]) == (100, True)

        page.goto(f"{stack.mlflow}/#/models/topics/versions/1")
        expect(page.get_by_text("@ champion").first).to_be_visible()
        expect(page.get_by_text("Promoted version 1: accuracy is").first).to_be_visible()
        link = re.search(r"\((http.*)\)", shown["mlflow"]["data"])[1]
        page.goto(link)
        back = page.get_by_role("link", name="The run in Prefect").get_attribute("href")
        page.goto(f"{link}/artifacts/report.html")
        expect(page.frame_locator("iframe").get_by_text("Promoted version 1").first).to_be_visible()
        page.goto(back)
        expect(page.get_by_text(run["name"]).first).to_be_visible()

        wait_for(lambda: "took over" in httpx.get(stack.overview, timeout=60).text)  # a slow visit gets an older page
        page.goto(stack.overview)
        expect(page.get_by_role("heading", name="Nothing needs a person")).to_be_visible()
        assert page.get_by_role("link", name="Prefect").first.get_attribute("href") == back
        assert f"{link}/artifacts/report.html" in shown["report"]["data"]
        assert "versions/1" in shown["version"]["data"]
        page.get_by_role("link", name="report").first.click()
        expect(page.get_by_role("heading", name="Promoted version 1")).to_be_visible()
        page.go_back()
        page.get_by_role("link", name="MLflow").first.click()
        assert page.get_by_role("link", name="The run in Prefect").get_attribute("href") == back
        assert httpx.get(stack.overview, headers={"Host": "example.invalid"}).status_code == 400
        assert httpx.post(stack.overview).status_code == 405
        story = [each["message"] for each in stack.api.post("/logs/filter")]
        assert (10 < len(story) <= 22, story[1]) == (True, "Read 160 rows from 1 source, and kept 160."), story
        page.close()

        folder = tunegate.resolve("topics", config=project.config)
        assert json.loads((folder / "adapter_config.json").read_text())["r"] == 8
        assert project.run(train__lora__rank=8).outcome == "skipped"
        assert [each["state_name"] for each in stack.api.runs()] == ["Completed", "Skipped"]
        assert project.cli("up").returncode == 4
        elsewhere = httpx.get(f"{stack.ui}/api/health", headers={"Origin": "http://example.invalid"})
        assert "access-control-allow-origin" not in elsewhere.headers

        processes = family(stack.process)
        listening = [c for p in processes for c in p.net_connections() if c.status == "LISTEN"]
        assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}
        stack.process.send_signal(signal.SIGINT)
        assert (stack.process.wait(), have_ended(processes)) == (0, True)


def test_a_schedule_skips_unchanged_data_trains_on_a_new_file_and_collapses_what_it_missed(
    project, quick_workers_elsewhere
):
    def ended(stack, name):
        return stack.api.runs(state={"name": {"any_": [name]}})

    interval = 5
    project.set(gate="{retention: 0.5}")
    assert project.run().outcome == "promoted"
    with up(project) as stack:
        project.set(schedule=f"{{interval: {interval}s}}")
        wait_for(lambda: ended(stack, "Skipped"), pause=1)
        project.add_rows()
        wait_for(lambda: "topics: Promoted version 2" in stack.said(), pause=1)
        wait_for(lambda: len(ended(stack, "Completed")) == 2, pause=1)
        assert ended(stack, "Completed")[1]["auto_scheduled"]
        processes = family(stack.process)
        stack.process.kill()
        wait_for(lambda: have_ended(processes), seconds=120)

    stopped = datetime.now(UTC).isoformat()
    time.sleep(4 * interval)  # so that four runs are missed, however quick the restart is
    outage = {"after_": stopped, "before_": datetime.now(UTC).isoformat()}
    project.set(schedule="{cron: 0 3 29 2 *, timezone: Europe/Lisbon}")
    with up(project) as stack:
        ends = [stack.api.end_of(run["id"]) for run in stack.api.runs(expected_start_time=outage)]
        collapsed = [end["message"] for end in ends if end["name"] == "Collapsed"]
        assert len(collapsed) >= max(3, len(ends) - 1)
        [done] = stack.api.runs(name={"any_": [message.split()[2] for message in collapsed]})
        assert stack.api.end_of(done["id"])["name"] == "Skipped"
        [schedule] = stack.api.deployment()["schedules"]
        assert (schedule["schedule"]["cron"], schedule["schedule"]["timezone"]) == ("0 3 29 2 *", "Europe/Lisbon")

        assert "Rolled back from version 2" in stack.api.end_of(stack.api.start("rollback", reason="Bad"))["message"]
        assert tunegate.resolve("topics", config=project.config).name == "1"

        project.config.write_text(project.config.read_text().replace("topics:", "renamed:"))
        wait_for(lambda: "topics: no longer scheduled" in stack.said())
        assert (stack.api.deployment(), bool(stack.api.deployment(name="renamed"))) == (None, True)


def test_a_run_is_cancelled_then_killed_in_three_ways_and_ends_as_an_unbroken_one(
    project, inbox, tmp_path_factory, tiny_model, quick_workers, request
):
    project.set(train="{learning_rate: 2e-3, checkpoint_steps: 10}", notify="true")

    def stop(stack, action):
        run, processes = in_training(project, stack)
        removable = running("tunegate.worker.child", processes) + running("prefect.engine", processes)
        assert len(removable) == 2
        action(run, processes)
        wait_for(lambda: have_ended(removable), seconds=120)
        return run, processes

    with up(project) as stack:
        run, _ = stop(stack, lambda run, _: stack.api.set_state(run, "CANCELLING"))
        assert (stack.api.end_of(run)["name"], mlflow_states(project), inbox) == ("Cancelled", ["KILLED"], [])
        for module in ("prefect.engine", "tunegate.flows.runner"):
            run, _ = stop(stack, lambda _, processes, module=module: running(module, processes)[0].kill())
            assert stack.api.end_of(run)["name"] == "Crashed"
        run, processes = stop(stack, lambda *_: stack.process.kill())
        wait_for(lambda: have_ended(processes), seconds=120)

    request.getfixturevalue("quick_workers_elsewhere")
    with up(project) as stack:
        assert stack.api.end_of(run)["name"] == "Crashed"
        stack.api.set_state(run, "SCHEDULED")  # the Retry button
        assert stack.api.end_of(run)["name"] == "Completed"
    assert mlflow_states(project) == ["FINISHED", *["KILLED"] * 4]
    assert [message["title"] for message in inbox] == ["tunegate: topics failed"] * 3 + ["tunegate: topics promoted"]
    folder = tunegate.resolve("topics", config=project.config)
    assert json.loads((folder / "training_report.json").read_text())["training"]["resumed_from"] >= 20
    request.getfixturevalue("on_shared_prefect")
    unbroken = Project.create(tmp_path_factory.mktemp("unbroken"), tiny_model).run(train__epochs=40).path
    assert (folder / "adapter_model.safetensors").read_bytes() == (unbroken / "adapter_model.safetensors").read_bytes()


def test_the_overview_fits_a_phone_follows_dark_mode_and_works_by_keyboard(project, on_shared_prefect, quick_workers):
    project.set(endpoint="{log: true}", schedule="{interval: 1w}")
    assert [project.run().outcome, project.run(train__max_steps=1).outcome] == ["promoted", "rejected"]
    progress.post(project.home, "failed", error="long" * 80)
    assert project.invoke("overview").exit_code == 0
    with browser() as page:
        page.on("request", lambda request: asked.append(request.url))
        page.set_viewport_size({"width": 360, "height": 700})
        asked, backgrounds = [], []
        page.set_content((project.home.root / "overview.html").read_text())
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            backgrounds.append(int(page.evaluate("getComputedStyle(document.body).backgroundColor")[4:].split(",")[0]))
        assert (backgrounds[0] > 200, backgrounds[1] < 50, asked) == (True, True, [])
        for _ in range(10):
            if page.evaluate("document.activeElement.tagName") != "SUMMARY":
                page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        expect(page.get_by_role("cell", name="rejected")).to_be_visible(timeout=5000)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_a_person_runs_the_loop_by_keyboard_on_a_narrow_dark_screen(project, quick_workers_elsewhere):
    def fits():
        return page.evaluate("document.documentElement.scrollWidth <= innerWidth") and page.title() != "run"

    def decide(section, button, reason):
        form = page.get_by_role("region", name=section).locator("form", has=page.get_by_role("button", name=button))
        form.get_by_label("Reason").fill(reason)
        form.get_by_role("button", name=button).dblclick()

    project.set(endpoint="{log: true}", gate="{approval: manual}", schedule="{cron: 0 3 29 2 *}")
    with up(project, "--endpoint-port", "0") as stack, browser(60) as page:
        complaints, pages = [], f"{stack.overview}/pipelines/topics"
        page.on("pageerror", complaints.append)
        page.set_viewport_size({"width": 360, "height": 740})
        page.emulate_media(color_scheme="dark")
        deployment = stack.api.deployment()
        page.goto(f"{pages}/decide")
        decide("A run", "Run now", "For the first model.")
        expect(page.get_by_role("status")).to_be_visible()
        wait_for(lambda: "awaits approval" in httpx.get(f"{pages}/decide", timeout=60).text, pause=2)
        [run] = [each for each in stack.api.runs() if not each["auto_scheduled"]]
        assert stack.api.end_of(run["id"])["type"] == "COMPLETED"
        page.goto(f"{pages}/decide")
        expect(page.get_by_text("has started the run: For the first model.")).to_be_visible()
        assert fits()
        decide("Version 1", "Approve", MARKUP)
        expect(page.get_by_role("heading", name="Version 1 is the champion")).to_be_visible()
        assert [each["reason"] for each in project.json("history")["decisions"]][1:] == [MARKUP]
        page.get_by_role("link", name="The report").click()
        assert (fits(), page.evaluate("getComputedStyle(document.body).color") > "rgb(2") == (True, True)
        page.get_by_role("link", name="Overview").click()

        httpx.post(f"{stack.ui}/api/deployments/{deployment['id']}/pause_deployment").raise_for_status()
        wait_for(lambda: page.reload() and "paused" in page.content().lower(), pause=1)
        assert (fits(), "Awaits approval" in page.content()) == (True, False)

        for at, text in enumerate([MARKUP + "x" * 200, "a brown horse", "a ripe pear"]):
            log(project, f"r{at}", text, confidence=0.2 + at / 10)
        page.goto(f"{pages}/review")
        assert (fits(), page.get_by_text(MARKUP).first.is_visible()) == (True, True)
        for keys, left in (("j1", 2), ("y", 1), ("u", 2)):
            page.keyboard.type(keys)
            expect(page.get_by_role("article")).to_have_count(left)
            page.wait_for_function("document.readyState == 'complete' && document.activeElement.matches('.card')")
        page.keyboard.type("eother\n")
        expect(page.get_by_role("article")).to_have_count(1)
        assert corrections(project) == {"r1": "animal", "r2": "other"}

        add_versions(project, "undecided")
        page.goto(f"{pages}/try")
        page.keyboard.type("tell me about this apple")
        page.keyboard.press("Control+Enter")
        expect(page.get_by_role("region").get_by_text("fruit")).to_have_count(2)
        assert fits()
        page.goto(f"{pages}/decide")
        decide("Version 2", "Close", "It is the same.")
        expect(page.get_by_text("No version waits")).to_be_visible()
        assert (verdicts(project), complaints) == (["promoted", "declined"], [])

        httpx.post(f"{stack.ui}/api/deployments/{deployment['id']}/resume_deployment").raise_for_status()
        message = stack.api.end_of(stack.api.start(epochs=-1))["message"]
        assert ("form" in message, "--set" in message) == (True, False), message
        wait_for(lambda: "The last run failed" in httpx.get(stack.overview, timeout=60).text, 60, pause=1)
