"""The objective, the weights and the reference are chosen apart. TRL's trainers say what each pair must compute."""

from functools import partial
from statistics import fmean
from typing import get_args

import pytest
import tiny
import torch
from datasets import Dataset
from peft import PeftModel
from transformers import AutoModelForCausalLM
from trials import Trial
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, KTOConfig, KTOTrainer, SFTConfig, SFTTrainer

from tunegate.config.training import DpoLoss
from tunegate.data.examples import Example
from tunegate.engine.completion import Request
from tunegate.engine.decoders import InStacks, InTrees
from tunegate.engine.decoding import complete
from tunegate.methods.chat.rollouts import Rollout
from tunegate.models.hardware import CPU
from tunegate.training.distributed import SINGLE_PROCESS
from tunegate.training.weights import trainable

PLAIN = {"use_cpu": True, "bf16": False, "report_to": "none", "activation_checkpointing": False}
each_weights = pytest.mark.parametrize("lora", [True, False], ids=["adapter", "all weights"])


def trial_of(project, method, lora=True, name="adapter", **overrides):
    rows = {"dpo": tiny.preferences(60), "kto": tiny.thumbs(60)[:-12] + tiny.thumbs(90)[120::2]}.get(method)
    if method == "grpo":
        reward = f"{project.write('reward.py', tiny.REWARD)}:vowels"
        overrides = {"train__reward": reward, "train__max_new_tokens": 4, "train__rollouts": 4} | overrides
    return Trial(project, name, rows and project.write("own.jsonl", rows), method=method, train__lora=lora, **overrides)


def stirred_recipe(trial):
    """Away from the reference."""
    recipe = trial.method.make_recipe(trial.job, CPU, SINGLE_PROCESS)
    torch.manual_seed(0)
    for weight in trainable(recipe.model).values():
        weight.data += 0.02 * torch.randn_like(weight)
    return recipe


def assert_same(model, loss, expected_loss):
    learning = list(trainable(model).values())
    found, expected = (
        torch.cat([*map(torch.flatten, torch.autograd.grad(each, learning))]) for each in (loss, expected_loss)
    )
    assert loss.item() == pytest.approx(expected_loss.item(), rel=1e-4, abs=1e-6)
    assert (found - expected).norm() < 1e-3 * expected.norm()


def parts(example):
    at = example.trained.index(True)
    return example.tokens[:at], example.tokens[at:]


def trls_loss(method, model, base, batch, folder):
    if method == "sft":
        examples = [record.examples[0] for record in batch]
        labels = [[t if trained else -100 for t, trained in zip(e.tokens, e.trained, strict=True)] for e in examples]
        rows = [{"input_ids": e.tokens, "labels": own} for e, own in zip(examples, labels, strict=True)]
        data = Dataset.from_list(rows)
        trainer = SFTTrainer(model, SFTConfig(folder, **PLAIN), train_dataset=data, processing_class=tiny.tokenizer())
    else:
        rows = []
        for chosen, rejected in (record.examples for record in batch):
            at = chosen.trained.index(True)
            parts = {"prompt_ids": chosen.tokens[:at], "chosen_ids": chosen.tokens[at:]}
            rows.append(parts | {"rejected_ids": rejected.tokens[at:]})
        trainer = DPOTrainer(
            model,
            AutoModelForCausalLM.from_pretrained(base),
            DPOConfig(folder, **PLAIN),
            train_dataset=Dataset.from_list([{"prompt": "a", "chosen": "b", "rejected": "c"}]),
            processing_class=tiny.tokenizer(),
        )
    return trainer.compute_loss(model.train(), trainer.data_collator(rows))


@pytest.mark.parametrize("method", ["sft", "dpo"])
@each_weights
def test_loss_and_gradient_equal_those_of_trls_trainer(project, tiny_model, tmp_path, method, lora):
    recipe = stirred_recipe(trial_of(project, method, lora))
    batch = recipe.batches.at(0)
    loss = sum(recipe.objective.losses(batch))
    assert_same(recipe.model, loss, trls_loss(method, recipe.model, tiny_model, batch, str(tmp_path)))
    assert (len(trainable(recipe.model)) < len(list(recipe.model.parameters()))) == lora


