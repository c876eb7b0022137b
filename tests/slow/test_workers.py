"""Two workers on loopback, under each launcher."""

import json
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from subprocess import PIPE

import psutil
import pytest
import ray_cluster
import tiny
import torch
from projects import wait_for
from safetensors.torch import load_file
from servers import have_ended, started
from trials import Trial

from tunegate import InputError, TunegateError
from tunegate.methods.scoring import ScoreJob, ScoreRequest
from tunegate.registry.connection import connect
from tunegate.registry.version import VersionFolder
from tunegate.store import tables
from tunegate.worker.parent import Worker

pytestmark = pytest.mark.slow


@pytest.fixture(params=["torchrun", "ray"])
def launcher(request, monkeypatch):
    if request.param == "torchrun":
        yield request.param
        return
    with (
        tempfile.TemporaryDirectory() as folder,  # short enough for the paths of sockets
        started([sys.executable, ray_cluster.__file__, folder], stdin=PIPE, stdout=PIPE, text=True) as cluster,
    ):
        for name, value in (ray_cluster.ENV | {"RAY_ADDRESS": cluster.stdout.readline().strip()}).items():
            monkeypatch.setenv(name, value)
        yield request.param


def descendants():
    """Each process that this test has started, with its command and the addresses that it listens on."""
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            listening = {each.laddr.ip for each in process.net_connections() if each.status == "LISTEN"}
            yield process, process.cmdline(), listening


def is_member(command):
    return "RayTrainWorker" in "".join(command[:1]) or command[1:4] == ["-u", "-m", "tunegate.worker.by_torchrun"]


def members():
    return [process for process, command, _ in descendants() if is_member(command)]


def distance(folder, trial):
    """From a lone worker's weights, as a share of how far training has moved those."""
    found, expected = (load_file(each / "adapter_model.safetensors") for each in (folder, trial.job.output))
    moved = torch.cat([weight.flatten() for name, weight in expected.items() if "lora_B" in name]).norm()
    return torch.cat([(found[name] - expected[name]).flatten() for name in expected]).norm() / moved


def test_two_workers_outlast_a_kill_and_give_the_weights_of_one(
    project, launcher, on_shared_prefect, quick_workers, caplog
):
    settings = {"train__max_steps": 150, "train__checkpoint_steps": 10, "train__learning_rate": 5e-4}
    with ThreadPoolExecutor(1) as aside:
        run = aside.submit(project.run, train__workers=2, train__launcher=launcher, **settings)
        wait_for(lambda: run.done() or any(project.home.work.glob("*/checkpoints/*/tunegate_checkpoint.json")))
        first = members()
        assert len(first) == 2, run.result()
        listening = {address for *_, addresses in descendants() for address in addresses}
        first[1].kill()
        outcome = run.result()
    assert {address.removeprefix("::ffff:") for address in listening} == {"127.0.0.1"}
    assert (outcome.outcome, outcome.training.resumed_from >= 10, have_ended(first)) == ("promoted", True, True)
    assert json.loads((outcome.path / "training_report.json").read_text())["training"]["workers"] == 2
    assert distance(outcome.path, Trial(project, **settings).train()) < 1e-3

    client = connect(project.home)
    [tracked] = client.search_runs([client.get_experiment_by_name("topics").experiment_id])
    assert {point.step for point in client.get_metric_history(tracked.info.run_id, "train/loss")} == {*range(1, 151)}
    assert project.run(**settings).outcome == "skipped"
    if launcher == "ray":
        wait_for(lambda: not any("PlacementGroupCleaner" in str(command) for _, command, _ in descendants()), 120)


@pytest.mark.skipif(bool(torch.accelerator.current_accelerator()), reason="FSDP on CPUs takes torch's CPU build")
def test_sharded_workers_resume_train_and_score_as_one_does(project):
    """On pairs, in steps that do not go round evenly, with a last one that has no pair for the second worker."""

    def keep_first_checkpoint(step):
        if step.step == 2:
            shutil.copytree(project.root / "alone-checkpoints", project.root / "sharded-checkpoints")

    settings = {"source": project.write("pairs.jsonl", tiny.preferences(30)), "method": "dpo", "train__epochs": 2}
    settings |= {"model__quantization": "none", "train__early_stopping": True, "train__checkpoint_steps": 1}
    settings["train__batch_size"] = Trial(project, **settings).prepared.splits.counts()["train"] - 1
    alone = Trial(project, "alone", **settings).train(keep_first_checkpoint)
    sharded = Trial(project, "sharded", train__workers=2, train__fsdp=True, **settings)
    records, folder = sharded.prepared.splits.validation, project.root / "scores"
    with Worker.start("dpo", project.home, parallel=sharded.job.settings) as worker:
        training = worker.train(sharded.job, sharded.steps.append)
        assert (training.computation, training.resumed_from) == ("packed", 1)
        kinds = ("loss", "answers")
        tasks = [ScoreRequest(spec=alone.served(), kind=kind, records=records, output=folder / kind) for kind in kinds]
        worker.score(ScoreJob(requests=tasks))
    assert distance(sharded.job.output, alone) < 1e-3
    assert sharded.curves()["watched"] == pytest.approx(alone.curves()["watched"], rel=1e-4)
    for kind in kinds:
        [table], expected = tables.parts(folder / kind), alone.scores(kind)
        for row in tables.rows(tables.read(table)):
            wanted = expected["tuned", row["id"]]
            assert json.loads(row["result"]) == (pytest.approx(wanted, rel=1e-4) if kind == "loss" else wanted)


