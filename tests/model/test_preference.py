import json
import math

import pytest
import tiny
import torch
from datasets import Dataset
from gradients import backward
from peft import PeftModel
from projects import Project
from scores import judge, scored
from transformers import AutoModelForCausalLM
from trials import Trial
from trl import DPOConfig, DPOTrainer

from tunegate.config.training import DpoTrain
from tunegate.data.examples import Rendering
from tunegate.fastpath.fused import Fused
from tunegate.fastpath.losses import Packed, Plain
from tunegate.methods import dpo
from tunegate.methods.chat.objectives import Preference, TokenizedRecord
from tunegate.store import tables
from tunegate.training.recipe import Reference

ROWS = [row | {"rejected": f"{row['rejected']} or some other"} for row in tiny.preferences(48, seed=1)]


@pytest.fixture(scope="module")
def start(tmp_path_factory, tiny_model):
    """An adapter that is far from the base model."""
    return Trial(Project.create(tmp_path_factory.mktemp("sft"), tiny_model), train__max_steps=20).train().job.output


def trial(project, start, name="adapter", **overrides):
    found = Trial(project, name, project.write("pairs.jsonl", ROWS), method="dpo", **overrides)
    found.job.start = start
    return found


def trainable(tiny_model, start):
    return PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_model), start, is_trainable=True)


def move(model):
    """Away from the reference. Returns the weights that are trained."""
    torch.manual_seed(0)
    weights = [weight for name, weight in model.named_parameters() if ".default." in name]
    for weight in weights:
        weight.data += 0.03 * torch.randn_like(weight)
    return weights


def gradient(weights):
    return torch.cat([weight.grad.flatten() for weight in weights])


@pytest.mark.parametrize("losses", [Fused(4096), Fused(100), Packed(1), Plain("asked")], ids=repr)
def test_loss_and_gradient_equal_those_of_trls_dpo_trainer(tiny_model, start, tmp_path, losses):
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    rows = [{part: [{"role": roles[part], "content": text}] for part, text in row.items()} for row in ROWS[:6]]
    theirs = trainable(tiny_model, start)
    arguments = DPOConfig(str(tmp_path), beta=0.3, use_cpu=True, bf16=False, report_to="none")
    # TRL also trains the line break after the end of a turn, so this template has none there.
    template = tiny.CHATML.replace("<|im_end|>{{ '\\n' }}", "<|im_end|>")
    trainer = DPOTrainer(
        theirs, args=arguments, train_dataset=Dataset.from_list(rows), processing_class=tiny.tokenizer(template)
    )
    their_weights = move(theirs)
    expected = trainer.compute_loss(theirs.train(), trainer.data_collator(list(trainer.train_dataset)))
    expected.backward()

    ours = trainable(tiny_model, start)
    objective, our_weights = Preference(ours, losses, DpoTrain(beta=0.3), Reference(ours)), move(ours)
    records = [{"messages": row["prompt"] + row["chosen"], "rejected": row["prompt"] + row["rejected"]} for row in rows]
    rendered = dpo.renderer(Rendering(tokenizer=tiny_model, template=template, max_length=256)).render(records)
    step = [TokenizedRecord(number, each.examples) for number, each in enumerate(rendered)]
    loss = backward(objective, step)
    assert abs(expected.item() - math.log(2)) > 0.05
    assert loss == pytest.approx(expected.item(), rel=1e-4)
    assert (gradient(our_weights) - gradient(their_weights)).norm() < 1e-4 * gradient(their_weights).norm()


def test_a_prompt_is_read_once_for_both_answers_and_the_reference_once_in_a_run(project, tiny_model, start):
    step = list(map(TokenizedRecord.of, tables.rows(tables.read(trial(project, start).job.examples))))[:1]
    model, read = trainable(tiny_model, start), []
    model.get_input_embeddings().register_forward_hook(
        lambda _, given, __: read.append((torch.is_grad_enabled(), given[0].numel()))
    )
    objective = Preference(model, Fused(512), DpoTrain(beta=0.1), Reference(model))
    for _ in range(2):
        backward(objective, step)
    chosen, rejected = step[0].examples
    tokens = len(chosen.tokens) - 1 + sum(rejected.trained) - 1
    assert read == [(False, tokens), (True, tokens), (True, tokens)]


