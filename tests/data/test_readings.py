"""Tables are read by what they hold. The rows in exports/ are model-written."""

import json
import random
import re
from collections import Counter
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
import tiny
import yaml
from projects import exchange

from tunegate import InputError
from tunegate.data.columns.layouts import Precedent
from tunegate.data.ingest import ingest

EXPORTS = Path(__file__).parent / "exports"
SAYINGS = {"has still not arrived": "delivery", "broke on": "repair", "money back": "refund"}
TICKETS = [
    {"text": row["text"], "label": row["label_text"]}
    for row in map(json.loads, (EXPORTS / "label-number-beside-its-name/rows.jsonl").read_text().splitlines())
]
LABELLED = [{"prompt": row["text"], "completion": row["label"]} for row in TICKETS]
QUESTIONS = [{"question": f"Where is item {n}?", "answer": f"Item {n} is on shelf {n % 7}."} for n in range(36)]
ANSWERED = [{"prompt": row["question"], "completion": row["answer"]} for row in QUESTIONS]


def trained(project, source, **settings):
    return list(map(exchange, project.records(str(source), **settings)))


def refusal(project, source, **settings):
    with pytest.raises(InputError) as refused:
        project.ingest(str(source), **settings)
    return str(refused.value)


def advised(message, setting="columns"):
    return list(map(yaml.safe_load, re.findall(rf"data\.{setting}: (.*)", message)))


def following_the_advice(project, source, **settings):
    """The rows that are trained once the first `data.columns` and `data.where` of the refusal are pasted."""
    message = refusal(project, source, **settings)
    pasted = {f"data__{name}": found[0] for name in ("columns", "where") if (found := advised(message, name))}
    return trained(project, source, **settings | pasted)


def count_right(rows):
    """How many rows there are, all of which must be a bare ticket with its own label."""
    for row in rows:
        assert re.fullmatch(r"[A-Z][a-z ]+\.", row["prompt"])
        assert [label for saying, label in SAYINGS.items() if saying in row["prompt"]] == [row["completion"]]
    return len(rows)


@pytest.mark.parametrize(
    ("folder", "columns", "rows"),
    [
        ("csv-spreadsheet-errors", None, 33),
        ("fasttext-lines", None, 36),
        ("folder-for-each-class", None, 36),
        ("jira-repeated-columns", {"prompt": "Summary", "completion": "Issue Type"}, 36),
        ("label-number-beside-its-name", None, 36),
        ("label-with-full-stop", None, 36),
        ("label-with-zero-width-space", None, 36),
        ("legacy-separator-and-stop", None, 36),
        ("rasa-json", None, 36),
        ("survey-three-header-rows", {"prompt": "Q1", "completion": "Q2"}, 36),
    ],
)
def test_labelled_tickets_are_read_without_a_question(project, folder, columns, rows):
    assert count_right(trained(project, EXPORTS / folder, data__columns=columns)) == rows


@pytest.mark.parametrize(
    ("folder", "columns", "rows"),
    [
        ("argilla-suggestion-advised", None, 36),
        ("prodigy-answer-is-a-verdict", None, 27),
        ("prodigy-rejected-labels", {"prompt": "text", "completion": "label"}, 27),
        ("user-column-is-a-handle", None, 36),
    ],
)
def test_one_refusal_leads_to_the_right_tickets(project, folder, columns, rows):
    assert count_right(following_the_advice(project, EXPORTS / folder, data__columns=columns)) == rows


@pytest.mark.parametrize(
    ("folder", "rows", "dropped"),
    [
        ("excel-filtered-rows", 21, {"hidden": 3}),
        ("excel-merged-system-prompt", 24, {}),
        ("help-desk-private-note", 24, {}),
        ("log-answer-cut-off", 22, {"cut_off": 2}),
        ("pandas-default-json", 24, {}),
    ],
)
def test_only_whole_answers_that_were_meant_for_the_customer_are_trained(project, folder, rows, dropped):
    records = project.records(str(EXPORTS / folder))
    assert (len(records), project.ingest(str(EXPORTS / folder)).account.rows.dropped) == (rows, dropped)
    for *system, asked, said in (record["messages"] for record in records):
        thing = re.fullmatch(r"Where is the (.*)\?", asked["content"])[1]
        assert re.fullmatch(rf"The {thing} is on shelf \d+\.", said["content"])
        assert [each["content"] for each in system] == ["You help in a hardware shop."] * ("merged" in folder)