def test_workers_stay_for_the_next_request_until_one_of_them_fails(project, launcher):
    reward = "import torch\ndef first(*_, **__):\n    assert not torch.distributed.get_rank(), 'Rank 1'\n    return 1"
    settings = {"train__workers": 2, "train__launcher": launcher, "train__max_steps": 2}
    failing = Trial(project, method="grpo", train__reward=f"{project.write('reward.py', reward)}:first", **settings)
    with Worker.start("grpo", project.home, parallel=failing.job.settings) as worker:
        device, first = worker.device(), members()
        assert (worker.device(), members(), len(first)) == (device, first, 2)
        with pytest.raises(TunegateError, match="Rank 1"):
            worker.train(failing.job, failing.steps.append)
        wait_for(lambda: have_ended(first), 60)
        found, second = worker.device(), members()
        assert (found, len(second)) == (device, 2)
    wait_for(lambda: have_ended(second), 60)


@pytest.mark.parametrize("kind", ["writing", "drawing"])
def test_two_workers_train_a_full_model_as_one_does(request, kind):
    project, settings = request.getfixturevalue(kind), {"train__batch_size": 5, "train__early_stopping": True}
    both = Trial(project, "both", train__workers=2, **settings).train_in_a_worker()
    alone = Trial(project, **settings).train()
    assert both.training.workers == 2
    for curve in ("losses", "watched"):
        assert both.curves()[curve] == pytest.approx(alone.curves()[curve], rel=1e-3)


@pytest.mark.parametrize("method", ["kto", "grpo"])
def test_two_workers_share_the_drift_of_kto_and_the_rollouts_of_grpo(project, method):
    own = {"source": project.write("marked.jsonl", tiny.thumbs(40))}
    if method == "grpo":
        own = {"train__reward": f"{project.write('reward.py', tiny.REWARD)}:vowels", "train__max_new_tokens": 3}
    own |= {
        "method": method,
        "train__batch_size": 5,
        "train__max_steps": 4,
        "train__early_stopping": {"every_steps": 2},
    }
    both, alone = Trial(project, "both", train__workers=2, **own).train_in_a_worker(), Trial(project, **own).train()
    assert (both.training.workers, distance(both.job.output, alone) < 1e-2) == (2, True)
    assert both.curves()["watched"] == pytest.approx(alone.curves()["watched"], rel=1e-3)


@pytest.mark.parametrize("launcher", ["ray"], indirect=True)
def test_candidates_train_side_by_side_on_ray(project, launcher, on_shared_prefect, quick_workers):
    candidates = [{"learning_rate": 1e-6}, {"learning_rate": 2e-3}]
    with ThreadPoolExecutor(1) as aside:
        run = aside.submit(project.run, train__launcher=launcher, train__candidates=candidates)
        wait_for(lambda: run.done() or len(members()) == 2, pause=0.5)
        assert not run.done(), run.result()
        outcome = run.result()
    assert (outcome.outcome, VersionFolder(outcome.path).search().chosen) == ("promoted", 2)


def test_ray_gives_each_worker_a_gpu_or_the_most_cores_that_the_nodes_allow():
    from tunegate.worker.by_ray import scaling

    assert scaling(3, [{"CPU": 6}, {"CPU": 6}, {}]).resources_per_worker == {"CPU": 3}
    assert scaling(1, [{"CPU": 6}, {"CPU": 6}], jobs=4).resources_per_worker == {"CPU": 3}
    assert scaling(2, [{"CPU": 6}, {"CPU": 6, "GPU": 2}]).use_gpu
    with pytest.raises(InputError, match="number of GPUs is 2"):
        scaling(3, [{"CPU": 6, "GPU": 2}])


def test_sharded_workers_calibrate_their_labels(project, on_shared_prefect):
    outcome = project.run(train__workers=2, train__fsdp=True, model__quantization="none", train__epochs=4)
    assert VersionFolder(outcome.path).answers().calibration.rows == 32
