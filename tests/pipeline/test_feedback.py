"""From the endpoint's traffic back into training, and the canary."""

import csv
import json
import os
import re
import shutil
import sqlite3
import time
from contextlib import closing

import numpy as np
import openpyxl
import pytest
import tiny
from endpoints import FRUIT, endpoint
from projects import NAME, exchange, wait_for
from servers import fill, small_disk
from versions import add_version, verdicts

from tunegate import InputError
from tunegate.answers.base import Correction, FreeText
from tunegate.answers.json_objects import JsonObjects
from tunegate.answers.labels import Labels
from tunegate.data.ingest import ingest
from tunegate.data.split import UsableRows
from tunegate.pipeline.prepare import prepare_as_next_run
from tunegate.records import records_of
from tunegate.serving import request_log
from tunegate.store import tables
from tunegate.store.endpoint import remember_log_settings
from tunegate.store.exchanges import Exchange
from tunegate.store.review_queue import ReviewQueue
from tunegate.store.traffic import Traffic

WITH_FEEDBACK = "{source: [data, {feedback: true}], system_prompt: Name the topic.}"


def logged(project, prompts, answer="fruit", **more):
    """Requests in the log, with their ids."""
    traffic, ids = Traffic.of(project.pipeline()), []
    for prompt in prompts:
        chat = {"messages": [{"role": "user", "content": prompt}]}
        own = {"id": f"chatcmpl-{time.time_ns()}", "at": time.time(), "version": 1, "chat": chat}
        traffic.record(Exchange(**own | {"answer": {"role": "assistant", "content": answer}} | more))
        ids.append(own["id"])
    return ids


def correct(project, rows):
    ids = logged(project, [row["prompt"] for row in rows])
    Traffic.of(project.pipeline()).add_feedback(
        {id_: (row["completion"], None) for id_, row in zip(ids, rows, strict=True)}
    )


def corrections(project, **overrides):
    records = project.ingest(["data", {"feedback": True}], **overrides)
    table = tables.read(records.table)
    return list(records_of(table, np.isin(tables.keys(table, "id"), records.correction_ids())))


def test_only_the_latest_correction_is_trained_and_never_the_models_own_answer(promoted):
    promoted.set(endpoint="{log: true}")
    assert corrections(promoted) == []
    turns = [
        {"role": role, "content": text} for role, text in [("user", "hi"), ("assistant", "colour"), ("user", "7?")]
    ]
    with endpoint(promoted) as served:
        served.ask("never corrected")
        assert served.feedback(served.ask("only scored"), score=1).is_success
        reply = list(served.ask(turns, stream=True))[-1]
        assert served.feedback(reply, answer="animl").json()["warning"].endswith('a new one. Did you mean "animal"?')
        assert "The keys are id, answer, score" in served.feedback(reply, correction="animal").text
        assert served.feedback(reply, answer="animal").json() == {"id": reply.id, "recorded": True}
        assert 'recorded as "animal"' in served.feedback(reply, answer=" Animal").json()["warning"]
        assert served.feedback(reply, score=0).is_success
        for bad in ({}, {"score": 2}, {"score": True}, {"answer": " "}, {"answer": "<|im_end|>"}, {"label": "a"}):
            assert served.feedback(reply, **bad).status_code == 400
        assert served.feedback(reply, id="chatcmpl-0", score=1).status_code == 404
        assert served.metric("feedback_total") == 5
        turns[1]["weight"] = 0
        expected = [{"messages": [*turns, {"role": "assistant", "content": "animal"}]}]
        assert corrections(promoted, data__max_examples=30) == expected
        assert corrections(promoted, data__columns={"prompt": "prompt", "completion": "completion"}) == expected


def test_for_preferences_the_corrected_answer_is_the_rejected_one(project):
    tiny.write_csv(project.root / "data/rows.csv", tiny.preferences(40))
    correct(project, [{"prompt": "a horse", "completion": "animal"}, {"prompt": "a plum", "completion": "fruit"}])
    [pair] = corrections(project, method="dpo")
    assert [pair[side][-1]["content"] for side in ("messages", "rejected")] == ["animal", "fruit"]


@pytest.mark.parametrize(
    "settings",
    [
        {"data__source": {"feedback": True}},
        {"data__validation_source": {"feedback": True}},
        {"gate__checks": {"metric": "accuracy", "min": 0.5, "data": {"feedback": True}}},
    ],
)
def test_no_setting_makes_corrections_evidence(project, settings):
    with pytest.raises(InputError, match="no model is judged on"):
        project.pipeline(**settings)


