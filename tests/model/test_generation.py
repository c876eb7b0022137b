import random
from dataclasses import replace

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

from tunegate.engine import decoders
from tunegate.engine.choice import choose_batching
from tunegate.engine.completion import Choices, Request
from tunegate.engine.decoders import InStacks, InTrees
from tunegate.engine.decoding import complete
from tunegate.fastpath.choice import choose_losses
from tunegate.models.memory import Plan

STOPS = list(range(5, 25))


def load(folder, architecture):
    return AutoModelForCausalLM.from_pretrained(tiny.save_model(folder, architecture, initializer_range=0.15)).eval()


def requests():
    draw = random.Random(0)
    shared = [draw.randrange(250) for _ in range(12)]
    own = [Request(shared + [draw.randrange(250) for _ in range(n % 5)], 1 + n, STOPS) for n in range(14)]
    labels = Choices([[30, 31, 32, 5], [30, 31, 40, 41, 42, 5], [30, 31, 40, 41, 43, 5], [50, 5], [60, 61, 5]])
    return [*own, Request([7], 9, STOPS), own[3], *(replace(each, limit=9, constraint=labels) for each in own[:8])]


@torch.no_grad()
def one_by_one(model, request):
    """Greedy decoding with no cache, no batch and no mask."""
    answer, guide = [], request.constraint and request.constraint.start()
    while len(answer) < request.limit and not set(answer) & set(STOPS):
        logits = model(torch.tensor([request.prompt + answer])).logits[0, -1].tolist()
        answer.append(max(guide.allowed.tolist() if guide else range(len(logits)), key=logits.__getitem__))
        if guide:
            guide.add(answer[-1])
    return answer


def answers(model, batching, asked):
    return [done.ids for done in complete(model, batching, asked)]


def chosen_batching(model):
    return choose_batching(model, choose_losses(model, longest=32, row_tokens=40), Plan(40, False, 40, 1000))


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_the_chosen_way_gives_the_answers_of_plain_greedy_decoding(tmp_path, architecture):
    model = load(tmp_path, architecture)
    model.generation_config.update(do_sample=True, repetition_penalty=5.0)  # as some models ship
    chosen, is_stacked = chosen_batching(model), architecture in ("lfm2", "qwen3_5_text", "gpt_neo", "bloom")
    assert chosen == InStacks(1000) if is_stacked else isinstance(chosen, InTrees)
    expected = [one_by_one(model, request) for request in requests()]
    assert answers(model, chosen, requests()) == expected
    assert len({len(answer) for answer in expected}) > 4


def test_a_shared_prompt_is_read_once_and_little_memory_changes_no_answer(tmp_path):
    model, read, asked = load(tmp_path, "llama"), [], requests()[:16]
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: read.append(inputs[0].numel()))
    found = answers(model, InTrees(1000, 1000), asked)
    prefixes = {tuple(each.prompt[: n + 1]) for each in asked for n in range(len(each.prompt))}
    assert sum(read) == len(prefixes) + sum(len(answer) - 1 for answer in found)
    assert answers(model, InTrees(1, 0), asked) == found


def test_a_cache_that_cannot_hold_a_tree_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(decoders, "ancestry", lambda row, _: torch.eye(len(row.tokens), dtype=torch.bool))
    assert chosen_batching(load(tmp_path, "llama")) == InStacks(1000)
