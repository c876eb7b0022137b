"""Public formats, and the layouts of bug reports. The rows in exports/ are model-written."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
import tiny
import yaml

from tunegate import InputError
from tunegate.store import parallel

EXPORTS = Path(__file__).parent / "exports"
ASKED, SAID, BAD = "Where is the red kettle?", "The red kettle is on shelf 1.", "No idea, go away."
STOCK = "The stock list of the shop."
PLAIN = f"user\n{ASKED}"
SHOP = f"system\nYou help in a hardware shop.\n{PLAIN}"
SECOND_TRY = f"{PLAIN}\nassistant\n{BAD}\nuser\nPlease look again."
QWEN = {"model__chat_template": str(tiny.TEMPLATES / "qwen2_5.jinja")}


def checked(project, source, **settings):
    settings = {"data__system_prompt": None, "model__chat_template": None} | settings
    return project.prepare(str(source), **settings).summary(show=99)


def kettle(summary):
    """What the model reads before its last answer about the red kettle, and all that is trained."""
    sample = next(each for each in summary.examples if ASKED in each.text)
    text, *trained = (re.sub(r"<\|im_(start|end)\|>", "", each) for each in (sample.text, *sample.trained))
    return text.rpartition("\nassistant\n")[0], trained


@pytest.mark.parametrize(
    ("folder", "prompt", "answer", "note"),
    [
        ("bedrock-converse", SHOP, SAID, None),
        ("gemini-contents", SHOP, SAID, None),
        ("cohere-roles", SHOP, SAID, None),
        ("llamafactory-v1-parts", PLAIN, SAID, None),
        ("csv-turns-as-json", PLAIN, SAID, None),
        ("trace-export", PLAIN, SAID, None),
        ("csv-turns-as-python", PLAIN, SAID, "holds a conversation"),
        ("text-already-templated", PLAIN, SAID, "holds a conversation"),
        ("kto-label-false", PLAIN, SAID, "marked as bad"),
        *((f"turn-marked-{flag}", SECOND_TRY, SAID, None) for flag in ("loss", "train", "loss-weight", "loss-mask")),
        ("loss-mask-column", SECOND_TRY, SAID, None),
        ("multiple-choice-letters", f"{PLAIN}\n\nA. On the roof\nB. {SAID}\nC. In the van\nD. By the till", "B", None),
        ("folder-of-splits", f"{PLAIN} (train)", f"{SAID} (train)", "name it in data.validation_source"),
        ("output-is-a-ranked-list", PLAIN, json.dumps([SAID, BAD]), "the answer is a list, and is trained as JSON"),
    ],
)
def test_an_export_trains_what_it_means(project, folder, prompt, answer, note):
    summary = checked(project, EXPORTS / folder)
    assert (summary.rows.kept, kettle(summary)) == (24, (prompt, [answer]))
    notes = [each for each in summary.notes if "held-out" not in each]
    assert [note in each for each in notes] == [True] * bool(note)


def test_calls_in_tags_are_trained_and_their_results_are_not(project, tmp_path):
    model = str(tiny.save_model(tmp_path / "long", max_position_embeddings=1024))
    prompt, trained = kettle(checked(project, EXPORTS / "hermes-tools", model=model, **QWEN))
    assert trained == ['<tool_call>\n{"name": "find_shelf", "arguments": {"code": 1}}\n</tool_call>', SAID]
    assert prompt.count("<tool_response>") == 1


def test_the_last_turn_stands_against_a_rejected_response(project):
    samples = checked(project, EXPORTS / "messages-and-rejected-response", method="dpo").examples
    assert [each.trained for each in samples if ASKED in each.text] == [[f"{SAID}<|im_end|>"], [f"{BAD}<|im_end|>"]]


@pytest.mark.parametrize(
    ("folder", "settings", "cause"),
    [
        ("image-placeholder", {}, r"24 not_text.*a picture"),
        ("rejected-list", {"method": "dpo"}, r"rejected answer is a list.*rejected\[0\]"),
        (
            "adjacent-answers-qwen3",
            {"model__chat_template": str(tiny.TEMPLATES / "qwen3.jinja")},
            "assistant turns are adjacent",
        ),
        ("oasst-message-tree", {}, "each row is one message"),
        ("csv-without-header", {}, "no header. Add a line"),
        ("answer-ends-with-eos", {}, r"ends in the model's end token <\|im_end\|>.*Remove it"),
    ],
)
def test_a_refusal_names_the_cause_and_suggests_no_columns(project, folder, settings, cause):
    with pytest.raises(InputError, match=f"(?s){cause}") as refusal:
        checked(project, EXPORTS / folder, **settings)
    assert "data.columns: " not in str(refusal.value)


def suggestions(project, source, **settings):
    with pytest.raises(InputError) as refusal:
        project.ingest(str(source), **settings)
    return list(map(yaml.safe_load, re.findall(r"data\.columns: (.*)", str(refusal.value)))), str(refusal.value)


def test_the_advice_keeps_the_passage_and_shows_its_example(project):
    [columns], message = suggestions(project, EXPORTS / "squad-columns")
    assert f"That trains “shelf 1” as the answer to “{ASKED} Stock list. {SAID}”" in message
    summary = checked(project, EXPORTS / "squad-columns", data__columns=columns)
    assert kettle(summary) == (f"{PLAIN}\n\nStock list. {SAID}", ["shelf 1"])


def rows_of(project, make, name="rows.jsonl"):
    """24 rows, each made of its number, a question and its answer."""
    originals = map(json.loads, (EXPORTS / "rejected-list/rows.jsonl").read_text().splitlines())
    rows = [make(n, row["prompt"], row["chosen"]) for n, row in enumerate(originals)]
    return project.write(name, rows) if name.endswith("jsonl") else tiny.write_csv(project.root / name, rows).name


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (
            lambda n, q, a: {"text": q, "status": ["open", "closed"][n % 2]},
            [{"prompt": "text", "completion": "status"}],
        ),
        (
            lambda n, q, a: {"text": q, "count": n * n * n, "shop": "Porto"},
            [{"prompt": "text", "completion": "count"}, {"text": "text"}],
        ),
        (lambda n, q, a: {"input_ids": [n, 1], "attention_mask": [1, 1], "labels": [n, 1]}, []),
        (lambda n, q, a: {"prompt": q, "model": f"m{n % 2}", "n": n, "shop": "Porto"}, []),
        (lambda n, q, a: {"prompt": q, "first": a, "second": BAD + a}, []),
        (
            lambda n, q, a: {"ask": {"body": q, "id": n}, "told": {"text": a}},
            [{"prompt": "ask.body", "completion": "told.text"}],
        ),
        (
            lambda n, q, a: {"subject": q, "body": a, "category": "ab"[n % 2], "system": "S"},
            [{"prompt": "body", "input": "subject", "completion": "category", "system": "system"}],
        ),
        (
            lambda n, q, a: {"Question": q, "Best Answer": a, "Category": "ab"[n % 2]},
            [{"prompt": "Question", "completion": "Best Answer"}],
        ),
        (lambda n, q, a: {"cevap": a, "soru": q}, []),
        (lambda n, q, a: {"src": [q, q], "tgt": [BAD, a], "label": [0, 1]}, []),
        (
            lambda n, q, a: {"dialogue": f"User: {q}\nAgent: Hm.", "summary": a},
            [{"prompt": "dialogue", "completion": "summary"}],
        ),
        (lambda n, q, a: {"article": a, "summary": q}, [{"prompt": "article", "completion": "summary"}]),
    ],
)
def test_advice_is_given_only_where_the_rows_leave_no_doubt(project, make, expected):
    source = rows_of(project, make)
    assert suggestions(project, source)[0] == expected
    assert all(len(project.records(source, data__columns=columns)) == 24 for columns in expected)


def test_no_advice_guesses_which_of_two_answers_is_the_better(project):
    source = rows_of(
        project, lambda n, q, a: {"prompt": q, "response_a": a, "response_b": a + "!", "winner": "ab"[n % 2]}
    )
    assert suggestions(project, source, method="dpo")[0] == []


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.csv"])
def test_a_path_leads_into_nested_rows_and_a_column_with_a_dot_or_a_space_keeps_its_name(project, name):
    def make(n, q, a):
        log = {"events": [{"kind": "draft", "said": BAD}, {"kind": "sent", "said": a}]}
        return {"ticket.body": q, "ticket": "x", "The log": json.dumps(log) if "csv" in name else log}

    source, columns = rows_of(project, make, name), {"prompt": "ticket.body"}
    found = checked(
        project, source, data__columns=columns | {"completion": """"The log".events[?kind=='sent'] | [0].said"""}
    )
    assert kettle(found) == (PLAIN, [SAID])
    with pytest.raises(InputError, match=r"(?s)as a path it finds nothing.*Correct data.columns.completion"):
        project.ingest(source, data__columns=columns | {"completion": '"The log".evnts[0]'})


@pytest.mark.parametrize(
    ("mark", "reason"),
    [
        ({"split": ["train", "Test"]}, "marked_test"),
        ({"is_test": ["FALSE", "TRUE"]}, "marked_test"),
        ({"kto_tag": [True, False]}, "marked_bad"),
        ({"Feedback": ["", "thumbs_down"]}, "marked_bad"),
        ({"is_wrong": [0, 1]}, "marked_bad"),
    ],
)
def test_a_marked_row_is_left_out_unless_its_column_is_ignored(project, mark, reason):
    [(name, values)] = mark.items()
    source = rows_of(project, lambda n, q, a: {"question": q, "answer": a, name: values[n < 3]}, "rows.csv")
    records = project.ingest(source)
    assert (records.account.rows.dropped, records.notes[0].startswith("In 3 rows (first rows.csv:2)")) == (
        {reason: 3},
        True,
    )
    assert project.ingest(source, data__ignore=name).account.rows.kept == 24


def test_rows_that_are_given_as_held_out_may_be_marked_as_test_data(project):
    held = rows_of(project, lambda n, q, a: {"question": q, "answer": a, "split": "test"}, "test.jsonl")
    records = project.ingest(data__validation_source=held)
    assert (records.given, records.notes) == (24, [])


def chat(q, a, **flags):
    return [{"role": "user", "content": q}, {"role": "assistant", "content": a, **flags}]


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda n, q, a: {"question": q, "answer": a, "label": n % 2}, '"label" is “0”, which may mark'),
        (lambda n, q, a: {"messages": chat(q, a), "context": "Stock list."}, '"context" seems to hold its input'),
        (lambda n, q, a: {"question": q, "answer": a, "document": f"Stock list, page two. {a}"}, "hold a passage"),
        (lambda n, q, a: {"prompt": q, "response": a, "tool_calls": [{"name": "find"}]}, "hold a tool call"),
        (lambda n, q, a: {"messages": chat(q, a, train_detail=[{"begin": 0}])}, 'the key "train_detail"'),
        (lambda n, q, a: {"messages": chat(q, a), "loss_mask": [0, 0, 0, 1, 1]}, "its mask"),
        (lambda n, q, a: {"messages": chat(q, a), "mask": [1, 0]}, "its mask"),
        (lambda n, q, a: {"question": q, "choices": ["x", a], "answer": 1}, "count from 0 or from 1"),
        (lambda n, q, a: {"question": q, "answer": a, "image": "shelf.png"}, 'a picture or a sound in "image"'),
        (lambda n, q, a: {"prompt": f"<|im_start|>user\n{q}<|im_end|>", "completion": a}, "already templated"),
    ],
)
def test_a_field_of_unsure_meaning_is_refused_by_name(project, make, named):
    with pytest.raises(InputError, match=named):
        checked(project, rows_of(project, make))


def test_named_columns_stand_and_what_they_leave_out_is_pointed_out(project):
    source = rows_of(project, lambda n, q, a: {"q": q, "a": a, "context": "Stock list.", "label": int(n > 2)})
    found = checked(project, source, data__columns={"prompt": "q", "completion": "a", "label": "label"})
    assert found.rows.dropped == {"marked_bad": 3}
    assert '"context" seems to hold its input, and is not read' in found.notes[1]


@pytest.mark.parametrize(
    "options",
    [
        ["Roof", "Shelf"],
        "['Roof', 'Shelf']",
        "['Roof' 'Shelf']",
        "array(['Roof', 'Shelf'], dtype=object)",
        {"text": ["Roof", "Shelf"], "label": ["A", "B"]},
        {"A": "Roof", "B": "Shelf"},
    ],
)
def test_a_passage_and_options_are_in_the_prompt_once(project, options):
    source = rows_of(project, lambda n, q, a: {"article": STOCK, "question": q, "choices": options, "answerKey": "B"})
    assert kettle(checked(project, source)) == (f"{PLAIN}\n\n{STOCK}\n\nA. Roof\nB. Shelf", ["B"])
    source = rows_of(
        project,
        lambda n, q, a: {
            "article": STOCK,
            "question": f"{STOCK} {q} (A) Roof (B) Shelf",
            "choices": options,
            "answer": "B",
        },
    )
    assert kettle(checked(project, source))[0] == f"user\n{STOCK} {ASKED} (A) Roof (B) Shelf"


@pytest.mark.parametrize(
    "answer",
    [
        {"role": "admin", "content": "x"},
        {"role": "user", "name": "Ana"},
        {"from": "Porto", "value": 3},
        {"text": "kettle"},
        {"message": "Done", "output": {"content": ["x"]}},
        {"speaker": "agent", "text": "Hello"},
        {"type": "agent", "content": "Hello", "urgent": True},
        {"text": "x", "answer_start": 3, "sure": True},
        [{"speaker": "agent", "text": "Hello"}, {"speaker": "customer", "text": "Hi"}],
        [{"type": "text", "text": "Buy", "x": 3}],
        [{"type": "product", "text": "kettle"}],
        [{"text": "kettle"}],
        chat("Write a dialogue.", "Like this one."),
    ],
    ids=str,
)
@pytest.mark.parametrize("is_text", [True, False])
def test_an_answer_in_json_stays_as_it_was_written(project, answer, is_text):
    records = project.records(
        rows_of(project, lambda n, q, a: {"prompt": q, "completion": json.dumps(answer) if is_text else answer})
    )
    assert records[0] == {"messages": chat(ASKED, json.dumps(answer))}


def test_a_large_file_is_read_from_the_cache_until_it_or_the_settings_change(project, monkeypatch):
    rows = [row | {"completion": [row["completion"]], "note": "x" * 2000} for row in tiny.pairs(160)]
    source = project.write("rows.jsonl", [*rows, {"prompt": "No answer"}])
    first = project.ingest(source)
    with monkeypatch.context() as patch:
        patch.delattr("tunegate.data.reading.Converter")
        assert project.ingest(source) == first
    assert len(first.notes) == first.account.rows.dropped["malformed"] == 1
    assert project.ingest(source, data__forbid="apple", data__max_dropped=1).account.rows.kept < 160
    assert project.ingest(project.write("rows.jsonl", rows[1:])).account.rows.kept == 159


def test_a_mark_among_the_metadata_counts_too(project):
    source = rows_of(
        project, lambda n, q, a: {"input_text": q, "output_text": a, "meta": {"split": "dev" if n < 3 else "train"}}
    )
    assert project.ingest(source).account.rows.dropped == {"marked_test": 3}


def test_several_processes_give_the_same_examples_and_the_same_refusal(project, monkeypatch):
    source = project.write("rows.jsonl", tiny.pairs(900))
    alone = project.prepare(source).splits
    tables_made = [path.read_bytes() for path in (alone.train, alone.validation)]
    shutil.rmtree(project.home.cache)
    monkeypatch.setattr(parallel, "FEWEST_ROWS", 1)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1})
    shared = project.prepare(source).splits
    assert [path.read_bytes() for path in (shared.train, shared.validation)] == tables_made
    with pytest.raises(InputError, match=r"rows.jsonl:1: the chat template silently leaves out"):
        project.prepare(str(EXPORTS / "hermes-tools"))


@pytest.mark.parametrize(
    "beside",
    [
        {"options": {"temperature": 0.7}, "article": "KB-1", "support": "tier 1"},
        {"choices": [{"index": 0, "message": {"role": "assistant", "content": SAID}}]},
        {"subset": "dev", "author": "Claude", "weight": 3},
    ],
    ids=str,
)
def test_a_column_that_only_has_the_name_of_a_part_or_a_mark_changes_nothing(project, beside):
    source = rows_of(
        project,
        lambda n, q, a: {"prompt": q, "response": a} | beside | ({"subset": "sales"} if n % 2 else {"subset": "dev"}),
    )
    assert (
        project.ingest(source).fingerprint
        == project.ingest(rows_of(project, lambda n, q, a: {"q": q, "a": a})).fingerprint
    )


def test_a_prompt_that_is_given_as_turns_keeps_its_passage(project):
    source = rows_of(project, lambda n, q, a: {"prompt": chat(q, a)[:1], "context": STOCK, "completion": a})
    assert kettle(checked(project, source)) == (f"{PLAIN}\n\n{STOCK}", [SAID])


def test_a_blank_label_does_not_make_classes_of_true_and_false(project):
    source = rows_of(
        project, lambda n, q, a: {"prompt": q, "completion": a, "label": "" if n == 9 else n > 2}, "rows.csv"
    )
    assert project.ingest(source).account.rows.dropped == {"marked_bad": 3}


@pytest.mark.parametrize(
    ("names", "read"),
    [
        ("TrainData TestData", 1),
        ("trainset devset", 1),
        ("train/part-1 test/part-1", 1),
        ("train-tickets dev-tools", 2),
    ],
)
def test_a_file_is_test_data_if_its_name_is_that_of_the_training_data_but_for_one_word(project, names, read):
    for seed, name in enumerate(names.split()):
        project.write(f"own/{name}.jsonl", tiny.pairs(20, seed))
    records = project.ingest("own")
    assert (len(records.sheets), "data.validation_source" in records.notes[0]) == (read, True)


def test_a_class_number_beside_its_name_is_no_verdict(project):
    source = rows_of(project, lambda n, q, a: {"text": q, "label": n % 2, "label_text": ["ham", "spam"][n % 2]})
    assert len(project.records(source, data__columns={"prompt": "text", "completion": "label_text"})) == 24
