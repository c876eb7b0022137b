"""SIGKILL inside every step, and between each pair of the writes that register and promote a version."""

import gc
import multiprocessing
import os
import re
import shutil
import signal
from itertools import count
from pathlib import Path
from pkgutil import resolve_name

import pytest
import zygote
from mlflow import MlflowClient
from projects import STEPS, Project
from servers import Prefect

import tunegate
from tunegate.registry.connection import connect
from tunegate.registry.pointer import mirrored_champion
from tunegate.worker import parent

pytestmark = pytest.mark.slow
PAGE = (Path(__file__).parents[2] / "docs" / "unattended.md").read_text()
WRITES = [
    *(f"mlflow:MlflowClient.{name}" for name in dir(MlflowClient) if re.match("(create|set|update|delete|log)_", name)),
    "os:replace",
]
RUNNING = {"type": {"any_": ["RUNNING"]}}
INSIDE = {  # the kill follows the step's first call of this
    "ingest": "os:replace",
    "fingerprint": "tunegate.models.base:pin",
    "recall": "tunegate.registry.mirror:Mirror.champion",
    "open_run": "mlflow:MlflowClient.create_run",
    "render": "os:replace",
    "split": "os:replace",
    "describe_data": "mlflow:MlflowClient.log_text",
    "train": "tunegate.tasks.artifacts:ProgressBar.show",
    "evaluate": "tunegate.worker.parent:Worker.device",
    "gate": "mlflow:MlflowClient.log_batch",
    "promote": "tunegate.registry.writer:Writer.apply_verdict",
    "announce": "tunegate.notify:send",
    "report": "mlflow:MlflowClient.log_text",
    "tidy": "tunegate.registry.writer:Writer._catch_up",
}
FORKS = multiprocessing.get_context("forkserver")  # each run is a new process, and the imports are done once
_IMPORTS = """projects servers pytest tunegate.flows.finetune tunegate.methods.chat.examples mlflow.pyfunc
mlflow.store.tracking.sqlalchemy_store mlflow.store.model_registry.sqlalchemy_store
transformers.models.llama.configuration_llama transformers.models.auto.tokenization_auto"""
FORKS.set_forkserver_preload(_IMPORTS.split())


def run_until(root, env, step, calls, nth):
    from prefect.runtime import task_run

    gc.freeze()
    os.environ.update(env)
    parent.child, made = zygote.child, count(1)

    def wrap(owner, name):
        real = getattr(owner, name)

        def call(*arguments, **options):
            result = real(*arguments, **options)
            if task_run.task_name == step and next(made) == nth:
                os.kill(os.getpid(), signal.SIGKILL)
            return result

        setattr(owner, name, call)

    for call in calls:
        module, _, dotted = call.partition(":")
        owner, _, name = dotted.rpartition(".")
        wrap(resolve_name(f"{module}:{owner}"), name)
    Project(root).run()


def is_killed(project, step, calls, nth=1):
    process = FORKS.Process(target=run_until, args=(project.root, dict(os.environ), step, calls, nth))
    process.start()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode != 0


@pytest.fixture(scope="module")
def prefect(zygote_address, prefect_url):
    with pytest.MonkeyPatch.context() as env, zygote.in_use(zygote_address):
        env.setenv("PREFECT_API_URL", prefect_url)
        env.setenv("PYTHONPATH", str(Path(__file__).parents[1]))  # the fork server preloads without our sys.path
        api = Prefect(prefect_url)
        for left_by_another_file in api.runs(state=RUNNING):
            api.set_state(left_by_another_file["id"], "CRASHED")
        yield api


@pytest.fixture(scope="module")
def untrained(prefect, tmp_path_factory, tiny_model):
    """Version 1 is the champion, and there are new rows."""
    project = Project.create(tmp_path_factory.mktemp("kills"), tiny_model)
    project.set(gate="{retention: 0.5}")
    assert project.run().outcome == "promoted"
    project.add_rows()
    return project


@pytest.fixture(scope="module")
def trained(untrained, tmp_path_factory):
    """The candidate is finished and its scores are cached, which makes the many later kills quick."""
    project, whole = copy(untrained, tmp_path_factory), copy(untrained, tmp_path_factory)
    assert is_killed(project, "train", ["tunegate.tasks.train:train_candidate"])
    whole.run()
    shutil.copytree(whole.home.results, project.home.results, dirs_exist_ok=True)
    return project


def copy(project, tmp_path_factory):
    return Project(shutil.copytree(project.root, tmp_path_factory.mktemp("copy") / "project"))


def assert_recovers(project, prefect):
    mirrored = mirrored_champion(project.home)  # as a server finds it that knows nothing of MLflow
    assert (mirrored.path / "adapter_model.safetensors").exists()
    assert tunegate.resolve("topics", config=project.config).name in ("1", "2")

    outcome, client = project.run(), connect(project.home)
    assert (outcome.outcome in ("promoted", "skipped"), outcome.version, outcome.champion) == (True, 2, 2)
    assert tunegate.resolve("topics", config=project.config) == mirrored_champion(project.home).path == outcome.path
    versions = sorted((int(found.version), found.tags["verdict"]) for found in client.search_model_versions())
    assert versions == [(1, "promoted"), (2, "promoted")]
    assert [decision["version"] for decision in project.json("history")["decisions"]] == [1, 2]
    assert client.search_runs([client.get_experiment_by_name("topics").experiment_id], "status = 'RUNNING'") == []
    assert prefect.runs(state=RUNNING) == []
    assert list(project.home.models.glob("**/.partial-*")) == []


@pytest.mark.parametrize("step", STEPS)
def test_a_kill_inside_a_step_leaves_a_champion_and_one_new_version(
    step, untrained, trained, prefect, tmp_path_factory
):
    project = copy(untrained if step in ("ingest", "render", "split", "train") else trained, tmp_path_factory)
    assert is_killed(project, step, [INSIDE[step]])
    assert_recovers(project, prefect)


@pytest.mark.parametrize(("step", "doing"), [("train", "register"), ("promote", "promote")])
def test_so_does_a_kill_after_each_write(step, doing, trained, prefect, tmp_path_factory):
    for nth in count(1):
        project = copy(trained, tmp_path_factory)
        if not is_killed(project, step, WRITES, nth):
            break
        assert_recovers(project, prefect)
    assert nth > 1
    assert f"| After each write that it takes to {doing} a version | {nth - 1} |" in PAGE
    assert f"| Inside each step | {len(STEPS)} |" in PAGE