@pytest.mark.slow
def test_an_equal_candidate_gains_nothing_from_corrections(promoted):
    """It has learnt corrections that the champion gets wrong, and is no better on anything else."""
    mistakes = [{"prompt": f"{n} {n * 7919}", "completion": "user"} for n in range(120)]
    held = next(map(exchange, records_of(tables.read(promoted.home.models / "versions/1/held_out.arrow"))))
    correct(promoted, [*mistakes[:80], held | {"prompt": held["prompt"].upper()}])
    promoted.set(data=WITH_FEEDBACK)
    prepared = prepare_as_next_run(promoted.pipeline())
    ids = prepared.examples.records.correction_ids()
    assert np.isin(ids, tables.keys(tables.read(prepared.splits.train), "id")).sum() == 81
    assert held not in map(exchange, records_of(tables.read(prepared.splits.validation)))

    outcome = promoted.run(train__epochs=4)
    assert (outcome.outcome, "on 31 held-out rows" in outcome.reasons[0]) == ("rejected", True)
    assert "user" in promoted.invoke("chat", NAME, "--version", "2", "-m", "200 1583800").stdout

    correct(promoted, mistakes[80:])  # nor are they later rows, for an undecided version
    rows = UsableRows.of(prepare_as_next_run(promoted.pipeline()).examples, promoted.pipeline())
    assert not np.isin(rows.keys.ids[rows.unseen_by([])], rows.records.correction_ids()).any()


def test_old_requests_expire_and_corrections_stay(project):
    old, corrected = logged(project, ["old", "corrected"], at=time.time() - 100)
    [new], traffic = logged(project, ["new"]), Traffic.of(project.pipeline())
    traffic.add_feedback({corrected: ("animal", None)})
    traffic.expire(50)
    assert list(map(traffic.has, (old, corrected, new))) == [False, True, True]


def test_requests_expire_as_they_were_to_after_the_log_is_switched_off(promoted):
    promoted.set(endpoint="{log: {retention: 1h}}")
    assert promoted.run().outcome == "skipped"
    promoted.set(endpoint="{log: false}")
    traffic = Traffic.of(promoted.pipeline())
    [old], [new] = logged(promoted, ["old"], at=time.time() - 7200), logged(promoted, ["new"])
    with endpoint(promoted):
        wait_for(lambda: not traffic.has(old), 60)
    [old] = logged(promoted, ["old"], at=time.time() - 7200)
    promoted.run()  # as where no endpoint runs any more
    assert (traffic.has(old), traffic.has(new)) == (False, True)


def test_a_locked_log_costs_no_answer_confirms_no_feedback_and_catches_up(promoted, monkeypatch):
    for name in ("_LOGGING_SECONDS", "_FEEDBACK_SECONDS"):
        monkeypatch.setattr(request_log, name, 1)
    promoted.set(endpoint="{log: true}")
    with endpoint(promoted) as served:
        before = served.ask()
        with closing(sqlite3.connect(promoted.home.traffic)) as database:
            database.execute("BEGIN IMMEDIATE")
            meanwhile = served.ask()
            assert meanwhile.choices[0].message.content == "fruit"
            assert [served.feedback(each, score=1).status_code for each in (before, meanwhile)] == [503, 503]
            wait_for(lambda: "not being logged" in promoted.invoke("status").stdout, 60)
        wait_for(lambda: promoted.json("status")["endpoint"]["problems"] == [], 60)
        assert served.feedback(meanwhile, answer="colour").is_success
        assert FRUIT not in "".join(served.said)
    assert [each.id for each in Traffic.of(promoted.pipeline()).corrected()] == [meanwhile.id]


def test_feedback_is_not_confirmed_into_a_log_that_has_been_deleted(promoted):
    promoted.set(endpoint="{log: true}")
    with endpoint(promoted) as served:
        before = served.ask()
        promoted.home.traffic.unlink()
        assert served.feedback(before, answer="colour").status_code == 404
        assert served.feedback(after := served.ask(), answer="colour").json()["recorded"]
        wait_for(lambda: "The traffic log was deleted" in promoted.invoke("status").stdout, 60)
        assert [each.id for each in Traffic.of(promoted.pipeline()).corrected()] == [after.id]


