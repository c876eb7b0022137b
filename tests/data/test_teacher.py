"""A teacher answers the rows that have no answer, once."""

import json
import time
import traceback
from collections import Counter

import numpy as np
import pytest
import tiny
from projects import exchange, wait_for
from stand_ins import ChatModel

from tunegate import InputError
from tunegate.data.ingest import ingest
from tunegate.data.ledger import Ledger
from tunegate.data.split import UsableRows
from tunegate.data.split import split as split_examples
from tunegate.errors import TransientError
from tunegate.pipeline.prepare import prepare
from tunegate.records import records_of
from tunegate.store import tables
from tunegate.store.replies import Replies

ROWS = tiny.pairs(40)
PROMPTS = [row["prompt"] for row in ROWS]
KEY = "sk-proj-the0very0secret"


def right(messages):
    return tiny.topic_of(messages[-1]["content"])


@pytest.fixture
def teacher(project):
    project.write("asked.jsonl", [{"prompt": prompt} for prompt in PROMPTS])
    with ChatModel(right).serving() as server:
        yield server


def pipeline_of(project, teacher, source="asked.jsonl", own=None, **overrides):
    return project.pipeline(data__source=source, data__teacher=teacher.settings | (own or {}), **overrides)


def taught(*arguments, **overrides):
    return ingest(pipeline_of(*arguments, **overrides), unanswered="ask")


def exchanges(records):
    return sorted(map(exchange, records_of(tables.read(records.table))), key=str)


def test_each_row_is_asked_once_a_few_at_a_time_and_again_only_of_another_teacher_or_prompt(project, teacher):
    def slowly(messages):
        wait_for(lambda: teacher.most_busy >= 3, 60)
        time.sleep(0.01)  # in which a fourth request could arrive
        return right(messages)

    teacher.answer = slowly
    first = taught(project, teacher, own={"concurrency": 3})
    assert (exchanges(first), len(teacher.requests), teacher.most_busy) == (sorted(ROWS, key=str), 40, 3)
    assert teacher.requests[0]["messages"][0] == {"role": "system", "content": "Name the topic."}

    project.write("asked.jsonl", [{"prompt": prompt} for prompt in reversed(PROMPTS)])
    assert taught(project, teacher, own={"max_tokens": 9, "timeout": 5}).fingerprint == first.fingerprint
    project.write("asked.jsonl", [{"prompt": prompt} for prompt in [*PROMPTS, "a new plum"]])
    taught(project, teacher)
    assert len(teacher.requests) == 41
    for count, own in enumerate([{"model": "other"}, {"system_prompt": "Think."}], 2):
        taught(project, teacher, own=own)
        assert len(teacher.requests) == 41 * count


@pytest.mark.parametrize(
    ("name", "content", "columns"),
    [
        ("a.csv", "id,message\n" + "".join(f"{n},{p}\n" for n, p in enumerate(PROMPTS)), None),
        ("a.csv", "text\r\n" + "\r\n".join(PROMPTS), None),
        ("a.csv", "prompt;answer\n" + "".join(f"{p}; \n" for p in PROMPTS), None),
        ("a.csv", "body,channel\n" + "".join(f"{p},mail\n" for p in PROMPTS), {"prompt": "body"}),
        ("a.csv", "body\n" + "\n".join(PROMPTS), {"prompt": "body", "completion": "intent"}),
        ("a.jsonl", [{"prompt": p, "completion": None} for p in PROMPTS], None),
        ("a.jsonl", [{"messages": [{"role": "user", "content": p}]} for p in PROMPTS], None),
        (
            "a.jsonl",
            [{"conversations": [{"from": "human", "value": p}, {"from": "gpt", "value": ""}]} for p in PROMPTS],
            None,
        ),
    ],
    ids=range(8),
)
def test_rows_without_answers_are_read_as_users_save_them(project, teacher, name, content, columns):
    assert exchanges(taught(project, teacher, project.write(name, content), data__columns=columns)) == sorted(
        ROWS, key=str
    )


@pytest.mark.parametrize("columns", [None, {"prompt": "text", "completion": "intent"}])
def test_a_column_that_may_have_peoples_answers_is_not_passed_over(project, teacher, columns):
    source = project.write("a.csv", "text,category\n" + "".join(f"{p},x\n" for p in PROMPTS))
    with pytest.raises(InputError, match=r'"category" may or may not hold the answers'):
        taught(project, teacher, source, data__columns=columns)
    assert not teacher.requests
    assert taught(project, teacher, source, data__columns=columns, data__ignore="category").account.rows.kept == 40


