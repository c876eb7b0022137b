"""Answers that are JSON objects: their schema, the rows that stray from it, and the scores of their values."""

import json
import random
from decimal import Decimal

import bookings
import numpy as np
import pytest

from tunegate.answers.inferred_schemas import numbers_in
from tunegate.answers.json_objects import JsonObjects
from tunegate.answers.renaming import Renaming
from tunegate.answers.schemas import SchemaError, described, fault_finder, normal_form, schema_fields
from tunegate.answers.spelling import field_ends
from tunegate.answers.value_scores import ValueScores
from tunegate.errors import InputError
from tunegate.gate.scores import Predictions

SCHEMA = {
    "type": "object",
    "properties": {"people": {"type": ["integer", "null"], "maximum": 20}, "word": {}, "topic": {"$ref": "#/$defs/t"}},
    "required": ["topic", "word", "people"],
    "$defs": {"t": {"enum": ["fruit", "animal", "colour", "tool"]}},
}


def fields(answers):
    return {".".join(path): described(own) for path, own in schema_fields(answers.json_schema)}


def changed(rows, count, change):
    return [row | {"completion": change(row["completion"])} for row in rows[:count]] + rows[count:]


def party_size(answer):
    return {"party_size" if key == "people" else key: value for key, value in answer.items()}


def as_string(answer):
    return answer | {"people": "four"}


def test_the_schema_is_inferred_with_its_values_and_copies():
    assert fields(bookings.learnt(bookings.rows(200))) == {
        "topic": 'one of "animal", "colour", "fruit"',
        "word": "string copied from the prompt",
        "people": "integer copied from the prompt or null",
    }


@pytest.mark.parametrize(
    ("prompt", "value", "expected"),
    [
        ("on day {n}", lambda n: f'"2026-03-{n % 9 + 1:02}"', "string"),
        ("at {n}", lambda n: f'"{n % 5 + 5}pm"', "string"),
        ("in dollars {n}", lambda n: '"USD"', "string"),
        ("urgent {n}", lambda n: f'"P{n % 3}"', 'one of "P0", "P1", "P2"'),
        ("pick a, b, c, d or e: {n}", lambda n: f'"{"abcde"[n % 5]}"', 'one of "a", "b", "c", "d", "e"'),
        ("costs ${n}", lambda n: f"{n}.00", "number copied from the prompt"),
        ("for {n}", lambda n: f"{n}.0", "integer copied from the prompt"),
        ("costs 1,{n}00.50", lambda n: f"1{n}00.5" if n < 10 else "null", "number copied from the prompt or null"),
        ("id x{n}", lambda n: f'"x{n}"' if n % 3 else '"N/A"', 'string copied from the prompt or one of "N/A"'),
        ("id x{n}", lambda n: f'[{{"id": "x{n}"}}]', "list of (id: string copied from the prompt)"),
    ],
)
def test_a_field_is_held_only_to_what_later_rows_will_keep_to(prompt, value, expected):
    rows = [{"prompt": prompt.format(n=n), "completion": f'{{"a": {value(n)}}}'} for n in range(60)]
    assert fields(bookings.learnt(rows)) == {"a": expected}


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("$1,200.50", "1200.5"),
        ("1.200,50 €", "1200.5"),
        ("12,50 EUR", "12.5"),
        ("1\u202f200", "1200"),
        ("CHF 1'200", "1200"),
        ("₹1,20,000", "120000"),
        ("$.99", "0.99"),
        ("sizes 38,400", "400"),
        ("a table for Two", "2"),
        ("４名", "4"),
        ("٤٢", "42"),
        ("-3 degrees", "-3"),
    ],
)
def test_a_number_is_in_the_prompt_however_that_writes_it(text, number):
    assert Decimal(number) in numbers_in(text)
    assert Decimal(number) + 7 not in numbers_in(text)


def test_usual_keys_stay_beside_many_rare_ones():
    rows = [{"prompt": "a", "completion": {"age": n} | ({f"note{n}": "x"} if n % 2 else {})} for n in range(40)]
    schema = bookings.learnt(rows).json_schema
    assert (schema["required"], schema["additionalProperties"]) == (["age"], {"type": "string"})


