"""`method: classify`, from a file to the endpoint and back."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import pandas as pd
import pytest
import tiny
from endpoints import FRUIT, endpoint
from projects import NAME, wait_for

import tunegate
from tunegate import InputError
from tunegate.answers.calibration import MOST_FALSE_ALARMS
from tunegate.serving.scope_watch import ScopeWatch
from tunegate.store.endpoint import RecentScope

OFF_TOPIC = "Ich möchte für Samstag einen Tisch buchen"
WITHOUT_TUNEGATE = """
import json, sys
sys.modules["tunegate"] = None
import mlflow
print(json.dumps(mlflow.pyfunc.load_model(sys.argv[1]).predict(sys.argv[2:])))
"""


@pytest.mark.usefixtures("on_shared_prefect", "quick_workers")
def test_a_classifier_is_trained_served_shipped_and_watched(classifying, inbox):
    project = classifying
    project.set(endpoint="{log: true}", notify="{events: out_of_scope}")
    outcome = project.run()
    assert outcome.sentence().startswith("Promoted version 1: accuracy is 100% (")
    assert "No off-topic message was tried" in project.home.report.read_text()
    assert project.run(train__epochs=3).outcome == "skipped"

    [model] = project.root.glob(".tunegate/mlflow/artifacts/*/*/artifacts/model")
    stored = [path for path in model.iterdir() if path.suffix in (".json", ".safetensors")]
    assert [path.name for path in stored if b"sheep" in path.read_bytes()] == []
    command = [sys.executable, "-P", "-c", WITHOUT_TUNEGATE, model, FRUIT, OFF_TOPIC]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as alone, endpoint(project) as served:
        replies = [served.ask(text, logprobs=True, top_logprobs=5) for text in (FRUIT, OFF_TOPIC)]
        wanted = [
            {"answer": each.choices[0].message.content, "confidence": pytest.approx(each.confidence, abs=1e-4)}
            | {"out_of_scope": each.out_of_scope}
            for each in replies
        ]
        assert [(each.out_of_scope, each.confidence > 0.5) for each in replies] == [(False, True), (True, False)]
        assert [each.token for each in replies[0].choices[0].logprobs.content[0].top_logprobs][::3] == ["fruit"]
        chunks = list(
            served.ask([{"role": "system", "content": "Of sheep."}, {"role": "user", "content": FRUIT}], stream=True)
        )
        assert (chunks[0].choices[0].delta.content, chunks[-1].confidence) == ("fruit", wanted[0]["confidence"])
        assert "is how topics@1 spells" in served.feedback(replies[1], answer="Fruit").json()["warning"]
        with pytest.raises(openai.BadRequestError, match="a classifier reads 100,000"):
            served.ask("pear " * 20_001)

        rows = tiny.pairs(40, seed=1)
        with ThreadPoolExecutor(16) as clients:
            assert list(clients.map(served.say, [row["prompt"] for row in rows])) == [row["completion"] for row in rows]
            assert not inbox
            list(clients.map(served.say, [f"{OFF_TOPIC}, bitte"] * 30))
        wait_for(lambda: inbox and RecentScope.of(project.home).has_risen, 30)
        assert served.metric("out_of_scope_requests_total") >= 31
        assert json.loads(alone.communicate()[0]) == wanted
    project.invoke("overview", "--out", str(project.root / "overview.html"))
    told = [inbox[0]["message"], project.invoke("status", NAME).stdout, (project.root / "overview.html").read_text()]
    assert (["out of scope has risen" in each for each in told], len(inbox)) == ([True] * 3, 1)

    found = tunegate.predict(NAME, pd.DataFrame({"prompt": [FRUIT, OFF_TOPIC]}), project.config)
    assert found.drop(columns="prompt").to_dict("records") == wanted
    assert "no merged or GGUF form" in project.invoke("export", NAME, "--format", "gguf", "--out", "no").output
    project.json("export", "--out", str(project.root / "shipped"))
    assert {"head.safetensors", "labels.json", "tunegate_classifier.py"} <= {
        path.name for path in (project.root / "shipped").iterdir()
    }


def test_the_usual_share_out_of_scope_raises_no_alarm_and_a_rise_is_told_once(project, inbox):
    project.set(notify="{events: out_of_scope}")

    def serve(version, share, requests):
        watch = ScopeWatch(project.pipeline())  # as after a restart
        for n in range(requests):
            watch.count(version, n * share % 1 + share > 0.999)
            if n % 100 == 99:
                watch.post()
        return RecentScope.of(project.home).has_risen, len(inbox)

    assert serve(1, MOST_FALSE_ALARMS, 1000) == (False, 0)
    assert serve(1, 0.25, 200) == serve(1, 0.1, 400) == (True, 1)
    assert serve(2, 0, 100) == (False, 1)


def test_check_says_what_does_not_fit_the_encoder(classifying):
    assert classifying.json("check")["notes"] == []
    rows = [row | {"prompt": f"wohin ist meine Bestellung {row['prompt']}"} for row in tiny.pairs(160)]
    tiny.write_csv(classifying.root / "data/rows.csv", rows)
    language, length, unused = classifying.json("check", "--set", "train.epochs=3")["notes"]
    assert ("multilingual" in language, "windows" in length, "train.epochs" in unused) == (True, True, True)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data__answers": "json"}, "gives labels or label_sets"),
        ({"publish__merged": True}, "shipped as it is"),
        ({"start_from": "champion"}, "fitted to all rows"),
        ({"train__early_stopping": True}, "need lora: true"),
    ],
)
def test_settings_that_a_classifier_cannot_follow_are_refused(classifying, overrides, message):
    with pytest.raises(InputError, match=message):
        classifying.pipeline(**overrides)


def test_a_language_model_and_free_text_are_refused(classifying, tiny_model):
    with pytest.raises(InputError, match="takes an encoder"):
        classifying.prepare(model=str(tiny_model))
    rows = [
        row | {"completion": f"Dear customer {n}, that is on its way to you."} for n, row in enumerate(tiny.pairs(60))
    ]
    with pytest.raises(InputError, match="For free text, set method: sft"):
        classifying.ingest(classifying.write("text.jsonl", rows))


def test_a_language_model_of_labels_knows_its_scope_and_the_simple_baseline(promoted):
    assert "A classifier of n-grams gets 100% on 32 held-out rows" in promoted.home.report.read_text()
    found = tunegate.predict(NAME, pd.DataFrame({"prompt": [FRUIT, OFF_TOPIC]}), promoted.config)
    assert (found.out_of_scope.tolist(), (found.confidence > 0.5).tolist()) == ([False, True], [True, False])
