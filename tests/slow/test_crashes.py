"""Runs whose processes are killed."""

import json
import signal
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import zygote
from projects import Project, wait_for
from servers import family, fill, have_ended, running, small_disk

import tunegate
from tunegate.registry.connection import connect
from tunegate.store import progress

pytestmark = pytest.mark.slow
RUN = ("run", "topics", "--json", "--set", "train.epochs=30", "--set", "train.checkpoint_steps=20")


def run_here(project):
    return project.run(train__epochs=30, train__checkpoint_steps=20).model_dump()


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, tiny_model, zygote_address, prefect_url):
    with zygote.in_use(zygote_address), pytest.MonkeyPatch.context() as env:
        env.setenv("PREFECT_API_URL", prefect_url)
        return weights(run_here(Project.create(tmp_path_factory.mktemp("unbroken"), tiny_model)))


def weights(outcome):
    return Path(outcome["path"], "adapter_model.safetensors").read_bytes()


def start_training(project, *arguments):
    """A run that has a checkpoint, and its child processes."""
    process, home = project.start(*RUN, *arguments), project.home
    wait_for(lambda: (progress.current(home).step or 0) > 30 or process.poll() is not None)
    return process, family(process)


def test_a_killed_trainer_is_resumed_by_the_same_run(project, unbroken, on_shared_prefect):
    process, children = start_training(project)
    assert project.cli(*RUN).returncode == 4
    running("tunegate.worker.child", children)[0].kill()
    out, err = process.communicate()
    outcome = json.loads(out)
    assert (outcome["outcome"], outcome["version"]) == ("promoted", 1)
    assert outcome["training"]["resumed_from"] >= 20
    assert "was killed" in err
    assert weights(outcome) == unbroken


def test_an_interrupted_run_leaves_no_process_or_lock_and_the_next_one_resumes(project, unbroken, quick_workers):
    process, children = start_training(project)
    process.send_signal(signal.SIGINT)
    process.communicate()
    assert (process.returncode, len(children)) == (130, 2)
    wait_for(lambda: have_ended(children), seconds=60)
    assert progress.current(project.home).status == "interrupted"

    outcome = run_here(project)
    assert (outcome["outcome"], outcome["version"]) == ("promoted", 1)
    assert outcome["training"]["resumed_from"] >= 20
    assert weights(outcome) == unbroken
    client = connect(project.home)
    assert len(client.search_model_versions()) == 1
    runs = client.search_runs([client.get_experiment_by_name("topics").experiment_id])
    assert [run.info.status for run in runs] == ["FINISHED", "KILLED"]
    with closing(sqlite3.connect(project.home.prefect / "prefect.db")) as database:
        assert database.execute("SELECT state_name FROM flow_run ORDER BY created").fetchall() == [
            ("Crashed",),
            ("Completed",),
        ]
        assert database.execute("SELECT name FROM task_run WHERE state_type = 'RUNNING'").fetchall() == []


def test_a_full_disk_loses_neither_the_champion_nor_the_training(
    project, tmp_path_factory, monkeypatch, quick_workers_elsewhere
):
    with small_disk(tmp_path_factory.mktemp("disk")) as disk:
        monkeypatch.setenv("TUNEGATE_HOME", str(disk / "home"))
        champion = project.run().path
        # The registry's copy of a small adapter would fit into the spare room.
        large = ("--set", "train.lora.rank=512", "--set", "train.epochs=10")
        # A checkpoint that is being written while the disk fills up is discarded, which makes room again.
        large += ("--set", "train.checkpoint_steps=140")
        process, _ = start_training(project, *large)
        filler = fill(disk)
        process.communicate()
        assert (process.returncode, tunegate.resolve("topics", config=project.config)) == (1, champion)
        assert "The disk is full" in project.json("status")["last_error"]
        [finished] = project.home.work.glob("*/candidate")
        kept = weights({"path": finished})

        filler.unlink()
        result = project.cli(*RUN, *large)
        outcome = json.loads(result.stdout)
        assert (outcome["version"], weights(outcome), "tokens/s" in result.stderr) == (2, kept, False)
