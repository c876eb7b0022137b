import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from trials import Trial

from tunegate import InputError, TunegateError
from tunegate.config.training import Train
from tunegate.data.ledger import Ledger
from tunegate.data.templates.chat import ChatFormat
from tunegate.engine.decoders import Tree
from tunegate.methods import sft
from tunegate.methods.scoring import ScoreJob, ScoreRequest
from tunegate.models import memory
from tunegate.store import tables
from tunegate.training import checkpoints
from tunegate.training.schedule import RateSchedule


def test_scores_are_the_losses_that_plain_peft_gives(project, tiny_model):
    trial = Trial(project, train__max_steps=5).train()
    tokenizer, scores = tiny.tokenizer(), trial.scores()
    tuned = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_model), trial.job.output)
    for name, model in {"tuned": tuned, "base": AutoModelForCausalLM.from_pretrained(tiny_model)}.items():
        for row in tables.rows(tables.read(trial.prepared.splits.validation)):
            question, answer = json.loads(row["record"])["messages"]
            messages = [{"role": "system", "content": "Name the topic."}, question]
            prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
            reply = tokenizer.encode(answer["content"] + "<|im_end|>")
            loss = model(torch.tensor([prompt + reply]), labels=torch.tensor([[-100] * len(prompt) + reply])).loss
            assert scores[name, row["id"]]["tokens"] == len(reply)
            assert scores[name, row["id"]]["total"] == pytest.approx(loss.item() * len(reply), rel=1e-4)


def test_each_key_of_the_optimizer_reaches_the_adapter(project):
    changes = [{}, {"warm_up": 0.9}, {"final_rate": 1}, {"weight_decay": 10}, {"clip": 1e-9}]
    trials = [Trial(project, str(at), train={"max_steps": 3} | each).train() for at, each in enumerate(changes)]
    usual, *others = (trial.weights() for trial in trials)
    assert [torch.allclose(usual, each) for each in others] == [False] * 4


def test_dropout_that_peft_cannot_put_on_experts_is_bad_input(project):
    model = tiny.save_model(project.root / "experts", "qwen3_moe")
    with pytest.raises(InputError, match=r"train\.lora does not fit"):
        Trial(project, model=model, train__lora__dropout=0.1).train()


def test_the_adapter_covers_every_linear_layer_with_the_given_rank(project):
    trial = Trial(project, train__max_steps=1, train__lora={"rank": 3, "alpha": 5}).train()
    config = json.loads((trial.job.output / "adapter_config.json").read_text())
    layers = {f"{part}_proj" for part in ("q", "k", "v", "o", "gate", "up", "down")}
    assert ({name.rpartition(".")[2] for name in config["target_modules"]}, config["r"], config["lora_alpha"]) == (
        layers,
        3,
        5,
    )
    assert load_file(trial.job.output / "adapter_model.safetensors").popitem()[1].abs().sum() > 0


@pytest.mark.parametrize(
    ("architecture", "quantization", "computation"),
    [("llama", "nf4", "fused"), ("gpt2", "none", "packed"), ("lfm2", "none", "fused"), ("bloom", "none", "plain")],
)
def test_training_lowers_the_held_out_loss(project, architecture, quantization, computation):
    model = {"id": str(tiny.save_model(project.root / "model", architecture)), "quantization": quantization}
    trial = Trial(project, model=model, train__max_steps=20).train()
    assert (trial.training.quantization, trial.training.computation.split()[0]) == (quantization, computation)
    assert trial.loss("tuned") < trial.loss("base") - 2


def test_nf4_is_doubly_quantized(project):
    trial = Trial(project, model__quantization="nf4", train__max_steps=1).train()
    state = sft.load(trial.served())[0].base_model.model.model.layers[0].mlp.up_proj.base_layer.weight.quant_state
    assert (state.quant_type, state.nested) == ("nf4", True)


def test_dropout_takes_the_plain_path(project):
    assert "dropout" in Trial(project, train__max_steps=1, train__lora__dropout=0.1).train().training.computation


def test_the_weights_follow_from_the_seed_and_not_from_the_order_of_rows(project):
    first = Trial(project, "first", train__max_steps=3).train().weights()
    reversed_rows = project.write("reversed.jsonl", tiny.pairs(160)[::-1])
    shutil.rmtree(project.home.root)
    assert torch.equal(Trial(project, "second", reversed_rows, train__max_steps=3).train().weights(), first)
    assert not torch.equal(Trial(project, "third", train__max_steps=3, train__seed=1).train().weights(), first)