def test_an_index_beside_one_column_is_no_part_of_the_text(project):
    records = project.records(str(EXPORTS / "pandas-index-and-one-column"))
    assert (len(records), records[0]) == (24, {"text": "Stock note. The red kettle is on shelf 1."})


def test_whole_numbers_that_were_saved_as_floats_are_the_same_labels(project):
    labels = Counter(row["completion"] for row in trained(project, EXPORTS / "labels-as-1-and-1.0"))
    assert labels == {"0": 12, "1": 12, "2": 12}


def test_a_set_in_two_orders_is_refused_until_they_are_one_or_are_meant(project):
    source = EXPORTS / "multi-label-order"
    assert "“urgent#delivery” and “delivery#urgent”" in refusal(project, source)
    rename = {f"urgent#{label}": f"{label}#urgent" for label in SAYINGS.values()}
    assert {row["completion"] for row in trained(project, source, data__rename=rename)} == set(rename.values())
    assert len({row["completion"] for row in trained(project, source, data__answers="labels")}) == 6


def test_a_list_of_labels_is_advised_as_the_answer_and_plain_text_is_not(project):
    message = refusal(project, EXPORTS / "multi-label-list-advised-as-text")
    assert advised(message) == [{"prompt": "text", "completion": "labels"}]


@pytest.mark.parametrize(
    ("folder", "template", "start"),
    [
        ("reasoning-column-cot", "qwen3", r"<think>\nLet me recall the floor plan, aisle \d+\.\n</think>\n\nThe "),
        ("reasoning-column-cot", "gptoss", r"<\|channel\|>analysis<\|message\|>Let me recall .*final<\|message\|>The "),
        ("think-tags-gpt-oss", "gptoss", r"<\|channel\|>analysis<\|message\|>Recall .*final<\|message\|>The "),
        ("think-tags-gpt-oss", "qwen3", r"<think>\nRecall the floor plan\.\n</think>\n\nThe "),
        ("think-tags-gpt-oss", "qwen2_5", r"<think>\nRecall the floor plan\.\n</think>\nThe "),
    ],
)
def test_reasoning_goes_where_the_template_wants_it(project, tmp_path, folder, template, start):
    model = str(tiny.save_model(tmp_path / "long", max_position_embeddings=1024))
    settings = {"model": {"id": model, "chat_template": str(tiny.TEMPLATES / f"{template}.jinja")}}
    for sample in project.prepare(str(EXPORTS / folder), **settings).summary(show=3).examples:
        assert re.match(start, *sample.trained)


NAMES = (
    "text label prompt completion question answer user input output target response reply query context system "
    "reasoning id date source author language category message summary score rating split is_test weight "
    "q a content document chat rejected tools history cot image Spalte x"
).split()
EXTRAS = [
    lambda n: n + 1,
    lambda n: 7_340_000 + n * n * 31,
    lambda n: f"T-{1000 + n}",
    lambda n: f"{n * 2654435761 % 2**32:08x}-a{n}",
    lambda n: f"2025-04-{n % 28 + 1:02}",
    lambda n: f"2025-04-06T10:{n:02}:00Z",
    lambda n: f"buyer{n:03}",
    lambda n: f"@fan_{'abcdefghi'[n % 9]}{'xyzw'[n // 9]}",
]


@pytest.mark.parametrize("rows", [LABELLED, ANSWERED], ids=["labels", "replies"])
def test_renaming_columns_and_adding_ids_dates_and_handles_changes_nothing_without_a_refusal(project, rows):
    """Two columns of prose that swap their names are the exception: only the names tell those apart."""
    draw, outcomes = random.Random(0), Counter()
    swapped = [{"prompt": row["completion"], "completion": row["prompt"]} for row in rows]
    for _ in range(300):
        extras = draw.sample(EXTRAS, draw.randint(0, 3))
        usual = [draw.choice(["text", "question", "input"]), draw.choice(["label", "answer", "target"])]
        names = [name if draw.random() < 0.6 else draw.choice(NAMES) for name in usual] + draw.sample(
            NAMES, len(extras)
        )
        if len(set(names)) < len(names):
            continue
        order = draw.sample(range(len(names)), len(names))
        grid = [[*row.values(), *(extra(n) for extra in extras)] for n, row in enumerate(rows)]
        table = [{names[at]: cells[at] for at in order} for cells in grid]
        source = (
            project.write("t.jsonl", table) if draw.random() < 0.5 else tiny.write_csv(project.root / "t.csv", table)
        )
        try:
            found = project.records(str(source))
        except InputError:
            outcomes["refused"] += 1
            continue
        assert all(len(record.get("messages", ())) == 2 and len(record["messages"][1]) == 2 for record in found), names
        assert list(map(exchange, found)) in ([rows] if rows is LABELLED else [rows, swapped]), names
        outcomes["read"] += 1
    assert min(outcomes["read"], outcomes["refused"]) > 30