def test_unusable_answers_are_dropped_counted_and_not_paid_for_again(project, teacher):
    faults = [
        {"finish_reason": "length", "message": {"content": "fru"}},
        {"message": {"content": "<think>Hm.</think> "}},
        {"message": {"content": None, "refusal": "No."}},
        {"finish_reason": "content_filter", "message": {"content": "fruit"}},
        "I’m sorry, but I can’t help with that.",
        400,
        "a banned word",
    ]
    teacher.answer = lambda messages: (
        dict(zip(PROMPTS, faults, strict=False)).get(messages[-1]["content"]) or right(messages)
    )
    for requests in (40, 41):  # a rejection costs nothing, and may pass
        rows = taught(project, teacher, data__max_dropped=0.2, data__forbid="banned").account.rows
        dropped = {
            "teacher_cut_off": 1,
            "teacher_empty": 1,
            "teacher_refused": 3,
            "teacher_rejected": 1,
            "forbidden": 1,
        }
        assert (rows.kept, rows.dropped, len(teacher.requests)) == (33, dropped, requests)
    with pytest.raises(InputError, match=r"(?s)rows are unusable.*longer than data.teacher.max_tokens"):
        taught(project, teacher)
    teacher.answer = right
    assert taught(project, teacher, own={"max_tokens": 2000}).account.rows.kept == 39  # the stock refusal was whole
    assert len(teacher.requests) == 47


@pytest.mark.parametrize("fault", [429, 503, "slow", "cut"])
def test_a_passing_fault_is_retried(project, teacher, fault):
    tries = Counter()

    def flaky(messages):
        tries[prompt := messages[-1]["content"]] += 1
        return fault if prompt in PROMPTS[:2] and tries[prompt] == 1 else right(messages)

    teacher.answer = flaky
    assert exchanges(taught(project, teacher, own={"timeout": 0.5})) == sorted(ROWS, key=str)


def test_an_outage_fails_the_step_and_keeps_what_was_paid_for_under_the_same_cap(project, teacher):
    teacher.answer = lambda messages: 500 if len(teacher.requests) > 15 else right(messages)
    own = {"retries": 0, "concurrency": 1, "max_requests": 30}
    with Replies(project.home.replies).during_run():
        with pytest.raises(TransientError, match="does not answer"):
            taught(project, teacher, own=own)
        assert len(teacher.requests) < 25
        teacher.answer, teacher.requests = right, []
        rows = taught(project, teacher, own=own).account.rows
    assert (rows.kept, rows.dropped, len(teacher.requests)) == (30, {"not_asked": 10}, 15)
    assert (taught(project, teacher, own=own).account.rows.kept, len(teacher.requests)) == (40, 25)


def test_requests_that_are_all_rejected_are_asked_again_once_that_is_mended(project, teacher):
    teacher.answer = lambda messages: 400
    with pytest.raises(InputError, match=r"rejects the requests: .*It is 400"):
        taught(project, teacher)
    assert len(teacher.requests) <= 5 + 4 + 1  # in a row, in progress, and the greeting
    teacher.answer = right
    assert taught(project, teacher).account.rows.kept == 40


def test_only_the_named_key_is_sent_and_no_message_repeats_it(project, teacher, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "meant for another server")
    teacher.key = "the right one"
    with pytest.raises(InputError, match="no key was sent"):
        taught(project, teacher)
    with pytest.raises(InputError, match="set the environment variable TEACHER_KEY"):
        taught(project, teacher, own={"key_env": "TEACHER_KEY"})
    monkeypatch.setenv("TEACHER_KEY", f"{KEY}\n")
    with pytest.raises(InputError, match="Check the key in TEACHER_KEY") as wrong:
        taught(project, teacher, own={"key_env": "TEACHER_KEY"})
    assert (teacher.authorizations, len(teacher.requests) < 40) == ({"Bearer none", f"Bearer {KEY}"}, True)
    assert KEY not in "".join(traceback.format_exception(wrong.value))
    for own in ({"key_env": KEY}, {"url": f"http://me:{KEY}@host/v1"}, {"url": f"http://host?key={KEY}"}, {"key": KEY}):
        with pytest.raises(InputError) as pasted:
            pipeline_of(project, teacher, own=own)
        assert KEY not in str(pasted.value)


def test_check_counts_the_requests_and_makes_none(project, teacher):
    project.set(data=json.dumps({"source": "asked.jsonl", "teacher": teacher.settings | {"key_env": "UNSET_KEY"}}))
    summary = project.json("check")
    assert (summary["teacher_requests"], teacher.requests) == (40, [])
    assert all(part in str(summary["notes"]) for part in ("would make 40 requests", "UNSET_KEY"))
    taught(project, teacher)
    assert project.json("check")["teacher_requests"] == 0


