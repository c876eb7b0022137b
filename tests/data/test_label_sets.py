"""Sets of labels, in the layouts that people keep them in."""

import json

import pytest
import tiny

from tunegate import InputError
from tunegate.answers.label_sets import LabelSets
from tunegate.answers.renaming import Renaming

SETS = [["billing"], ["billing", "late"], [], ["broken", "late"], ["late"], ["broken"]]
TEXTS = [f"Message {n} says {row['prompt']}" for n, row in enumerate(tiny.pairs(60))]
WANTED = {text: SETS[n % 6] for n, text in enumerate(TEXTS)}
LABELS = ("billing", "broken", "late")


def read(project, cells, name="rows.csv", **overrides):
    rows = [{"text": text} | cells(labels) for text, labels in WANTED.items()]
    tiny.write_csv(project.root / name, rows) if name.endswith(".csv") else project.write(name, rows)
    records = project.records(name, **overrides)
    return {each["messages"][0]["content"]: each["messages"][-1]["content"] for each in records}


@pytest.mark.parametrize(
    "cells",
    [
        *(lambda labels, by=by: {"tags": by.join(reversed(labels))} for by in (", ", ";", " | ", "\n")),
        lambda labels: {"tags": json.dumps(labels * 2)},
        lambda labels: {"tags": str(labels)},
        lambda labels: {"tags": "{" + ",".join(labels) + "}"},
        lambda labels: {label: int(label in labels) for label in LABELS},
        lambda labels: {label: label in labels for label in LABELS},
        lambda labels: {label: "x" if label in labels else "" for label in LABELS},
    ],
)
def test_each_layout_gives_the_same_sorted_lists(classifying, cells):
    assert read(classifying, cells, data__answers="label_sets") == {
        text: json.dumps(own) for text, own in WANTED.items()
    }


def test_a_classifier_takes_lists_for_sets_and_asks_about_delimited_cells(classifying):
    found = read(classifying, lambda labels: {"intents": labels[::-1]}, "rows.jsonl")
    assert found == {text: json.dumps(own) for text, own in WANTED.items()}
    with pytest.raises(InputError, match=r"(?s)may be one label or several.*label_sets"):
        read(classifying, lambda labels: {"label": ", ".join(labels) or "other"})


def test_spellings_are_merged_and_labels_renamed_inside_a_set(classifying):
    def cells(labels):
        return {"tags": "; ".join(label.upper() if labels == ["late"] else label for label in labels)}

    found = read(classifying, cells, data__answers="label_sets", data__rename={"broken": "billing"})
    assert set(found.values()) == {"[]", '["billing"]', '["billing", "late"]', '["late"]'}


def test_a_vector_of_flags_is_refused(classifying):
    with pytest.raises(InputError, match="vector of flags"):
        read(classifying, lambda labels: {"labels": [int(each in labels) for each in LABELS]}, "rows.jsonl")


def test_a_correction_is_a_list_in_the_known_spelling():
    answers = LabelSets(answers=list(LABELS))
    assert answers.correction(["Late", "billing"])[:3] == ('["billing", "late"]', True, False)
    assert answers.correction("late, lost")[:3] == ('["late", "lost"]', False, True)
    assert answers.correction([]).text == "[]"
    assert answers.as_judged('["broken"]', '["Damaged"]', Renaming({"broken": "damaged"})) == '["Damaged"]'
    with pytest.raises(InputError, match="Give a list"):
        answers.correction({"late": True})
