"""The pages on which a person reviews answers and decides on versions."""

import json
import random

import bookings
import pytest
import tiny
from browsing import MARKUP, Pages, corrections, log, plain
from endpoints import FRUIT, endpoint
from large_model import KEY, LargeModel, conversation
from projects import support_rows, wait_for
from versions import add_versions, verdicts

from tunegate.errors import InputError
from tunegate.pages.topics import grouped
from tunegate.pipeline.erase import erase
from tunegate.store import progress
from tunegate.store.traffic import Traffic

TABLES = [f"Ich möchte für {day} einen Tisch buchen" for day in ("Montag", "Freitag", "Samstag", "Sonntag")]
PARCELS = [f"where is my parcel number {number}" for number in range(3)]


@pytest.fixture
def logging(promoted):
    promoted.set(endpoint="{log: true}")
    return promoted


def test_the_queue_has_each_conversation_once_under_its_doubt_and_keeps_text_as_text(logging):
    for id_, text, more in [
        ("sure", "a pear", {"confidence": 0.9}),
        ("unsure", MARKUP, {"confidence": 0.3}),
        ("again", MARKUP, {"confidence": 0.4}),
        ("foreign", TABLES[0], {"out_of_scope": True}),
        (
            "differs",
            "a sheep",
            {"version": 0, "fallback": "big", "tried": 1, "tried_answer": "animal", "differs": True},
        ),
    ]:
        log(logging, id_, text, **more)
    pages = Pages(logging)
    assert pages.values("review", "id") == ["differs", "foreign", "unsure", "sure"]
    assert "a sheep The fallback: fruit Version 1: animal" in pages.text("review")
    assert (MARKUP in pages.text("review"), "<img" in pages.get("review").text) == (True, False)
    pages.submit("review", id="unsure", chosen="colour")
    assert pages.values("review", "id") == ["differs", "foreign", "sure"]
    assert logging.invoke("overview").exit_code == 0
    saved = (logging.home.root / "overview.html").read_text()
    assert [each for each in ("a sheep", "7 * 7", "<form", "/review") if each in saved] == []


def test_a_correction_is_served_at_once_recorded_once_undone_and_counted_in_later_reports(logging):
    pages = Pages(logging)
    with endpoint(logging) as served:
        first = served.ask()
        [id_] = wait_for(lambda: pages.values("review", "id"))
        assert "The answer is empty" in pages.submit("review", 400, id=id_, answer=" ")
        for _ in range(2):
            pages.submit("review", id=id_, answer=" Animal")
        assert "corrected since this page was opened" in pages.submit("review", 409, id=id_, chosen="colour")
        assert "no longer in the queue" in pages.submit("review", 409, id="gone", chosen="colour")
        again, streamed = served.ask(), [each for each in served.ask(stream=True) if each.choices]
        assert (first.choices[0].message.content, again.choices[0].message.content) == ("fruit", "animal")
        assert (again.corrected, "".join(each.choices[0].delta.content or "" for each in streamed)) == (True, "animal")
        assert served.say(f"{FRUIT} now") == "fruit"
        pages.submit("review", undo=pages.values("review", "undo")[0])
        assert (served.say(), corrections(logging)) == ("fruit", {})
    log(logging, "right", "tell me about this very pear")
    pages.submit("review", id="right", chosen="fruit")
    logging.run(train__max_steps=1)
    assert "past correction" in plain(logging.home.report.read_text())


def test_a_correction_is_served_neither_to_another_kind_of_call_nor_to_another_customer(project, monkeypatch):
    monkeypatch.setenv("BIG_KEY", KEY)
    with LargeModel().serving() as large:
        project.set(endpoint=json.dumps({"fallback": large.settings | {"key_env": "BIG_KEY"}}))
        project.set(data="{source: data, redact: [email]}")
        schema = {"type": "object", "properties": {"language": {"type": "string"}}}
        language = {"type": "json_schema", "json_schema": {"name": "language", "schema": schema}}
        with endpoint(project) as served:
            for text in (FRUIT, f"{FRUIT} for ana@example.com"):
                assert served.feedback(served.ask(conversation(text)), answer="Yes, Ana.").is_success
            assert (served.say(conversation(FRUIT)), len(large.requests)) == ("Yes, Ana.", 2)
            others = [served.say(conversation(f"{FRUIT} for eve@example.com"))]
            others += [served.say(conversation(FRUIT), response_format=language)]
    assert (["Ana" in each for each in others], len(large.requests)) == ([False, False], 4)


