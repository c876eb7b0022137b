"""The endpoint in front of a large model: what it passes on, what it takes over, and when it stops."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pytest
import tiny
from endpoints import FRUIT, endpoint
from large_model import KEY, OTHER, ROUTING, LargeModel, conversation
from projects import NAME, wait_for
from pydantic import BaseModel
from stand_ins import ChatModel
from versions import add_version, rambling

from tunegate import InputError
from tunegate.store.traffic import Traffic

THEIRS, ASKED = f"{NAME}@fallback", conversation(FRUIT)
PROMPTS = [row["prompt"] for row in tiny.pairs(1500)]


class Topic(BaseModel):
    topic: Literal["fruit", "animal", "colour"]


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setenv("BIG_KEY", KEY)
    with LargeModel().serving() as model:
        yield model


def fall_back(project, large, canary=0, **settings):
    project.set(endpoint=json.dumps({"fallback": large.settings | {"key_env": "BIG_KEY"} | settings, "canary": canary}))


def logged(project):
    return {each.id: each for each in Traffic.of(project.pipeline()).requests()}


def ask_all(served, prompts, system=ROUTING, **options):
    with ThreadPoolExecutor(8) as clients:
        return list(clients.map(lambda text: served.ask(conversation(text, system), "big", **options), prompts))


def share_here(replies):
    return sum(each.model != THEIRS for each in replies) / len(replies)


def test_without_a_champion_every_kind_of_request_goes_on_as_it_is_and_is_logged(project, large):
    fall_back(project, large)
    picture = [{"type": "text", "text": FRUIT}, {"type": "image_url", "image_url": {"url": "data:," + "a" * 2**21}}]
    tools = [openai.pydantic_function_tool(Topic)]
    with endpoint(project, key="the client's") as served:
        assert [each.id for each in served.client.models.list()] == [NAME, THEIRS]
        plain = served.ask(ASKED, "big", reasoning_effort="low", temperature=0.7, user="ana")
        assert large.requests == [
            {"model": "big", "messages": ASKED, "reasoning_effort": "low", "temperature": 0.7, "user": "ana"}
        ]
        chunks = list(served.ask(conversation(FRUIT, OTHER), stream=True))
        parsed = served.client.chat.completions.parse(model=NAME, messages=ASKED, response_format=Topic)
        with served.client.chat.completions.stream(model=NAME, messages=ASKED, tools=tools) as stream:
            called = stream.get_final_completion()
        seen = served.ask(conversation(picture))
        first = served.client.responses.create(model=NAME, instructions=ROUTING, input=FRUIT)
        *_, last = served.client.responses.create(model=NAME, input="and", previous_response_id=first.id, stream=True)
        assert served.feedback(first, answer="animal").is_success

    replies = [plain, chunks[0], parsed, called, seen, first, last.response]
    assert {each.model for each in [*replies, *chunks]} == {THEIRS}
    text = "".join(each.choices[0].delta.content or "" for each in chunks if each.choices)
    assert (plain.usage.total_tokens, text) == (410, f"Thank you for saying\u2028{FRUIT}")
    assert parsed.choices[0].message.parsed == called.choices[0].message.tool_calls[0].function.parsed_arguments
    assert (first.output_text, large.requests[-1]["previous_response_id"]) == ("fruit", "resp_theirs")
    rows = [logged(project)[each.id.partition(".")[0]] for each in replies]
    assert [each.answer["content"] for each in rows[:6]] == ["fruit", text, '{"topic": "fruit"}', "", "fruit", "fruit"]
    assert rows[3].answer["tool_calls"][0]["function"] == {"name": "Topic", "arguments": '{"topic": "fruit"}'}
    assert [each.problem for each in rows] == [None, None, None, None, "unreadable", None, "unreadable"]
    assert [each.chat["messages"] for each in (rows[0], rows[4], rows[5])] == [ASKED] * 3
    assert ({each.prompt_tokens for each in rows}, rows[5].correction) == ({400}, "animal")
    assert {each["authorization"] for each in large.headers} == {f"Bearer {KEY}"}


def test_its_errors_come_back_as_they_are_without_its_key_and_nothing_is_sent_twice(project, large, caplog):
    fall_back(project, large, timeout=0.3, on_error="champion")
    with endpoint(project) as served:
        for large.fault in (400, 401, 429, 500):
            reply = served.http.post("/v1/chat/completions", json={"model": NAME, "messages": ASKED, "stream": True})
            wanted = large.fault, {"error": {"message": "No for Bearer ***", "code": "theirs"}}, "7"
            assert (reply.status_code, reply.json(), reply.headers["retry-after"]) == wanted
        large.fault = "slow"
        with pytest.raises(openai.InternalServerError, match=r"504.*has not answered within 0.3 s"):
            served.ask(ASKED)
        large.fault = "drop"
        with pytest.raises(openai.APIError, match="stream has ended before its answer did"):
            list(served.ask(ASKED, stream=True))
        assert (len(large.requests), [each.problem for each in logged(project).values()]) == (6, ["refused"])
        for large.fault in ("length", "content_filter"):
            served.ask(ASKED)
        from_a_page = served.http.post(
            "/v1/chat/completions", json={"model": NAME, "messages": ASKED}, headers={"Origin": "https://example.com"}
        )
    assert ({each.problem for each in logged(project).values()}, from_a_page.status_code) == (
        {"cut_off", "refused"},
        403,
    )
    stored = b"".join(path.read_bytes() for path in project.home.root.rglob("*") if path.is_file())
    assert KEY not in stored.decode(errors="replace") + caplog.text + "".join(served.said)


def test_a_missing_key_stops_the_start_and_a_dead_server_is_a_502(project, monkeypatch):
    with LargeModel().serving() as gone:
        fall_back(project, gone)
    with pytest.raises(InputError, match="set the environment variable BIG_KEY"), endpoint(project):
        pass
    monkeypatch.setenv("BIG_KEY", KEY)
    with endpoint(project) as served, pytest.raises(openai.InternalServerError, match=r"502.*cannot be reached"):
        served.ask(ASKED)


@pytest.mark.usefixtures("on_shared_prefect", "quick_workers")
def test_a_classifier_takes_over_what_it_is_proven_on_and_gives_it_back_when_the_bound_breaks(
    classifying, large, inbox
):
    project = classifying
    project.set(data="{source: {traffic: true}}", notify="{events: bound_broken}")
    fall_back(project, large, sample=0.3, on_error="champion", prices={"input": 2.5, "output": 10})
    with endpoint(project) as served:
        ask_all(served, PROMPTS[:400])
        ask_all(served, PROMPTS[:30], OTHER)
        outcome = project.run()
        assert "model-labelled" in outcome.sentence()
        assert "provably at most 5%" in outcome.reasons[-1]
        assert "Taking over from the fallback" in project.home.report.read_text()
        wait_for(lambda: served.ask(ASKED).model != THEIRS, 60)

        replies = ask_all(served, PROMPTS[400:500], temperature=1.5)
        assert [each.choices[0].message.content for each in replies] == list(map(tiny.topic_of, PROMPTS[400:500]))
        assert 0.5 < share_here(replies) < 0.9
        rows = [logged(project)[each.id] for each in replies if each.model == THEIRS]
        assert {(each.tried, each.differs) for each in rows} == {(1, False)}
        streamed = wait_for(lambda: (own := list(served.ask(ASKED, stream=True)))[0].model != THEIRS and own, 10)
        assert (streamed[0].choices[0].delta.content, streamed[-1].confidence > 0.5) == ("fruit", True)

        unfamiliar = "Ich möchte für Samstag einen Tisch buchen, apple"
        others = ask_all(served, PROMPTS[:8], OTHER) + ask_all(served, [unfamiliar] * 8)
        others += ask_all(served, PROMPTS[:8], response_format={"type": "json_object"})
        others += [served.ask(FRUIT) for _ in range(8)] + [served.ask(ASKED, THEIRS)]
        routes = {logged(project)[each.id].route for each in others}
        assert (share_here(others), routes - {"sampled"}) == (0, {"other_call", "out_of_scope", "asked"})
        assert served.ask(conversation(unfamiliar), f"{NAME}@1").model == f"{NAME}@1"

        large.fault = 503
        standing_in = served.ask(conversation(unfamiliar))
        assert (standing_in.model, standing_in.fallback_error) == (
            f"{NAME}@1",
            "The fallback has answered with status 503.",
        )
        for large.fault, asked in ((503, conversation(FRUIT, OTHER)), (401, conversation(unfamiliar))):
            with pytest.raises(openai.APIStatusError, match="No for Bearer"):
                served.ask(asked)
        large.fault = None

        found = project.json("status")["takeover"]
        assert (found["disagreement"][0], found["during_outages"]) == (0, 1)
        assert found["saved"] == pytest.approx(found["answered_here"] * (400 * 2.5 + 10 * 10) / 1e6)
        assert project.run(force=True, gate__approval="manual").reasons[0].startswith("share taken over")

        people = [
            row | {"big": "fruit" if at % 2 else row["completion"]} for at, row in enumerate(tiny.pairs(1500)[1400:])
        ]
        labelled = str(project.root / project.write("people.jsonl", people))
        against = project.json("evaluate", "--data", labelled, "--against", "big")
        assert against["metrics"]["against"]["accuracy"] < 0.8 < against["metrics"]["candidate"]["accuracy"]
        assert "is provably better than big on" in against["against"]["findings"][0]
        assert (
            project.json("evaluate", "--data", labelled, "--against", "fallback")["metrics"]["against"]["accuracy"] == 1
        )
        assert large.requests[-1]["messages"][0]["content"] == ROUTING

        large.answer = lambda system, text: {"fruit": "animal", "animal": "fruit"}.get(tiny.topic_of(text), "colour")
        ask_all(served, PROMPTS[500:640])
        wait_for(lambda: inbox, 30)
        assert share_here(ask_all(served, PROMPTS[640:660])) == 0
    with endpoint(project) as served:
        assert share_here(ask_all(served, PROMPTS[660:680])) == 0
    project.invoke("overview", "--out", str(project.root / "overview.html"))
    told = [inbox[0]["message"], project.invoke("status", NAME).stdout, (project.root / "overview.html").read_text()]
    assert (["bound of version 1 is broken" in each for each in told], len(inbox)) == ([True] * 3, 1)


def test_a_champion_from_files_takes_over_once_a_run_has_proven_it_though_that_run_is_skipped(promoted, large):
    project = promoted
    fall_back(project, large, max_disagreement=0.2)
    with endpoint(project) as served:
        assert share_here(ask_all(served, PROMPTS[200:350]) + ask_all(served, PROMPTS[:60], OTHER)) == 0
        assert project.run().outcome == "skipped"
        wait_for(lambda: served.ask(ASKED).model != THEIRS, 60)
        assert share_here(ask_all(served, PROMPTS[:20], OTHER)) == 0
    for changed in ({"max_disagreement": 0.01}, {"max_disagreement": 0.2, "model": "bigger"}):
        fall_back(project, large, **changed)
        assert "has no proof under these settings" in project.json("status")["takeover"]["standing"]


def test_free_text_takes_over_only_as_a_canary_or_once_a_person_says_so(promoted, large):
    project, own = promoted, "Name the topic."
    add_version(project, "promoted", change=rambling)
    fall_back(project, large, canary=0.5, sample=0.01)
    with endpoint(project) as served:
        replies = ask_all(served, PROMPTS[:80], own, max_tokens=2)
        assert 0.15 < share_here(replies) < 0.6
        for each in replies:
            served.feedback(each, score=float(each.model == THEIRS))
        wait_for(lambda: "Version 2 was stopped" in "".join(served.said), 30)
        assert share_here(ask_all(served, PROMPTS[:20], own, max_tokens=2)) == 0

        assert project.json("promote", "2", "--reason", "It reads well.")["champion"] == 2
        wait_for(lambda: served.ask(conversation(FRUIT, own), max_tokens=2).model != THEIRS, 30)
        assert share_here(ask_all(served, PROMPTS[:20], own, max_tokens=2)) > 0.8
        assert share_here(ask_all(served, [FRUIT * 99], own) + ask_all(served, [FRUIT], OTHER)) == 0
        add_version(project, "promoted", change=rambling)
        wait_for(lambda: served.ask(conversation(FRUIT, own), max_tokens=2).model == f"{NAME}@3", 60)


@pytest.mark.usefixtures("on_shared_prefect", "quick_workers")
def test_the_judge_compares_free_text_with_the_fallbacks(project, large):
    def longer_wins(messages):
        pair = json.loads(messages[-1]["content"])
        return json.dumps({"winner": "A" if len(pair["answer_A"]) > len(pair["answer_B"]) else "B"})

    fall_back(project, large)
    with ChatModel(longer_wins).serving() as judge, endpoint(project) as served:
        gate = {"judge": judge.settings, "max_new_tokens": 3}
        project.set(data="{source: {traffic: true}}", train="{epochs: 2, learning_rate: 2e-3}", gate=json.dumps(gate))
        ask_all(served, PROMPTS[:100], OTHER)
        outcome = project.run()
        assert "the judge preferred its answer 0 times" in outcome.reasons[-1]
        assert f"once a person says so, with: tunegate promote {NAME} 1" in project.home.report.read_text()
        wait_for(lambda: served.metric("champion_version") == 1, 60)
        assert share_here(ask_all(served, PROMPTS[:20], OTHER)) == 0