@pytest.mark.parametrize(
    "beside",
    [
        lambda n: {"id": n, "created_at": "2025-04-06", "user": f"agent{n % 3}", "language": ["en", "de"][n % 2]},
        lambda n: {"predicted_label": ["refund", "repair"][n % 2], "confidence": 0.5 + n / 100},
        lambda n: {"dataset": "Train", "entities": []},
    ],
)
def test_an_ordinary_table_of_texts_and_labels_is_read_without_a_question(project, beside):
    assert trained(project, project.write("t.jsonl", [row | beside(n) for n, row in enumerate(TICKETS)])) == LABELLED


@pytest.mark.parametrize(
    "beside",
    [
        lambda n: {"category": ["open_qa", "closed_qa"][n % 2], "level": n % 5, "status": ["open", "solved"][n % 2]},
        lambda n: {"explanation": f"The stock list has item {n}.", "text": " ".join(QUESTIONS[n].values())},
        lambda n: {"verified": True, "rating": 5, "user_id": n % 2},
    ],
)
def test_columns_that_fit_worse_and_flags_that_split_nothing_leave_a_reading_alone(project, beside):
    assert trained(project, project.write("t.jsonl", [row | beside(n) for n, row in enumerate(QUESTIONS)])) == ANSWERED


@pytest.mark.parametrize(
    ("beside", "second"),
    [
        (lambda n: {"priority": ["low", "high"][n % 2]}, {"prompt": "text", "completion": "priority"}),
        (lambda n: {"target": ["low", "high"][n % 2]}, {"prompt": "text", "completion": "target"}),
        (lambda n: {"remark": f"Seen on day {n} at noon."}, {"prompt": "text", "completion": "remark"}),
    ],
)
def test_a_column_that_fits_as_well_is_shown_as_a_second_reading(project, beside, second):
    source = project.write("t.jsonl", [row | beside(n) for n, row in enumerate(TICKETS)])
    assert advised(refusal(project, source)) == [{"prompt": "text", "completion": "label"}, second]


def label_studio(n, row):
    result = [{"value": {"choices": [row["label"]]}, "from_name": "topic", "type": "choices"}]
    annotation = {"id": n, "completed_by": 1, "result": result, "was_cancelled": n < 3, "lead_time": n / 7}
    guess = {"result": [{"value": {"choices": [["refund", "repair"][n % 2]]}}], "score": 0.5}
    return {"id": n, "annotations": [annotation], "predictions": [guess], "data": {"text": row["text"]}, "meta": {}}


@pytest.mark.parametrize(
    ("make", "rows"),
    [
        (label_studio, 33),
        (lambda n, row: {"id": f"c{n}", "input": row["text"], "expectedOutput": row["label"]}, 36),
        (lambda n, row: {"input": {"question": row["text"]}, "expectedOutput": {"answer": row["label"]}}, 36),
        (lambda n, row: {"doc_id": n, "text": row["text"], "labels": [row["label"]], "username": "admin"}, 36),
        (
            lambda n, row: {
                "classificationAnnotation": {"displayName": row["label"]},
                "textContent": row["text"],
                "dataItemResourceLabels": {"aiplatform.googleapis.com/ml_use": "test" if n < 4 else "training"},
            },
            32,
        ),
        (
            lambda n, row: {
                "partition": "dev" if n < 5 else "train",
                "intent": row["label"],
                "utt": row["text"],
                "annot_utt": row["text"].replace("kettle", "[item : kettle]"),
            },
            31,
        ),
    ],
    ids=["label studio", "langfuse", "langfuse nested", "doccano", "vertex", "massive"],
)
def test_the_first_advice_on_a_public_layout_trains_its_labels(project, make, rows):
    source = project.write("t.json", json.dumps([make(n, row) for n, row in enumerate(TICKETS)]))
    assert count_right(following_the_advice(project, source)) == rows


