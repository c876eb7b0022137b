"""Deployments, and the bookkeeping of their runs, on a real Prefect server."""

import json
import socket
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from prefect import get_client
from servers import Prefect

from tunegate import InputError
from tunegate.config import deployed
from tunegate.flows import recovery
from tunegate.flows.deployed import finetune
from tunegate.flows.launch import reporting_to
from tunegate.registry.connection import connect
from tunegate.registry.run import Owner, Run
from tunegate.store.process import Process


@pytest.fixture
def prefect(prefect_url, on_shared_prefect, monkeypatch):
    api = Prefect(prefect_url)
    api.pool = api.post("/work_pools/", name=uuid.uuid4().hex, type="process")["name"]
    with reporting_to(prefect_url):
        yield api
    for kind in ("flow_runs", "deployments"):
        for each in api.post(f"/{kind}/filter"):
            api.http.delete(f"/{kind}/{each['id']}")


@pytest.fixture
def deploy(project, prefect, monkeypatch):
    def deploy(*arguments, uri="http://127.0.0.1:9"):
        with monkeypatch.context() as env:
            env.setenv("MLFLOW_TRACKING_URI", uri)
            result = project.invoke("deploy", "--work-pool", prefect.pool, *arguments)
        assert result.exit_code == 0, result.output
        return result.stdout

    return deploy


@pytest.fixture
def on_a_worker(prefect, monkeypatch, tmp_path_factory):
    def arrive():
        monkeypatch.setenv("MLFLOW_TRACKING_URI", "")
        monkeypatch.setenv("TUNEGATE_HOME", str(tmp_path_factory.mktemp("worker")))
        for variable in prefect.deployment()["job_variables"]["env"].items():
            monkeypatch.setenv(*variable)

    return arrive


def read(run_id):
    with get_client(sync_client=True) as client:
        return client.read_flow_run(run_id)


def test_deployments_follow_the_file_and_keep_a_pause(project, prefect, deploy):
    project.set(schedule="{cron: 0 3 * * 1, timezone: Europe/Lisbon}")
    assert deploy() == "topics: runs at 03:00 on Monday (Europe/Lisbon).\n"
    first = prefect.deployment()
    assert [prefect.deployment(flow)["work_queue_name"] for flow in ("promote", "rollback")] == ["decisions"] * 2
    assert (prefect.deployment("rollback")["schedules"], first["work_queue_name"]) == ([], "default")
    assert prefect.deployment("sweep")["schedules"][0]["schedule"]["interval"] == 3600
    prefect.post(f"/deployments/{first['id']}/pause_deployment")

    project.set(schedule="{interval: 6h}")
    assert deploy() == "topics: runs every 6 h, once it is resumed in Prefect's UI.\n"
    second = prefect.deployment()
    timing = second["schedules"][0]["schedule"]
    assert (second["id"], second["paused"], timing["interval"], timing["anchor_date"][:10]) == (
        first["id"],
        True,
        21600,
        "2024-01-01",
    )

    project.set(schedule=None)
    deploy()
    assert prefect.deployment()["schedules"] == []


@pytest.mark.parametrize("slug", [None, "mine"])
def test_a_schedule_that_was_added_in_the_ui_neither_blocks_nor_pauses_that_of_the_file(project, prefect, deploy, slug):
    deploy()
    project.set(schedule="{interval: 6h}")
    for is_active in (True, False):
        added = [{"schedule": {"interval": 60}, "active": is_active, "slug": slug}]
        prefect.http.post(f"/deployments/{prefect.deployment()['id']}/schedules", json=added).raise_for_status()
        deploy()
        assert [(each["schedule"]["interval"], each["active"]) for each in prefect.deployment()["schedules"]] == [
            (21600, True)
        ]


def test_another_projects_pipeline_of_the_same_name_is_not_taken_over(project, prefect, deploy, monkeypatch):
    deploy("--project", "theirs")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://127.0.0.1:9")
    refused = project.invoke("deploy", "--work-pool", prefect.pool)
    assert (refused.exit_code, 'belongs to the project "theirs"' in refused.output) == (2, True)


def test_a_removed_pipeline_is_retired_and_another_projects_is_not(project, prefect, deploy):
    deploy()
    project.config.write_text(project.config.read_text().replace("topics:", "other:"))
    deploy("--project", "another")
    assert prefect.deployment()
    project.config.write_text(project.config.read_text().replace("other:", "third:"))
    assert "topics: no longer scheduled." in deploy()
    assert {each["name"] for each in prefect.post("/deployments/filter")} == {"other", "third"}


def test_the_form_has_described_fields_and_takes_nothing_else(prefect, deploy):
    deploy()
    found = prefect.deployment()
    fields = found["parameter_openapi_schema"]["properties"]
    assert set(fields) == set(
        "model data_source max_examples epochs max_seconds learning_rate rank force reason".split()
    )
    assert all(field["description"] and field["type"] != "object" for field in fields.values())
    empty = dict.fromkeys(fields) | {"force": False}
    assert finetune.validate_parameters(empty) == empty  # as a scheduled run has it
    refused = prefect.http.post(
        f"/deployments/{found['id']}/create_flow_run", json={"parameters": {"model": {"trust_remote_code": True}}}
    )
    assert refused.status_code == 409


def test_a_worker_gets_the_settings_and_another_model_inherits_no_trust(project, deploy, on_a_worker):
    project.set(
        model="{id: org/own, revision: v1, trust_remote_code: true}",
        data="{source: x.csv, system_prompt: 'null {{ é😀 }}'}",
    )
    expected = project.pipeline()
    deploy()
    on_a_worker()
    project.config.unlink()
    assert deployed.pipeline("topics", {"model.id": "org/own"}).settings() == expected.settings()
    other = deployed.pipeline("topics", {"model.id": "org/other"}).model
    assert (other.id, other.revision, other.trust_remote_code) == ("org/other", None, False)