@pytest.mark.slow
def test_a_full_disk_confirms_no_feedback_and_reaches_status(promoted, tmp_path_factory, monkeypatch):
    promoted.set(endpoint="{log: true}")
    with small_disk(tmp_path_factory.mktemp("disk")) as disk:
        monkeypatch.setenv("TUNEGATE_HOME", str(shutil.copytree(promoted.home.root, disk / "home")))
        with endpoint(promoted) as served:
            before = served.ask()
            wait_for(lambda: promoted.json("status")["endpoint"]["version"], 60)
            filler = fill(disk)
            meanwhile = served.ask()
            assert [served.feedback(each, score=1).status_code for each in (before, meanwhile)] == [503, 503]
            wait_for(lambda: "The disk is full" in promoted.invoke("status").stdout, 60)
            filler.unlink()
            assert served.feedback(meanwhile, score=1).is_success


def test_logged_corrections_are_trained_on_unless_the_source_says_not_to(promoted):
    promoted.set(endpoint="{log: true}")
    correct(promoted, [{"prompt": "a horse", "completion": "animal"}])
    assert len(promoted.ingest().correction_ids()) == 1
    promoted.set(data="{source: [data, {feedback: false}], system_prompt: Name the topic.}")
    assert len(ingest(promoted.pipeline()).correction_ids()) == 0
    with endpoint(promoted) as served:
        assert "will not be trained on" in served.feedback(served.ask(), answer="colour").json()["warning"]


@pytest.mark.parametrize("group_by", [None, "customer"])
def test_a_correction_replaces_the_rows_that_contradict_it(project, group_by):
    said = [("Is 2*3 even?", "no"), ("is 2*3  even", "No."), ("Is 2/3 even?", "no"), ("A plum", "fruit")]
    rows = tiny.pairs(30) + [{"prompt": prompt, "completion": answer} for prompt, answer in said]
    project.write("data/more.jsonl", [row | {"customer": n} for n, row in enumerate(rows)])
    later = [("A PLUM", "colour"), ("Is 2*3 even?", "yes"), ("A plum", "fruit")]
    correct(project, [{"prompt": prompt, "completion": answer} for prompt, answer in later])
    records = project.ingest(["data/more.jsonl", {"feedback": True}], split__group_by=group_by)
    kept = [tuple(exchange(each).values()) for each in records_of(tables.read(records.table))]
    assert sorted(kept[30:]) == [("A plum", "fruit"), ("Is 2*3 even?", "yes"), ("Is 2/3 even?", "no")]
    assert records.account.rows.dropped == {"duplicate": 1, "corrected": 3}


def test_a_pair_gives_way_only_if_it_prefers_the_corrected_answer(project):
    own = [("fruit", "colour"), ("colour", "animal"), ("colour", "user"), ("animal", "user")]
    pairs = [{"prompt": "a horse", "chosen": chosen, "rejected": rejected} for chosen, rejected in own]
    tiny.write_csv(project.root / "data/rows.csv", tiny.preferences(40) + pairs)
    correct(project, [{"prompt": "a horse", "completion": "animal"}])
    account = project.ingest(["data", {"feedback": True}], method="dpo").account
    assert [(drop.line, drop.reason) for drop in account.faults()] == [(42, "corrected"), (43, "corrected")]


BOOKINGS = [
    {
        "prompt": f"A table for {n}",
        "completion": json.dumps({"date": None, "people": n} | ({"note": "x"} if n % 2 else {})),
    }
    for n in range(40)
]


def answering_in_json(folder):
    rows = [{"messages": [{"role": "assistant", "content": row["completion"]}]} for row in BOOKINGS]
    (folder / Labels.file).unlink()
    JsonObjects().learnt(rows, rows).write(folder / JsonObjects.file)


