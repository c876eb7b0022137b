import random

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

from tunegate.fastpath import generation
from tunegate.fastpath.choice import choose_generation, choose_losses
from tunegate.fastpath.generation import Batched, Prompt, Tree

STOPS = list(range(5, 25))


def load(folder, architecture):
    return AutoModelForCausalLM.from_pretrained(tiny.save_model(folder, architecture, initializer_range=0.15)).eval()


def prompts():
    draw = random.Random(0)
    shared = [draw.randrange(250) for _ in range(12)]
    own = [Prompt(shared + [draw.randrange(250) for _ in range(n % 5)], 1 + n) for n in range(14)]
    return [*own, Prompt([7], 9), own[3]]


@torch.no_grad()
def one_by_one(model, prompt):
    """Greedy decoding with no cache, no batch and no mask."""
    answer = []
    while len(answer) < prompt.limit and not set(answer) & set(STOPS):
        answer.append(model(torch.tensor([prompt.tokens + answer])).logits[0, -1].argmax().item())
    return answer


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_the_chosen_way_gives_the_answers_of_plain_greedy_decoding(tmp_path, architecture):
    model = load(tmp_path, architecture)
    model.generation_config.update(do_sample=True, repetition_penalty=5.0)  # as some models ship
    chosen = choose_generation(model, choose_losses(model, longest=32, row_tokens=40), cached_tokens=1000)
    assert type(chosen) is (Batched if architecture in ("lfm2", "qwen3_5_text", "gpt_neo", "bloom") else Tree)
    expected = [one_by_one(model, prompt) for prompt in prompts()]
    assert chosen(model, prompts(), STOPS) == expected
    assert len({len(answer) for answer in expected}) > 4


def test_a_shared_prompt_is_read_once_and_little_memory_changes_no_answer(tmp_path):
    model, read = load(tmp_path, "llama"), []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: read.append(inputs[0].numel()))
    answers = Tree(1000, 1000)(model, prompts(), STOPS)
    prefixes = {tuple(prompt.tokens[: n + 1]) for prompt in prompts() for n in range(len(prompt.tokens))}
    assert sum(read) == len(prefixes) + sum(len(answer) - 1 for answer in answers)
    assert Tree(1, 0)(model, prompts(), STOPS) == answers


def test_a_cache_that_cannot_hold_a_tree_is_noticed(tmp_path, monkeypatch):
    model = load(tmp_path, "llama")
    monkeypatch.setattr(generation, "ancestry", lambda row, _: torch.eye(len(row.tokens), dtype=torch.bool))
    assert type(choose_generation(model, choose_losses(model, longest=32, row_tokens=40), cached_tokens=9)) is Batched
