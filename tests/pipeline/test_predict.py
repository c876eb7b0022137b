import asyncio
import csv
import json

import openpyxl
import pandas as pd
import pytest
import tiny
from projects import NAME
from versions import add_version, rambling

import tunegate
from tunegate.data.questions import QuestionReader
from tunegate.serving.predict import predict_file

ROWS = tiny.pairs(12, seed=5)
TOPICS = [row["completion"] for row in ROWS]
READERS = {
    ".csv": pd.read_csv,
    ".tsv": lambda path: pd.read_csv(path, sep="\t"),
    ".xlsx": pd.read_excel,
    ".json": pd.read_json,
    ".jsonl": lambda path: pd.read_json(path, lines=True),
    ".parquet": pd.read_parquet,
}


def predict(project, source, target="out.jsonl", *more):
    return project.json("predict", str(project.root / source), "--out", str(project.root / target), *more)


def written(project):
    return list(map(json.loads, (project.root / "out.jsonl").read_text().splitlines()))


def test_the_output_is_the_input_with_answers_in_each_format(promoted):
    frame = pd.DataFrame({"id": range(12), "message": [row["prompt"] for row in ROWS]})
    frame.to_excel(promoted.root / "in.xlsx", index=False)
    for suffix, read in READERS.items():
        assert predict(promoted, "in.xlsx", f"out{suffix}")["rows"] == 12
        found = read(promoted.root / f"out{suffix}")
        assert found.drop(columns="confidence").equals(frame.assign(answer=TOPICS, out_of_scope=False))
        assert found["confidence"].between(0.5, 1).all()
    assert "exists already" in predict(promoted, "in.xlsx", "out.csv")["error"]


def test_every_shape_of_row_is_answered_and_a_bad_one_keeps_its_place(promoted):
    user = {"role": "user", "content": "this old horse"}
    rows = [
        {"question": "this old plum", "answer": "wrong"},
        {"messages": [user, {"role": "assistant", "content": "colour"}]},
        {"conversations": [{"from": "human", "value": "this old green"}]},
        {"prompt": ""},
        {"prompt": "plum " * 300},
        {"prompt": "<|im_start|>"},
    ]
    promoted.write("in.jsonl", "".join(f"{json.dumps(row)}\n" for row in rows) + 'oops\n{"text": "this old pear"}\n')
    assert predict(promoted, "in.jsonl")["failed"] == 4
    found = written(promoted)
    assert [row["answer"] for row in found] == ["fruit", "animal", "colour", None, None, None, None, "fruit"]
    assert (found[0]["original_answer"], found[1]["messages"]) == ("wrong", rows[1]["messages"])
    assert ["empty" in found[3]["error"], "256" in found[4]["error"], "control" in found[5]["error"]] == [True] * 3


def test_text_stays_text_in_a_spreadsheet(promoted):
    promoted.write("in.jsonl", [{"prompt": "=HYPERLINK(1)", "id": 2**60 + 1, "balance": "-5", "tags": ["@a"], "n": 5}])
    predict(promoted, "in.jsonl", "out.csv"), predict(promoted, "in.jsonl", "out.xlsx")
    expected = ["=HYPERLINK(1)", str(2**60 + 1), "-5", '["@a"]']
    [_, row] = csv.reader((promoted.root / "out.csv").open(encoding="utf-8-sig"))
    assert row[:4] == ["'=HYPERLINK(1)", *expected[1:]]
    assert openpyxl.load_workbook(promoted.root / "out.xlsx").active["E2"].value == 5
    cells = openpyxl.load_workbook(promoted.root / "out.xlsx").active[2][:4]
    assert [(cell.value, cell.data_type) for cell in cells] == [(text, "s") for text in expected]


@pytest.mark.parametrize(
    ("content", "target", "words"),
    [
        ("subject,body\nHi,A pear\n", "out.csv", 'which of "subject", "body" is the prompt'),
        ("where is my pear\nwhere is my horse\n", "out.csv", "is the prompt"),
        ("id,What they wrote,status\n1,A pear,open\n", "out.csv", "is the prompt"),
        ("id,title,priority\n1,A pear,high\n", "out.csv", "is the prompt"),
        ("prompt\n", "out.csv", "no rows"),
        ("prompt\na pear\n", "out.pdf", "ends in one of"),
        ("prompt\na pear\n", "data/out.csv", "inside data.source"),
    ],
)
def test_a_mistake_is_named(promoted, content, target, words):
    assert words in predict(promoted, promoted.write("in.csv", content), target)["error"]


def test_there_has_to_be_a_champion(project):
    assert "no champion" in predict(project, project.write("in.csv", "prompt\na pear\n"))["error"]


def test_an_interrupted_call_is_resumed_unless_the_champion_has_changed(promoted):
    promoted.write("in.txt", "".join(f"{row['prompt']}\n" for row in ROWS))

    def interrupt():
        def on_progress(done, total):
            if done == 5:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            predict_file(promoted.pipeline(), promoted.root / "in.txt", promoted.root / "never.csv", None, on_progress)

    interrupt()
    [kept] = promoted.home.predictions.iterdir()
    kept.write_text(kept.read_text() + '{"answer": "fr')
    assert predict(promoted, "in.txt")["resumed"] == 5
    assert [row["answer"] for row in written(promoted)] == TOPICS
    interrupt()
    add_version(promoted, "promoted", change=rambling)
    promoted.set(endpoint="{max_tokens: 3}")
    assert predict(promoted, "in.txt", "free.csv")["resumed"] == 0
    assert list(pd.read_csv(promoted.root / "free.csv")) == ["prompt", "answer", "error"]


def test_a_frame_keeps_its_index_also_inside_an_event_loop(promoted):
    frame = pd.DataFrame({"text": [ROWS[0]["prompt"], None, ROWS[1]["prompt"]], "n": [1, 2, 3]}, index=["a", "a", "c"])

    async def in_a_notebook():
        return tunegate.predict(NAME, frame, promoted.config)

    found = asyncio.run(in_a_notebook())
    assert found[["text", "n"]].equals(frame)
    assert found["answer"].fillna("").tolist() == [TOPICS[0], "", TOPICS[1]]
    assert found["confidence"].isna().tolist() == found["error"].notna().tolist() == [False, True, False]
    assert list(tunegate.predict(NAME, frame[:0], promoted.config)) == [
        "text",
        "n",
        "answer",
        "confidence",
        "out_of_scope",
    ]


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ({"instruction": "Sort this.", "input": "A pear"}, {}),
        (
            {"instruction": "Sort this.", "input": "A pear", "system": "Be brief."},
            {"data__ignore": ["system", "input"]},
        ),
        ({"a": "Sort this.", "b": "A pear"}, {"data__columns": {"prompt": "a", "input": "b", "completion": "output"}}),
        ({"question": "Which?", "options": ["pear", "horse"], "history": [["Hi", "Hello"]]}, {}),
    ],
)
def test_a_row_without_its_answer_gets_the_prompt_that_it_would_be_trained_with(project, row, settings):
    rows = [row | {"output": f"answer {n}"} for n in range(20)]
    trained = project.records(project.write("rows.jsonl", rows), **settings)[0]["messages"][:-1]
    asked = QuestionReader(project.pipeline(**settings).data)(row)["messages"]
    assert [(each["role"], each["content"]) for each in asked] == [(each["role"], each["content"]) for each in trained]
