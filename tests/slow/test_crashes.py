"""Runs whose processes are killed."""

import json
import signal

import psutil
import pytest
from projects import wait_for

from tunegate.store import progress
from tunegate.tracking.connection import connect

pytestmark = pytest.mark.slow
RUN = ("run", "topics", "--json", "--set", "train.epochs=40", "--set", "train.checkpoint_steps=20")


def start_training(project):
    """A run that has a checkpoint, and its child processes."""
    process, home = project.start(*RUN), project.home
    wait_for(lambda: (progress.current(home).step or 0) > 30 or process.poll() is not None)
    return process, psutil.Process(process.pid).children(recursive=True)


def have_ended(processes):
    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(has_ended, processes))


def test_a_killed_trainer_is_resumed_by_the_same_run(project):
    process, children = start_training(project)
    assert project.cli(*RUN).returncode == 4
    next(child for child in children if "tunegate.worker.child" in child.cmdline()).kill()
    out, err = process.communicate()
    outcome = json.loads(out)
    assert (outcome["outcome"], outcome["version"]) == ("promoted", 1)
    assert outcome["training"]["resumed_from"] >= 20
    assert "was killed" in err


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGKILL, -signal.SIGKILL), (signal.SIGINT, 130)])
def test_a_stopped_run_leaves_no_process_or_lock_and_the_next_one_resumes(project, sent, status):
    process, children = start_training(project)
    process.send_signal(sent)
    process.communicate()
    assert (process.returncode, len(children)) == (status, 2)
    wait_for(lambda: have_ended(children), seconds=60)
    assert progress.current(project.home).status == "interrupted"

    outcome = json.loads(project.cli(*RUN).stdout)
    assert (outcome["outcome"], outcome["version"]) == ("promoted", 1)
    assert outcome["training"]["resumed_from"] >= 20
    assert len(connect(project.home).search_model_versions()) == 1
