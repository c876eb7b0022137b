"""The CUDA paths, on tiny models that are built here. Without a GPU these fail, so that none passes unrun.

tests/slow/test_offline.py rehearses some of them on the CPU, so that time on a GPU is not lost to a faulty test.
"""

import asyncio
import json
import math
import os
import statistics

import pytest
import tiny
import torch
from gradients import adapted, error_of, load
from trials import Trial

from tunegate.engine.completion import Request
from tunegate.fastpath.attention import Blocks, Flex
from tunegate.fastpath.choice import choose_losses, expected_path
from tunegate.fastpath.fused import Fused
from tunegate.methods.chat.examples import AnswerRenderer
from tunegate.models.hardware import Device, choose_device
from tunegate.serving.engines.builtin import BuiltinEngine
from tunegate.store import tables

pytestmark = pytest.mark.gpu
KIND = os.environ.get("TEST_REHEARSAL_DEVICE", "cuda")
QUANTIZATION, ATTENTION = {"cuda": ("nf4", "flex"), "cpu": ("none", "blocks")}[KIND]


@pytest.fixture(autouse=True)
def gpu():
    assert choose_device().kind == KIND


@pytest.mark.parametrize("attention", [Flex, Blocks])
@pytest.mark.parametrize("architecture", ["qwen3", "mistral", "gemma3_text"])
def test_the_gradient_equals_training_one_by_one_in_rows_of_many_lengths(tmp_path, architecture, attention):
    model = adapted(load(tmp_path, architecture, device=Device(KIND, torch.float32)))
    assert max(error_of(model, Fused(10**4, attention), scale) for scale in (1, 5, 10)) < 1e-3


@pytest.mark.parametrize("quantization", ["none", "nf4"])
def test_so_it_does_in_half_precision(tmp_path, quantization):
    model = adapted(load(tmp_path, "llama", quantization, choose_device()))
    assert error_of(model, Fused(10**4, Flex), 10) < 0.1


@pytest.mark.parametrize(("architecture", "head_size"), [("llama", 128), ("gemma3_text", 256)])
def test_real_head_sizes_take_the_path_that_the_plan_expects(tmp_path, architecture, head_size):
    device = choose_device()
    model = adapted(load(tmp_path, architecture, QUANTIZATION, device, head_dim=head_size))
    found = choose_losses(model, longest=200, row_tokens=1000)
    assert found.path == expected_path(model.config, device, may_fuse=True)
    assert error_of(model, found, 10) < 0.1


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


def test_grpo_raises_its_reward(project):
    reward = f"{project.write('reward.py', tiny.REWARD)}:vowels"
    settings = {"train__reward": reward, "train__max_new_tokens": 8, "train__learning_rate": 1e-2}
    trial = Trial(project, method="grpo", train__max_steps=20, **settings).train_in_a_worker()
    rewards = trial.curves()["measures"]["reward"]
    assert statistics.mean(rewards[-5:]) > 2 * rewards[0]


def test_the_endpoints_engine_gives_the_gates_answers_to_requests_that_come_together(project):
    trial = Trial(project, train__max_steps=40).train()
    renderer, engine = AnswerRenderer(trial.served().rendering), BuiltinEngine(trial.served())
    expected = {id_: turn["text"] for (model, id_), [turn] in trial.scores("answers").items() if model == "tuned"}
    rows = [row for row in tables.rows(tables.read(trial.prepared.splits.validation)) if row["id"] in expected]

    async def answer(row):
        [example] = renderer.render([json.loads(row["record"])])[0].examples
        request = Request(example.tokens[: example.trained.index(True)], 32, renderer.stops)
        return row["id"], renderer.chat.visible(renderer.decode([token.id async for token in engine.generate(request)]))

    async def all_answers():
        found = dict(await asyncio.gather(*map(answer, rows)))
        await engine.unload()
        return found

    found = asyncio.run(all_answers())
    assert statistics.mean(found[id_] == text for id_, text in expected.items()) > 0.9  # half precision may flip a tie


def test_a_long_row_stays_within_the_estimate(project):
    wide = {"hidden_size": 1024, "intermediate_size": 3584, "head_dim": 128, "num_attention_heads": 8}
    base = tiny.save_model(project.root / "wide", max_position_embeddings=8192, **wide)
    project.write("data/long.jsonl", [{"prompt": f"{n} " + "apple " * 4000, "completion": "fruit"} for n in range(9)])
    training = Trial(project, model=str(base), train__max_steps=2, train__batch_size=64).train_in_a_worker().training
    assert training.longest > 4000
    assert training.peak_memory_bytes <= training.estimated_memory_bytes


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
