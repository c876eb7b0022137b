"""The loop that trains full models, under both of its methods."""

import pytest
import torch
from safetensors.torch import load_file
from trials import Trial

from tunegate import InputError
from tunegate.models.hardware import Device
from tunegate.training import distributed, loop, optimizer
from tunegate.training.schedule import RateSchedule


@pytest.fixture(params=["writing", "drawing"])
def full(request):
    return request.getfixturevalue(request.param)


def losses(trial):
    return trial.curves()["losses"]


def test_a_resumed_run_ends_with_the_same_weights_and_keeps_the_last_checkpoints(full):
    def crash(step):
        if step.step == 9:
            raise KeyboardInterrupt

    settings = {"train__checkpoint_steps": 2, "train__checkpoints_kept": 3, "train__early_stopping": True}
    settings |= {"model__dropout": 0.1} if full.pipeline().method == "pretrain" else {"train__word_dropout": 0.5}
    steady, broken = Trial(full, **settings).train(), Trial(full, "broken", **settings)
    with pytest.raises(KeyboardInterrupt):
        broken.train(crash)
    assert sorted(path.name[-1] for path in broken.job.checkpoints.glob("checkpoint-*")) == ["4", "6", "8"]
    assert broken.train().training.resumed_from == 8
    assert (torch.equal(broken.weights(), steady.weights()), broken.curves()) == (True, steady.curves())


def test_accumulation_and_recomputation_leave_the_losses_as_they_are(full, monkeypatch):
    plain, sizes, backward = Trial(full).train(), [], optimizer.Optimizer.backward
    monkeypatch.setattr(optimizer.Optimizer, "backward", lambda own, loss: sizes.append(backward(own, loss)))
    frugal = Trial(full, "frugal", train__micro_batch=3, train__activation_checkpointing=True).train()
    assert (frugal.training.activation_checkpointing, plain.training.activation_checkpointing) == (True, False)
    assert (len(sizes) > 24, losses(frugal)) == (True, pytest.approx(losses(plain), rel=1e-4))


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting",
    [{"precision": "bf16"}, {"gradients": "bf16"}, {"optimizer": "adamw_8bit"}, {"saved_precision": "bf16"}],
    ids=str,
)
def test_each_lower_precision_changes_the_weights_a_little(writing, setting, monkeypatch):
    monkeypatch.setattr(distributed, "_BUCKET_ELEMENTS", 5000)
    exact, rough = Trial(writing).train(), Trial(writing, "rough", train=setting).train()
    assert 0 < (rough.weights() - exact.weights()).norm() < 0.2 * exact.weights().norm()
    assert rough.loss("tuned") == pytest.approx(exact.loss("tuned"), rel=0.03)
    kinds = {weight.dtype for weight in load_file(rough.job.output / "model.safetensors").values()}
    assert kinds == {torch.bfloat16 if "saved_precision" in setting else torch.float32}


def test_fp16_scales_its_loss_and_learns_as_fp32_does(writing, monkeypatch):
    exact = Trial(writing).train()
    monkeypatch.setattr(loop, "training_device", lambda *wanted: Device("cpu", torch.float16))
    assert losses(Trial(writing, "half").train()) == pytest.approx(losses(exact), rel=0.01)


@pytest.mark.parametrize("gradients", ["fp32", "bf16"])
def test_the_optimizer_gets_a_clipped_gradient_and_a_rate_that_falls_to_the_floor(writing, monkeypatch, gradients):
    seen, step = [], torch.optim.AdamW.step

    def watched(optimizer):
        found = [weight.grad.flatten() for group in optimizer.param_groups for weight in group["params"]]
        seen.append((optimizer.param_groups[0]["lr"], torch.cat(found).norm().item()))
        step(optimizer)

    monkeypatch.setattr(torch.optim.AdamW, "step", watched)
    settings = {"learning_rate": 0.01, "clip": 0.05, "warm_up": 0.25, "final_rate": 0.5, "gradients": gradients}
    Trial(writing, train=settings).train()
    rates, norms = zip(*seen, strict=True)
    assert norms == pytest.approx([0.05] * 12, rel=1e-3)
    assert list(rates) == [RateSchedule(0.01, 12, None, warm_up=0.25, floor=0.5).rate(done, 0) for done in range(12)]
    assert (rates.index(max(rates)), rates[-1]) == (3, pytest.approx(0.005, rel=0.01))


def test_weight_decay_and_dropout_have_an_effect(writing):
    plain = Trial(writing, train__weight_decay=0).train()
    assert Trial(writing, "decayed", train__weight_decay=10).train().weights().norm() < plain.weights().norm()
    assert losses(Trial(writing, "dropped", model__dropout=0.3).train())[0] != losses(plain)[0]


def test_less_memory_means_smaller_passes_then_recomputation_then_a_refusal(writing, monkeypatch):
    def with_free(kibibytes):
        monkeypatch.setattr(Device, "free_bytes", lambda device: 256 * 2**20 + kibibytes * 2**10)
        found = Trial(writing, f"in-{kibibytes}", train__max_steps=1, model__layers=8).train().training
        return found.pass_tokens // 32, found.activation_checkpointing

    assert with_free(10**5) == (8, False)
    assert [(1 <= size < 8, recomputes) for size, recomputes in map(with_free, (7000, 2800))] == [
        (True, False),
        (True, True),
    ]
    with pytest.raises(InputError, match="The model does not fit"):
        with_free(1000)


@pytest.mark.slow
def test_a_compiled_model_trains_as_the_plain_one_does(full, monkeypatch):
    graphs, compile_ = [], torch.compile
    monkeypatch.setattr(torch, "compile", lambda model: compile_(model, backend=lambda g, _: graphs.append(g) or g))
    plain, compiled = (Trial(full, str(on), train__compile=on, train__max_steps=2).train() for on in (False, True))
    assert (bool(graphs), losses(compiled)) == (True, pytest.approx(losses(plain), rel=1e-4))