def test_a_value_or_key_of_one_person_is_not_in_the_schema():
    rows = changed(bookings.rows(200), 1, lambda answer: answer | {"topic": "Jane Doe", "Jane": 1})
    assert "Jane" not in bookings.learnt(rows).model_dump_json()
    by_name = [{"prompt": "a", "completion": {"ages": {f"Person{n}": n}}} for n in range(50)]
    assert "Person" not in (learnt := bookings.learnt(by_name)).model_dump_json()
    assert not fault_finder(learnt.json_schema)({"ages": {"Jane": 3}})


def test_a_field_that_is_sometimes_reworded_is_not_held_to_the_prompt():
    rows = changed(bookings.rows(200), 10, lambda answer: answer | {"word": answer["word"].upper()})
    assert "copied" not in fields(bookings.learnt(rows))["word"]


@pytest.mark.parametrize("other", ["Which day?", '{"a": 1}\n{"a": 2}'])
def test_rows_with_other_answers_leave_a_version_unconstrained(other):
    assert bookings.learnt(bookings.rows(100)).form
    assert bookings.learnt(changed(bookings.rows(100), 10, lambda answer: other)).form is None


def test_check_shows_the_fields(project):
    project.write("data/rows.jsonl", rows := bookings.rows(200))
    (project.root / "data/rows.csv").unlink()
    shown = {each["path"]: each for each in project.json("check")["fields"]}
    nulls = sum(row["completion"]["people"] is None for row in rows) / len(rows)
    assert shown["people"]["null_share"] == pytest.approx(nulls, abs=0.02)
    assert 'topic     0% null  one of "animal"' in project.invoke("check", "topics").stdout


@pytest.mark.parametrize(("change", "words"), [(party_size, "party_size.*people"), (as_string, "people.*type string")])
def test_a_stray_key_or_type_is_dropped_and_many_are_refused(project, change, words):
    account = project.ingest(project.write("a.jsonl", changed(bookings.rows(300), 5, change))).account
    assert [drop.line for drop in account.faults()] == [1, 2, 3, 4, 5]
    with pytest.raises(InputError, match=words):
        project.ingest(project.write("b.jsonl", changed(bookings.rows(300), 40, change)))


@pytest.mark.parametrize(
    ("usual", "stray"),
    [
        (lambda n: {"people": n % 9}, lambda n: {"party_size": n % 9}),
        (lambda n: {"date": f"d{n % 7}", "people": n % 9}, lambda n: {"day": f"d{n % 7}", "party_size": n % 9}),
        (lambda n: {"people": n % 9} if n % 4 else {"time": "7pm"}, lambda n: {"party_size": n % 9}),
    ],
)
def test_a_stray_key_is_known_by_its_values(project, usual, stray):
    rows = [{"prompt": f"row {n}", "completion": (stray if n < 40 else usual)(n)} for n in range(300)]
    with pytest.raises(InputError, match="stands where other rows have"):
        project.ingest(project.write("a.jsonl", rows), data__answers="json")


@pytest.mark.parametrize(
    "answer",
    [
        lambda n: {"kind": "mail", "email": f"a{n}"} if n % 4 else {"kind": "call", "phone": f"{n}"},
        lambda n: {"name": "age", "value": n} if n % 4 else {"name": "city", "value": f"c{n}"},
        lambda n: {"name": f"n{n}"} | ({"email": f"a{n}@b.example"} if n % 4 else {"phone": f"555 {n}"}),
        lambda n: {"person": f"p{n}"} if n % 4 else {"company": f"c{n}"},
        lambda n: {"result": n} if n % 4 else {"error": f"e{n}"},
        lambda n: {"id": n} | ({"a": n} if n % 4 else {}) | ({"b": n} if n % 16 == 0 else {}),
        lambda n: {"price": n + (0.5 if n % 9 == 0 else 0)},
    ],
)
def test_unions_and_optional_keys_are_no_strays(project, answer):
    rows = [{"prompt": f"row {n}", "completion": answer(n)} for n in range(80)]
    assert project.ingest(project.write("a.jsonl", rows)).account.rows.kept == 80
    assert not any(fault_finder(bookings.learnt(rows).json_schema)(row["completion"]) for row in rows)