def test_a_plan_for_little_memory_gives_the_same_losses(project, monkeypatch):
    roomy = Trial(project, "roomy", train__max_steps=4).train()
    monkeypatch.setattr(memory.Budget, "plan", lambda budget, path: memory.Plan(budget.longest, True))
    tight = Trial(project, "tight", train__max_steps=4).train()
    assert [step.loss for step in tight.steps] == pytest.approx([step.loss for step in roomy.steps], rel=1e-4)


def test_8_bit_adamw_keeps_bytes_and_bf16_keeps_the_adapter_in_fp32(project):
    settings = {"train__optimizer": "adamw_8bit", "train__precision": "bf16", "train__lora__rank": 64}
    trial = Trial(project, train__max_steps=20, train__checkpoint_steps=19, **settings).train()
    moments = torch.load(trial.job.checkpoints / "checkpoint-19" / "optimizer.pt")["state"].values()
    assert torch.uint8 in {each.get("__bnb_optimizer_quant_state__", each)["state1"].dtype for each in moments}
    assert (trial.training.precision, trial.weights().dtype) == ("bfloat16", torch.float32)
    assert trial.loss("tuned") < trial.loss("base") - 2


@pytest.mark.parametrize(
    "settings", [{}, {"train__optimizer": "adamw_8bit", "train__lora": {"rank": 64, "dropout": 0.1}}], ids=str
)
def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(project, settings):
    settings = settings | {"train__max_steps": 24, "train__checkpoint_steps": 3}
    unbroken, broken = Trial(project, "unbroken", **settings).train(), Trial(project, "broken", **settings)

    def crash(step):
        if step.step == 23:
            raise OSError("crash")

    with pytest.raises(OSError, match="crash"):
        broken.train(crash)
    assert sorted(path.name for path in broken.job.checkpoints.glob("check*")) == ["checkpoint-18", "checkpoint-21"]
    (broken.job.checkpoints / "checkpoint-21" / "tunegate_checkpoint.json").unlink()  # as if killed while writing it
    broken.train()
    assert (broken.training.resumed_from, broken.training.steps, broken.steps[0].step) == (18, 24, 19)
    assert torch.equal(broken.weights(), unbroken.weights())


def test_crashes_while_old_checkpoints_are_removed_lose_no_step(project, monkeypatch):
    def crash_midway(folder, **options):
        (Path(folder) / "adapter_model.safetensors").unlink()
        raise KeyboardInterrupt

    trial = Trial(project, train__max_steps=6, train__checkpoint_steps=1)
    for _ in range(2):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
            checkpoints.latest(trial.job.checkpoints)
            patch.setattr(shutil, "rmtree", crash_midway)
            trial.train()
    assert (trial.train().training.resumed_from, [step.step for step in trial.steps]) == (4, [1, 2, 3, 4, 5, 6])


def test_a_checkpoint_that_cannot_be_written_spares_the_one_before_and_the_training(project, monkeypatch):
    def fill_the_disk(step):
        if step.step == 5:
            monkeypatch.setattr(torch, "save", lambda value, _, save=torch.save: save(value, "/dev/full"))

    trial = Trial(project, train__max_steps=12, train__checkpoint_steps=3).train(fill_the_disk)
    assert (trial.training.steps, [path.name for path in trial.job.checkpoints.glob("*-*")]) == (12, ["checkpoint-3"])


def test_a_run_that_hits_its_budget_anneals_and_saves(project, monkeypatch):
    ticks = iter(range(10**6))
    monkeypatch.setattr("tunegate.training.loop.perf_counter", lambda: next(ticks))  # a step takes one second
    trial = Trial(project, train__epochs=100, train__max_seconds=20).train()
    rates = [step.learning_rate / 2e-3 for step in trial.steps]
    assert (trial.training.steps, trial.training.seconds, trial.training.out_of_time) == (20, 20, True)
    assert rates[0] < 0.1 < 0.99 < max(rates)
    assert rates[-1] < 0.01
    assert trial.loss("tuned") < trial.loss("base")