def test_the_last_of_a_files_corrections_counts_and_the_key_undoes_only_ones_own(logging):
    for id_ in "abc":
        log(logging, id_, "a pear" if id_ != "c" else "a horse", confidence=None)
    Traffic.of(logging.pipeline()).add_feedback({"b": ("animal", None), "a": ("colour", None)})
    pages = Pages(logging)
    assert (corrections(logging), pages.values("review", "id")) == ({"a": "colour"}, ["c"])
    assert 'data-key="u"' not in pages.get("review").text
    after = pages.post("review", data={"id": "c", "chosen": "two\r\nlines"}).text
    assert (corrections(logging)["c"], after.count('data-key="u"'), "no such label" in after) == ("two\nlines", 1, True)


def test_naming_a_group_of_foreign_requests_gives_its_rows_a_new_label(logging):
    for at, text in enumerate([*PARCELS, *TABLES, "qq zz"]):
        log(logging, f"r{at}", text, out_of_scope=True)
    pages = Pages(logging)
    ids = pages.values("topics", "id")
    assert (sorted(ids[:4]), sorted(ids[4:])) == (["r3", "r4", "r5", "r6"], ["r0", "r1", "r2"])
    assert "Give the topic a name" in pages.submit("topics", 400, id=ids[:3], name=" ")
    pages.submit("topics", id=ids[:3], name="booking")
    assert corrections(logging) == dict.fromkeys(ids[:3], "booking")
    learnt = [each["messages"][-1]["content"] for each in logging.records(["data", {"feedback": True}])]
    assert learnt.count("booking") == 3
    pages.submit("topics", undo=pages.values("topics", "undo")[0])
    assert (corrections(logging), grouped(["", " ", ""])) == ({}, [])


def test_a_fix_of_a_suspect_wins_over_the_row_in_its_file(project):
    rows = support_rows()
    wrong = random.Random(0).sample(rows, 16)
    for row in wrong:
        row["completion"] = next(each["completion"] for each in rows if each["completion"] != row["completion"])
    tiny.write_csv(project.root / "data/rows.csv", rows)
    pages = Pages(project)
    pages.submit("review", audit="1")
    first, *others = wait_for(lambda: pages.values("review?kind=suspect", "id"), 120, pause=0.5)
    assert "data/rows.csv:" in pages.text("review")
    pages.submit("review", id=first, answer="mended")
    assert (first in pages.values("review?kind=suspect", "id"), len(others) > 5) == (False, True)
    records = [each["messages"][-2:] for each in project.records()]
    [asked] = [question for question, answer in records if answer["content"] == "mended"]
    assert (len(records), [question for question, _ in records].count(asked)) == (len(rows), 1)

    customers = [row | {"customer": f"C-{90_000 + at}"} for at, row in enumerate(rows)]
    [theirs] = [row for row in customers if row["prompt"] == asked["content"]]
    (project.root / "data/rows.csv").unlink()
    project.write("data/rows.jsonl", customers)
    project.write("erase.txt", theirs["customer"])
    erase(project.pipeline(data__exclude="erase.txt"), lambda is_erased: None)
    assert corrections(project) == {}


def test_a_form_made_from_the_schema_gives_typed_values():
    answers = bookings.learnt(bookings.rows(300))
    inputs = answers.inputs(json.dumps({"topic": "fruit", "word": "pear", "people": 4}))
    assert [(each.title, each.value) for each in inputs] == [("topic", "fruit"), ("word", "pear"), ("people", "4")]
    assert sorted(inputs[0].options) == ["animal", "colour", "fruit"]

    def entered(*typed):
        return answers.entered({each.name: [text] for each, text in zip(inputs, typed, strict=False)})

    assert entered("animal", "007", " 12") == {"topic": "animal", "word": "007", "people": 12}
    assert entered("animal", "null", "") == {"topic": "animal", "word": "null", "people": None}
    odd = {"topic": "fruit", "word": "", "people": None}
    assert (
        answers.entered(
            {each.name: [each.value] for each in answers.inputs(json.dumps(odd))} | {"given": [json.dumps(odd)]}
        )
        == odd
    )
    for typed, cause in ((("fruit", "pear", "four"), "people should be"), (("fruit",), "Reload it")):
        with pytest.raises(InputError, match=cause):
            answers.correction(entered(*typed))


