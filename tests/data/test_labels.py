"""Which answers are labels."""

import json
import shutil

import pytest
from projects import support_rows

from tunegate.data.answers import closed_labels
from tunegate.registry.version import HELD_OUT, LABELS, VersionFolder

INTENTS = sorted({row["completion"] for row in support_rows()})


def personal(count):
    reply = "Dear Person{0}, we refunded 80 EUR to account DE{0}"
    return [{"prompt": f"Where is refund {n * 7919}?", "completion": reply.format(n)} for n in range(count)]


def labels_of(project, rows):
    return closed_labels(project.records(project.write("rows.jsonl", rows)))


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


def test_with_many_one_off_replies_the_answers_are_free_text_and_check_says_so(project):
    assert labels_of(project, support_rows() + personal(40)) == []
    found = project.json("check", "--set", "data.source=rows.jsonl")
    assert sorted(each["label"] for each in found["labels"]) == INTENTS
    [note] = (each for each in found["notes"] if "are no labels" in each)
    assert ("40 rows" in note, "rows.jsonl:321" in note, "in free text" in note) == (True, True, True)


def test_the_one_off_replies_that_release_0_2_listed_as_labels_are_not_served(project):
    canned = "Please call our help line."
    rows = [*support_rows(), {"prompt": "Help", "completion": canned}]
    shutil.copy(project.ingest(project.write("rows.jsonl", rows)).table, project.root / HELD_OUT)
    listed = [*INTENTS, "legal", canned, *(row["completion"] for row in personal(40))]
    (project.root / LABELS).write_text(json.dumps({"format": 1, "answers": listed, "calibration": {}}))
    assert VersionFolder(project.root).labels().answers == [*INTENTS, "legal", canned]
