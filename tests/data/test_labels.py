"""What kind of answers a data set has, and which of them are labels."""

import shutil
from typing import get_args

import pytest
from projects import support_rows

from tunegate.answers import KINDS
from tunegate.answers.labels import Labels
from tunegate.config.data import Data
from tunegate.errors import InputError
from tunegate.pipeline.fingerprint import RunPlan
from tunegate.records import records_of
from tunegate.registry import migration
from tunegate.registry.version import HELD_OUT
from tunegate.store import tables

INTENTS = sorted({row["completion"] for row in support_rows()})


def personal(count):
    reply = "Dear Person{0}, we refunded 80 EUR to account DE{0}"
    return [{"prompt": f"Where is refund {n * 7919}?", "completion": reply.format(n)} for n in range(count)]


def labels_of(project, rows, **settings):
    records = project.ingest(project.write("rows.jsonl", rows), **settings)
    kept = list(records_of(tables.read(records.table)))
    return records.answers.learnt(kept, kept).choices


@pytest.mark.parametrize(
    "more",
    [
        personal(4),
        [{"prompt": "Hi", "completion": "Bob"}],
        [{"prompt": prompt, "completion": "Bob"} for prompt in ("Hi there", "hi, there!")],
        [row | {"prompt": prompt} for row in personal(1) for prompt in ("Where is it?", "I asked you yesterday")],
        [{"prompt": "Who am I?", "completion": '{"name": "Bob"}'}],
    ],
)
def test_a_reply_to_one_person_is_never_a_label(project, more):
    assert labels_of(project, support_rows() + more) == INTENTS


def test_a_rare_label_and_a_canned_sentence_are_labels(project):
    more = [{"prompt": f"Lawyer {n}", "completion": "legal"} for n in range(2)]
    more += [{"prompt": f"Help {n}", "completion": "Please call our help line."} for n in range(3)]
    assert set(labels_of(project, support_rows() + more)) == {*INTENTS, "legal", "Please call our help line."}


def test_many_one_off_replies_are_never_given_and_check_says_so(project):
    assert labels_of(project, support_rows() + personal(40)) == INTENTS
    found = project.json("check", "--set", "data.source=rows.jsonl")
    assert sorted(each["label"] for each in found["labels"]) == INTENTS
    [note] = (each for each in found["notes"] if "are no labels" in each)
    assert ("40 rows" in note, "rows.jsonl:321" in note, "data.answers is text" in note) == (True, True, True)


def test_the_one_off_replies_that_release_0_2_listed_as_labels_are_not_served(project):
    canned = "Please call our help line."
    rows = [*support_rows(), {"prompt": "Help", "completion": canned}]
    shutil.copy(project.ingest(project.write("rows.jsonl", rows)).table, project.root / HELD_OUT)
    listed = [*INTENTS, "card not working", canned, "Refunded, Jane Roe", *(row["completion"] for row in personal(40))]
    stored = Labels.model_validate({"format": 1, "answers": listed, "calibration": {}})
    assert migration.answers(stored, project.root / HELD_OUT).choices == [*INTENTS, "card not working", canned]


def asked(*answers):
    return [{"prompt": f"Parcel {n * 7919} from Town{n}", "completion": answer} for n, answer in enumerate(answers)]


@pytest.mark.parametrize(
    ("answers", "kind"),
    [
        (["yes", "no"] * 25, "labels"),
        (['{"a": 1}', '{"a": 2}'] * 25, "labels"),
        (['{"a": null}'] * 45 + [f'{{"a": {n}}}' for n in range(5)], "json"),
        (["none"] * 45 + [f"Town{n}" for n in range(45, 50)], "text"),
        (["yes"] * 45 + [f"{n} is long. " * 30 for n in range(5)], "text"),
        ([f"Answer {n}" for n in range(50)], "text"),
    ],
)
def test_answers_are_labels_only_if_nothing_shows_the_set_to_be_open(project, answers, kind):
    assert project.ingest(project.write("rows.jsonl", asked(*answers))).answers.kind == kind


def test_the_setting_overrules_the_guess_and_trains_again(project):
    rows = asked(*["yes", "no"] * 10, *(f"Answer {n}" for n in range(20)))
    assert (labels_of(project, rows), labels_of(project, rows, data__answers="labels")) == ([], ["no", "yes"])
    assert labels_of(project, support_rows(), data__answers="text") == []
    plans = [RunPlan.of(project.pipeline(data__answers=each), project.ingest()) for each in ("auto", "text")]
    assert plans[0].training_fingerprint != plans[1].training_fingerprint


@pytest.mark.parametrize(("kind", "words"), [("labels", "no answer is a label"), ("json", "not valid as one")])
def test_a_setting_that_the_rows_contradict_is_refused(project, kind, words):
    with pytest.raises(InputError, match=words):
        labels_of(project, personal(30), data__answers=kind)


def test_each_kind_is_a_value_of_the_setting():
    assert set(get_args(Data.model_fields["answers"].annotation)) == {"auto", *KINDS}