FRAME = pd.DataFrame(TICKETS)
SAVED = {
    **{f"{orient}.json": FRAME.to_json(orient=orient) for orient in ("columns", "index", "split", "table")},
    "lists.json": json.dumps(FRAME.to_dict("list")),
    "nested.json": json.dumps({"assets": {"intents": [{"name": "refund"}], "utterances": TICKETS}}, indent=1),
    "indexed.csv": FRAME.to_csv(),
    "tabs.txt": FRAME.to_csv(sep="\t", index=False),
    "commas.txt": FRAME.to_csv(index=False),
    "lines.txt": FRAME.to_json(orient="records", lines=True),
    "total.csv": FRAME.to_csv(index=False) + "Grand Total,36 rows\n",
    "count.csv": FRAME.to_csv(index_label="id") + "Rows,,36\n",
    "remarks.csv": FRAME.to_csv(index=False) + "\nExported on Monday\nConfidential\nPage 1 of 1\nShop Ltd\nEnd\n",
    "headers.csv": FRAME.to_csv(index_label="id").replace("\n", "\nNumber,What the customer wrote,Its topic\n", 1),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_as_it_is_really_saved_has_the_same_rows(project, name):
    assert trained(project, project.write(name, SAVED[name])) == LABELLED


ORDERS = [{"question": f"Where is order AB{1000 + n}?", "answer": f"AB{1000 + n}"} for n in range(36)]
NO_ORDER = {"question": "Where is my order?", "answer": "missing"}


@pytest.mark.parametrize(
    "rows",
    [
        [{"id": n, **row} for n, row in enumerate([{"text": "Help", "label": "legal"}, *TICKETS])],
        [*TICKETS, {"text": "Total refund now", "label": "legal"}],
        [NO_ORDER, *ORDERS, NO_ORDER | {"question": "Where is my parcel?"}],
        [{"id": "seed" if n == 2 else f"q{n}", **row} for n, row in enumerate(TICKETS)],
        [
            *({"text": row["text"], "target": row["label"], "order_id": 1000 + n} for n, row in enumerate(TICKETS)),
            *({"text": f"Are you open at {n}?", "target": "hours", "order_id": "walk-in"} for n in range(6)),
        ],
    ],
)
def test_an_unusual_first_or_last_row_is_no_header_or_footer(project, rows):
    assert len(trained(project, tiny.write_csv(project.root / "t.csv", rows))) == len(rows)


@pytest.mark.parametrize(
    ("beside", "first"),
    [
        (lambda n, text: {"aspect": text.split()[-1 - n % 3]}, {"input": "aspect"}),
        (lambda n, text: {"corrected": "repair" if n % 9 == 0 else ""}, {}),
    ],
)
def test_a_column_that_the_label_may_depend_on_is_not_passed_over(project, beside, first):
    source = project.write("t.jsonl", [row | beside(n, row["text"]) for n, row in enumerate(TICKETS)])
    assert advised(refusal(project, source))[0] == {"prompt": "text", "completion": "label", **first}


def test_thoughts_are_asked_about_and_a_word_that_only_looks_like_a_stop_word_stays(project):
    source = project.write(
        "t.jsonl", [row | {"reviewer_thoughts": f"Row {n} is fine."} for n, row in enumerate(QUESTIONS)]
    )
    assert [each.get("reasoning") for each in advised(refusal(project, source))] == ["reviewer_thoughts", None]
    rows = [row | {"completion": f" CASE WHEN x > {n} THEN 1 END"} for n, row in enumerate(ANSWERED)]
    assert trained(project, project.write("t.jsonl", rows)) == rows


def test_folders_of_documents_are_asked_about_and_one_for_unlabelled_texts_is_no_class(project):
    for n, row in enumerate(TICKETS):
        project.write(f"docs/{['dev', 'sales', 'unsup'][n % 3]}/{n}.txt", f"Dear shop,\n\n{row['text']}")
    assert "may be classes, or may only sort documents" in refusal(project, "docs")
    assert Counter(row["completion"] for row in trained(project, "docs", data__answers="labels")) == {
        "dev": 12,
        "sales": 12,
    }


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("t.txt", "".join(f"{row['text']}\n" for row in TICKETS), "a row is a paragraph"),
        ("t.txt", FRAME.to_csv(sep="\t", index=False, header=False), "no header"),
        ("t.csv", FRAME.assign(label="").to_csv(index=False), 'the first rows have nothing in "label"'),
        ("t.md", "".join(f"{row['text']}\n" for row in TICKETS), "a row is a section"),
        ("t.json", json.dumps({"question": ["a", "b"], "answer": ["c"]}), "t.json has 1 row. In JSON, a row is an"),
        ("t.json", json.dumps({"may": TICKETS, "june": TICKETS[:3]}), 'any of "may", "june" could be its rows'),
        (
            "t.csv",
            FRAME.assign(other="x").to_csv(index=False).replace("other", "text"),
            "two columns are called “text”",
        ),
    ],
)
def test_a_file_that_gives_too_few_rows_is_told_why(project, name, content, cause):
    assert cause in refusal(project, project.write(name, content))


