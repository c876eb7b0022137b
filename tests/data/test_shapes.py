import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
import yaml

from tunegate import InputError


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def spoken(*pairs):
    return [{"from": who, "value": what} for who, what in pairs]


SYSTEM = {"role": "system", "content": "S"}
FUNCTION = {"name": "add", "parameters": {"type": "object", "properties": {"x": {"type": "number", "default": 1.0}}}}
CALL = {"id": "call00001", "type": "function", "function": {"name": "add", "arguments": {"x": 1}}}
WITH_TOOLS = {
    "messages": [
        user("Q"),
        assistant("", tool_calls=[CALL]),
        {"role": "tool", "content": "2", "tool_call_id": "call00001", "name": "add"},
        assistant("A"),
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
}


@pytest.fixture
def convert(project):
    def convert(row, **overrides):
        return project.records(project.write("rows.jsonl", [row, *tiny.pairs(30)]), **overrides)[0]

    return convert


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [SYSTEM, user("Q"), assistant("A")], "prompt": "ignored"},
        {"messages": json.dumps([{"role": "developer", "content": "S"}, user("Q"), assistant("A")])},
        {"messages": [SYSTEM, user([{"type": "text", "text": "Q"}]), assistant("A", weight=1), user("unanswered")]},
        [SYSTEM, user("Q"), assistant("A")],
        {"conversations": spoken(("system", "S"), ("human", "Q"), ("gpt", "A"))},
        {"conversations": spoken(("user", "Q"), ("assistant", "A")), "system": "S"},
        {"instruction": "Q", "input": "", "output": "A", "system": "S", "text": "ignored"},
        {"Question": "Q", "ANSWER": "A", "System Prompt": "S"},
        {"input": "Q", "target": "A", "system": "S"},
        {"text": "Q", "response": "A", "system": "S"},
        {"prompt": [SYSTEM, user("Q")], "completion": [assistant("A")]},
    ],
)
def test_each_shape_becomes_the_same_record(convert, row):
    assert convert(row) == {"messages": [SYSTEM, user("Q"), assistant("A")]}


@pytest.mark.parametrize("column", ["input", "context"])
def test_alpaca_keeps_its_input_and_its_history(convert, column):
    record = convert({"instruction": "Q", column: "I", "output": "A", "history": [["q", "a"]]})
    assert record["messages"] == [user("q"), assistant("a"), user("Q\n\nI"), assistant("A")]


@pytest.mark.parametrize(
    "row",
    [
        {
            "messages": [
                user("Q"),
                assistant(None, tool_calls=[{"id": "x", "function": {"name": "add", "arguments": '{"x":1}'}}]),
                {"role": "tool", "tool_call_id": "x", "content": 2},
                assistant("A"),
            ],
            "tools": WITH_TOOLS["tools"],
        },
        {
            "messages": [
                user("Q"),
                assistant(None, function_call={"name": "add", "arguments": '{"x": 1}'}),
                {"role": "function", "name": "add", "content": "2"},
                assistant("A"),
            ],
            "functions": [FUNCTION],
        },
        {
            "conversations": spoken(
                ("human", "Q"), ("function_call", json.dumps(CALL["function"])), ("observation", "2"), ("gpt", "A")
            ),
            "tools": json.dumps([FUNCTION]),
        },
    ],
    ids=["openai", "legacy", "sharegpt"],
)
def test_each_form_of_tool_use_becomes_the_same_record(convert, row):
    assert json.dumps(convert(row)) == json.dumps(WITH_TOOLS)


def test_results_are_put_in_the_order_of_their_calls(convert):
    calls = [{"id": name, "function": {"name": name, "arguments": {}}} for name in "ab"]
    results = [{"role": "tool", "tool_call_id": name, "content": name.upper()} for name in "ba"]
    messages = convert({"messages": [user("Q"), assistant("", tool_calls=calls), *results, assistant("A")]})["messages"]
    assert [(message["name"], message["content"]) for message in messages[2:4]] == [("a", "A"), ("b", "B")]


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.parquet"])
def test_a_tool_schema_gains_no_keys_from_other_rows(project, name):
    def tools(n):
        return [{"type": "function", "function": {"name": "f", "parameters": {"properties": {f"p{n}": {"max": n}}}}}]

    rows = [{"messages": [user(f"Q{n}"), assistant("A")], "tools": tools(n)} for n in range(20)]
    project.write("rows.jsonl", rows)
    pq.write_table(pa.Table.from_pylist(rows), project.root / "rows.parquet")
    assert json.dumps(project.records(name)) == json.dumps(rows)


@pytest.mark.parametrize(
    "answer",
    [
        assistant("A", reasoning_content="R"),
        assistant("A", thinking="R"),
        assistant([{"type": "thinking", "thinking": "R"}, {"type": "text", "text": "A"}]),
    ],
)
def test_reasoning_is_kept_apart_from_the_answer(convert, answer):
    assert convert({"messages": [user("Q"), answer]})["messages"][1] == assistant("A", reasoning_content="R")


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [user("q"), assistant("a", weight=0), user("Q"), assistant("A")]},
        {"prompt": [user("q"), assistant("a"), user("Q")], "completion": "A"},
    ],
)
def test_context_turns_are_marked_as_untrained(convert, row):
    assert convert(row)["messages"] == [user("q"), assistant("a", weight=0), user("Q"), assistant("A")]


