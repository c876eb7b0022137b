"""One label under several spellings or names."""

import json
import re

import pytest
import tiny
from projects import exchange, support_rows

from tunegate import InputError
from tunegate.answers.renaming import Renaming
from tunegate.answers.spelling import label_key
from tunegate.data.columns.layouts import Precedent
from tunegate.data.ingest import ingest
from tunegate.records import answer_of, records_of
from tunegate.store import tables

ROWS = tiny.pairs(160)


@pytest.mark.parametrize(
    "spellings",
    [
        ["track order", "TRACK ORDER", " Track  Order ", "track\u00a0order", "track order.", "\ufefftrack\u200b order"],
        ["café", "cafe\u0301", "ＣＡＦÉ"],
        ["退款", "退款。"],
        ["1", "1.0", "1.00", "1."],
        ["Straße", "STRASSE"],
    ],
)
def test_these_are_one_label(spellings):
    assert len(set(map(label_key, spellings))) == 1


def test_these_are_different_labels():
    labels = [
        "1.1",
        "1.10",
        "1",
        "10",
        "1 0",
        "10²",
        "102",
        "1.000",
        "01",
        "-1",
        "C",
        "C++",
        "C#",
        ".NET",
        "NET",
        ".",
        "...",
        "a_b",
        "a-b",
    ]
    assert len(set(map(label_key, labels))) == len(labels)


def in_capitals(rows):
    return [row | {"completion": row["completion"].upper()} for row in rows]


def test_a_week_in_capitals_gives_the_fingerprint_of_a_clean_one_and_its_repeats_are_duplicates(project):
    clean = project.ingest(project.write("clean.jsonl", ROWS))
    mixed = project.ingest(project.write("mixed.jsonl", in_capitals(ROWS[:40]) + ROWS[30:]))
    assert (mixed.fingerprint, mixed.account.rows.dropped) == (clean.fingerprint, {"duplicate": 10})


@pytest.mark.parametrize(
    ("capitals", "served", "is_upper"), [(120, False, True), (120, True, False), (160, True, True)]
)
def test_the_commonest_spelling_wins_unless_the_rows_still_have_the_champions(project, capitals, served, is_upper):
    source = project.write("t.jsonl", in_capitals(ROWS[:capitals]) + ROWS[capitals:])
    records = ingest(project.pipeline(data__source=source), precedent=Precedent(labels=list(tiny.TOPICS) * served))
    answers = set(map(answer_of, records_of(tables.read(records.table))))
    assert answers == {label.upper() if is_upper else label for label in tiny.TOPICS}


def test_free_text_keeps_its_spellings(project):
    source = project.write("t.jsonl", rows := in_capitals(ROWS[:40]) + ROWS[40:])
    assert list(map(exchange, project.records(source, data__answers="text"))) == rows


def test_a_key_is_renamed_at_any_depth_and_nothing_else_changes(project):
    answer = '{{"{key}":{n}.50, "note":"party_size", "more":[{{"{key}" : "\\"party_size\\": é"}}]}}'
    rows = [row | {"completion": answer.format(key="party_size", n=n)} for n, row in enumerate(ROWS)]
    found = project.records(project.write("t.jsonl", rows), data__rename={"party_size": "people"})
    tidy = answer.replace(" : ", ":").replace('":', '": ').replace(":  ", ": ")
    assert list(map(answer_of, found)) == [tidy.format(key="people", n=n) for n in range(160)]
    assert Renaming({"party_size": "people"})(rows[0]["completion"]) == answer.format(key="people", n=0)


@pytest.mark.parametrize("names", [{"fruit": "animal", "animal": "fruit"}, {"fruit": "Animal", "animal": "beast"}])
def test_a_name_that_is_renamed_again_is_refused(project, names):
    with pytest.raises(InputError, match="Give each old name its final one"):
        project.ingest(data__rename=names)


def weeks(project, first, second):
    project.write("weeks/1.jsonl", first)
    project.write("weeks/2.jsonl", second)
    project.set(data="{source: weeks}")
    return project.json("check")


def renamed(rows, names):
    return [row | {"completion": names.get(row["completion"], row["completion"])} for row in rows]


SUPPORT = support_rows()
INTENTS = sorted({row["completion"] for row in SUPPORT})


@pytest.mark.parametrize("old", [INTENTS[:1], INTENTS[3:5], INTENTS], ids=["one", "two", "all"])
def test_a_label_that_is_renamed_in_one_export_is_refused_with_the_setting_that_mends_it(project, old):
    names = {label: f"new {n}" for n, label in enumerate(old)}
    error = weeks(project, SUPPORT[:240], renamed(SUPPORT[240:], names))["error"]
    assert re.match(rf"The label “{old[0]}” \(\d+ rows, first weeks/1.jsonl:\d+\) seems to have been renamed", error)
    advised = re.search(r"data\.rename: (.*)", error)[1]
    assert json.loads(advised) == names
    assert len(project.json("check", "--set", f"data.rename={advised}")["labels"]) == len(INTENTS)
    assert len(project.json("check", "--set", "gate.check_new_rows=false")["labels"]) == len(INTENTS) + len(old)


@pytest.mark.parametrize("new", INTENTS[:3])
def test_a_new_label_and_files_of_other_topics_are_no_rename(project, new):
    old = [row for row in SUPPORT[:240] if row["completion"] != new]
    for second in (SUPPORT[240:], [row for row in SUPPORT if row["completion"] == new]):
        assert len(weeks(project, old, second)["labels"]) == len(INTENTS)


def test_a_rename_that_would_repeat_a_key_is_refused_and_one_that_matches_nothing_is_pointed_out(project):
    source = project.write("t.jsonl", [row | {"completion": f'{{"a": {n}, "b": 0}}'} for n, row in enumerate(ROWS)])
    with pytest.raises(InputError, match="the same key twice"):
        project.ingest(source, data__rename={"a": "b"})
    assert (
        project.ingest(data__rename={"frut": "food", "animal": "beast"}).notes[-1] == 'data.rename: no row has "frut".'
    )