@each_weights
def test_so_do_ktos_with_its_drift_and_its_weights_for_the_rarer_mark(project, tiny_model, tmp_path, lora):
    trial = trial_of(project, "kto", lora)
    recipe = trial.method.make_recipe(trial.job, CPU, SINGLE_PROCESS)
    model, objective, batch = recipe.model, recipe.objective, recipe.batches.at(0)
    optimizer = torch.optim.SGD(trainable(model).values(), 0.01)
    for _ in range(3):  # every answer becomes likelier
        torch.cat(objective.token_losses(batch)).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    own = [parts(record.examples[0]) for record in batch]
    rows = [
        {
            "prompt_ids": prompt,
            "completion_ids": answer,
            "KL_completion_ids": own[at - 1][1],
            "label": objective.is_good[record.id],
        }
        for at, (record, (prompt, answer)) in enumerate(zip(batch, own, strict=True))
    ]
    good, bad = objective.weights[True], objective.weights[False]
    trainer = KTOTrainer(
        model,
        AutoModelForCausalLM.from_pretrained(tiny_model),
        KTOConfig(str(tmp_path), beta=objective.beta, desirable_weight=good, undesirable_weight=bad, **PLAIN),
        train_dataset=Dataset.from_list([{"prompt": "a", "completion": "b", "label": each} for each in (True, False)]),
        processing_class=tiny.tokenizer(),
    )
    assert_same(model, sum(objective.losses(batch)), trainer.compute_loss(model.train(), trainer.data_collator(rows)))
    assert (good < 1 < bad, trainer._metrics["train"]["kl"][0] > 0.01) == (True, True)


@each_weights
def test_so_do_grpos_on_trls_own_rollouts_and_rewards(project, tiny_model, tmp_path, lora, monkeypatch):
    trial = trial_of(project, "grpo", lora)
    recipe = stirred_recipe(trial)
    model, objective = recipe.model, recipe.objective
    rewards = [0.0, 1.0, 0.25, 3.0, 2.0, 2.0, 2.0, 2.0]
    options = {"num_generations": 4, "per_device_train_batch_size": 8, "max_completion_length": 5, "beta": 0.04}
    trainer = GRPOTrainer(
        model,
        lambda **_: rewards,
        GRPOConfig(str(tmp_path), **options, **PLAIN),
        train_dataset=Dataset.from_list([{"prompt": "a"}]),
        processing_class=tiny.tokenizer(),
    )
    trainer.current_gradient_accumulation_steps = 1
    model.train()
    inputs = trainer._generate_and_score_completions(
        [{"prompt": "tell me about this pear"}] * 4 + [{"prompt": "mouse"}] * 4
    )
    if lora:
        model.delete_adapter("ref")  # TRL's copy of the stirred one
    inputs["completion_mask"][1, 2:] = 0  # as if it had stopped
    inputs["num_items_in_batch"] = inputs["completion_mask"].sum()
    tokens, masks = (torch.cat([inputs[f"prompt_{each}"], inputs[f"completion_{each}"]], 1) for each in ("ids", "mask"))
    logits = AutoModelForCausalLM.from_pretrained(tiny_model)(tokens, masks).logits[:, -6:-1].detach()
    inputs["ref_per_token_logps"] = logits.log_softmax(-1).gather(2, inputs["completion_ids"][..., None])[..., 0]

    def example(row):
        prompt, answer = (
            inputs[f"{p}_ids"][row][inputs[f"{p}_mask"][row] > 0].tolist() for p in ("prompt", "completion")
        )
        return Example(prompt + answer, [False] * len(prompt) + [True] * len(answer))

    monkeypatch.setattr(objective, "rewarded", lambda *_: ([Rollout(example(row), None) for row in range(8)], rewards))
    assert_same(model, sum(objective.losses([])), trainer.compute_loss(model, inputs))
    assert objective.measures()["kl"] == pytest.approx(trainer._metrics["train"]["kl"][0], rel=1e-3)


