"""An MLflow server that proxies its artifacts, and the champion served by MLflow."""

import json

import httpx
import pytest
from mlflow.server.auth.client import AuthServiceClient
from projects import wait_for
from servers import free_port, mlflow_command

import tunegate
from tunegate import InputError
from tunegate.registry.connection import connect
from tunegate.registry.store import Store
from tunegate.store import progress

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick_workers_elsewhere", "on_shared_prefect")]
SERVER = "server --backend-store-uri sqlite:///mlflow.db"
AUTH = """[mlflow]
default_permission = READ
database_uri = sqlite:///auth.db
admin_username = admin
admin_password = the password of admin
auth_cache_ttl_seconds = 600
"""


@pytest.fixture
def mlflow_server(tmp_path_factory, monkeypatch):
    with mlflow_command(SERVER, tmp_path_factory.mktemp("mlflow")) as url:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", url)
        yield


def test_another_machine_with_no_local_state_finds_the_champion_serves_it_and_cleans_up(
    project, mlflow_server, monkeypatch
):
    first = project.run()
    assert (first.outcome, project.home.mlflow.exists()) == ("promoted", False)
    monkeypatch.setenv("TUNEGATE_HOME", str(project.root / "another"))
    folder = tunegate.resolve("topics", config=project.config)
    assert folder == project.root / "another/models/topics/versions/1"
    assert (folder / "adapter_model.safetensors").read_bytes() == (
        first.path / "adapter_model.safetensors"
    ).read_bytes()
    assert project.run().outcome == "skipped"

    with mlflow_command("models serve -m models:/topics@champion --env-manager local", project.root) as url:
        request = {"messages": [{"role": "user", "content": "tell me about this tiger"}], "max_tokens": 9}
        reply = httpx.post(f"{url}/invocations", json=request, timeout=60).json()
    assert reply["choices"][0]["message"]["content"] == "animal"

    assert [project.run(train__max_steps=steps, gc__keep=0).outcome for steps in (1, 2)] == ["rejected"] * 2
    registry = Store(project.home)
    assert [registry.size(version) > 0 for version in registry.versions()] == [True, False, True]
    assert [each["action"] for each in project.json("history")["decisions"]] == ["promoted", "rejected", "rejected"]


def test_training_outlasts_an_outage_of_mlflow_and_is_registered_by_the_next_run(
    project, tmp_path_factory, monkeypatch
):
    store, port, home = tmp_path_factory.mktemp("mlflow"), free_port(), project.home
    project.set(train="{epochs: 40, learning_rate: 2e-3}")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")  # or each call waits minutes for the server's return
    with mlflow_command(SERVER, store, port):
        run = project.start("run", "topics")
        wait_for(lambda: progress.current(home).step or run.poll() is not None)
    assert progress.current(home).step < progress.current(home).max_steps
    assert "MLflow did not take the metrics, and training goes on" in run.communicate()[1]
    assert run.returncode == 1
    [finished] = home.work.glob("*/candidate/adapter_model.safetensors")
    weights, report = finished.read_bytes(), json.loads(finished.with_name("training_report.json").read_text())

    with mlflow_command(SERVER, store, port):
        outcome, client = project.run(), connect(home)
        runs = client.search_runs([client.get_experiment_by_name("topics").experiment_id])
    assert (outcome.outcome, outcome.version, outcome.training.seconds) == (
        "promoted",
        1,
        report["training"]["seconds"],
    )
    assert (outcome.path / finished.name).read_bytes() == weights
    assert [each.info.status for each in runs] == ["FINISHED", "KILLED"]


def test_two_users_share_a_server_and_one_who_lacks_a_permission_is_told_before_training(
    project, tmp_path_factory, monkeypatch
):
    def log_in(user):
        monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", user)
        monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", f"the password of {user}")
        monkeypatch.setenv("TUNEGATE_HOME", str(project.root / user))

    store = tmp_path_factory.mktemp("mlflow")
    (store / "auth.ini").write_text(AUTH)
    monkeypatch.setenv("MLFLOW_AUTH_CONFIG_PATH", str(store / "auth.ini"))
    monkeypatch.setenv("MLFLOW_FLASK_SERVER_SECRET_KEY", "for this test")
    project.write("other.yaml", project.config.read_text().replace("topics:", "other:"))
    with mlflow_command(f"{SERVER} --app-name basic-auth", store) as url:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", url)
        log_in("admin")
        for user in ("first", "second"):
            AuthServiceClient(url).create_user(user, f"the password of {user}")
        log_in("first")
        assert project.run().outcome == "promoted"
        log_in("second")
        assert tunegate.run("other", config=project.root / "other.yaml").outcome == "promoted"

        own, history = (connect(project.home).get_experiment_by_name(f"{x}topics") for x in ("", "tunegate.history."))
        project.add_rows()
        for kind, key, missing in [
            ("experiment", history.experiment_id, 'EDIT on the experiment "tunegate.history.topics"'),
            ("registered_model", "topics", 'EDIT on the registered model "topics"'),
            ("experiment", own.experiment_id, 'EDIT on the experiment "topics"'),
        ]:
            with pytest.raises(InputError, match=missing):
                project.run()
            log_in("first")
            AuthServiceClient(url).grant_user_permission("second", kind, key, "EDIT")
            log_in("second")
        with pytest.raises(InputError, match='MANAGE on the registered model "topics"'):
            project.run(gate__approval="manual")
        assert not project.home.work.exists()
        assert project.run(gate__retention=0.5).champion == 2
        monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", "wrong")
        assert "refuses the login" in project.json("status")["error"]