def test_the_optimizer_gets_the_scheduled_rate_and_a_clipped_gradient(project, monkeypatch):
    seen, step = [], torch.optim.AdamW.step

    def watched(self, *arguments):
        gradients = [weight.grad.flatten() for group in self.param_groups for weight in group["params"]]
        seen.append((self.param_groups[0]["lr"], torch.cat(gradients).norm().item()))
        return step(self, *arguments)

    monkeypatch.setattr(torch.optim.AdamW, "step", watched)
    Trial(project, train__max_steps=20).train()
    rates, norms = zip(*seen, strict=True)
    assert list(rates) == [RateSchedule(2e-3, 20, None).rate(done, 0) for done in range(20)]
    assert 0 < rates[0] < rates[1] < rates[2]
    assert list(rates[2:]) == sorted(rates[2:], reverse=True)
    assert max(norms) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(
    ("settings", "steps"),
    [({}, 26), ({"epochs": 0.5}, 7), ({"max_steps": 5}, 5), ({"max_steps": 99}, 26), ({"batch_size": 500}, 2)],
)
def test_epochs_and_the_cap_set_the_steps(settings, steps):
    assert (
        RateSchedule.of(Train(**settings), epoch_steps=-(-100 // Train(**settings).batch_size), width=576).steps
        == steps
    )


def test_the_automatic_rate_falls_with_the_width():
    narrow, wide = (RateSchedule.of(Train(), epoch_steps=13, width=width).peak for width in (576, 4096))
    assert 2e-4 <= wide < 1e-3 <= narrow <= 3e-3


def test_a_loss_that_is_not_finite_stops_training(project):
    with pytest.raises(TunegateError, match="Training diverged"):
        Trial(project, train__learning_rate=1e30).train()


def test_a_model_without_a_template_learns_to_stop_and_keeps_the_default(project):
    model = tiny.save_model(project.root / "bare", own_tokenizer=tiny.tokenizer(template=None, adds_bos=True))
    trial = Trial(project, model=str(model)).train()
    assert (trial.job.output / "chat_template.jinja").read_text().startswith("{{ bos_token }}")
    question = [{"role": "user", "content": "tell me about this tiger"}]
    model, tokenizer = sft.load(trial.served())
    prompt = ChatFormat.load(trial.served().rendering).prompt({"messages": question})
    inputs = tokenizer(prompt, add_special_tokens=False, return_tensors="pt")
    answer = model.generate(**inputs, max_new_tokens=50)[0, inputs["input_ids"].shape[1] :]
    assert tokenizer.decode(answer, skip_special_tokens=True) in tiny.TOPICS


def test_a_model_too_large_for_memory_is_refused_before_its_weights_are_read(project, tiny_model):
    model = shutil.copytree(tiny_model, project.root / "huge")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"hidden_size": 2**20, "intermediate_size": 2**20}))
    with pytest.raises(InputError, match=r"needs about [\d,.]+ GiB and [\d,.]+ GiB is free"):
        Trial(project, model=str(model)).train()


def test_pickled_or_incomplete_weights_are_refused(project, tiny_model):
    model = shutil.copytree(tiny_model, project.root / "model")
    weights = load_file(tiny_model / "model.safetensors")
    save_file({name: tensor for name, tensor in weights.items() if "1.mlp" not in name}, model / "model.safetensors")
    with pytest.raises(InputError, match="lacks 3 of its weights"):
        Trial(project, model=str(model)).train()
    (model / "model.safetensors").unlink()
    torch.save(weights, model / "pytorch_model.bin")
    with pytest.raises(InputError, match="no weights in safetensors format"):
        Trial(project, model=str(model)).train()


@pytest.mark.parametrize("limit", [None, 1])
def test_an_answer_that_the_loss_shows_is_not_generated_and_is_the_same(project, monkeypatch, limit):
    trial, generated, grow = Trial(project).train(), [], Tree.__call__
    monkeypatch.setattr(Tree, "__call__", lambda *given, **more: generated.append(given[2]) or grow(*given, **more))

    def answers(*kinds):
        about = {"spec": trial.served(), "records": trial.prepared.splits.validation}
        requests = [ScoreRequest(kind=kind, output=project.root / kinds[0] / kind, **about) for kind in kinds]
        trial.method.score(ScoreJob(requests=requests, max_new_tokens=limit))
        return list(tables.rows(tables.read(*tables.parts(requests[-1].output)))), len(generated[-1])

    (alone, all_rows), (after_losses, unsure_rows) = answers("answers"), answers("loss", "answers")
    assert after_losses == alone
    assert (unsure_rows < all_rows / 2) if limit is None else (unsure_rows == all_rows)


