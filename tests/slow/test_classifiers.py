"""Classifiers on real encoders, tuned ones, sets of labels, and a change of method."""

import json
import random
from itertools import pairwise
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import tiny
from endpoints import endpoint
from projects import NAME, support_rows

import tunegate
from tunegate import InputError
from tunegate.config.methods import DEFAULT_ENCODER
from tunegate.methods.classify.embeddings import CachedEncoder
from tunegate.methods.classify.encoders import MULTILINGUAL, encoder_of
from tunegate.pipeline.baseline import embeddings_of

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("on_shared_prefect", "quick_workers")]


def answers_to(project, *texts):
    return tunegate.predict(NAME, pd.DataFrame({"prompt": texts}), project.config)


@pytest.mark.parametrize(
    ("model", "prefix"), [(DEFAULT_ENCODER, ""), (MULTILINGUAL, ""), ("intfloat/e5-small-v2", "query: ")]
)
def test_a_real_encoder_keeps_its_pooling_and_prefix(classifying, tmp_path, model, prefix):
    cached = CachedEncoder(*encoder_of(classifying.pipeline(model=model)), tmp_path / "cache", "cpu")
    texts = ["Where is my parcel?", "Wo ist mein Paket? [SEP] 😀", "包裹在哪里"]
    theirs = cached.encoder.model.encode(texts, prompt=prefix, normalize_embeddings=True)
    np.testing.assert_allclose(cached(texts), theirs, atol=1e-5)


def test_the_default_encoder_routes_the_example_and_audits_and_screens_its_rows(classifying):
    rows = support_rows()
    classifying.set(model=None)
    tiny.write_csv(classifying.root / "data/rows.csv", rows[:260])
    assert classifying.run().metrics["candidate"]["accuracy"] > 0.9
    found = answers_to(classifying, "Where is my parcel?", "Who won the football match yesterday?")
    assert (found.answer[0], found.out_of_scope.tolist()) == ("track_order", [False, True])

    wrong = {"prompt": "The vase came shattered into pieces.", "completion": "account_access"}
    classifying.write("data/more.jsonl", [wrong])
    first = classifying.json("audit")["suspects"][0]
    assert (first["prompt"], first["suggested"]) == (wrong["prompt"], "damaged_item")
    shifted = [row | {"completion": rows[n]["completion"]} for n, row in enumerate(rows[260:])]
    classifying.write("data/more.jsonl", shifted)
    with pytest.raises(InputError, match="look broken"):
        classifying.run()


def test_a_tuned_encoder_is_served_as_it_was_judged(classifying):
    classifying.set(train="{lora: true, epochs: 4, learning_rate: 3e-3, early_stopping: true}")
    assert classifying.json("probe", "--steps", "1")["steps"] > 4
    outcome = classifying.run()
    assert (outcome.outcome, (outcome.path / "adapter_model.safetensors").exists()) == ("promoted", True)
    tuned, _ = tunegate.load(NAME, classifying.config)
    frozen = CachedEncoder(*encoder_of(classifying.pipeline()), classifying.root / "cache", "cpu")
    assert not np.allclose(tuned.encoder.embed(["a pear"]), frozen(["a pear"]), atol=1e-3)
    rows = tiny.pairs(20, seed=1)
    assert answers_to(classifying, *(row["prompt"] for row in rows)).answer.tolist() == [
        row["completion"] for row in rows
    ]