@each_weights
def test_trl_is_given_the_pairs_and_the_reference_of_tunegates_own_dpo(project, lora):
    """TRL's `robust` loss without label smoothing is plain DPO."""
    ours = stirred_recipe(trial_of(project, "dpo", lora))
    theirs = stirred_recipe(trial_of(project, "dpo", lora, train__loss="robust", train__label_smoothing=1e-9))
    losses = [sum(each.objective.losses(each.batches.at(0))) for each in (ours, theirs)]
    found, expected = (
        torch.cat([*map(torch.flatten, torch.autograd.grad(loss, list(trainable(each.model).values())))])
        for loss, each in zip(losses, (ours, theirs), strict=True)
    )
    assert (losses[1].item(), abs(losses[0].item() - 0.693) > 1e-3) == (pytest.approx(losses[0].item(), rel=1e-4), True)
    assert (found - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize(("loss", "first"), [("ipo", 25), ("hinge", 1)])
def test_another_loss_of_trls_trains_and_saves_one_adapter(project, loss, first):
    trial = trial_of(project, "dpo", train__loss=loss, train__epochs=4, train__learning_rate=3e-3).train()
    last = fmean(step.loss for step in trial.steps[-4:])
    assert (trial.steps[0].loss, last < 0.95 * first) == (pytest.approx(first, rel=1e-3), True)
    assert [path.name for path in trial.job.output.rglob("*.safetensors")] == ["adapter_model.safetensors"]


def test_each_loss_that_the_setting_takes_is_one_of_trls(project):
    recipe = stirred_recipe(trial_of(project, "dpo", train__loss="robust", train__label_smoothing=0.1))
    batch, found = recipe.batches.at(0)[:1], set()
    for loss in get_args(DpoLoss):
        recipe.objective._trainer.loss_types = [loss]
        found.add(round(sum(recipe.objective.losses(batch)).item(), 7))
    assert len(found) == len(get_args(DpoLoss))


def test_rollouts_follow_the_models_distribution_and_their_seed_alone(tiny_model):
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    requests = [Request([5, 6, 7], 2, temperature=1, seed=n) for n in range(1500)]
    answers = [done.ids for done in complete(model, InTrees(64, 1000), requests)]
    chance, likeliest = model(torch.tensor([[5, 6, 7]])).logits[0, -1].softmax(-1).max(0)
    assert sum(answer[0] == likeliest for answer in answers) / 1500 == pytest.approx(chance.item(), rel=0.25)
    assert [done.ids for done in complete(model, InStacks(99), requests[:20:3])] == answers[:20:3]


@pytest.mark.parametrize(
    ("method", "lora"), [("sft", True), ("sft", False), ("dpo", True), ("dpo", False), ("kto", True), ("grpo", True)]
)
def test_the_loop_trains_resumes_and_saves_each_combination(project, tiny_model, method, lora):
    def stop(step):
        if step.step == 8:
            raise KeyboardInterrupt

    settings = {"train__max_steps": 12, "train__checkpoint_steps": 5, "train__learning_rate": 1e-3}
    steady, broken = (trial_of(project, method, lora, name, **settings) for name in "ab")
    steady.train()
    with pytest.raises(KeyboardInterrupt):
        broken.train(stop)
    assert broken.train().training.resumed_from == 5
    assert (torch.equal(broken.weights(), steady.weights()), broken.curves()) == (True, steady.curves())
    assert method == "grpo" or min(step.loss for step in steady.steps[6:]) < steady.steps[0].loss

    base, tokens = AutoModelForCausalLM.from_pretrained(tiny_model), torch.arange(9)[None]
    before = base(tokens).logits
    load = partial(PeftModel.from_pretrained, base) if lora else AutoModelForCausalLM.from_pretrained
    assert not torch.allclose(load(steady.job.output)(tokens).logits, before, atol=1e-3)
