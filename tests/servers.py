"""Real servers and their processes."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import pytest
from projects import NAME, wait_for

PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # MLflow looks for uvicorn there
_FINAL = {"COMPLETED", "FAILED", "CRASHED", "CANCELLED"}


class Prefect:
    """The API, as the UI calls it."""

    def __init__(self, api, auth=None):
        self.http = httpx.Client(base_url=api, auth=auth, timeout=60)

    def get(self, path):
        return self.http.get(path).raise_for_status().json()

    def post(self, path, **body):
        reply = self.http.post(path, json=body).raise_for_status()
        return reply.json() if reply.content else None

    def deployment(self, flow="finetune", name=NAME):
        reply = self.http.get(f"/deployments/name/{flow}/{name}")
        return None if reply.status_code == 404 else reply.raise_for_status().json()

    def start(self, flow="finetune", name=NAME, tags=(), **form):
        path = f"/deployments/{self.deployment(flow, name)['id']}/create_flow_run"
        return self.post(path, parameters=form, tags=list(tags))["id"]

    def runs(self, **conditions):
        return self.post("/flow_runs/filter", flow_runs=conditions, sort="EXPECTED_START_TIME_ASC")

    def state(self, run_id):
        return self.get(f"/flow_runs/{run_id}")["state"]

    def set_state(self, run_id, kind):
        self.post(f"/flow_runs/{run_id}/set_state", state={"type": kind}, force=True)

    def end_of(self, run_id):
        return wait_for(lambda: (state := self.state(run_id))["type"] in _FINAL and state, seconds=700, pause=0.5)

    def artifacts(self, run_id):
        found = self.post("/artifacts/filter", artifacts={"flow_run_id": {"any_": [run_id]}})
        return {artifact["key"].partition("-")[2]: artifact for artifact in found}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def answers(url):
    try:
        return httpx.get(f"{url}/health").is_success
    except httpx.TransportError:
        return False


def family(process):
    return psutil.Process(process.pid).children(recursive=True)


def running(module, processes):
    """Those of the processes that run this module."""

    def command(process):
        with suppress(psutil.Error):
            return process.cmdline()
        return []

    return [process for process in processes if module in command(process)]


def have_ended(processes):
    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(has_ended, processes))


@contextmanager
def started(command, env=None, **options):
    """A process, which is killed afterwards with all that it has started."""
    process = subprocess.Popen(command, env=os.environ | {"PATH": PATH} | (env or {}), **options)
    try:
        yield process
    finally:
        for each in [process, *family(process)] if process.poll() is None else []:
            with suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()


@contextmanager
def mlflow_command(command, folder, port=None):
    port = port or free_port()
    arguments = f"{command} --host 127.0.0.1 --port {port} --workers 1".split()
    with started(["mlflow", *arguments], {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}, cwd=folder):
        wait_for(lambda: answers(f"http://127.0.0.1:{port}"), pause=0.5)
        yield f"http://127.0.0.1:{port}"


@contextmanager
def unattended(project, *arguments, env=None):
    """`tunegate up` or `serve`, once it has deployed. Yields the process, and a function for what it has printed."""
    log = project.root / "unattended.log"
    with log.open("w") as sink, started(["tunegate", *arguments], env, cwd=project.root, stdout=sink) as process:
        wait_for(lambda: f"{NAME}: runs" in log.read_text() or process.poll() is not None)
        assert process.poll() is None
        yield process, log.read_text


@contextmanager
def small_disk(folder):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=128m", "none", folder], capture_output=True).returncode:
        pytest.skip("a small disk of its own takes the right to mount one")
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def fill(disk):
    """Returns the file that has taken the rest of the disk."""
    with (disk / "filler").open("wb", buffering=0) as filler, suppress(OSError):
        while True:
            filler.write(bytes(2**12))
    return disk / "filler"
