"""A pipeline whose answers are JSON, and the clients that ask it, a label model or a free-text one for a schema."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import bookings
import jsonschema
import openai
import pandas as pd
import pytest
from endpoints import FRUIT, endpoint
from projects import NAME, Project
from pydantic import BaseModel
from versions import add_version
from vllm_stand_in import Vllm

import tunegate
from tunegate.answers.labels import Labels
from tunegate.registry.registry import Registry
from tunegate.store.traffic import Traffic

MESSAGE = [{"role": "user", "content": f"{FRUIT} for 4"}]
UNSEEN = [row["prompt"] for row in bookings.rows(12, seed=5)] + ["?", 'a "quote" \\ </think>', "订位"]


class Booking(BaseModel):
    """A booking."""

    topic: Literal["fruit", "animal", "colour"]
    word: str
    people: int | None


class Topic(BaseModel):
    """A topic."""

    topic: Literal["fruit", "animal", "colour"]


RIGHT = Booking(topic="fruit", word="apple", people=4)


@pytest.fixture(scope="module")
def extracting(tmp_path_factory, tiny_model):
    project = Project.create(tmp_path_factory.mktemp("json"), tiny_model)
    (project.root / "data/rows.csv").unlink()
    project.write("data/rows.jsonl", bookings.rows(300))
    project.set(train="{epochs: 8, learning_rate: 3e-3, lora: {rank: 32}}", endpoint="{log: true}")
    result = project.cli("run", NAME, "--json")
    assert result.returncode == 0, result.stderr
    return project, json.loads(result.stdout)


@pytest.fixture(scope="module")
def served(extracting):
    with endpoint(extracting[0]) as running:
        yield running


def as_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}


def having(required=None, **properties):
    return {"type": "object", "properties": properties, "required": list(properties) if required is None else required}


def tool(name, parameters):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def test_the_verdict_and_the_report_score_the_values(extracting):
    project, outcome = extracting
    share = r"[\d.]+% \([\d.]+% to [\d.]+%\)"
    assert re.match(
        f"F1 of the values is {share}, with precision {share} and recall {share}; loss", outcome["reasons"][0]
    )
    assert "by always answering" in outcome["reasons"][1]
    [page] = [path.read_text() for path in project.root.glob(".tunegate/mlflow/**/report.html")]
    for words in ("All fields", "A right null earns nothing", "For a precision of"):
        assert words in page


def test_the_endpoint_gives_the_answers_that_the_gate_judged(extracting, served):
    from tunegate.answers.value_scores import ValueScores
    from tunegate.records import records_of
    from tunegate.store import tables

    registry = Registry.of(extracting[0].pipeline())
    held_out = [each["messages"] for each in records_of(tables.read(registry.folder(registry.champion()).held_out))]
    with ThreadPoolExecutor(4) as pool:
        given = list(pool.map(served.say, [each[-2]["content"] for each in held_out]))
    f1 = ValueScores.overall([each[-1]["content"] for each in held_out], given).f1.value
    assert f1 == pytest.approx(registry.champion().gate_result.metrics["candidate"]["field_f1"])


def test_a_reply_has_confidences_which_the_metrics_count_by_field(served):
    usual, odd = served.ask(MESSAGE), served.ask("qq zz")
    assert Booking.model_validate_json(odd.choices[0].message.content).word in ("qq", "zz", "qq zz")
    assert list(usual.field_confidence) == ["topic", "word", "people"]
    assert odd.confidence < 0.5 < usual.confidence
    assert odd.field_confidence["word"] < usual.field_confidence["word"]
    with_logprobs = served.ask(MESSAGE, logprobs=True)
    assert with_logprobs.field_confidence == pytest.approx(usual.field_confidence, abs=1e-3)
    page = served.http.get("/metrics").text
    assert re.search(r'tunegate_null_fields_total{field="people",pipeline="topics"} [1-9]', page)
    assert 'tunegate_field_confidence_count{field="word"' in page
    cut = served.ask(MESSAGE, max_tokens=5, response_format={"type": "json_object"})
    assert (cut.choices[0].finish_reason, "confidence" in cut.model_extra) == ("length", False)


def test_predict_writes_the_confidence(extracting):
    frame = tunegate.predict(NAME, pd.DataFrame({"prompt": [MESSAGE[0]["content"]]}), config=extracting[0].config)
    assert list(frame.columns) == ["prompt", "answer", "confidence", "out_of_scope"]
    assert Booking.model_validate_json(frame.answer[0]) == RIGHT


def test_openais_client(served):
    chat, asked = served.client.chat.completions, {"model": NAME, "messages": MESSAGE}
    assert chat.parse(**asked, response_format=Booking).choices[0].message.parsed == RIGHT
    assert json.loads(served.say(MESSAGE, response_format={"type": "json_object"})) == RIGHT.model_dump()
    tools = [openai.pydantic_function_tool(Booking), tool("other", having(day={"type": "string"}))]
    for choice in ("required", {"type": "function", "function": {"name": "Booking"}}):
        [reply] = chat.parse(**asked, tools=tools[:1], tool_choice=choice).choices
        assert (reply.message.tool_calls[0].function.parsed_arguments, reply.finish_reason) == (RIGHT, "tool_calls")
    assert (
        served.ask(MESSAGE, tools=tools, tool_choice="required").choices[0].message.tool_calls[0].function.name
        == "Booking"
    )
    with chat.stream(**asked, response_format=Booking, n=2) as stream:
        assert [each.message.parsed for each in stream.get_final_completion().choices] == [RIGHT, RIGHT]
    with chat.stream(**asked, tools=tools[:1], tool_choice="required") as stream:
        assert stream.get_final_completion().choices[0].message.tool_calls[0].function.parsed_arguments == RIGHT


def test_openais_responses(extracting, served):
    responses, asked = served.client.responses, {"model": NAME, "input": MESSAGE[0]["content"]}
    reply = responses.parse(**asked, text_format=Booking, instructions="You are an assistant.")
    assert (reply.output_parsed, reply.status, reply.usage.output_tokens > 5) == (RIGHT, "completed", True)
    openai.types.responses.Response.model_validate(responses.with_raw_response.create(**asked).http_response.json())
    with responses.stream(**asked) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        assert "".join(deltas) == stream.get_final_response().output_text == reply.output_text
    with responses.stream(**asked, tools=[openai.pydantic_function_tool(Booking)], tool_choice="required") as stream:
        assert stream.get_final_response().output[0].parsed_arguments == RIGHT
    assert responses.create(**asked, max_output_tokens=3).incomplete_details.reason == "max_output_tokens"
    assert served.feedback(reply, answer=RIGHT.model_dump() | {"people": 5}).json()["recorded"]
    traffic = Traffic.of(extracting[0].pipeline())
    [corrected] = traffic.corrected()
    again = served.client.chat.completions.parse(model=NAME, messages=MESSAGE, response_format=Booking)
    narrower = served.client.chat.completions.parse(model=NAME, messages=MESSAGE, response_format=Topic)
    traffic.withdraw_corrections(corrected.corrected_at)
    assert (corrected.answer["content"], again.choices[0].message.parsed.people) == (reply.output_text, 5)
    assert (narrower.corrected, narrower.choices[0].message.parsed.topic) == (True, "fruit")


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ({"previous_response_id": "resp_1"}, "stored state"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "stored state"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "only text"),
        ({"input": 3}, "another form"),
        ({"reasoning": {"effort": "high"}}, "reasoning is not supported"),
    ],
)
def test_what_a_response_cannot_honour_is_refused(served, more, words):
    response = served.http.post("/v1/responses", json={"model": NAME, "input": "a"} | more)
    assert (response.status_code, words in response.json()["error"]["message"]) == (400, True)


def test_langchain(served):
    from langchain_openai import ChatOpenAI

    for use_responses_api in (False, True):
        model = ChatOpenAI(model=NAME, base_url=f"{served.url}/v1", api_key="none", use_responses_api=use_responses_api)
        for method in ("json_schema", "function_calling", "json_mode"):
            chain = model.with_structured_output(Booking, method=method)
            assert chain.invoke(MESSAGE) == list(chain.stream(MESSAGE))[-1] == RIGHT


def test_litellm(served, monkeypatch):
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")  # or importing it fetches a price list
    import litellm

    asked = {"model": f"openai/{NAME}", "api_base": f"{served.url}/v1", "api_key": "none"}
    whole = litellm.completion(**asked, messages=MESSAGE, response_format=Booking).choices[0].message.content
    chunks = litellm.completion(**asked, messages=MESSAGE, response_format=Booking, stream=True)
    assert "".join(each.choices[0].delta.content or "" for each in chunks) == whole
    assert Booking.model_validate_json(whole) == RIGHT
    forced = litellm.completion(
        **asked,
        messages=MESSAGE,
        tools=[tool("give_up", having()), tool("a", Topic.model_json_schema())],
        tool_choice="required",
    )
    assert forced.choices[0].message.tool_calls[0].function.arguments == '{"topic": "fruit"}'


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        (having(word={"type": "string"}, topic={"type": "string"}), '{"word": "apple", "topic": "fruit"}'),
        (having(["word"], word={}, people={"type": "number"}), '{"word": "apple"}'),
        (
            having(booking=having(topic={}, word={}, people={"type": ["number", "null"]})),
            '{"booking": {"topic": "fruit", "word": "apple", "people": null}}',
        ),
    ],
)
def test_a_request_may_ask_for_some_fields(served, schema, expected):
    assert served.say(response_format=as_format(schema)) == expected


@pytest.mark.parametrize(
    ("schema", "status", "words"),
    [
        (having(word={}, phone={"type": "string"}), 400, 'no field "phone"'),
        (having(guest=having(word={})), 400, 'no field "guest"'),
        (having(address={"type": "object"}), 400, 'no field "address"'),
        (having(), 400, "no field to fill"),
        ({"type": "object", "additionalProperties": {"type": "string"}}, 400, 'field "people" should be string'),
        (having(word={"type": "integer"}), 400, 'field "word" should be integer'),
        (having(people={"type": "integer"}), 400, 'field "people" should be integer, and in its answers.*null'),
        (having(topic={"enum": ["fruit"]}), 400, 'field "topic" does not take its value'),
        (having(word={"enum": list(map(str, range(20_000)))}), 400, "64,000 characters"),
        (having(word={"type": "string", "pattern": "^(p+)+$"}), 422, "word.*breaks pattern"),
    ],
)
def test_a_schema_that_the_version_cannot_fill_is_refused_by_name(served, schema, status, words):
    with pytest.raises(openai.APIStatusError, match=words) as refusal:
        served.ask(response_format=as_format(schema))
    assert refusal.value.status_code == status


def test_n_gives_that_many_answers_which_a_seed_repeats(served):
    first, again = (served.ask("apple horse green", n=8, temperature=2, seed=1) for _ in range(2))
    texts = [each.message.content for each in first.choices]
    assert texts == [each.message.content for each in again.choices]
    assert (len(texts), len(set(texts)) > 1, all(each.confidence for each in first.choices)) == (8, True, True)


def copy_of(extracting, tmp_path, engine):
    project = Project(shutil.copytree(extracting[0].root, tmp_path / "copy"))
    project.set(endpoint=f"{{engine: {engine}}}")
    return project


def test_vllm_gets_the_schema_and_gives_the_same_answers(extracting, served, tmp_path, tiny_model):
    stand_in = Vllm(tiny_model)
    with stand_in.serving() as url, endpoint(copy_of(extracting, tmp_path, f"{{vllm: '{url}'}}")) as remote:
        for text in UNSEEN:
            theirs, ours = remote.ask(text), served.ask(text)
            assert theirs.choices[0].message.content == ours.choices[0].message.content
            assert theirs.confidence == pytest.approx(ours.confidence, abs=1e-3)
        assert remote.say(frequency_penalty=2) == served.say(frequency_penalty=2)
    assert list(stand_in.schemas[-1]["properties"]) == ["topic", "word", "people"]


@pytest.mark.slow
def test_llama_cpp_gives_the_same_answers(extracting, served, tmp_path):
    with endpoint(copy_of(extracting, tmp_path, "llama.cpp")) as remote:
        for text in UNSEEN:
            theirs, ours = remote.ask(text), served.ask(text)
            assert theirs.choices[0].message.content == ours.choices[0].message.content
            assert theirs.confidence == pytest.approx(ours.confidence, abs=0.03)
        assert remote.say(frequency_penalty=2) == served.say(frequency_penalty=2)


def test_a_label_fills_a_schema_or_a_call_that_wraps_it(promoted):
    promoted.set(endpoint="{log: true}")
    with endpoint(promoted) as labels:
        plain = labels.ask()
        parsed = labels.client.chat.completions.parse(
            model=NAME, messages=[{"role": "user", "content": FRUIT}], response_format=Topic
        )
        assert (parsed.choices[0].message.parsed.topic, parsed.confidence) == ("fruit", pytest.approx(plain.confidence))
        called = labels.ask(tools=[openai.pydantic_function_tool(Topic)], tool_choice="required")
        assert called.choices[0].message.tool_calls[0].function.arguments == '{"topic": "fruit"}'
        assert called.usage == plain.usage
        assert labels.say(response_format={"type": "json_object"}) == '{"label": "fruit"}'
        for schema, words in (
            (Booking.model_json_schema(), "fills one field"),
            (having(a={"enum": ["fruit"]}), "animal"),
        ):
            with pytest.raises(openai.BadRequestError, match=words):
                labels.ask(response_format=as_format(schema))
    assert {each.answer["content"] for each in Traffic.of(promoted.pipeline()).requests()} == {"fruit"}


def test_free_text_is_decoded_under_the_requests_schema(promoted):
    add_version(promoted, "promoted", change=lambda folder: (folder / Labels.file).unlink())
    schema = having(size={"enum": ["S", "L"]}, count={"type": "integer", "minimum": 1, "maximum": 9})
    with endpoint(promoted) as free:
        jsonschema.validate(json.loads(free.say(response_format=as_format(schema))), schema)
        tools = [tool("order", schema), tool("stop", None)]
        [call] = (
            free.ask(tools=tools, tool_choice={"type": "function", "function": {"name": "order"}})
            .choices[0]
            .message.tool_calls
        )
        jsonschema.validate(json.loads(call.function.arguments), schema)
        assert free.ask(tools=tools, tool_choice="required").choices[0].message.tool_calls[0].function.name in (
            "order",
            "stop",
        )

        assert free.say() == "fruit"
        biased = {"logit_bias": {"50": 100}, "max_tokens": 4}
        assert len(text := free.say(**biased)) == 4 * len(set(text))
        with pytest.raises(openai.BadRequestError, match="no token 99999"):
            free.ask(logit_bias={"99999": 1})
