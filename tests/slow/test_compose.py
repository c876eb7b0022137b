"""The compose file, and its services' own commands run as processes on loopback. No image is built."""

import json
import os
import re
import shutil
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import tiny
from endpoints import Served
from large_model import conversation
from projects import wait_for
from servers import PATH, Prefect, free_port, started, unattended

from tunegate.data.ingest import ingest
from tunegate.inspection.savings import Savings
from tunegate.registry.connection import connect
from tunegate.store.exchanges import Exchange
from tunegate.store.traffic import Traffic

pytestmark = pytest.mark.slow
DOCKER = Path(__file__).parents[2] / "docker"
PASSWORDS = {"POSTGRES_PASSWORD": "p@ss/word:%41", "PREFECT_PASSWORD": "another"}


def compose(*files, env=PASSWORDS):
    assert shutil.which("docker-compose"), "install docker-compose"
    arguments = [f"--file={DOCKER / name}" for name in ("compose.yaml", *files)]
    command = ["docker-compose", *arguments, "--profile=endpoint", "config", "--format", "json"]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True)


def test_the_stack_needs_passwords_keeps_to_loopback_and_checks_each_service():
    assert "choose a password" in compose(env={}).stderr
    services = json.loads(compose("compose.cuda.yaml").stdout)["services"]
    assert [port["host_ip"] for each in services.values() for port in each.get("ports", [])] == ["127.0.0.1"] * 3
    assert [name for name, each in services.items() if "healthcheck" not in each] == ["deploy"]
    stages = dict(re.findall(r"(?ms)^FROM base AS (\w+)$(.*?)^CMD", (DOCKER / "Dockerfile").read_text()))
    assert {each["build"]["target"] for each in services.values() if "build" in each} == set(stages) == {"cpu", "cuda"}
    assert all("USER 1000" in stage for stage in stages.values())