@pytest.mark.parametrize("rows", [tiny.pairs(200), tiny.free_text(200)], ids=["labels", "free text"])
def test_the_gate_gets_peoples_answers_alone_once_there_are_enough(project, teacher, rows):
    def split(answered):
        asked = [{"prompt": row["prompt"]} for row in rows]  # also those that people have answered
        pipeline = pipeline_of(project, teacher, project.write("mixed.jsonl", rows[:answered] + asked))
        return prepare(pipeline, unanswered="ask")

    many = split(60)
    assert (len(teacher.requests), many.splits.model_labelled()[1]) == (140, 0)
    assert (28 <= many.splits.validation_rows <= 55, many.splits.model_labelled()[0] > 120) == (True, True)
    usable = UsableRows.of(many.examples, many.pipeline)
    assert not np.isin(usable.keys.ids[usable.unseen_by([])], usable.records.model_labelled_ids()).any()
    few = split(0).splits
    assert few.model_labelled()[1] > 20
    # People then label rows that a champion has mostly trained on, which would leave the gate a handful.
    later = split_examples(many.examples, Ledger.read(few.ledger), many.pipeline)
    assert (later.validation_rows, later.model_labelled()[1] > 0) == (few.validation_rows, True)


def test_a_sample_keeps_peoples_answers_first(project, teacher):
    source = project.write("mixed.jsonl", ROWS[:25] + [{"prompt": row["prompt"]} for row in tiny.pairs(400)[40:]])
    assert (taught(project, teacher, source, data__max_examples=30).account.rows.kept, len(teacher.requests)) == (30, 5)


def test_an_answer_with_erased_text_is_neither_kept_nor_asked_for_again(project, teacher):
    teacher.answer = lambda messages: "Ask Ada Byron." if messages[-1]["content"] == PROMPTS[0] else right(messages)
    for _ in range(2):
        rows = taught(project, teacher, data__exclude=project.write("gone.txt", "ada byron")).account.rows
        assert (rows.dropped, len(teacher.requests)) == ({"erased": 1}, 40)
    assert b"Byron" not in project.home.replies.read_bytes()


def test_earlier_turns_and_tools_reach_the_teacher_and_its_call_is_learnt(project, teacher):
    tools = [{"type": "function", "function": {"name": "look", "parameters": {}}}]
    call = {"id": "x", "type": "function", "function": {"name": "look", "arguments": '{"at": 1}'}}
    earlier = [{"role": "user", "content": "Hi"}, {"role": "assistant", "tool_calls": [call]}]
    earlier += [{"role": "tool", "tool_call_id": "x", "content": "ok"}, {"role": "assistant", "content": "Hello"}]
    rows = [{"messages": [*earlier, {"role": "user", "content": prompt}], "tools": tools} for prompt in PROMPTS]
    teacher.answer = lambda messages: {
        "finish_reason": "tool_calls",
        "message": {"content": None, "tool_calls": [call]},
    }
    record = next(records_of(tables.read(taught(project, teacher, project.write("a.jsonl", rows)).table)))
    sent = teacher.requests[0]
    assert (sent["tools"], sent["messages"][2]["tool_calls"][0]["function"]) == (tools, call["function"])
    assert sent["messages"][3]["tool_call_id"] == sent["messages"][2]["tool_calls"][0]["id"]
    assert [each.get("weight") for each in record["messages"] if each["role"] == "assistant"] == [0, 0, None]
    assert record["messages"][-1]["tool_calls"][0]["function"] == {"name": "look", "arguments": {"at": 1}}


def as_a_reasoning_model(request):
    if "max_tokens" in request:
        return 400, {"message": "'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."}
    if "temperature" in request:
        return 400, {"message": "'temperature' does not support 0 with this model.", "code": "unsupported_value"}
    return None


def test_the_limit_is_sent_under_the_name_that_every_server_knows(project, teacher):
    taught(project, teacher)
    assert {(each["max_tokens"], each["temperature"]) for each in teacher.requests} == {(1024, 0)}


def test_a_default_that_the_server_refuses_is_given_up_and_the_users_own_is_not(project, teacher):
    teacher.refusal = as_a_reasoning_model
    assert exchanges(taught(project, teacher)) == sorted(ROWS, key=str)
    assert (len(teacher.requests) <= 40 + 2 * 4, teacher.requests[-1]["max_completion_tokens"]) == (True, 1024)
    teacher.requests = []
    with pytest.raises(InputError, match="'temperature' does not support"):
        taught(project, teacher, own={"temperature": 0.5})
    assert len(teacher.requests) < 20


def test_rows_that_are_rejected_one_after_another_do_not_fail_the_others(project, teacher):
    def but_the_first_six(messages):
        return 400 if 0 < len(teacher.requests) <= 7 and messages[-1]["content"] != "Hello" else "fruit"

    teacher.answer = but_the_first_six
    rows = taught(project, teacher, own={"concurrency": 1}, data__max_dropped=0.2).account.rows
    assert (rows.kept, rows.dropped) == (34, {"teacher_rejected": 6})


def test_an_account_without_quota_is_named_and_not_retried(project, teacher):
    teacher.refusal = lambda request: (429, {"message": "You exceeded your quota.", "code": "insufficient_quota"})
    with pytest.raises(InputError, match="has no quota left"):
        taught(project, teacher, own={"concurrency": 1})
    assert len(teacher.requests) == 1
