"""A version remembers how it read its data, and goes by the names in data.rename."""

import csv

import openpyxl
import pytest
import tiny
from endpoints import endpoint

from tunegate import InputError

ROWS = tiny.pairs(220)
UNSEEN = tiny.pairs(12, seed=5)


def predicted(project, source, *more, target="out.csv"):
    assert (
        project.json("predict", str(project.root / source), "--out", str(project.root / target), *more)["failed"] == 0
    )
    return (project.root / target).read_text("utf-8-sig")


def answers(project, *more):
    source = project.write("in.jsonl", [{"prompt": row["prompt"]} for row in UNSEEN])
    return [row["answer"] for row in csv.DictReader(predicted(project, source, *more).splitlines())]


def renamed(rows, names):
    return [row | {"completion": names.get(row["completion"], row["completion"])} for row in rows]


def test_predict_evaluate_and_check_read_the_columns_that_the_version_read(promoted):
    rows = [
        {"question": "Anything else today?", **row, "answer": f"Thanks for note {n}."} for n, row in enumerate(UNSEEN)
    ]
    source = tiny.write_csv(promoted.root / "data/more.csv", rows)
    found = csv.DictReader(predicted(promoted, source).splitlines())
    assert [row["answer"] for row in found] == [row["completion"] for row in UNSEEN]
    assert promoted.json("check")["sources"][0]["columns"] == {"prompt": "prompt", "completion": "completion"}
    changed = "data.columns={prompt: question, completion: answer}"
    assert promoted.json("evaluate", "--data", str(source), "--set", changed)["metrics"]["candidate"]["accuracy"] == 1


def test_predict_keeps_every_row_and_column_and_the_delimiter(promoted):
    lines = [";prompt;Note;Note;;", *(f"{n};{row['prompt']};a;#N/A;;z{n}" for n, row in enumerate(UNSEEN))]
    header, *rows = predicted(promoted, promoted.write("in.csv", "\n".join(lines))).splitlines()
    assert header == f"{lines[0]};answer;confidence;out_of_scope"
    assert [row.rsplit(";", 2)[0] for row in rows] == [
        f"{line};{row['completion']}" for line, row in zip(lines[1:], UNSEEN, strict=True)
    ]
    book = openpyxl.Workbook()
    for cells in (["prompt"], ["this old plum", "a remark"], ["this old horse"]):
        book.active.append(cells)
    book.active.row_dimensions[3].hidden = True
    book.save(promoted.root / "in.xlsx")
    found = [row[:3] for row in csv.reader(predicted(promoted, "in.xlsx", target="again.csv").splitlines())]
    assert found == [["prompt", "", "answer"], ["this old plum", "a remark", "fruit"], ["this old horse", "", "animal"]]


@pytest.mark.parametrize("names", [{"fruit": "user"}, {"fruit": "animal"}], ids=["rename", "merge"])
def test_a_rename_reaches_the_champions_answers_and_costs_it_nothing(promoted, names):
    before = promoted.json("evaluate")["metrics"]["candidate"]
    [(old, new)] = names.items()
    promoted.set(data=f"{{source: data, system_prompt: Name the topic., rename: {{{old}: {new}}}}}")
    after = promoted.json("evaluate")["metrics"]["candidate"]
    assert (after["accuracy"] >= before["accuracy"], after["loss"] <= before["loss"] * 1.05) == (True, True)
    assert answers(promoted) == [row["completion"] for row in renamed(UNSEEN, names)]


def test_a_rename_in_a_file_that_has_grown_is_refused_and_then_needs_no_other_setting(promoted):
    tiny.write_csv(promoted.root / "data/rows.csv", ROWS[:160] + renamed(ROWS[160:], {"fruit": "user"}))
    with pytest.raises(InputError, match=r'(?s)“fruit” .* renamed to “user”.*data.rename: {"fruit": "user"}'):
        promoted.run()
    outcome = promoted.run(data__rename={"fruit": "user"})
    assert (outcome.trained, outcome.metrics["champion"]["accuracy"] > 0.9) == (2, True)
    report = promoted.home.report.read_text()
    assert "rows that it was judged on" in report
    assert "changed on purpose" not in report


def test_a_bad_candidate_does_not_win_by_a_new_spelling(promoted):
    tiny.write_csv(
        promoted.root / "data/rows.csv", [row | {"completion": row["completion"].upper()} for row in ROWS[:160]]
    )
    outcome = promoted.run(train__epochs=2, gate__retention=None)
    assert (outcome.champion, outcome.metrics["champion"]["accuracy"] > 0.9) == (1, True)
    assert outcome.metrics["champion"]["loss"] < outcome.metrics["candidate"]["loss"]


def test_the_endpoint_gives_the_new_name_whole_or_streamed_and_takes_it_as_a_correction(promoted):
    promoted.set(
        data="{source: data, system_prompt: Name the topic., rename: {fruit: fresh produce}}", endpoint="{log: true}"
    )
    with endpoint(promoted) as served:
        reply = served.ask()
        assert (reply.choices[0].message.content, reply.confidence > 0.5) == ("fresh produce", True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in served.ask(stream=True)) == "fresh produce"
        assert "no such label" not in served.feedback(reply, answer="fresh produce").text