@pytest.mark.parametrize(
    ("row", "reason", "detail"),
    [
        ({"prompt": "Q", "completion": " "}, "empty", "the answer is empty"),
        ({"prompt": None, "completion": "A"}, "empty", "the prompt is empty"),
        ({"prompt": "Q", "completion": float("nan")}, "empty", "the answer is empty"),
        ({"prompt": "Q"}, "malformed", "no answer column"),
        ({"text": "lost its answer"}, "malformed", "has only text"),
        ({"messages": [user("Q")]}, "empty", "no answer to train on"),
        ({"messages": [assistant("hello"), user("Q")]}, "empty", "has no prompt"),
        ({"messages": "hello"}, "malformed", "not valid JSON"),
        ({"messages": [{"role": "critic", "content": "x"}]}, "malformed", "unknown role “critic”"),
        ({"messages": [user("Q"), assistant("A", weight=0.5)]}, "malformed", "the weight “0.5”"),
        ({"messages": [user([{"type": "image_url"}]), assistant("A")]}, "not_text", "image_url"),
        ({"messages": [user("Q"), {"role": "tool", "content": "1"}, assistant("A")]}, "malformed", "no tool call"),
        ({"messages": [user("Q"), assistant("", function_call={"name": "f", "arguments": "{"})]}, "malformed", "JSON"),
    ],
)
def test_a_row_that_cannot_be_trained_is_dropped_with_its_reason(project, row, reason, detail):
    [drop] = project.ingest(project.write("rows.jsonl", [*tiny.pairs(30), row])).account.faults()
    assert (drop.line, drop.reason) == (31, reason)
    assert detail in drop.detail


def test_text_beside_metadata_is_plain_text(project):
    name = project.write("rows.jsonl", [{"id": n, "source_url": "u", "text": f"Text {n}"} for n in range(20)])
    assert project.records(name)[0] == {"text": "Text 0"}


@pytest.mark.parametrize(
    "names",
    [("text", "category"), ("prompt", "question", "answer"), ("query", "output", "response"), ("Ticket body", "no")],
)
def test_unclear_columns_are_refused_with_a_line_that_works_when_pasted(project, names):
    tiny.write_csv(project.root / "rows.csv", [{name: f"{name} {n}" for name in names} for n in range(20)])
    with pytest.raises(InputError, match=r"^rows\.csv: ") as refusal:
        project.ingest("rows.csv")
    columns = yaml.safe_load(re.search(r"data\.columns: (.*)", str(refusal.value))[1].replace(": no", ": 'no'"))
    assert project.records("rows.csv", data__columns=columns)[0]["messages"] == [
        user(f"{columns['prompt']} 0"),
        assistant(f"{columns['completion']} 0"),
    ]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data__columns": {"prompt": "prompt", "completion": "label"}}, 'no column "label" among "prompt", "comp'),
        ({"data__columns": {"prompt": "prompt", "completion": "completion", "input": "x"}}, "data.columns.input"),
        ({"split__group_by": "customer"}, 'no row has a column "customer"'),
    ],
)
def test_a_named_column_has_to_exist(project, overrides, message):
    with pytest.raises(InputError, match=message):
        project.ingest(**overrides)


def test_several_columns_make_one_json_answer_whatever_the_format(project):
    rows = [row | {"urgent": n % 2 == 0, "order": f"{n:03}" if n else None} for n, row in enumerate(tiny.pairs(30))]
    tiny.write_csv(project.root / "rows.csv", [row | {"urgent": str(row["urgent"]).upper()} for row in rows])
    columns = {"prompt": "prompt", "completion": ["completion", "urgent", "order"]}
    from_csv = project.records("rows.csv", data__columns=columns)
    assert from_csv == project.records(project.write("rows.jsonl", rows), data__columns=columns)
    assert [json.loads(record["messages"][-1]["content"]) for record in from_csv] == [
        {name: row[name] for name in columns["completion"]} for row in rows
    ]
    with pytest.raises(InputError, match=r'(?s)no column "urgnet".*data.columns.completion. Did you mean "urgent"'):
        project.ingest("rows.csv", data__columns=columns | {"completion": ["completion", "urgnet"]})


def test_a_row_whose_answer_cells_are_all_empty_is_a_negative_example(project):
    lines = [f"Table for {n},,,{n}" if n % 2 else f"Thanks {n},,," for n in range(30)]
    source = project.write("bookings.csv", "\n".join(["message,date,time,people", *lines, ""]))
    records = project.records(source, data__columns={"prompt": "message", "completion": ["date", "time", "people"]})
    assert len(records) == 30
    assert records[0]["messages"][-1]["content"] == '{"date": null, "time": null, "people": null}'
