"""An application's own system prompt, and the one that a version was trained with."""

import json

import mlflow
import pandas as pd
import pytest
import tiny
from endpoints import FRUIT, endpoint
from projects import NAME, wait_for
from transformers import AutoTokenizer
from versions import add_version

import tunegate
from tunegate.answers import resolve_answers
from tunegate.data.profile import Profile
from tunegate.registry.connection import connect
from tunegate.registry.version import REPORT, VersionFolder
from tunegate.store.traffic import Traffic

OF_THE_APP = "You are Acme's assistant. Today is 2027-01-01. horse sheep tiger mouse"
ASKED = [{"role": "system", "content": OF_THE_APP}, {"role": "user", "content": FRUIT}]


def records(rows, *system_prompts):
    def record(number, row):
        own = system_prompts[number % len(system_prompts)]
        turns = [("system", own), ("user", row["prompt"]), ("assistant", row["completion"])]
        return {"messages": [{"role": role, "content": text} for role, text in turns if text]}

    return [record(*each) for each in enumerate(rows)]


LABELS = tiny.pairs(40)
JSON = [row | {"completion": json.dumps({"said": row["prompt"]})} for row in LABELS]
PROSE = [row | {"completion": row["prompt"]} for row in LABELS]


@pytest.mark.parametrize(
    ("rows", "default", "is_fixed", "supplied"),
    [
        (records(LABELS, None), None, True, None),
        (records(LABELS, None), "A", True, "A"),
        (records(LABELS, "B"), "A", True, "B"),
        (records(LABELS, "A", None), "A", True, "A"),
        (records(JSON, "B"), None, True, "B"),
        (records(LABELS, "B", None), "A", False, "A"),
        (records(LABELS, "B", "C"), None, False, None),
        (records(PROSE, "B"), None, False, "B"),
    ],
)
def test_the_prompt_is_fixed_for_labels_and_json_that_all_had_the_same(rows, default, is_fixed, supplied):
    profile = Profile.of(rows, resolve_answers("auto", rows), default)
    assert [profile.sets_aside(each) for each in ("auto", "trained", "request")] == [is_fixed, True, False]
    assert profile.system_prompt == supplied
    assert (profile.has_seen(rows[0]), profile.has_seen({"messages": ASKED})) == (True, False)


def as_release_0_2_stored_it(folder):
    VersionFolder(folder).report().model_copy(update={"profile": None}).write(folder / REPORT)


def test_the_applications_prompt_is_set_aside_counted_and_not_trained_on(promoted):
    promoted.set(endpoint="{log: true}")
    add_version(promoted, "rejected", change=as_release_0_2_stored_it)
    with endpoint(promoted) as served:
        plain = served.ask()
        for model in (NAME, f"{NAME}@2"):
            reply = served.ask(ASKED, model=model)
            assert (reply.usage, reply.confidence) == (plain.usage, pytest.approx(plain.confidence))
        served.ask([{"role": "system", "content": "Name the topic."}, ASKED[1]])
        assert served.metric("unseen_system_prompts_total") == 2
        wait_for(lambda: promoted.json("status")["endpoint"]["unseen_system_prompts"] == 2, 60)
        assert "2 requests had a system prompt that the version was not" in promoted.invoke("status").stdout
        served.feedback(reply, answer="colour")
    [logged] = Traffic.of(promoted.pipeline()).corrected()
    assert logged.chat == {"messages": ASKED[1:], "set_aside": OF_THE_APP}
    assert promoted.records()[-1] == {"messages": [ASKED[1], {"role": "assistant", "content": "colour"}]}


def test_under_request_it_is_used_and_counted(promoted):
    promoted.set(endpoint="{system_prompt: request}")
    with endpoint(promoted) as served:
        assert served.ask(ASKED).usage.prompt_tokens > served.ask().usage.prompt_tokens
        wait_for(lambda: "the gate has not judged such answers" in promoted.invoke("status").stdout, 60)


def test_a_stray_system_column_changes_no_prediction(promoted, caplog):
    frame = pd.DataFrame(tiny.pairs(8))[["prompt"]]
    plain, stray = (tunegate.predict(NAME, each, promoted.config) for each in (frame, frame.assign(system=OF_THE_APP)))
    pd.testing.assert_frame_equal(stray.drop(columns="system"), plain)
    assert "8 rows had a system prompt that the version was not trained on. It was set aside" in caplog.text


def test_mlflow_an_exported_adapter_and_load_give_the_prompt_of_training(promoted):
    stored = AutoTokenizer.from_pretrained(tunegate.resolve(NAME, promoted.config))
    trained = [{"role": "system", "content": "Name the topic."}, ASKED[1]]
    expected = stored.apply_chat_template(trained, add_generation_prompt=True, return_dict=False)
    promoted.json("export", "--format", "adapter", "--out", str(out := promoted.root / "out"))
    served = mlflow.pyfunc.load_model(connect(promoted.home).get_model_version(NAME, "1").source)
    for messages in (ASKED, ASKED[1:]):
        for tokenizer in (AutoTokenizer.from_pretrained(out), tunegate.load(NAME, promoted.config)[1]):
            assert tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False) == expected
        assert served.predict({"messages": messages, "max_tokens": 1})["usage"]["prompt_tokens"] == len(expected)


def with_the_prompt_in_its_rows(folder):
    VersionFolder(folder).report().model_copy(update={"system_prompt": None}).write(folder / REPORT)


def test_a_correction_keeps_the_system_prompt_of_the_rows_and_replaces_its_row(promoted):
    rows = records([*tiny.pairs(30), {"prompt": FRUIT, "completion": "fruit"}], "Name the topic.")
    promoted.set(endpoint="{log: true}", data=f"{{source: {promoted.write('chats.jsonl', rows)}}}")
    add_version(promoted, "promoted", change=with_the_prompt_in_its_rows)
    with endpoint(promoted) as served:
        served.feedback(served.ask(ASKED), answer="colour")
    corrected = records([{"prompt": FRUIT, "completion": "colour"}], "Name the topic.")
    assert promoted.records("chats.jsonl") == rows[:-1] + corrected