def test_a_correction_in_json_is_held_against_the_versions_answers(promoted):
    promoted.set(endpoint="{log: true}")
    add_version(promoted, "promoted", change=answering_in_json)
    refused = {
        '{"date": "tomorrow", "peple": 4': "not valid as one",
        '{"date": "tomorrow", "peple": 4}': 'Did you mean "people"?',
        '{"date": "tomorrow"}': "“people” is missing",
        "tomorrow": "not valid as one",
    }
    with endpoint(promoted) as served:
        reply = served.ask()
        for answer, words in refused.items():
            response = served.feedback(reply, answer=answer)
            assert (response.status_code, words in response.json()["error"]["message"]) == (400, True)
        assert "do not have time yet" in served.feedback(reply, answer={"date": 1, "people": 4, "time": 8}).text
        assert served.feedback(reply, answer={"people": 4, "date": "mañana"}).json() == {
            "id": reply.id,
            "recorded": True,
        }
    tiny.write_csv(path := promoted.root / "doubts.csv", [{"id": reply.id, "correction": '{"date": 1'}])
    assert "doubts.csv:2: The answers are JSON objects" in promoted.json("feedback", "--read", str(path))["error"]
    assert [each.correction for each in Traffic.of(promoted.pipeline()).corrected()] == [
        '{"date": "mañana", "people": 4}'
    ]


def test_a_stored_correction_that_is_no_json_is_not_trained_among_answers_that_are(project):
    tiny.write_csv(project.root / "data/rows.csv", BOOKINGS)
    answers = ['{"date": "tomorrow", "peple": 4', "four", '{"date": null, "people": 4}']
    correct(project, [{"prompt": f"We are {n}", "completion": each} for n, each in enumerate(answers)])
    assert [exchange(each)["completion"] for each in corrections(project)] == answers[2:]


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
def test_the_least_confident_requests_go_out_as_a_spreadsheet_and_come_back(project, suffix):
    for confidence, prompt in [(0.9, "sure"), (0.2, "=1+1"), (0.5, "naïve, or\nnot"), (0.3, "=1+1")]:
        logged(project, [prompt], confidence=confidence)
    path = project.root / f"doubts{suffix}"
    assert project.json("feedback", "--out", str(path), "--rows", "2")["rows"] == 2
    assert "column correction is empty" in project.json("feedback", "--read", str(path))["error"]
    if suffix == ".csv":
        rows = list(csv.reader(path.open(encoding="utf-8-sig", newline="")))
        assert [row[0] for row in rows] == ["prompt", "'=1+1", "naïve, or\nnot"]
        rows[2][2] = "colour "
        with path.open("w", encoding="cp1252", newline="") as file:  # as a European Excel saves it
            csv.writer(file, delimiter=";").writerows([*rows, ["gone", "a", "b", "", "chatcmpl-1"]])
    else:
        sheet = (book := openpyxl.load_workbook(path)).active
        assert (sheet["A2"].value, sheet["A2"].data_type) == ("=1+1", "s")
        sheet["C3"] = "colour "
        sheet.append(["gone", "a", "b", "", "chatcmpl-1"])
        book.save(path)
    found = project.json("feedback", "--read", str(path))
    assert (found["recorded"], len(found["unknown"])) == (1, 1)
    assert list(map(exchange, corrections(project))) == [{"prompt": "naïve, or\nnot", "completion": "colour"}]


def test_a_label_that_a_spreadsheet_has_capitalised_is_no_new_label(promoted):
    typed = dict(zip(logged(promoted, ["a horse", "a rose"]), ["Animal", "Flower"], strict=True))
    tiny.write_csv(path := promoted.root / "doubts.csv", [{"id": id_, "correction": typed[id_]} for id_ in typed])
    said = promoted.invoke("feedback", NAME, "--read", str(path)).stdout
    assert re.findall(r'"\w+" (?:was read as "\w+"|is a new label)', said) == [
        '"Animal" was read as "animal"',
        '"Flower" is a new label',
    ]
    assert sorted(exchange(each)["completion"] for each in corrections(promoted)) == ["Flower", "animal"]


def score_until(served, winner, is_settled):
    for user in range(400):
        reply = served.ask(user=str(user))
        served.feedback(reply, score=float(reply.model == f"{NAME}@{winner}"))
        if user % 10 == 9 and is_settled():
            return
    raise AssertionError("the canary was not settled")


@pytest.fixture
def with_canary(promoted):
    promoted.set(endpoint="{log: true, canary: 0.5}")
    for _ in range(2):
        add_version(promoted, "undecided")
    with endpoint(promoted) as served:
        wait_for(lambda: served.metric("canary_version") == 3, 60)
        yield promoted, served


