"""The CUDA paths, on tiny models that are built here. Without a GPU these fail, so that none passes unrun.

tests/slow/test_offline.py rehearses some of them on the CPU, so that time on a GPU is not lost to a faulty test.
"""

import math
import os
import statistics

import pytest
import tiny
import torch
from gradients import adapted, error_of, load
from trials import Trial

from tunegate.fastpath.attention import Blocks, Flex
from tunegate.fastpath.fused import Fused
from tunegate.models.hardware import Device, choose_device

pytestmark = pytest.mark.gpu
KIND = os.environ.get("TEST_REHEARSAL_DEVICE", "cuda")
QUANTIZATION, ATTENTION = {"cuda": ("nf4", "flex"), "cpu": ("none", "blocks")}[KIND]


@pytest.fixture(autouse=True)
def gpu():
    assert choose_device().kind == KIND


@pytest.mark.parametrize("attention", [Flex, Blocks])
@pytest.mark.parametrize("architecture", ["qwen3", "mistral"])
def test_the_gradient_equals_training_one_by_one_in_rows_of_many_lengths(tmp_path, architecture, attention):
    model = adapted(load(tmp_path, architecture, device=Device(KIND, torch.float32)))
    assert max(error_of(model, Fused(10**4, attention), scale) for scale in (1, 5, 10)) < 1e-3


@pytest.mark.parametrize("quantization", ["none", "nf4"])
def test_so_it_does_in_half_precision(tmp_path, quantization):
    model = adapted(load(tmp_path, "llama", quantization, choose_device()))
    assert error_of(model, Fused(10**4, Flex), 10) < 0.1


@pytest.mark.parametrize("settings", [{}, {"train__optimizer": "adamw_8bit", "train__compile": True}], ids=str)
def test_training_takes_the_fastest_path_and_learns(project, settings):
    trial = Trial(project, train__max_steps=40, **settings).train_in_a_worker()
    path = f"fused ({ATTENTION} attention{', compiled' * bool(settings)})"
    assert (trial.training.device, trial.training.quantization, trial.training.computation) == (
        KIND,
        QUANTIZATION,
        path,
    )
    assert trial.loss("tuned") < trial.loss("base") - 2
    assert all(turn["stopped"] for (model, _), [turn] in trial.scores("answers").items() if model == "tuned")


def test_dpo_starts_at_ln_2_and_falls(project):
    pairs = project.write("pairs.jsonl", tiny.preferences(80))
    losses = Trial(project, source=pairs, method="dpo", train__max_steps=60).train_in_a_worker().curves()["losses"]
    assert losses[0] == pytest.approx(math.log(2), abs=0.01)
    assert statistics.mean(losses[-10:]) < 0.6


@pytest.mark.parametrize("fsdp", [False, True])
def test_two_gpus_give_the_losses_of_one(project, fsdp):
    if torch.cuda.device_count() < 2:
        pytest.skip("it takes two GPUs")
    settings = {"train__max_steps": 10, "train__precision": "fp32", "model__quantization": "none"}
    both = Trial(project, "both", train__workers=2, train__fsdp=fsdp, **settings).train_in_a_worker()
    alone = Trial(project, **settings).train_in_a_worker()
    assert both.curves()["losses"] == pytest.approx(alone.curves()["losses"], rel=1e-2)


@pytest.mark.parametrize("kind", ["writing", "drawing"])
@pytest.mark.parametrize(
    "settings", [{}, {"train__optimizer": "adamw_8bit", "train__compile": True, "train__gradients": "bf16"}], ids=str
)
def test_a_full_model_learns_in_mixed_precision(request, kind, settings):
    trial = Trial(request.getfixturevalue(kind), train__max_steps=60, **settings).train_in_a_worker()
    assert (trial.training.device, trial.training.precision != "float32") == (KIND, KIND == "cuda")
    assert trial.loss("tuned") < 0.8 * trial.loss("base")
