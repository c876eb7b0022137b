import csv
import random

import openpyxl
import pytest
import tiny
from projects import support_rows

FORMULA = '=HYPERLINK("http://example.invalid", "where is my parcel, it has not arrived")\x07'


@pytest.fixture
def flipped(project):
    """The lines of 16 wrong labels among 320, and the right ones."""
    rows, draw = support_rows(), random.Random(0)
    labels, truth = sorted({row["completion"] for row in rows}), {}
    for at in draw.sample(range(len(rows)), 16):
        truth[at + 2] = rows[at]["completion"]
        rows[at]["completion"] = draw.choice([label for label in labels if label != truth[at + 2]])
    tiny.write_csv(project.root / "data/rows.csv", rows)
    return truth


def test_flipped_labels_come_first_with_the_right_suggestion(project, flipped):
    suspects = project.json("audit")["suspects"]
    assert list(suspects[0]) == ["file", "line", "prompt", "answer", "suggested", "score"]
    assert [each["score"] for each in suspects] == sorted((each["score"] for each in suspects), reverse=True)
    found = [each["suggested"] == flipped[each["line"]] for each in suspects[:16] if each["line"] in flipped]
    assert len(found) >= 10
    assert sum(found) >= 8
    first, shown = suspects[0], project.invoke("audit", "topics").stdout
    assert "data/rows.csv:{line} ({score:.0%})  {prompt}\n    {answer} → {suggested}".format(**first) in shown


def test_clean_labels_have_no_suspect_and_labels_that_words_say_nothing_about_are_pointed_out(project):
    assert project.json("audit") == {"suspects": [], "rows": 160, "has_labels": True, "notes": []}
    draw = random.Random(0)
    tiny.write_csv(
        project.root / "data/rows.csv", [row | {"completion": draw.choice("aab")} for row in tiny.pairs(160)]
    )
    assert "weak evidence" in project.json("audit")["notes"][0]


@pytest.mark.parametrize("name", ["suspects.xlsx", "suspects.csv"])
def test_the_spreadsheet_has_every_suspect_keeps_text_as_text_and_is_never_overwritten(
    project, flipped, name, monkeypatch
):
    project.write("data/more.jsonl", [{"prompt": FORMULA, "completion": "+1"}])
    target = project.root / name
    monkeypatch.setenv("HOME", str(project.root))
    suspects = project.json("audit", "--out", f"~/{name}")["suspects"]
    if name.endswith("xlsx"):
        cells = list(openpyxl.load_workbook(target).active.rows)
        assert {cell.data_type for row in cells for cell in row} == {"s", "n"}
        rows, typed = [[cell.value for cell in row] for row in cells], [FORMULA.replace("\x07", "\\x07"), "+1"]
    else:
        rows, typed = list(csv.reader(target.read_text("utf-8-sig").splitlines())), [f"'{FORMULA}", "'+1"]
    assert (rows[0], len(rows)) == (list(suspects[0]), len(suspects) + 1)
    assert typed in [row[2:4] for row in rows]
    before = target.read_bytes()
    assert "already exists" in project.json("audit", "--out", str(target))["error"]
    assert target.read_bytes() == before


@pytest.mark.usefixtures("quick_workers")
def test_free_text_is_ranked_by_the_base_models_loss(project):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    rows = [row | {"completion": f"{row['prompt']} is a {row['completion']}"} for row in tiny.pairs(30)]
    tiny.write_csv(project.root / "data/rows.csv", rows)
    suspects = project.json("audit", "--set", "data.system_prompt=null")["suspects"]
    base = project.pipeline().model.id
    model, tokenizer = AutoModelForCausalLM.from_pretrained(base), AutoTokenizer.from_pretrained(base)

    def loss(row):
        prompt = tokenizer.encode(f"<|im_start|>user\n{row['prompt']}<|im_end|>\n<|im_start|>assistant\n")
        answer = tokenizer.encode(f"{row['completion']}<|im_end|>")
        return model(torch.tensor([prompt + answer]), labels=torch.tensor([[-100] * len(prompt) + answer])).loss.item()

    assert [each["score"] for each in suspects] == pytest.approx(sorted(map(loss, rows), reverse=True), rel=1e-3)
    assert suspects[0]["score"] == pytest.approx(loss(rows[suspects[0]["line"] - 2]), rel=1e-3)
