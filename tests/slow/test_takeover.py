"""Taking over from a large model, with real processes and an unchanged OpenAI client."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import llama_cpp
import openai
import pytest
import tiny
from endpoints import endpoint_command
from large_model import KEY, OTHER, ROUTING, LargeModel, conversation
from projects import NAME, Project, wait_for

from tunegate.store.traffic import Traffic

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("on_shared_prefect", "quick_workers_elsewhere")]
THEIRS = f"{NAME}@fallback"
PROMPTS = [row["prompt"] for row in tiny.pairs(4000)]


class Application:
    """It sends each message once, under a `user` of its own, and keeps the answers that it gets."""

    def __init__(self):
        self.answers = {}

    def send(self, served, prompts, system=ROUTING, halfway=lambda: None):
        def ask(numbered):
            at, text = numbered
            if at == len(prompts) // 2:
                halfway()
            with suppress(openai.APIError):
                reply = served.ask(conversation(text, system), "big", user=text, stream=bool(at % 2))
                self.answers[text] = list(reply)[-1] if at % 2 else reply

        with ThreadPoolExecutor(16) as clients:
            list(clients.map(ask, enumerate(prompts)))
        return Counter(self.answers[text].model if text in self.answers else "failed" for text in prompts)


def run(project):
    return json.loads(project.cli("run", NAME, "--json").stdout)


def wait_for_takeover(served, version):
    wait_for(lambda: served.ask(conversation(PROMPTS[0])).model == f"{NAME}@{version}", 120)


def test_from_nothing_through_promotions_an_outage_a_kill_and_a_broken_bound(classifying, inbox, monkeypatch):
    project, application = classifying, Application()
    monkeypatch.setenv("BIG_KEY", KEY)
    known = [text for text in PROMPTS[:1800] if tiny.topic_of(text) != "colour"]
    with LargeModel().serving() as large:
        fallback = large.settings | {"key_env": "BIG_KEY", "sample": 0.2}
        project.set(
            data="{source: {traffic: true}, redact: true}", endpoint=json.dumps({"fallback": fallback}), notify="true"
        )
        with endpoint_command(project) as (served, process):
            assert application.send(served, known[:400]) == {THEIRS: 400}
            assert application.send(served, [f"{text} to a@example.com" for text in known[:20]], OTHER) == {THEIRS: 20}
            assert run(project)["outcome"] == "promoted"
            wait_for(lambda: served.ask(conversation(known[0])).model != THEIRS, 120)

            during = application.send(served, known[400:600], halfway=lambda: setattr(large, "fault", 503))
            assert (during[f"{NAME}@1"] > 120, during["failed"] > 0) == (True, True)
            large.fault = None
            assert application.send(served, known[600:800], halfway=process.kill)["failed"] > 50

        with endpoint_command(project) as (served, process):
            large.answer = lambda system, text: "plant" if "apple" in text or "pear" in text else tiny.topic_of(text)
            application.send(served, PROMPTS[1800:2500])
            wait_for(lambda: any("bound of version 1 is broken" in each["message"] for each in inbox), 60)
            assert application.send(served, PROMPTS[2500:3400]) == {THEIRS: 900}
            outcome = run(project)
            assert (outcome["outcome"], outcome["reasons"][0][:21]) == ("promoted", "share taken over rose")
            wait_for(lambda: served.ask(conversation("about this old green")).model == f"{NAME}@2", 120)
            assert application.send(served, PROMPTS[3400:3700])[f"{NAME}@2"] > 150
            assert "Answered here" in project.cli("status").stdout

    whole = [text for text in PROMPTS[3400:3700:2] if application.answers[text].model != THEIRS]
    assert sum(application.answers[text].choices[0].message.content != large.answer("", text) for text in whole) <= 15
    rows = list(Traffic.of(project.pipeline()).requests())
    assert {each.id for each in application.answers.values()} <= {each.id for each in rows}
    here = [text for text, reply in application.answers.items() if reply.model != THEIRS]
    assert max(Counter([*here, *(each["user"] for each in large.requests if "user" in each)]).values()) == 1
    assert "example.com" not in "".join(each.model_dump_json() for each in rows)


def test_a_real_llama_server_is_the_fallback(classifying, tiny_model, tmp_path_factory):
    large = Project.create(tmp_path_factory.mktemp("large"), tiny_model)
    large.set(data=json.dumps({"source": "data", "system_prompt": ROUTING}), publish="{gguf: f16}")
    assert large.cli("run", NAME).returncode == 0
    [file] = large.home.exports.glob("current/*.gguf")
    project, application = classifying, Application()
    with llama_cpp.serving(file) as server:
        fallback = {"url": str(server.http.base_url.join("/v1")), "model": "big", "max_disagreement": 0.15}
        project.set(
            data="{source: {traffic: true}}",
            endpoint=json.dumps({"fallback": fallback | {"prices": {"input": 1, "output": 1}}}),
        )
        with endpoint_command(project) as (served, _):
            assert application.send(served, PROMPTS[:400]) == {THEIRS: 400}
            with pytest.raises(openai.BadRequestError, match="exceeds the available context"):
                served.ask(conversation("apple " * 2000))
            cut = served.ask(conversation(PROMPTS[0], OTHER), max_tokens=1)
            response = served.client.responses.create(
                model="big", instructions=ROUTING, input=PROMPTS[0], temperature=0
            )
            *_, last = served.client.responses.create(
                model="big", instructions=ROUTING, input=PROMPTS[0], temperature=0, stream=True
            )
            assert response.output_text == last.response.output_text == tiny.topic_of(PROMPTS[0])
            assert run(project)["outcome"] == "promoted"
            wait_for_takeover(served, 1)
            assert application.send(served, PROMPTS[400:600])[f"{NAME}@1"] > 100
    rows = {each.id: each for each in Traffic.of(project.pipeline()).requests()}
    assert (rows[cut.id].problem, rows[last.response.id.partition(".")[0]].answer["content"]) == (
        "cut_off",
        response.output_text,
    )
    assert project.json("status")["takeover"]["saved"] > 0
