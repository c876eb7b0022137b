"""A spreadsheet as people keep it, and what they are told about it."""

import re
from collections import Counter

import openpyxl
import pytest
import tiny

from tunegate import InputError

TITLES = [["Helpdesk log"], ["Kept by the front desk", "do not sort!"], []]
HEADER = ["No.", "Day", "What they wrote", "Assigned Team", "Priority", "Status"]
ROWS = [[str(n), "Monday", row["prompt"], row["completion"], "low", "open"] for n, row in enumerate(tiny.pairs(40))]


@pytest.fixture(params=["log.xlsx", "log.csv"])
def log(request, project):
    grid = [*TITLES, HEADER, *ROWS]
    if request.param.endswith(".csv"):
        return project.write(request.param, "".join(",".join(cells) + "\n" for cells in grid))
    book = openpyxl.Workbook()
    for cells in grid:
        book.active.append(cells)
    book.save(project.root / request.param)
    return request.param


def test_a_wrong_column_is_held_against_the_header_and_not_against_a_title(project, log):
    with pytest.raises(InputError, match=r'(?s)no column "Assigned Teem" among "No\.".*mean "Assigned Team"'):
        project.ingest(log, data__columns={"prompt": "What they wrote", "completion": "Assigned Teem"})
    with pytest.raises(InputError, match=r'among "No\.", "Day"'):
        project.ingest(log)


def test_a_misspelt_file_is_answered_with_its_neighbour(project, log):
    with pytest.raises(InputError, match=f'Did you mean "{log}"'):
        project.ingest(log.capitalize()[:-1])


def test_check_says_which_spellings_it_has_merged_and_which_answers_are_no_labels(project):
    assert project.json("check")["notes"] == []
    answers = {"a": "fruit ", "b": "Animal", "c": "stone"}
    project.write("data/more.jsonl", [{"prompt": prompt, "completion": each} for prompt, each in answers.items()])
    spellings, one_off = project.json("check")["notes"]
    assert "are no labels, since hardly any other row has them: data/more.jsonl:3." in one_off
    assert spellings == (
        "In 2 rows (first data/more.jsonl:1), a label has another spelling: "
        "“fruit ” is read as “fruit”, “Animal” is read as “animal”."
    )


def test_too_few_held_out_rows_are_pointed_out_before_the_first_run(project):
    [note] = project.json("check", "--set", "split.validation=0.05")["notes"]
    assert "can prove only a large improvement" in note


def test_check_counts_each_label(project):
    counts = Counter(row["completion"] for row in tiny.pairs(160)).most_common()
    labels = project.json("check")["labels"]
    assert labels == [{"label": label, "rows": rows, "held_out": round(rows / 5)} for label, rows in counts]
    assert re.search(
        rf"3 labels\n  {counts[0][0]} +{counts[0][1]}, \d+ held out", project.invoke("check", "topics").stdout
    )


def test_broken_json_is_dropped_and_check_names_the_other_answers_that_are_not_json(project):
    answers = [f'{{"n": {n}, "urgent": {"True" if n % 15 == 1 else "true"}}}' for n in range(59)] + ["I cannot say."]
    project.write(
        "rows.jsonl", [row | {"completion": answer} for row, answer in zip(tiny.pairs(60), answers, strict=True)]
    )
    found = project.json("check", "--set", "data.source=rows.jsonl")
    assert [(each["line"], each["reason"]) for each in found["faults"]] == [(n, "malformed") for n in (2, 17, 32, 47)]
    assert "not those of 1 row, which would be learnt as written: rows.jsonl:60." in found["notes"][0]
    assert found["labels"] == []
