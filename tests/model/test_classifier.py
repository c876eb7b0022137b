"""The encoder, its cache, the head and the scope of `method: classify`."""

import json
import random
from unittest.mock import patch

import numpy as np
import pytest
import tiny
from projects import support_rows
from transformers import AutoTokenizer, ModernBertConfig, ModernBertModel

from tunegate.answers.calibration import Calibration, ScopeLimit
from tunegate.answers.label_sets import LabelSets
from tunegate.answers.labels import Labels
from tunegate.answers.leave_one_out import label_probabilities, membership_probabilities
from tunegate.methods.classify.embeddings import CachedEncoder
from tunegate.methods.classify.fitting import TrainingSet, fit_classifier, without_encoder
from tunegate.methods.classify.lexical_scopes import Vocabulary
from tunegate.methods.classify.tunegate_classifier import Encoder, count_ngrams
from tunegate.models.base import Base
from tunegate.records import key, serialize

TEXTS = [row["prompt"] for row in tiny.pairs(40)]


def encoder_in(folder, prefix=""):
    return Encoder({"id": str(folder), "revision": "", "trust_remote_code": False, "prefix": prefix})


def fitted(pairs, answers=None, embed=without_encoder):
    def row(prompt, completion):
        chat = {"messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}]}
        return {"id": key(prompt), "group": key(prompt), "record": serialize(chat)}

    answers = answers or Labels(answers=sorted({pair["completion"] for pair in pairs}))
    return fit_classifier(TrainingSet.of([row(**pair) for pair in pairs], answers, embed))


@pytest.mark.parametrize("prefix", ["", "tell me "])
def test_embeddings_are_those_of_sentence_transformers(tiny_encoder, prefix):
    encoder = encoder_in(tiny_encoder, prefix)
    theirs = encoder.model.encode([*TEXTS, "", "a"], prompt=prefix, normalize_embeddings=True)
    np.testing.assert_allclose(encoder.embed([*TEXTS, "", "a"]), theirs, atol=1e-5)


def test_modernbert_is_pooled_by_its_mean(tiny_encoder, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(tiny_encoder)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = ModernBertModel(ModernBertConfig(**shape, vocab_size=len(tokenizer), pad_token_id=0)).eval()
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path)
    mean = model(tokenizer(TEXTS[0], return_tensors="pt")["input_ids"])[0][0].mean(dim=0).detach()
    np.testing.assert_allclose(
        encoder_in(tmp_path).embed([TEXTS[0], TEXTS[1] + " a b"])[0], mean / mean.norm(), atol=1e-5
    )


def test_every_word_of_a_long_text_counts(tiny_encoder):
    words = " ".join(TEXTS[:10]).split()
    changed = [" ".join([*words[:at], "z", *words[at + 1 :]]) for at in range(len(words))]
    whole, *others = encoder_in(tiny_encoder).embed([" ".join(words), *changed])
    assert np.linalg.norm(others - whole, axis=1).min() > 1e-3


def test_a_text_is_embedded_once(tiny_encoder, tmp_path):
    def cached(prefix=""):
        base = Base(id=str(tiny_encoder), revision="1", quantization="none", trust_remote_code=False)
        return CachedEncoder(base, prefix, tmp_path, "cpu")

    first = cached()(TEXTS[:30])
    with patch.object(Encoder, "embed", autospec=True, side_effect=Encoder.embed) as embed:
        np.testing.assert_array_equal(cached()(TEXTS[::-1] * 2)[-30:], first[::-1])
        assert [sorted(call.args[1]) for call in embed.call_args_list] == [sorted(TEXTS[30:])]
    assert not np.allclose(cached("tell me ")(TEXTS[:30]), first)


def test_the_order_of_the_rows_changes_no_weight(tiny_encoder):
    one, other = (fitted(rows, embed=encoder_in(tiny_encoder).embed) for rows in (tiny.pairs(80), tiny.pairs(80)[::-1]))
    np.testing.assert_equal((vars(one.head), vars(one.scope)), (vars(other.head), vars(other.scope)))


def test_an_encoder_that_knows_nothing_does_not_spoil_the_ngrams():
    def noise(texts):
        return np.stack([np.random.default_rng(key(text)).normal(size=32) for text in texts]).astype(np.float32) / 6

    rows = support_rows()
    texts, right = [row["prompt"] for row in rows[240:]], np.array([row["completion"] for row in rows[240:]])
    alone, blended = (
        ([each.answer for each in fitted(rows[:240], embed=embed).classify(texts, embed(texts))] == right).mean()
        for embed in (without_encoder, noise)
    )
    assert blended >= alone - 0.04 > 0.65


def test_a_word_of_one_row_leaves_no_trace_in_the_ngrams():
    name = "zbigniak"
    classifier = fitted([*tiny.pairs(60), {"prompt": f"{name} has a pear", "completion": "fruit"}])
    assert not np.isin(count_ngrams([name]).indices, classifier.scope.buckets).any()


def with_sets(count, seed):
    draw = random.Random(seed)
    sets = [sorted(draw.sample(list(tiny.TOPICS), draw.randint(0, 2))) for _ in range(count)]
    words = ([draw.choice(tiny.TOPICS[topic].split()) for topic in own] for own in sets)
    return [f"number {n} is about {' and '.join(own) or 'nothing'}" for n, own in enumerate(words)], sets


def test_sets_are_answered_as_sorted_lists_and_may_be_empty():
    rows = [{"prompt": text, "completion": json.dumps(own)} for text, own in zip(*with_sets(150, 0), strict=True)]
    texts, sets = with_sets(30, 1)
    found = fitted(rows, LabelSets(answers=sorted(tiny.TOPICS))).classify(texts, without_encoder(texts))
    assert ([json.loads(each.answer) for each in found], [] in sets) == (sets, True)


def test_a_missing_label_of_a_set_is_the_most_doubtful():
    texts, sets = with_sets(150, 0)
    given = np.array([[topic in own for topic in tiny.TOPICS] for own in sets])
    given[row := given[:, 0].argmax(), 0] = False
    present = membership_probabilities([*texts, *tiny.TOPICS], given, None)
    assert np.abs(present - given).argmax() == 3 * row


def test_embeddings_find_a_wrong_label_that_the_words_cannot():
    draw = np.random.default_rng(0)
    classes = np.arange(93) % 3
    embeddings = (np.eye(3, 16)[classes] + draw.normal(0, 0.1, (93, 16))).astype(np.float32)
    texts, given = [str(each) for each in draw.integers(10**8, size=93)], np.append(1, classes[1:90])
    assert label_probabilities(texts, given, embeddings)[np.arange(90), given].argmin() == 0


@pytest.mark.parametrize("held_out", [30, 1000])
def test_about_three_percent_of_like_messages_are_out_of_scope(held_out):
    draw = np.random.default_rng(0)
    limits = [ScopeLimit.fit(draw.random(held_out), draw.random(300)) for _ in range(200)]
    assert np.mean([limit.threshold for limit in limits]) == pytest.approx(0.03, abs=0.005)


def test_confidence_falls_with_familiarity_even_if_every_held_out_row_is_right():
    familiarities = np.linspace(0.3, 0.9, 200)
    limit = ScopeLimit.fit(familiarities, np.array([]))
    calibration = Calibration.fit(np.full(200, -0.001), np.ones(200, bool), limit, familiarities)
    assert min(each.threshold for each in calibration.coverage) >= 0.5
    near, far, off = (calibration.confidence(-0.001, each) for each in (0.8, 0.35, 0.2))
    assert (near > far > 0.5 > off, calibration.is_out_of_scope(0.35), calibration.is_out_of_scope(0.2)) == (
        True,
        False,
        True,
    )


def test_json_prompts_are_out_of_scope_by_their_unknown_words_but_a_bare_name_is_not():
    prompts = [row["prompt"] for row in tiny.pairs(400)]
    vocabulary = Vocabulary.fit([*prompts[:300], *map(str, range(60)), "Ann Onym"])
    limit = ScopeLimit.fit(vocabulary.lexical_familiarity(prompts[300:]), vocabulary.usual)
    found = vocabulary.lexical_familiarity(["Zed", "What rate do you charge when I pay abroad with my new card?"])
    assert (found < limit.threshold).tolist() == [False, True]
    assert vocabulary.lexical_familiarity(["Ann Onym"]) == vocabulary.lexical_familiarity(["Any Body"])