def test_each_decision_takes_a_reason_enters_the_history_once_and_is_refused_from_a_stale_page(promoted, inbox):
    add_versions(promoted, "passed undecided undecided")
    pages = Pages(promoted)

    def form(wish, version, reason):
        return {"wish": wish, "version": version, "reason": reason, "sequence": pages.values("decide", "sequence")[0]}

    assert "Version 2 has passed, and awaits approval" in pages.text("decide")
    pages.submit("decide", 400, **form("close", 2, " "))
    stale, decline = form("promote", 2, "Too late."), form("close", 2, MARKUP)
    assert pages.submit("decide", **decline) == pages.submit("decide", **decline)
    assert "Nothing was decided" in pages.submit("decide", 409, **stale)
    pages.submit("decide", **form("promote", 3, "It reads better."))
    assert "overrul" in plain(pages.get("http://127.0.0.1/").text).lower()
    rollback = form("rollback", "", "It does not.")
    assert pages.submit("decide", **rollback) == pages.submit("decide", **rollback)
    history = promoted.json("history")
    assert [(each["action"], each["reason"]) for each in history["decisions"] if "in a browser" in each["who"]] == [
        ("rejected", MARKUP),
        ("promoted", "It reads better."),
        ("restored", "It does not."),
    ]
    assert (verdicts(promoted)[:3], MARKUP in pages.text("decide")) == (["promoted", "declined", "rolled_back"], True)
    add_versions(promoted, "rejected")
    assert "Version 5 was rejected" in pages.text("decide")
    assert "Version 5 is the champion" in pages.submit("decide", **form("promote", 5, "It has the new topic."))
    mark = pages.values("decide", "run")[0]
    progress.post(promoted.home, "skipped")
    assert "Nothing was started" in pages.submit("decide", 409, wish="run", reason="Now.", run=mark)


def test_a_message_is_tried_on_the_champion_beside_another_version_and_is_not_logged(logging):
    add_versions(logging, "rejected")
    pages = Pages(logging)
    shown = pages.submit("try", message=FRUIT, version="2")
    assert ("Version 1, the champion fruit confidence" in shown, "Version 2 fruit" in shown) == (True, True)
    assert pages.values("review", "id") == []


def test_other_hosts_other_sites_and_large_forms_are_refused_and_a_key_is_asked_for(logging, monkeypatch):
    log(logging, "one", "a pear")
    pages, form = Pages(logging), {"id": "one", "chosen": "animal"}
    assert pages.get("review", headers={"Host": "example.invalid"}).status_code == 400
    for headers in ({"Origin": "http://127.0.0.1:9"}, {"Origin": "null"}, {"Sec-Fetch-Site": "same-site"}):
        assert pages.post("review", data=form, headers=headers).status_code == 403
    assert pages.get("review", headers={"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "iframe"}).status_code == 403
    assert pages.post("review", data=form | {"more": "x" * 2**20}).status_code == 413
    assert (corrections(logging), pages.get("nothing").status_code) == ({}, 404)
    assert "default-src 'none'" in pages.get("review").headers["content-security-policy"]
    assert "TUNEGATE_API_KEY" in logging.invoke("up", "--host", "0.0.0.0").stderr

    monkeypatch.setenv("TUNEGATE_API_KEY", "a long secret")
    pages = Pages(logging)
    asked = [pages.get(path, auth=auth) for path in ("review", "http://127.0.0.1/") for auth in (None, ("ana", "no"))]
    assert {each.status_code for each in asked} == {401}
    assert pages.get("review", auth=("ana", "a long secret"), headers={"Host": "example.invalid"}).status_code == 200


def test_the_pages_outlast_a_slip_in_the_file_and_name_it(logging):
    pages = Pages(logging)
    assert "Version 1 is the champion" in pages.text("decide")
    logging.write("pipelines.yaml", "pipelines: [")
    for page in ("decide", "review"):
        assert "Runs fail until pipelines.yaml is mended" in pages.text(page)
    wait_for(lambda: "Runs fail until" in pages.text("http://127.0.0.1/"), 30)
    assert "pipelines.yaml" in plain(Pages(logging).get("decide").text)