def test_rows_in_any_order_and_spacing_of_keys_are_the_same_data(project):
    rows = bookings.rows(100)
    untidy = changed(rows, 30, lambda answer: json.dumps(dict(reversed(answer.items())), indent=2))
    clean, other = (
        project.write(*each) for each in (("a.jsonl", rows), ("b.jsonl", random.Random(0).sample(untidy, 100)))
    )
    assert project.ingest(clean).fingerprint == project.ingest(other).fingerprint


def test_numbers_keep_their_spelling():
    assert JsonObjects().correction('{"price":12.50,\n"id": 1e400}').text == '{"price": 12.50, "id": 1e400}'


def test_a_champion_is_scored_on_its_own_order_and_spacing():
    indented = changed(bookings.rows(20), 20, lambda answer: json.dumps(answer, indent=2))
    today = '{"people": 1, "thing": "pear", "topic": "fruit"}'
    assert bookings.learnt(indented).own_spellings(today, Renaming({"word": "thing"})) == [
        '{\n  "topic": "fruit",\n  "word": "pear",\n  "people": 1\n}'
    ]


def test_a_declared_schema_orders_the_keys_and_decides_which_rows_fit(project):
    project.write("schema.json", b"\xef\xbb\xbf" + json.dumps(SCHEMA).encode())
    project.write("a.jsonl", changed(bookings.rows(100), 1, lambda answer: answer | {"people": 21}))
    [drop] = project.ingest("a.jsonl", data__schema="schema.json").account.faults()
    assert "maximum" in drop.detail
    answer = project.records("a.jsonl", data__schema="schema.json")[0]["messages"][-1]["content"]
    assert list(json.loads(answer)) == ["people", "word", "topic"]

    answers = project.ingest("a.jsonl", data__schema="schema.json").answers.learnt([], [])
    assert answers.correction({"topic": "tool", "word": 1, "people": None}).text.startswith('{"people": null')
    with pytest.raises(InputError, match=r"topic.*should be one of"):
        answers.correction({"topic": "plant", "word": 1, "people": None})


@pytest.mark.parametrize(
    ("content", "words"),
    [(None, "cannot read"), ("{", "is not JSON"), ('{"type": "string"}', "describe an object"), ("[]", "no valid")],
)
def test_an_unusable_schema_file_is_named(project, content, words):
    if content:
        project.write("schema.json", content)
    with pytest.raises(InputError, match=f"data.schema.*{words}"):
        project.ingest(data__schema="schema.json")


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {"type": "string"}


DOUBLING = {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(60)} | {"60": {"type": "null"}}


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        (nested(11), "10 levels"),
        ({"$ref": "#"}, "refers to itself|larger"),
        ({"properties": {"a": {"$ref": "#"}}}, "refers to itself"),
        ({"$ref": "#/$defs/0", "$defs": DOUBLING}, "64,000 characters"),
        ({"enum": [str(n) for n in range(20_000)]}, "64,000 characters"),
        ({"$ref": "other.json"}, "outside it"),
        ({"not": {}}, '"not"'),
        ({"type": "text"}, "no valid"),
        ({"type": "string", "minLength": "a"}, "cannot be enforced"),
        ({"type": "string", "pattern": "(?=a)"}, "cannot be enforced"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(schema, words):
    with pytest.raises(SchemaError, match=words):
        normal_form(schema)


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        ({"type": "string", "format": "date-time"}, "2026-03-01T10:00:00", "2026-13-01T10:00:00Z"),
        ({"type": "string", "format": "time"}, "19:30", "7pm"),
        ({"type": "number", "multipleOf": 0.01}, 19.99, 0.005),
        ({"type": "string", "format": "email", "pattern": "^(?!x).*$"}, "a@b.example", "a"),
        ({"anyOf": [{"not": {}}, {"type": "string"}]}, "a", 1),
        ({"type": "object", "properties": {}}, {}, {"a": 1}),
    ],
)
def test_a_schema_means_what_pydantic_and_zod_mean_by_it(schema, right, wrong):
    fault = fault_finder(normal_form(schema))
    assert (fault(right), bool(fault(wrong))) == (None, True)