def test_answers_are_generated_for_each_turn_and_say_whether_they_stopped(project):
    rows = tiny.pairs(160)
    chats = [
        {"prompt": row["prompt"], "completion": row["completion"], "history": [list(rows[n - 1].values())]}
        for n, row in enumerate(rows)
    ]
    found = Trial(project, source=project.write("chats.jsonl", chats)).train().scores("answers")
    tuned, base = (
        [turn for (own, _), turns in found.items() if own == model for turn in turns] for model in ("tuned", "base")
    )
    assert len(tuned) == len(base) == len(found)  # two models, and two turns in each row
    assert {turn["expected"] for turn in tuned} == set(tiny.TOPICS)
    assert all(turn["stopped"] for turn in tuned)
    assert sum(turn["text"] == turn["expected"] for turn in tuned) > 0.7 * len(tuned)
    assert not all(turn["stopped"] for turn in base)


def test_a_continued_adapter_starts_from_the_weights_of_the_one_before(project):
    first = Trial(project, "first", train__max_steps=10).train()
    second = Trial(project, "second", train__max_steps=1, train__learning_rate=1e-12, train__seed=7)
    second.job.start = first.job.output
    assert torch.allclose(second.train().weights(), first.weights(), atol=1e-8)


@pytest.fixture
def overfitting(project):
    """Settings under which the model goes on to learn random labels by heart."""
    draw = random.Random(0)
    rows = [row | {"completion": draw.choice([*tiny.TOPICS])} for row in tiny.pairs(80)]
    stopping = {"share": 0.3, "every_steps": 6, "patience": 3}
    settings = {"train__epochs": 40, "train__learning_rate": 5e-3, "train__checkpoint_steps": 5}
    return settings | {"source": project.write("noise.jsonl", rows), "train__early_stopping": stopping}


def test_early_stopping_keeps_the_best_step_and_stops_when_patience_runs_out(project, overfitting):
    trial = Trial(project, **overfitting).train()
    watched = {int(step): loss for step, loss in trial.curves()["watched"].items()}
    training = trial.training
    assert training.best_step == min(watched, key=watched.get) == training.steps - 18
    assert (training.steps < trial.steps[0].max_steps, training.out_of_time) == (True, False)

    splits = trial.prepared.splits
    trained, looked_at, gated = (
        set(tables.keys(tables.read(t), "id")) for t in (splits.train, splits.watched, splits.validation)
    )
    assert len(trained | looked_at | gated) == len(trained) + len(looked_at) + len(gated) == 80
    assert looked_at <= set(Ledger.read(splits.ledger).trained.ids)

    records = tables.read(trial.prepared.examples.records.table)
    chosen = tables.select(records, np.isin(tables.keys(records, "id"), list(looked_at)))
    splits.validation = tables.store(project.root, records.schema, chosen)
    assert trial.loss("tuned") == pytest.approx(watched[training.best_step], rel=1e-4)


def test_early_stopping_survives_a_crash_after_the_best_step(project, overfitting):
    unbroken, broken = Trial(project, "unbroken", **overfitting).train(), Trial(project, "broken", **overfitting)

    def crash(step):
        if step.step == unbroken.training.steps - 1:
            raise OSError("crash")

    with pytest.raises(OSError, match="crash"):
        broken.train(crash)
    assert broken.train().training.resumed_from > unbroken.training.best_step
    assert torch.equal(broken.weights(), unbroken.weights())
    assert broken.curves() == unbroken.curves()


@pytest.mark.parametrize(
    ("template", "size"),
    [(tiny.CHATML, 6), (tiny.CHATML.replace("{{ m.content }}", "[{{ m.reasoning_content }}] {{ m.content }}"), 9)],
)
def test_a_loss_counts_the_bytes_of_the_rows_own_text_that_the_template_trains(project, template, size):
    rows = [row | {"completion": "fruit", "reasoning": "why"} for row in tiny.pairs(30)]
    settings = {"model__chat_template": project.write("own.jinja", template), "train__max_steps": 1}
    trial = Trial(project, source=project.write("rows.jsonl", rows), **settings).train()
    assert {row["bytes"] for row in trial.scores().values()} == {size}
