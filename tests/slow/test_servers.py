"""An MLflow server that proxies its artifacts, and the champion served by MLflow."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil
import pytest
from projects import wait_for

import tunegate
from tunegate.tracking.registry import Registry

pytestmark = pytest.mark.slow


def answers(url):
    try:
        return httpx.get(f"{url}/health").is_success
    except httpx.TransportError:
        return False


@contextmanager
def mlflow_command(command, folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # MLflow looks for uvicorn there
    server = subprocess.Popen(
        [sys.executable, "-m", "mlflow", *f"{command} --host 127.0.0.1 --port {port} --workers 1".split()],
        cwd=folder,
        env=os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "PATH": path},
    )
    try:
        wait_for(lambda: answers(f"http://127.0.0.1:{port}"))
        yield f"http://127.0.0.1:{port}"
    finally:
        for process in [*psutil.Process(server.pid).children(recursive=True), server]:
            process.kill()
        server.wait()


@pytest.fixture
def mlflow_server(tmp_path_factory, monkeypatch):
    with mlflow_command("server --backend-store-uri sqlite:///mlflow.db", tmp_path_factory.mktemp("mlflow")) as url:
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
    registry = Registry(project.home)
    assert [registry.size(version) > 0 for version in registry.versions()] == [True, False, True]
    assert [each["action"] for each in project.json("history")["decisions"]] == ["promoted", "rejected", "rejected"]
