"""A run against an MLflow server that proxies its artifacts."""

import os
import socket
import subprocess
import sys

import httpx
import psutil
import pytest
from projects import wait_for

import tunegate

pytestmark = pytest.mark.slow


def answers(url):
    try:
        return httpx.get(f"{url}/health").is_success
    except httpx.TransportError:
        return False


@pytest.fixture
def mlflow_server(tmp_path_factory, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} --workers 1 --backend-store-uri sqlite:///mlflow.db"
    server = subprocess.Popen(
        [sys.executable, "-m", "mlflow", "server", *options.split()],
        cwd=tmp_path_factory.mktemp("mlflow"),
        env=os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"},
    )
    try:
        wait_for(lambda: answers(f"http://127.0.0.1:{port}"))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
        yield
    finally:
        for process in [*psutil.Process(server.pid).children(recursive=True), server]:
            process.kill()
        server.wait()


def test_another_machine_with_no_local_state_finds_the_champion_and_skips(project, mlflow_server, monkeypatch):
    first = project.run()
    assert (first.outcome, project.home.mlflow.exists()) == ("promoted", False)
    monkeypatch.setenv("TUNEGATE_HOME", str(project.root / "another"))
    folder = tunegate.resolve("topics", config=project.config)
    assert folder == project.root / "another/models/topics/versions/1"
    assert (folder / "adapter_model.safetensors").read_bytes() == (
        first.path / "adapter_model.safetensors"
    ).read_bytes()
    assert project.run().outcome == "skipped"