@pytest.mark.slow
def test_a_worse_canary_is_closed_and_a_better_one_promoted(with_canary):
    project, served = with_canary
    arms = [[served.ask(user=f"user {user}").model for user in range(30)] for _ in range(2)]
    assert arms[0] == arms[1]
    assert 6 < arms[0].count("topics@3") < 24
    for _ in range(60):  # one user's scores count once
        served.feedback(reply := served.ask(user="loud"), score=0)
    assert len(Traffic.of(project.pipeline()).canary_scores(1, 3)) == 1
    assert reply.model in ("topics@1", "topics@3")

    score_until(served, 1, lambda: served.metric("canary_version") != 3)
    wait_for(lambda: served.metric("canary_version") == 2, 60)
    score_until(served, 2, lambda: served.metric("champion_version") == 2)
    assert verdicts(project) == ["promoted", "promoted", "declined"]
    closed, promoted = project.json("history")["decisions"][-2:]
    assert closed["who"] == promoted["who"] == "the canary's test"
    assert "as a canary, its mean score was 1.00" in promoted["reason"]


def test_a_better_canary_awaits_approval_if_the_gate_says_so(with_canary):
    project, served = with_canary
    project.set(gate="{approval: manual}")
    score_until(served, 3, lambda: served.metric("canary_version") == 0)
    status = project.json("status")
    assert (status["champion"], status["challenger"]) == (1, 3)


def test_a_canarys_scores_outlast_their_text(project):
    [id_] = logged(project, ["old"], at=0, user="jane", champion=1, canary=2, canary_share=0.1, drawn_for=7)
    (traffic := Traffic.of(project.pipeline())).add_feedback({id_: (None, 1)})
    traffic.expire(50)
    assert (traffic.canary_scores(1, 2), ReviewQueue(traffic).requests("unsure", 9)) == ([(False, 0.1, 1)], [])
    assert traffic.add_feedback({id_: ("animal", None)}) == [id_]


def learnt_from(*answers):
    rows = [{"messages": [{"role": "assistant", "content": answer}]} for answer in answers * 3]
    return (JsonObjects() if JsonObjects.fits(rows) else FreeText()).learnt(rows, rows)


@pytest.mark.parametrize(
    ("answers", "given", "refusal"),
    [
        (['{"day": 1}', '{"day": 2}', "Which day?"], "Which day?", None),
        (['{"day": 1}', '{"day": 2}', "Which day?"], '{"day": 1', "not valid"),
        (['{"day": 1}', '{"day": 1}\n{"day": 2}'], '{"day": 3}\n{"day": 4}', None),
        (['[{"day": 1}]'], '[{"day": 4', "not valid"),
        (['{"booking": {"people": 1}}'], '{"booking": {"peple": 4}}', 'Did you mean "people"'),
        (['{"booking": {"people": 1}}'], '{"booking": null}', None),
    ],
)
def test_a_correction_may_take_any_form_that_the_rows_have(answers, given, refusal):
    if refusal:
        with pytest.raises(InputError, match=refusal):
            learnt_from(*answers).correction(given)
    else:
        assert learnt_from(*answers).correction(given) == Correction(given)


def test_json_lines_and_questions_back_are_no_broken_json(project):
    others = [{"prompt": f"Book {n}", "completion": '{"a": 1}\n{"a": 2}' if n % 2 else "When?"} for n in range(20)]
    tiny.write_csv(project.root / "data/rows.csv", BOOKINGS + others)
    correct(project, [{"prompt": "A table", "completion": "When?"}])
    assert project.ingest(["data", {"feedback": True}]).account.rows.dropped == {}


def test_the_log_holds_only_what_postgresql_takes_as_json(project):
    logged(project, ["a"], chat={"messages": [], "tools": [{"maximum": float("inf")}]})
    assert next(Traffic.of(project.pipeline()).requests()).chat["tools"] == [{"maximum": None}]


def test_a_deleted_log_is_noticed_whoever_begins_it_anew(project):
    Traffic.of(project.pipeline())
    os.utime(project.home.traffic.with_suffix(".begun"), (0, 0))
    traffic = Traffic.of(project.pipeline())
    assert not traffic.was_deleted
    project.home.traffic.unlink()
    Traffic.of(project.pipeline())
    assert traffic.was_deleted


def test_a_log_that_is_off_and_gone_names_the_way_out(project):
    project.set(endpoint="{log: {url_env: OUR_LOG}}")
    remember_log_settings(project.pipeline())
    project.set(endpoint=None)
    with pytest.raises(InputError, match=f"delete {project.home.log_settings}"):
        project.ingest()
    project.home.log_settings.unlink()
    assert project.ingest().account.rows.kept == 160
