"""A GPU without bf16, played by the CPU in fp16."""

import json
import math

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from trials import Trial

from tunegate.methods.chat import scoring
from tunegate.models import hardware
from tunegate.models.hardware import Device
from tunegate.serving.engines import builtin

SHORT = {"train__max_steps": 2}


@pytest.fixture(autouse=True)
def without_bf16(monkeypatch):
    for module in (hardware, scoring, builtin):
        monkeypatch.setattr(module, "choose_device", lambda: Device("cpu", torch.float16))


@pytest.fixture
def overflowing(tmp_path):
    """Its weights fit fp16, and the activations of its first layer do not."""
    folder = tiny.save_model(tmp_path / "loud")
    weights = load_file(folder / "model.safetensors")
    for name in weights:
        weights[name] *= 3000 if "layers.0.mlp" in name else 1
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


def served_in(spec):
    engine = builtin.BuiltinEngine(spec)
    try:
        return engine._runner._batcher._model.dtype
    finally:
        engine._leave()


def test_a_model_that_fits_fp16_stays_in_it(project):
    trial = Trial(project, **SHORT).train()
    assert (trial.training.precision, trial.training.avoids_fp16) == ("float16", False)
    assert served_in(trial.served()) == torch.float16


@pytest.mark.parametrize("lora", [{}, {"train__lora": False}], ids=["adapter", "all weights"])
def test_a_model_that_overflows_is_trained_scored_and_served_in_fp32(project, overflowing, lora):
    trial = Trial(project, model=overflowing, **SHORT, **lora).train()
    assert (trial.training.precision, trial.training.avoids_fp16, trial.training.steps) == ("float32", True, 2)
    assert json.loads((trial.job.output / "serving.json").read_text())["base"]["avoids_fp16"]
    assert math.isfinite(trial.loss("tuned") + trial.loss("base"))
    assert served_in(trial.served().as_loaded()) == torch.float32


def test_a_version_that_was_trained_in_fp32_remembers_that_and_a_resumed_training_too(project):
    trial = Trial(project, train__precision="fp32", **SHORT).train()
    base = trial.job.base.model_copy(update={"avoids_fp16": trial.training.avoids_fp16})
    assert served_in(trial.served().model_copy(update={"base": base})) == torch.float32
    assert hardware.training_device("auto", resumed_in="float32").precision == "float32"
