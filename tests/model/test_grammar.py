"""Answers under a JSON schema, from models with random weights, which follow no form of their own accord."""

import json
import math
from dataclasses import replace

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

from tunegate.answers.json_objects import JsonObjects
from tunegate.answers.schemas import COPIED, JsonForm, fault_finder
from tunegate.data.examples import Rendering
from tunegate.engine.batching import Batcher
from tunegate.engine.completion import Completion, Request, Token, log_probability
from tunegate.engine.decoders import InTrees
from tunegate.engine.decoding import Job, complete
from tunegate.engine.ragged import Ragged
from tunegate.methods.chat.constraints import Constraints
from tunegate.methods.chat.examples import AnswerRenderer

SPAN, NULL = {"type": "string", COPIED: "words"}, {"type": "null"}
SCHEMA = {
    "type": "object",
    "properties": {
        "note": SPAN,
        "word": {"anyOf": [SPAN, NULL]},
        "name": SPAN,
        "people": {"anyOf": [{"type": "integer", COPIED: "numbers"}, NULL]},
        "items": {"type": "array", "items": {"type": "string", COPIED: "characters"}, "maxItems": 2},
        "topic": {"type": "string", "enum": ["fruit", "année"]},
        "last": {"anyOf": [SPAN, NULL]},
    },
    "required": ["word", "name", "people", "items", "last"],
    "additionalProperties": False,
}
PROMPTS = ["a pear for 12", 'say "hi" \\ \n\tthen', "", "  ", "订位 4 位 🙂", "</think> {} 007 -3", "apple plum grape"]


def renderer_of(folder):
    return AnswerRenderer(Rendering(tokenizer=str(folder), max_length=256))


@pytest.fixture(scope="module")
def asking(tiny_model):
    renderer = renderer_of(tiny_model)
    constraints = Constraints(renderer, JsonObjects(json_schema=SCHEMA, is_constrained=True, null_share=0.9))

    def request(text, **options):
        messages = [{"role": "user", "content": text}]
        [prompt] = renderer.chat.template.encode([renderer.chat.prompt({"messages": messages})])
        return Request(prompt, 200, renderer.stops, constraint=constraints.own(messages), **options)

    return AutoModelForCausalLM.from_pretrained(tiny_model).eval(), request, renderer


def served(model, requests):
    """The answers, and the number of passes."""
    batcher, passes = Batcher(model, Ragged(), 10_000), 0
    jobs = [Job(Completion(each)) for each in requests]
    batcher.jobs += jobs
    while batcher.jobs:
        batcher.run(batcher.next_pass())
        passes += 1
    return [job.completion for job in jobs], passes


def test_every_answer_fits_and_no_copied_value_is_invented(asking):
    model, request, _ = asking
    requests = [request(text, temperature=2, seed=seed) for text in PROMPTS for seed in range(6)]
    copies = 0
    for done in complete(model, InTrees(512, 10_000), requests):
        grammar = done.request.constraint
        answer = json.loads(grammar.text(done.tokens))
        assert not fault_finder(SCHEMA)(answer)
        texts = [each for each in (*map(answer.get, ("note", "word", "name", "last")), *answer["items"]) if each]
        assert all(each in grammar.source and each == each.strip() for each in texts)
        assert answer["people"] is None or str(answer["people"]) in grammar.source
        assert answer["name"] or not grammar.source.strip()
        evidence = grammar.field_evidence(done.tokens)
        assert list(evidence) == list(answer)
        assert sum(each.log_probability for each in evidence.values()) == pytest.approx(log_probability(done.tokens))
        copies += len(texts)
    assert copies > 50


@torch.no_grad()
def plainly(model, request):
    """One pass over the whole sequence for each token."""
    done = Completion(replace(request, alternatives=0))
    while not done.is_done:
        logits = model(input_ids=torch.tensor([request.prompt + done.ids])).logits[0, -1]
        for token, bias in request.logit_bias.items():
            logits[token] += bias
        done.add(Token(int(done.allowed[int(logits[done.allowed].argmax())])))
    return done.ids


@pytest.mark.parametrize("for_null", [-5, 0, 5])
def test_forced_tokens_and_drafts_give_the_plain_answer_in_fewer_passes(asking, for_null, monkeypatch):
    model, request, renderer = asking
    biases = dict.fromkeys(renderer.chat.template.encode(["n"])[0], for_null)
    requests = [request(text, logit_bias=biases) for text in PROMPTS]
    expected = [plainly(model, each) for each in requests]
    assert [each.ids for each in served(model, requests)[0]] == expected
    alone = [served(model, [each]) for each in requests]
    assert [done.ids for [done], _ in alone] == expected

    sampled = [replace(each, temperature=1, seed=1) for each in requests]
    drafted = [served(model, [each])[0][0].ids for each in sampled]
    monkeypatch.setattr(Completion, "draft", lambda self, pass_tokens: [])
    assert [served(model, [each])[0][0].ids for each in sampled] == drafted
    without_drafts = sum(served(model, [each])[1] for each in requests)
    assert without_drafts < sum(map(len, expected)) / 2
    assert sum(passes for _, passes in alone) <= without_drafts - (5 if for_null > 0 else 0)


def answering(asking, text, schema):
    _, request, _ = asking
    shape = {"type": "object", "properties": {"a": schema}, "required": ["a"], "additionalProperties": False}
    asked = request(text)
    return replace(asked, constraint=replace(asked.constraint, form=JsonForm(shape)))


@pytest.mark.parametrize(
    ("written", "is_allowed"), [("1200.5", True), ("1200.50", True), ("20.00", True), ("21", False)]
)
def test_a_copied_number_may_be_written_as_the_rows_write_it(asking, written, is_allowed):
    grammar = answering(asking, "$1,200.50 and $20", {"type": "number", COPIED: "numbers"}).constraint
    assert (
        grammar.matcher.deep_copy().consume_tokens(grammar.vocabulary.tokenize_str(f'{{"a": {written}}}')) == is_allowed
    )


def test_the_only_number_in_a_prompt_is_not_taken_as_certain(asking):
    asked = answering(asking, "for a couple at 7", {"type": "integer", COPIED: "numbers"})
    for [done] in (served(asking[0], [asked])[0], complete(asking[0], InTrees(512, 10_000), [asked])):
        assert asked.constraint.text(done.tokens) == '{"a": 7}'
        assert log_probability(done.tokens) < -1


def test_a_long_prompt_has_a_grammar(asking):
    _, request, _ = asking
    text = " ".join(f"{word}{n * 7919 % 1000}." for n, word in enumerate(tiny.TOPICS["fruit"].split() * 3000))
    grammar = request("a").constraint
    guide = replace(grammar, source=text).start()
    for token in grammar.vocabulary.tokenize_str('{"note": "' + text[50_005:50_300].split(" ", 1)[1]):
        assert token in guide.allowed
        guide.add(token)


def test_penalties_count_the_answers_own_tokens():
    done = Completion(Request([5, 5], 9, logit_bias={7: 1}, frequency_penalty=0.5, presence_penalty=2))
    for token in (7, 7, 8):
        done.add(Token(token))
    assert done.biases() == {7: 1 - 2 - 1, 8: -2.5}
    assert math.isclose(log_probability([Token(1, -1.0), Token(2, -5.0, is_forced=True)]), -1)
