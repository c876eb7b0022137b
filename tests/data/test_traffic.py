"""Which of the fallback's answers are trained on, which are evidence, and how long they stay."""

import json
import sqlite3
import time
import uuid
from contextlib import closing

import pytest
import tiny
from large_model import OTHER, ROUTING, conversation
from projects import NAME, exchange

from tunegate import InputError
from tunegate.config.loading import Config
from tunegate.data.calls import Form, call_key
from tunegate.data.columns.layouts import NO_PRECEDENT, Precedent
from tunegate.data.exclusion import Exclusion
from tunegate.data.ingest import ingest
from tunegate.evaluation.sample import SampledRequests
from tunegate.pipeline.erase import _erased_requests
from tunegate.records import records_of
from tunegate.store import tables
from tunegate.store.exchanges import FALLBACK, Exchange
from tunegate.store.traffic import Traffic, expire_requests, mask_logged_requests

TRAFFIC = {"traffic": True}
ROWS = tiny.pairs(90)
TOPIC = {"type": "object", "properties": {"topic": {"enum": list(tiny.TOPICS)}}, "required": ["topic"]}
AS_JSON = {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": TOPIC}}}
AS_CALL = {"tools": [{"type": "function", "function": {"name": "f", "parameters": TOPIC}}], "tool_choice": "required"}


@pytest.fixture
def project(classifying):
    classifying.set(data="{source: {traffic: true}}", endpoint="{fallback: {url: 'http://127.0.0.1:9/v1', model: big}}")
    return classifying


def log(project, rows, system=ROUTING, *, sampled=False, options=None, age=0, **more):
    def logged(row):
        at, answer = time.time() - age, row["completion"]
        own = {
            "chat": {"messages": conversation(row["prompt"], system)} | ({"options": options} if options else {}),
            "answer": answer if isinstance(answer, dict) else {"role": "assistant", "content": answer},
            "call": call_key(system, Form(options or {}), {}),
            "sampled_at": at if sampled else None,
        }
        return Exchange(**{"id": uuid.uuid4().hex, "at": at, "version": FALLBACK, "fallback": "big"} | own | more)

    Traffic.of(project.pipeline()).record(*(found := list(map(logged, rows))))
    return found


def learnt(project, source=TRAFFIC, **overrides):
    return sorted(map(exchange, project.records(source, **overrides)), key=str)


def answered(rows, answer):
    return [row | {"completion": answer(row)} for row in rows]


def test_only_the_fallbacks_whole_answers_outside_the_sample_are_trained_on(project):
    log(project, ROWS[:40])
    log(project, ROWS[40:50], sampled=True)
    log(project, ROWS[50:60], version=1, fallback=None)
    for at, problem in enumerate(("cut_off", "refused", "empty", "unreadable")):
        log(project, ROWS[60 + at :][:1], problem=problem)
    records = project.ingest(TRAFFIC)
    assert learnt(project) == sorted(ROWS[:40], key=str)
    assert records.account.rows.dropped == {"sampled": 10, "cut_off": 1, "refused": 2, "unreadable_request": 1}
    assert list(map(exchange, records_of(tables.read(records.traffic.sample)))) == ROWS[40:50]
    assert (len(records.model_labelled_ids()), records.traffic.models) == (40, ["big"])


def test_a_repeated_message_stays_on_the_side_of_its_first_request_and_has_its_latest_answer(project):
    log(project, ROWS[:30], age=9)
    log(project, ROWS[30:40], sampled=True, age=9)
    log(project, changed := answered(ROWS[:5], lambda row: "animal"), sampled=True)
    log(project, ROWS[30:40])
    assert learnt(project) == sorted(changed + ROWS[5:30], key=str)


def test_peoples_rows_and_corrections_win_whatever_the_system_prompt(project):
    first, *_ = log(project, ROWS[:40])
    Traffic.of(project.pipeline()).add_feedback({first.id: ("other", None)})
    people = [{"prompt": f"{row['prompt'].capitalize()}.", "completion": "other"} for row in ROWS[1:4]]
    found = learnt(project, [project.write("people.jsonl", people), TRAFFIC])
    assert found == sorted([ROWS[0] | {"completion": "other"}, *people, *ROWS[4:40]], key=str)


def test_an_applications_other_calls_are_not_learnt_and_a_reworded_prompt_is(project):
    log(project, ROWS[:30])
    log(project, ROWS[30:40], "Route this.")
    log(project, answered(ROWS, lambda row: f"Thank you for saying {row['prompt']}"), OTHER)
    log(project, answered(ROWS[:20], lambda row: "yes"), "Is it urgent?")
    log(project, answered(ROWS[:20], lambda row: "fruit"), "Which topic is the least fitting?")
    assert learnt(project) == sorted(ROWS[:40], key=str)
    shown = " ".join(project.invoke("check", NAME).stdout.split())
    assert f"with the system prompt “{ROUTING}”" in shown
    assert "3 other kinds of call" in shown
    replies = {"method": "sft", "model": "any", "data__answers": "text"}
    assert {row["completion"][:9] for row in learnt(project, **replies)} == {"Thank you"}
    assert {row["completion"] for row in learnt(project, data__system_prompt="Is it urgent?")} == {"yes"}


@pytest.mark.parametrize("options", [AS_JSON, AS_CALL])
def test_a_label_is_learnt_without_the_schema_or_the_call_around_it(project, options):
    def wrapped(row):
        text = json.dumps({"topic": row["completion"]})
        call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": text}}
        return {"role": "assistant", "content": "", "tool_calls": [call]} if options is AS_CALL else text

    log(project, answered(ROWS[:30], wrapped), options=options)
    assert learnt(project) == learnt(project, method="sft") == sorted(ROWS[:30], key=str)


def test_reworded_and_renumbered_repeats_are_one_message_in_the_sample(project):
    log(project, ROWS[:30])
    long = "I ordered a crate of the green apple from your shop last week and it has still not come to my house"
    prompts = [f"Where is apple number {n}?" for n in range(100)] + [
        f"{long} {a}{b}" for a in "abcdefghij" for b in "klmnopqrst"
    ]
    log(project, [{"prompt": prompt, "completion": "fruit"} for prompt in prompts] + ROWS[30:40], sampled=True)
    messages = SampledRequests(project.pipeline(), project.ingest(TRAFFIC), 0).messages
    assert (len(set(messages[:100])), len(set(messages[200:]))) == (1, 10)
    assert len(set(messages[100:200])) <= 3, "MinHash misses a pair now and then"


def test_the_answers_that_are_learnt_outlast_the_retention_and_no_others(project):
    old, traffic = 40 * 86400, Traffic.of(project.pipeline())
    kept = log(project, ROWS[:30], age=old)
    others = log(project, answered(ROWS[:5], lambda row: f"We thank you for {row['prompt']}"), OTHER, age=old)
    log(project, ROWS[30:35], age=old, version=1, fallback=None)
    kept += log(project, ROWS[35:40], age=old, problem="refused", sampled=True, tried=1, differs=True, threshold=0.9)
    working = project.config.read_text()
    project.set(gate="{confidence: 7}")
    for pipeline in (Config(project.config).for_use(NAME), Config(project.config, working.encode()).pipeline(NAME)):
        expire_requests(pipeline)
        assert {each.id for each in traffic.requests()} == {each.id for each in kept + others}
    project.config.write_text(working)
    for champion, left in ((NO_PRECEDENT, kept + others), (Precedent(calls=[kept[0].call]), kept)):
        expire_requests(project.pipeline(), ingest(project.pipeline(), precedent=champion).traffic.learnt)
        assert {each.id for each in traffic.requests()} == {each.id for each in left}
    project.set(data="{source: data}")
    expire_requests(project.pipeline())
    assert (list(traffic.requests()), len(traffic.trials(1, [kept[0].call], 0))) == ([], 5)


def test_a_log_from_before_data_redact_is_masked_and_a_masked_user_can_be_erased(project):
    log(project, [{"prompt": "an apple for ana@example.com", "completion": "fruit"}], user="bo@example.com")
    log(project, ROWS[:30])
    project.set(data="{source: {traffic: true}, redact: [email], exclude: erased.txt}", gate="{confidence: 7}")
    mask_logged_requests(Config(project.config).for_use(NAME))
    assert b"example.com" not in b"".join(path.read_bytes() for path in project.root.glob(".tunegate/endpoint/*"))
    project.set(gate=None)
    for entry in ("Bo@example.com", "ana@example.com"):
        project.write("erased.txt", entry)
        [erased] = _erased_requests(project.pipeline(), Exclusion.of(project.pipeline()))
        assert erased.chat["messages"][-1]["content"] == "an apple for EMAIL_1"


def test_half_a_character_does_not_stop_the_log(project):
    project.set(data="{source: {traffic: true}, redact: true}")
    log(project, [{"prompt": '{"text": "a@b.co \\ud83d"}', "completion": "fruit \ud83d"}])
    [found] = Traffic.of(project.pipeline()).requests()
    assert (found.chat["messages"][-1]["content"], found.answer["content"]) == (
        '{"text": "EMAIL_1 \\ud83d"}',
        "fruit ?",
    )


def test_the_champions_job_stays_the_job_whatever_grows_or_is_corrected(project):
    [own, *_] = log(project, ROWS[:30])
    [other, *_] = log(project, answered(ROWS, lambda row: str(len(row["prompt"]) % 2)), "Moderate.")
    Traffic.of(project.pipeline()).add_feedback({other.id: ("A long reply to one person.", None)})
    found = ingest(project.pipeline(), precedent=Precedent(calls=[own.call]))
    assert (found.traffic.calls, found.account.rows.kept, found.answers.kind) == ([own.call], 30, "labels")


def test_answers_from_before_a_change_are_left_out_once_there_are_as_many_later_ones(project):
    log(project, ROWS[:20], fallback="earlier")
    log(project, ROWS[20:40], age=100)
    champion = Precedent(changed_at=time.time() - 50)
    for rows, kept in ((ROWS[40:79], 79), (ROWS[79:80], 40)):
        log(project, rows)
        assert ingest(project.pipeline(), precedent=champion).account.rows.kept == kept


def test_the_table_of_release_0_2_0_gains_its_columns_and_keeps_its_rows(project):
    [before] = log(project, ROWS[:1], version=1, fallback=None, call=None)
    with closing(sqlite3.connect(project.home.traffic)) as database:
        for index in ("sampled_at", "doubts", "out_of_scope", "differs"):
            database.execute(f"DROP INDEX tunegate_requests_1_{index}")
        for name in [row[1] for row in database.execute("PRAGMA table_info(tunegate_requests_1)")][16:]:
            database.execute(f"ALTER TABLE tunegate_requests_1 DROP COLUMN {name}")
    [after] = log(project, ROWS[1:2], sampled=True)
    assert sorted(Traffic.of(project.pipeline()).requests(), key=lambda each: each.at) == [before, after]


@pytest.mark.parametrize(
    ("overrides", "problem"),
    [
        ({}, "what endpoint.fallback has answered"),
        ({"data__validation_source": TRAFFIC}, "mostly the champion's hard cases"),
        ({"method": "dpo"}, "the traffic has no bad answers"),
        ({"endpoint__log": False}, "cannot be switched off"),
        ({"endpoint__fallback__sample": 0}, "sample: should be greater than 0"),
        ({"endpoint__fallback__max_disagreement": 5}, "should be less than 1"),
        ({"data__redact": ["name"]}, "should be 'email', 'phone', 'card' or 'iban'"),
    ],
)
def test_a_setting_that_cannot_work_is_refused_with_its_cause(project, overrides, problem):
    with pytest.raises(InputError, match=problem):
        project.ingest(TRAFFIC, **overrides)