def test_sets_of_labels_are_gated_by_f1_corrected_and_erased(classifying):
    draw, rows = random.Random(0), []
    for row in tiny.pairs(200):
        extra = draw.choice(["", " urgent", " angry"])
        rows.append({"text": row["prompt"] + extra, "tags": [] if "mouse" in row["prompt"] else [row["completion"]]})
        rows[-1]["tags"] += extra.split()
    rows += [{"text": f"Ms Kowalczyk wants pear {n}", "tags": ["fruit", "friend of the owner"]} for n in "abcdefgh"]
    classifying.write("sets.jsonl", rows)
    classifying.set(data="{source: sets.jsonl}", endpoint="{log: true}")
    outcome = classifying.run()
    assert ("micro F1 rose" in outcome.reasons[0], outcome.metrics["candidate"]["micro_f1"] > 0.9) == (True, True)
    assert "F1" in classifying.home.report.read_text()
    assert classifying.json("audit")["has_labels"]
    with endpoint(classifying) as served:
        texts = "tell me about this pear urgent", "tell me about this mouse", "Ms Kowalczyk wants pear x"
        assert [json.loads(served.say(text)) for text in texts] == [
            ["fruit", "urgent"],
            [],
            ["friend of the owner", "fruit"],
        ]
        assert served.feedback(served.ask(), answer=["fruit", "angry"]).json()["recorded"]

    classifying.set(data="{source: sets.jsonl, exclude: erased.txt}")
    classifying.write("erased.txt", "Kowalczyk\n")
    classifying.run()
    state = (path for path in (classifying.root / ".tunegate").rglob("*") if path.is_file())
    assert [path for path in state if b"friend of the owner" in path.read_bytes()] == []
    assert answers_to(classifying, texts[2]).answer[0] == '["fruit"]'


def test_a_live_pipeline_changes_between_sft_and_classify(project, tiny_model, tiny_encoder):
    weak = project.run(train__max_steps=12, gate__confidence=None, gate__check_new_rows=False)
    assert "so try method: classify" in weak.reasons[0]
    if weak.outcome != "promoted":
        project.invoke("promote", NAME, "1", "--reason", "A start.")
    with endpoint(project) as served:
        project.set(method="classify", model=tiny_encoder, train=None)
        better = project.run()
        assert (better.outcome, "newly right and 0 newly wrong" in better.reasons[0]) == ("promoted", True)
        assert "loss" not in better.reasons[0]
        served.wait_for_version(2)
        assert served.say() == "fruit"
        assert project.json("diff", "1", "2")["versions"] == [1, 2]
        assert project.json("evaluate", "--version", "1")["metrics"]["champion"]["accuracy"] == 1

        project.set(method="sft", model=tiny_model, train="{max_steps: 13, learning_rate: 2e-3}")
        worse = project.run()
        assert (worse.outcome, worse.champion, "against version 2's 100%" in worse.reasons[0]) == ("rejected", 2, True)
        project.invoke("rollback", NAME, "--reason", "To see.")
        served.wait_for_version(1)


def test_more_labels_are_no_forgetting_and_shuffled_ones_are(classifying):
    rows, path = support_rows(), classifying.root / "data/rows.csv"
    classifying.set(model=None, gate="{check_new_rows: false}")
    tiny.write_csv(path, [row for row in rows if row["completion"] in ("account_access", "track_order")])
    classifying.run()
    tiny.write_csv(path, rows)
    grown = classifying.run()
    assert (grown.outcome, grown.reasons[-1].startswith("accuracy")) == ("promoted", True)
    following = dict(pairwise([*(labels := sorted({row["completion"] for row in rows})), labels[0]]))
    tiny.write_csv(path, [row | {"completion": following[row["completion"]]} for row in rows])
    shuffled = classifying.run()
    assert (shuffled.outcome, "that it was judged on" in shuffled.reasons[0]) == ("rejected", True)


def test_a_language_model_does_without_the_encoder_if_its_weights_cannot_be_had(project, monkeypatch):
    pipeline = project.pipeline(model="HuggingFaceTB/SmolLM2-135M-Instruct")
    assert encoder_of(pipeline)[0].id == DEFAULT_ENCODER
    monkeypatch.setattr("tunegate.methods.classify.encoders.hf_hub_download", Mock(side_effect=OSError("no network")))
    assert embeddings_of(pipeline, ["Where is my order?"]) is None