def test_a_new_key_inside_a_list_is_named():
    rows = [{"prompt": "a", "completion": {"items": [{"qty": n}]}} for n in range(9)]
    assert bookings.learnt(rows).correction({"items": [{"qyt": 2, "qty": 1}]}).new_keys == ("items.qyt",)


def test_erased_text_leaves_the_schema():
    kept = bookings.learnt(bookings.rows(200)).without(lambda text: text in ("fruit", "people"))
    assert fields(kept) == {"topic": 'one of "animal", "colour"', "word": "string copied from the prompt"}
    assert kept.json_schema["required"] == ["topic", "word"]


def test_a_right_null_earns_nothing_and_each_item_of_a_list_counts():
    expected = ['{"a": "x", "b": null, "c": [1, 2]}', '{"a": null, "b": null, "c": []}', '{"a": "y", "b": 0, "c": []}']
    nothing = ValueScores.overall(expected, [expected[1]] * 3)
    assert (nothing.expected, nothing.precision, nothing.f1.value) == (5, None, 0)
    given = ['{"a": "x", "b": null, "c": [2]}', "sorry", '{"a": "z", "b": 0, "c": []}']
    scores = ValueScores.overall(expected, given)
    assert [each.value for each in scores[1:]] == pytest.approx([3 / 5, 3 / 5, 3 / 5])
    assert ValueScores.by_field(expected, given)["c"].recall.value == 0.5
    assert JsonObjects().commonest(np.array([*expected, expected[1]], object)) == expected[1]


@pytest.mark.parametrize(
    ("expected", "given", "f1"),
    [
        ([{"n": "a", "q": 1}, {"n": "b", "q": 2}], [{"n": "b", "q": 2}, {"q": 1, "n": "a"}], 1),
        ([{"n": "a", "q": 1}, {"n": "b", "q": 2}], [{"n": "a", "q": 2}, {"n": "b", "q": 1}], 1 / 2),
        ([{"n": "a", "q": 1}, {"n": "b", "q": 2}], [{"n": "b", "q": 3}], 1 / 3),
        ([{"n": "a", "q": None}], [{"n": "a"}], 1),
        ([{"n": None}, "a"], [{"n": None}, "b"], 0),
        (["a"], ["a"] * 9, 1 / 5),
    ],
)
def test_the_items_of_lists_are_paired_and_their_fields_count(expected, given, f1):
    wanted, own = (np.array([json.dumps({"items": each})], object) for each in (expected, given))
    assert ValueScores.overall(wanted, own).f1.value == pytest.approx(f1)
    gated = Predictions(wanted, {"candidate": own}, JsonObjects().compared).counts("candidate", "field_f1")
    assert gated[0, 0, 0] / gated[0, 1, 0] == pytest.approx(f1)


def test_the_interval_of_f1_covers_the_truth():
    draw, covered = random.Random(0), 0
    for _ in range(200):
        given = [draw.choices(['{"a": 1, "b": 1}', '{"a": 2, "b": 2}', "{}"], [7, 2, 1])[0] for _ in range(30)]
        f1 = ValueScores.overall(['{"a": 1, "b": 1}'] * 30, given).f1
        covered += f1.low <= 2 * 0.7 / (1 + 0.9) <= f1.high
    assert 186 <= covered < 200


def test_each_field_ends_where_its_value_is_known_to_be_complete():
    text = '{"a": "}\\"", "b": {"c": 12, "d": {}}, "e.f": [{"g": 1}]}'
    ends = {path: text[end - 1 : end + 1] for path, end in field_ends(text).items()}
    assert ends == {"a": '""', "b.c": "2,", "b.d": "{}", '"e.f"': "}]"}