class Stack:
    """Each container's addresses and folders become this machine's."""

    def __init__(self, project, folder):
        self.services, self.project, self.folder = json.loads(compose().stdout)["services"], project, folder
        self.ports = {port: free_port() for port in ("5432", "4200", "5000", "8000")}

    def place(self, service, name=None, **changes):
        """The service's command, its health check and its environment."""
        own, ports = self.folder / (name or service), self.ports | {"8080": free_port()}
        own.mkdir()
        folders = {"/project": self.project.root, "/state": own / "state", "/artifacts": own / "artifacts"}

        def local(text):
            text = re.sub(r"0\.0\.0\.0|\b(postgres|prefect|mlflow)(?=:\d)", "127.0.0.1", text)
            text = re.sub(rf"\b({'|'.join(ports)})\b", lambda found: str(ports[found[0]]), text)
            return re.sub(rf"(?<!\w)({'|'.join(folders)})", lambda found: str(folders[found[0]]), text)

        of_image = dict(re.findall(r"(\w+_HOME)=(\S+)", (DOCKER / "Dockerfile").read_text()))
        described = self.services[service]
        env = {key: local(value) for key, value in (of_image | described["environment"]).items()}
        env |= {"PREFECT_WORKER_WEBSERVER_HOST": "127.0.0.1", "PREFECT_WORKER_WEBSERVER_PORT": str(ports["8080"])}
        env |= {"PREFECT_WORKER_QUERY_SECONDS": "2", "PATH": PATH} | changes
        check = described.get("healthcheck", {}).get("test", [])[1:]
        return list(map(local, described.get("command") or [])), list(map(local, check)), env

    def start(self, stack, service, name=None, **changes):
        """Returns a function that waits until it is healthy."""
        command, check, env = self.place(service, name, **changes)
        process = stack.enter_context(started(command, env, cwd=self.folder))
        return lambda: wait_until_healthy(process, check)

    @contextmanager
    def postgres(self):
        programs = max(Path("/usr/lib/postgresql").glob("*/bin"))
        _, check, env = self.place("postgres")
        user, port = env["POSTGRES_USER"], str(self.ports["5432"])
        with tempfile.TemporaryDirectory() as folder:
            options = {"cwd": folder} | ({"user": "postgres"} if os.geteuid() == 0 else {})  # it refuses root
            shutil.chown(folder, options.get("user", os.geteuid()))
            Path(folder, "password").write_text(env["POSTGRES_PASSWORD"])
            initdb = [programs / "initdb", "data", "-U", user, "--pwfile=password", "-A", "scram-sha-256", "-E", "UTF8"]
            subprocess.run(initdb, check=True, **options)
            command = [programs / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", port, "-k", folder]
            with started(command, **options) as process:
                wait_until_healthy(process, check)
                psql = [
                    programs / "psql",
                    f"postgresql://{user}@127.0.0.1:{port}/postgres",
                    f"--command=CREATE DATABASE {user}",  # as the image does
                    "-f",
                    DOCKER / "databases.sql",
                ]
                subprocess.run(psql, env=os.environ | {"PGPASSWORD": env["POSTGRES_PASSWORD"]}, check=True)
                yield


def wait_until_healthy(process, check):
    def is_healthy():
        assert process.poll() is None
        return subprocess.run(check, env=os.environ | {"PATH": PATH}, capture_output=True).returncode == 0

    wait_for(is_healthy, pause=1)


def use_the_log_of_a_fallback(project):
    """Every query that a fallback adds, on a table that lacks some of its columns."""
    settings = {"endpoint__fallback": {"url": "http://127.0.0.1:9/v1", "model": "big"}, "data__redact": True}
    with Traffic.of(project.pipeline()).transaction() as connection:
        connection.exec_driver_sql("ALTER TABLE tunegate_requests_1 DROP COLUMN sampled_at, DROP COLUMN masked")
    pipeline = project.pipeline(data__source={"traffic": True}, **settings)
    traffic = Traffic.of(pipeline)
    for at, row in enumerate(tiny.pairs(40)):
        said = {
            "chat": {"messages": conversation(row["prompt"])},
            "answer": {"role": "assistant", "content": row["completion"]},
        }
        sampled = {"sampled_at": time.time(), "tried": 1, "differs": False, "threshold": 0.5} if at < 10 else {}
        own = {"version": 0, "fallback": "big", "call": 2**62, "route": "unsure", "seconds": 1, "prompt_tokens": 9}
        traffic.record(Exchange(id=f"a{at}", at=time.time(), **said, **sampled, **own))
    traffic.mask_all()
    records = ingest(pipeline)
    traffic.expire(0, learnt=records.traffic.learnt)
    assert (records.account.rows.dropped["sampled"], len(traffic.trials(1, [2**62], 0))) == (10, 10)
    assert Savings.of(pipeline, None, traffic.flows(0)).passed_on == {"unsure": 40}


def test_two_workers_with_no_shared_disk_never_promote_over_each_other(
    project, tmp_path_factory, monkeypatch, quick_workers_elsewhere
):
    stack = Stack(project, tmp_path_factory.mktemp("stack"))
    project.set(
        data="{source: [data, {feedback: true}], system_prompt: 'Name the {{ topic }}.'}",
        gate="{min_improvement: -100, retention: null}",
        endpoint="{log: true}",
    )
    with stack.postgres(), ExitStack() as servers:
        for healthy in [stack.start(servers, "prefect"), stack.start(servers, "mlflow")]:
            healthy()
        command, _, env = stack.place("deploy")
        subprocess.run(command, env=os.environ | env, cwd=stack.folder, check=True)
        prefect = Prefect(env["PREFECT_API_URL"], auth=("admin", PASSWORDS["PREFECT_PASSWORD"]))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", env["MLFLOW_TRACKING_URI"])

        with ExitStack() as workers:
            bare = {"TUNEGATE_CONFIG": "", "MLFLOW_TRACKING_URI": ""}  # it knows only what the deployment tells it
            starting = [stack.start(workers, "worker"), stack.start(workers, "worker", "bare", **bare)]
            for healthy in [*starting, stack.start(workers, "decisions")]:
                healthy()
            runs = [prefect.start(rank=rank) for rank in (8, 16)]
            assert [prefect.end_of(run)["name"] for run in runs] == ["Completed"] * 2
            assert all(any((stack.folder / name).glob("state/tunegate/reports/*")) for name in ("worker", "bare"))
            first, second = project.json("history")["decisions"]
            assert (first["previous"], second["previous"]) == (None, first["version"])
            assert second["metrics"]["champion"]["loss"] == pytest.approx(first["metrics"]["candidate"]["loss"])
            versions = connect(project.home).search_model_versions()
            assert [version.source.partition(":")[0] for version in versions] == ["mlflow-artifacts"] * 2
            stack.start(workers, "endpoint", TUNEGATE_API_KEY="key")()
            served = Served(f"http://127.0.0.1:{stack.ports['8000']}", "key")
            assert (reply := served.ask("a\0b 100% 'apple'", user="\0")).model == f"topics@{second['version']}"
            assert served.feedback(reply, answer="fruit", score=1).is_success
            assert served.http.post("/v1/feedback", json={"id": "\0", "score": 1}).status_code == 404
            with monkeypatch.context() as elsewhere:
                for name in ("TUNEGATE_TRAFFIC_URL", "TUNEGATE_TRAFFIC_PASSWORD"):
                    elsewhere.setenv(name, env[name])
                assert project.ingest(["data", {"feedback": True}]).account.rows.kept == 161
                use_the_log_of_a_fallback(project)
            assert prefect.end_of(prefect.start("rollback", reason="Bad"))["name"] == "Completed"
            served.wait_for_version(first["version"])
            assert prefect.end_of(prefect.start("sweep"))["name"] == "Completed"
            assert project.json("status")["champion"] == first["version"]

        known = {name: env[name] for name in ("PREFECT_API_URL", "PREFECT_API_AUTH_STRING")}
        with unattended(project, "serve", env=known):
            assert (
                prefect.end_of(prefect.start("promote", version=second["version"], reason="Good"))["name"]
                == "Completed"
            )
        pointer = json.loads((project.home.models / "active_adapter.json").read_text())
        assert (pointer["version"], pointer["system_prompt"]) == (second["version"], "Name the {{ topic }}.")