@pytest.mark.parametrize("overrides", [{}, {"model__quantization": "nf4"}, {"train__early_stopping": True}], ids=str)
def test_the_first_loss_is_ln_2_and_a_resumed_run_keeps_the_reference(project, start, overrides):
    def crash(step):
        if step.step == 4:
            raise KeyboardInterrupt

    settings = overrides | {"train__max_steps": 10, "train__checkpoint_steps": 3}
    unbroken, broken = trial(project, start, "whole", **settings).train(), trial(project, start, "broken", **settings)
    with pytest.raises(KeyboardInterrupt):
        broken.train(crash)
    assert (broken.train().training.resumed_from, broken.weights().equal(unbroken.weights())) == (3, True)
    losses = broken.curves()["losses"]
    assert (losses[0], losses[-1] < 0.6) == (pytest.approx(math.log(2), abs=1e-5), True)


def test_the_result_is_one_adapter_whose_scores_plain_peft_gives(project, tiny_model, start):
    done = trial(project, start, train__max_steps=6).train()
    assert [path.name for path in done.job.output.rglob("*.safetensors")] == ["adapter_model.safetensors"]
    tokenizer, scores, model = tiny.tokenizer(), done.scores(), trainable(tiny_model, done.job.output)
    row = next(tables.rows(tables.read(done.prepared.splits.validation)))
    for side, result in (("messages", "total"), ("rejected", "rejected")):
        *prompt, answer = [{"role": "system", "content": "Name the topic."}, *json.loads(row["record"])[side]]
        before = tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
        after = tokenizer.encode(answer["content"] + "<|im_end|>")
        mean = model(torch.tensor([before + after]), labels=torch.tensor([[-100] * len(before) + after])).loss
        assert scores["tuned", row["id"]][result] == pytest.approx(mean.item() * len(after), rel=1e-4)


def test_a_pairs_scores_are_relative_to_the_reference():
    def read(total, rejected):
        reference = {"total": 10.0, "rejected": 5.0, "tokens": 4}
        return dpo.row_scores({"total": total, "rejected": rejected, "tokens": 4}, reference, DpoTrain(beta=0.5))

    assert read(10.0, 5.0) == {"loss": (math.log(2), 1), "preference_accuracy": (0.5, 1), "chosen_loss": (10.0, 4)}
    assert read(9.0, 6.0)["loss"][0] == pytest.approx(math.log(1 + math.exp(-1)))
    assert [read(total, 5.0)["preference_accuracy"][0] for total in (9.0, 11.0)] == [1, 0]
    assert all(math.isnan(total) for total, _ in read(math.nan, 5.0).values())


@pytest.mark.parametrize(("chosen_loss", "passes"), [(1.4, True), (1.6, False), (math.nan, False)])
def test_a_candidate_that_makes_the_chosen_answers_unlikely_is_rejected(chosen_loss, passes):
    today = scored(candidate=[0.2] * 40, base=[0.69] * 40)
    chosen = scored("chosen_loss", candidate=[chosen_loss] * 40, base=[1.0] * 40).row_scores
    today.row_scores.update({key: value for key, value in chosen.items() if key[0] == "chosen_loss"})
    assert (judge(today).passed, judge(today, likelihood_drop=0.5).passed) == (True, passes)


def test_a_champion_that_is_easy_to_beat_under_a_new_reference_lets_no_swapped_pairs_through():
    today = scored(candidate=[0.2] * 40, champion=[3.0] * 40, base=[0.69] * 40)
    retained = scored(candidate=[1.5] * 40, champion=[2.0] * 40, base=[0.69] * 40)
    failed = [finding.name for finding in judge(today, retained=retained).findings if not finding.passed]
    assert failed == ["retention, against the base model"]
