"""Runs that lack memory, or the device."""

import json
import threading

import pytest
import tiny
import zygote
from projects import wait_for
from trials import Trial

from tunegate import InputError, TunegateError
from tunegate.models import hardware
from tunegate.worker.parent import Worker

LITTLE_MEMORY = """
import torch
from tunegate.fastpath import fused

whole = fused._Pass.layer

def within_memory(*arguments):
    if torch.is_grad_enabled() and len(arguments[-1]) > {tokens}:
        torch.empty(2**60, dtype=torch.uint8)
    return whole(*arguments)

fused._Pass.layer = within_memory
"""


@pytest.fixture
def limit_memory(quick_workers, on_shared_prefect, monkeypatch):
    """The trainer's allocator refuses a pass of more tokens than this."""
    return lambda tokens: monkeypatch.setenv(zygote.PRELUDE, LITTLE_MEMORY.format(tokens=tokens))


@pytest.mark.slow
def test_out_of_memory_shrinks_the_passes_and_keeps_the_steps(promoted, limit_memory, caplog):
    def losses(outcome):
        return json.loads((outcome.path / "curves.json").read_text())["losses"]

    settings = {"train__batch_size": 64, "train__max_steps": 4}
    roomy = promoted.run(**settings)
    limit_memory(300)
    tight = promoted.run(force=True, **settings)
    assert caplog.text.count("ran out of memory") == 1
    assert losses(tight) == pytest.approx(losses(roomy), rel=1e-4)


def test_memory_that_is_too_little_for_one_example_fails_the_run_without_retries(project, limit_memory, caplog):
    limit_memory(1)
    with pytest.raises(TunegateError, match="even with one example at a time"):
        project.run()
    assert (caplog.text.count("ran out of memory"), "transient error" in caplog.text) == (3, False)


def test_a_second_worker_waits_for_the_device(project, caplog):
    order = []

    def second():
        with Worker.start("sft", project.home):
            order.append("second")

    waiter = threading.Thread(target=second)
    with Worker.start("sft", project.home):
        waiter.start()
        wait_for(lambda: "This one waits for it" in caplog.text)
        order.append("first")
    waiter.join()
    assert order == ["first", "second"]


def test_probe_trains_the_longest_rows_and_keeps_nothing(project, limit_memory, caplog):
    project.write("data/long.jsonl", [{"prompt": "apple " * 150, "completion": "fruit"}])
    project.write("held.jsonl", [{"prompt": f"pear {n}", "completion": "fruit"} for n in range(5)])
    settings = ("--set", "data.validation_source=held.jsonl", "--set", "train.max_steps=50", "--steps", "1")
    found = project.json("probe", *settings)
    assert (found["steps"], found["longest_tokens"] > 150, found["computation"][:5]) == (50, True, "fused")
    assert found["expected_seconds"] == pytest.approx(50 * found["seconds_per_step"])
    assert [*project.home.root.glob("**/*.safetensors"), *project.home.root.glob("mlflow")] == []
    limit_memory(150)  # enough for any other row
    result = project.invoke("probe", "topics", *settings)
    assert (result.exit_code, "even with one example at a time" in result.stderr) == (1, True)


def test_ray_without_a_cluster_is_refused(project, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    result = project.invoke("probe", "topics", "--set", "train.launcher=ray")
    assert (result.exit_code, "Set RAY_ADDRESS" in result.stderr) == (2, True)


def test_rows_that_could_not_be_scored_are_refused_before_training(project, limit_memory, monkeypatch):
    """A check's rows are scored whole, however short the examples of training are."""
    base = tiny.save_model(project.root / "base", max_position_embeddings=2**16)
    project.write("long.jsonl", [{"prompt": f"{n} " + "apple " * 30_000, "completion": "fruit"} for n in range(5)])
    project.set(model=base, gate="{checks: [{data: long.jsonl, metric: loss, max: 100}]}")
    free = (
        "from tunegate.models import hardware\nhardware.Device.free_bytes = lambda _: hardware.WORKSPACE_BYTES + 2**25"
    )
    monkeypatch.setenv(zygote.PRELUDE, free + "\nimport torch\ntorch.optim.AdamW = None")
    with pytest.raises(InputError, match=r"(?s)does not fit for scoring.*longest example 30,0.*shorten the rows"):
        project.run()


def test_scoring_plans_its_memory_for_the_fused_path_as_training_does(project, monkeypatch):
    wide = tiny.save_model(project.root / "base", vocab_size=50_000)  # whose logits would take most of the memory
    free = hardware.WORKSPACE_BYTES + 2 * 50_000 * 64 * 4 + 2**24
    monkeypatch.setattr(hardware.Device, "free_bytes", lambda device: free)
    trial = Trial(project, model=str(wide), train__max_steps=2).train()
    assert trial.loss("tuned") < trial.loss("base")