def test_folders_that_are_no_classes_or_are_declared_plain_text_stay_plain_text(project):
    for n, row in enumerate(TICKETS):
        project.write(f"notes/week-{n % 3}/{n}.txt", row["text"])
    assert {*map(tuple, project.records("notes"))} == {("text",)}
    declared = project.records(str(EXPORTS / "folder-for-each-class"), data__columns={"text": "text"})
    assert {*map(tuple, declared)} == {("text",)}


def test_paragraphs_with_commas_are_no_table(project):
    paragraphs = ["Description, uses", *(f"Item {n} is new, and cheap." for n in range(30))]
    assert project.records(project.write("t.txt", "\n\n".join(paragraphs))) == [{"text": each} for each in paragraphs]


def test_a_collapsed_group_of_rows_is_trained(project):
    book = openpyxl.Workbook()
    for cells in (["text", "label"], *(list(row.values()) for row in TICKETS)):
        book.active.append(cells)
    book.active.row_dimensions.group(2, 9, hidden=True)
    book.save(project.root / "t.xlsx")
    assert trained(project, "t.xlsx") == LABELLED


def as_next_week(project, first, second, **settings):
    """Ingest the second rows by the precedent of the first."""
    precedent = Precedent(project.ingest(project.write("weeks/1.jsonl", first)).layouts)
    project.write("weeks/2.jsonl", second)
    return ingest(project.pipeline(data__source="weeks", **settings), precedent=precedent)


@pytest.mark.parametrize("size", [3, 1500], ids=["small", "cached"])
def test_next_weeks_file_is_read_as_the_champions_was_whatever_columns_it_has_gained(project, size):
    more = [
        {"text": f"Ticket {n} is late. " * 10, "label": "delivery", "answer": f"We will look into {n}."}
        for n in range(size)
    ]
    unguided = project.ingest(["data", project.write("weeks/2.jsonl", more)])
    assert unguided.sheets[1].columns["completion"] == "answer"
    sheets = as_next_week(project, TICKETS, more).sheets
    assert [sheet.columns for sheet in sheets] == [{"prompt": "text", "completion": "label"}] * 2


def test_next_weeks_file_may_not_lose_or_shift_a_column_or_gain_a_part_of_the_prompt_unasked(project):
    with pytest.raises(InputError, match='no column "label", which the champion read as the completion'):
        as_next_week(project, TICKETS, [{"text": row["question"]} for row in QUESTIONS])
    with pytest.raises(InputError, match='"text" holds a few repeated values, where the champion read prose'):
        as_next_week(project, TICKETS, [{"text": row["label"], "label": row["text"]} for row in TICKETS])
    with_context = [row | {"context": "The stock list."} for row in QUESTIONS[18:]]
    with pytest.raises(InputError, match='"context" seems to hold its input'):
        as_next_week(project, QUESTIONS, with_context)
    columns = {"prompt": "question", "input": "context", "completion": "answer"}
    assert as_next_week(project, QUESTIONS, with_context, data__columns=columns).account.rows.kept == 54