@pytest.mark.parametrize(
    "keys",
    [
        {"data": "{source: 'https://me:secret@example.invalid/rows.csv'}"},
        {"data": "{source: {hub: 'https://example.invalid/datasets/a/b?token=secret'}}"},
        {"gate": "{checks: {metric: loss, max: 1, data: 'https://me:secret@example.invalid/rows.csv'}}"},
    ],
)
def test_no_secret_is_deployed_and_a_worker_without_it_refuses_to_run(project, deploy, on_a_worker, monkeypatch, keys):
    project.set(**keys)
    assert "Workers need TUNEGATE_CONFIG" in deploy(uri="http://me:secret@127.0.0.1:9")
    on_a_worker()
    with pytest.raises(InputError, match="Set MLFLOW_TRACKING_URI"):
        deployed.unpacked()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://127.0.0.1:9")
    with pytest.raises(InputError, match="Set TUNEGATE_CONFIG"):
        deployed.unpacked()


@pytest.mark.parametrize(
    ("arguments", "env", "message"),
    [
        ("deploy --work-pool none", {"MLFLOW_TRACKING_URI": "http://127.0.0.1:9"}, 'no work pool "none"'),
        ("deploy --work-pool none", {}, "Set MLFLOW_TRACKING_URI"),
        ("serve", {"PREFECT_API_URL": ""}, "Set PREFECT_API_URL"),
        ("up", {}, "PREFECT_API_URL names another server"),
        (
            "up --prefect-port 0 --mlflow-port {taken}",
            {"PREFECT_API_URL": ""},
            "is taken. Choose another with --mlflow-port",
        ),
    ],
)
def test_what_cannot_work_is_refused_at_once(project, on_shared_prefect, arguments, env, message):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = project.cli(*arguments.format(taken=taken.getsockname()[1]).split(), env=env)
    assert (result.returncode, message in result.stderr) == (2, True), result.stderr


def test_of_the_scheduled_runs_that_are_due_one_goes_on_and_so_does_a_persons(prefect, deploy):
    deploy()
    first, baseline, waiting = (prefect.start(tags=["make-up"]) for _ in range(3))
    by_hand, other_form = prefect.start(), prefect.start(tags=["make-up"], epochs=9)
    for run in (first, baseline):  # two workers have each taken one
        prefect.set_state(run, "RUNNING")
    assert recovery.collapse(read(baseline)).name == "Collapsed"
    assert recovery.collapse(read(first)) is None
    assert [prefect.state(run)["name"] for run in (waiting, by_hand, other_form)] == [
        "Collapsed",
        "Scheduled",
        "Scheduled",
    ]

    later = prefect.start(tags=["make-up"])  # the data may have changed since the first one read it
    prefect.set_state(later, "RUNNING")
    assert recovery.collapse(read(later)) is None


def test_a_run_on_another_machine_is_abandoned_only_after_a_long_silence(project, prefect, deploy, inbox, monkeypatch):
    project.set(notify="true")
    deploy()
    run, elsewhere = prefect.start(), Process(machine="elsewhere", pid=1, started=0)
    prefect.set_state(run, "RUNNING")
    prefect.http.patch(
        f"/flow_runs/{run}/labels", json={"tunegate.process": elsewhere.model_dump_json(), "tunegate.seen": time.time()}
    )
    tracked = Run.open(project.home, Owner(flow_run_id=run, process=elsewhere), name="elsewhere", flow_run_url=None)

    def after_a_look():
        recovery.mark_abandoned(project.pipeline())
        return prefect.state(run)["name"], connect(project.home).get_run(tracked.id).info.status, len(inbox)

    assert after_a_look() == ("Running", "RUNNING", 0)
    monkeypatch.setattr(recovery, "SILENT_SECONDS", 0)
    assert after_a_look() == after_a_look() == ("Crashed", "KILLED", 1)
    assert "There is no champion." in inbox[0]["message"]


def test_a_scheduled_run_that_crashed_is_made_up_once(prefect, deploy):
    deploy()
    crashed = read(prefect.start()).model_copy(update={"auto_scheduled": True})
    for _ in range(2):
        recovery.after_crash(crashed, "topics", None, "Killed.")
    own = {"deployment_id": {"any_": [str(crashed.deployment_id)]}, "tags": {"all_": ["make-up"]}}
    [again] = prefect.runs(**own)
    recovery.after_crash(read(again["id"]), "topics", None, "Killed.")
    assert len(prefect.runs(**own)) == 1


def test_a_sources_secret_does_not_reach_prefect(project, prefect, prefect_url):
    secret = uuid.uuid4().hex
    with pytest.raises(InputError, match="no data file"):
        project.run(data__source=f"{prefect_url}/rows.csv?signature={secret}")
    [run] = prefect.post("/flow_runs/filter", sort="START_TIME_DESC", limit=1)
    logs = json.dumps(prefect.post("/logs/filter", logs={"flow_run_id": {"any_": [run["id"]]}}))
    assert ("rows.csv" in json.dumps(run["parameters"]), "Traceback" in logs) == (True, True)
    assert secret not in json.dumps(run) + logs


def test_writes_at_the_same_moment_are_all_taken(prefect, deploy):
    deploy()
    with ThreadPoolExecutor(6) as clients:
        assert len(set(clients.map(lambda _: prefect.start(), range(12)))) == 12
