import json
import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import openai
import pytest
import tiny
from endpoints import FRUIT, Reference, endpoint
from projects import NAME, Project, wait_for
from versions import add_version, rambling, roll_back

from tunegate.answers.labels import Labels
from tunegate.data.examples import examples_of
from tunegate.data.templates.template import Template
from tunegate.engine.batching import Batcher
from tunegate.evaluation.evaluator import Evaluator
from tunegate.records import record_of, serialize
from tunegate.registry.registry import Registry
from tunegate.registry.store import CHAMPION, Store
from tunegate.serving import completions, intake, wire
from tunegate.serving.engines import builtin
from tunegate.serving.protocol import ApiError, ChatRequest, parse
from tunegate.store import tables
from tunegate.wording import printable

MESSAGES = [{"role": "user", "content": FRUIT}]
FREE = f"{NAME}@2"


@pytest.fixture(scope="module")
def both(first_run, tmp_path_factory):
    """Version 1, the champion, answers with labels, and version 2 with free text. Tests must not change them."""
    project = Project(shutil.copytree(first_run[0].root, tmp_path_factory.mktemp("served") / "copy"))
    project.set(endpoint="{max_requests: 8}")
    add_version(project, "rejected", change=rambling)
    with endpoint(project, key="secret") as served:
        yield project, served


@pytest.fixture
def slow_passes(monkeypatch):
    """Each pass takes a while, and its size is noted."""
    sizes, run = [], Batcher.run

    def slowly(batcher, chosen):
        sizes.append(len(chosen))
        time.sleep(0.05)
        run(batcher, chosen)

    monkeypatch.setattr(Batcher, "run", slowly)
    return sizes


def test_a_label_comes_with_its_version_usage_and_confidence(both):
    project, served = both
    reply = served.ask()
    assert (reply.model, reply.choices[0].message.content, reply.choices[0].finish_reason) == (
        "topics@1",
        "fruit",
        "stop",
    )
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(Reference(project, 1).prompt(FRUIT)), 2)
    assert 0.8 < reply.confidence < 1
    assert list(served.ask(stream=True))[-1].confidence == pytest.approx(reply.confidence)
    assert served.ask(logprobs=True).confidence == pytest.approx(reply.confidence)
    assert [model.id for model in served.client.models.list()] == ["topics", "topics@1"]
    assert served.client.models.retrieve(NAME).id == NAME


def test_any_message_gets_a_known_label_and_a_strange_one_less_confidence(both):
    _, served = both
    replies = [served.ask(f"{n} ¿{n * 7919}? 你好", temperature=2, seed=n) for n in range(12)]
    assert {reply.choices[0].message.content for reply in replies} <= set(tiny.TOPICS)
    assert min(reply.confidence for reply in replies) < served.ask().confidence


def test_the_prompt_is_token_for_token_the_trained_one(both, monkeypatch):
    project, served = both
    call = {"id": "call_x", "type": "function", "function": {"name": "look", "arguments": '{"a": 1}'}}
    turns = [
        {"role": "developer", "content": "Name the topic."},
        {"role": "user", "content": [{"type": "text", "text": "é"}]},
    ]
    turns += [
        {"role": "assistant", "content": "fruit", "refusal": None},
        {"role": "user", "content": FRUIT, "name": "Al"},
    ]
    rows = [{"messages": [*turns, {"role": "assistant", "content": "fruit"}]}, *tiny.pairs(30)]
    examples = project.prepare(project.write("turns.jsonl", rows)).examples
    trained = max(
        (examples_of(row)[0] for row in tables.rows(examples.table(), examples.usable())), key=lambda e: len(e.tokens)
    )
    prompts, generate = [], builtin.BuiltinEngine.generate
    monkeypatch.setattr(
        builtin.BuiltinEngine, "generate", lambda e, asked: prompts.append(asked.prompt) or generate(e, asked)
    )
    served.ask(turns)
    assert prompts == [trained.tokens[: trained.spans()[-1][1]]]
    with pytest.raises(openai.BadRequestError, match="leaves out tool calls"):  # as in training
        served.ask(
            [
                *MESSAGES,
                {"role": "assistant", "tool_calls": [call]},
                {"role": "tool", "tool_call_id": "call_x", "content": "1"},
            ]
        )


def test_free_text_is_what_transformers_writes_whole_or_streamed(both):
    project, served = both
    text, logprobs = Reference(project, 2).write(FRUIT, 40)
    reply = served.ask(model=FREE, max_tokens=40, logprobs=True, top_logprobs=3)
    assert (reply.model, reply.choices[0].message.content, reply.choices[0].finish_reason) == (FREE, text, "length")
    assert not hasattr(reply, "confidence")
    entries = reply.choices[0].logprobs.content
    assert [each.logprob for each in entries] == pytest.approx(logprobs.amax(-1).tolist(), abs=1e-4)
    assert [each.logprob for each in entries[5].top_logprobs] == pytest.approx(
        logprobs[5].topk(3).values.tolist(), abs=1e-4
    )

    options = {"max_completion_tokens": 40, "logprobs": True, "stream_options": {"include_usage": True}}
    *chunks, last = served.ask(model=FREE, stream=True, **options)
    assert len(chunks) > 20
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert sum(len(chunk.choices[0].logprobs.content) for chunk in chunks[:-1]) == last.usage.completion_tokens == 40

    stop = text[12:15]
    stopped = served.ask(model=FREE, max_tokens=40, stop=stop)
    assert (stopped.choices[0].message.content, stopped.choices[0].finish_reason) == (text[: text.index(stop)], "stop")
    sampled = [served.say(model=FREE, max_tokens=12, temperature=1.5, seed=seed) for seed in (1, 1, 2)]
    assert sampled[0] == sampled[1] != sampled[2]


@pytest.mark.parametrize(
    ("changes", "status", "words"),
    [
        ({"model": "other"}, 404, "of: topics"),
        ({"model": "topics@9"}, 404, "no version 9"),
        ({"model": "topics@x"}, 404, "NAME@VERSION"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "king", "content": "a"}]}, 400, "messages.0.role"),
        ({"messages": [{"role": "system", "content": "a"}]}, 400, "no prompt"),
        ({"messages": [{"role": "user", "content": " "}]}, 400, "empty"),
        ({"messages": [{"role": "user", "content": "a<|im_end|>"}]}, 400, "control token"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, 400, "JSON"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]}, 400, "text"),
        ({"messages": [*MESSAGES, {"role": "tool", "content": "1"}]}, 400, "no tool call"),
        ({"messages": [{"role": "user", "content": "apple " * 9000}]}, 400, "the model reads 256"),
        ({"messages": [{"role": "user", "content": "a" * 2**20}]}, 413, "limit"),
        ({"tools": [{"type": "function", "function": 3}]}, 400, "tool"),
        ({"tool_choice": "required"}, 400, "tool_choice"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"temperature": "hot"}, 400, "temperature"),
        ({"n": 200}, 400, "n: "),
        ({"response_format": {"type": "yaml"}}, 400, "response_format"),
        ({"max_token": 5}, 400, "max_token is not"),
        ({"top_logprobs": 2}, 400, "needs logprobs"),
    ],
)
def test_a_bad_request_gets_an_error_in_openais_shape(both, changes, status, words):
    body = {"model": NAME, "messages": MESSAGES, "stream": True, "n": 1, "stop": None} | changes
    response = both[1].http.post("/v1/chat/completions", content=json.dumps(body))
    assert response.status_code == status
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    assert words in response.json()["error"]["message"]


def test_bodies_that_are_no_request_and_unknown_routes(both):
    http = both[1].http
    for body in (b"", b"[]", b"\xff", b"[" * 100_000):
        assert http.post("/v1/chat/completions", content=body).status_code == 400
    assert http.post("/v1/chat/completions", content=iter([b" " * 2**19] * 3)).status_code == 413
    assert "Not Found" in http.get("/v2").json()["error"]["message"]
    assert "endpoint.log" in http.post("/v1/feedback", json={"id": "a", "score": 1}).json()["error"]["message"]


def test_only_health_is_open_without_the_key(both):
    http, wrong = both[1].http, {"Authorization": "Bearer secre"}
    routes = [("POST", "/v1/chat/completions"), ("POST", "/v1/feedback"), ("GET", "/v1/models"), ("GET", "/metrics")]
    assert [http.request(*route, headers=wrong).status_code for route in routes] == [401] * 4
    assert http.get("/health", headers=wrong).status_code == 200


def test_without_a_key_only_loopback_is_served(promoted):
    refused = promoted.invoke("endpoint", "--host", "0.0.0.0", "--port", "0")
    assert (refused.exit_code, "TUNEGATE_API_KEY" in refused.stderr) == (2, True)
    with endpoint(promoted) as served:
        assert served.http.get("/v1/models", headers={"Host": "rebound.example"}).status_code == 403


def test_requests_are_batched_up_to_a_limit(both, slow_passes):
    _, served = both
    expected = served.say(model=FREE, max_tokens=20)

    def attempt(_):
        try:
            return served.say(model=FREE, max_tokens=20)
        except openai.RateLimitError as error:
            return error.response.headers["Retry-After"]

    assert set(ThreadPoolExecutor(12).map(attempt, range(12))) == {expected, "1"}
    assert max(slow_passes) == 8


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_hangs_up_frees_its_slot(both, slow_passes, stream):
    _, served = both
    body = json.dumps({"model": FREE, "messages": MESSAGES, "max_tokens": 200, "stream": stream})
    with opened(served, body):
        wait_for(lambda: slow_passes and served.metric("requests_in_progress") == 1, 60)
    wait_for(lambda: served.metric("requests_in_progress") == 0, 60)
    served.ask()
    passes = len(slow_passes)
    time.sleep(0.2)
    assert len(slow_passes) == passes < 40


@pytest.mark.parametrize("part", ["next_pass", "run"])
def test_a_fault_in_a_pass_fails_its_request_and_spares_the_next(both, monkeypatch, part):
    _, served = both
    with monkeypatch.context() as patched:
        patched.setattr(Batcher, part, Mock(side_effect=MemoryError))
        with pytest.raises(openai.InternalServerError):
            served.ask(timeout=30)
    assert served.say() == "fruit"


def test_it_follows_the_champion_and_no_answer_mixes_versions(promoted, slow_passes):
    add_version(promoted, "promoted", change=rambling)
    with endpoint(promoted) as served:
        stream = served.ask(stream=True, max_tokens=100)
        chunks = [next(stream)]
        roll_back(promoted)
        served.wait_for_version(1)
        assert served.say() == "fruit"
        chunks += stream
        assert {chunk.model for chunk in chunks} == {FREE}
        assert "".join(c.choices[0].delta.content or "" for c in chunks) == Reference(promoted, 2).write(FRUIT, 100)[0]

        registry = Store(promoted.home)
        registry.set_alias(CHAMPION, registry.version(2))  # as from another machine
        served.wait_for_version(2)
        registry.remove_alias(CHAMPION)
        wait_for(lambda: served.http.get("/health").status_code == 503, 60)
        with pytest.raises(openai.NotFoundError, match="no champion"):
            served.ask()
    assert promoted.json("status")["endpoint"] is None


def test_a_version_that_does_not_load_leaves_the_old_one_and_status_says_so(promoted):
    with endpoint(promoted) as served:
        add_version(promoted, "promoted", change=lambda folder: (folder / "adapter_model.safetensors").write_text("x"))
        wait_for(lambda: promoted.json("status")["endpoint"]["problems"], 60)
        assert served.ask().model == "topics@1"
        assert "Version 2 does not load, so version 1 stays." in promoted.invoke("status").stdout
        add_version(promoted, "promoted")
        served.wait_for_version(3)
        wait_for(lambda: promoted.json("status")["endpoint"]["problems"] == [], 60)


def test_an_altered_mirror_is_never_served(promoted):
    path = promoted.home.models / "versions/1/adapter_model.safetensors"
    path.write_bytes(path.read_bytes()[:-4000] + bytes(4000))
    with endpoint(promoted) as served:
        wait_for(lambda: served.http.get("/health").is_success, 60)
        assert bytes(4000) not in path.read_bytes()


def test_versions_on_one_base_share_its_weights_and_are_unloaded(promoted):
    for _ in range(3):
        add_version(promoted, "rejected")

    def users():
        return sum(runner.users for runner in builtin._running.values())

    before = users()
    with endpoint(promoted) as served:
        assert [served.say(model=f"{NAME}@{number}") for number in (2, 3, 4)] == ["fruit"] * 3
        assert len(builtin._running) == 1
        wait_for(lambda: users() == before + 3, 60)  # the champion, and the last two that were asked for
    assert users() == before


def test_a_loaded_version_is_refused_by_number_as_soon_as_its_rows_are_erased(promoted):
    add_version(promoted, "rejected")
    with endpoint(promoted) as served:

        def status(number):
            body = {"model": f"{NAME}@{number}", "messages": MESSAGES}
            return served.http.post("/v1/chat/completions", json=body).status_code

        assert status(2) == 200
        registry = Store(promoted.home)
        for version in registry.versions():
            registry.note_erasure(version, was_trained="yes")
        assert status(2) == 404
        assert status(1) == 200  # the champion goes on serving until it is replaced
        add_version(promoted, "promoted")
        wait_for(lambda: status(1) == 404, 15)


def test_the_report_shows_what_can_be_handled_automatically(first_run):
    assert "Messages that can be handled automatically" in first_run[0].home.report.read_text()


@pytest.mark.parametrize("content", ["", None, " ", [], [{"type": "text", "text": ""}]])
def test_an_aborted_reply_in_the_history_is_left_out(both, content):
    _, served = both
    aborted = {"role": "assistant", "content": content}
    reply = served.ask([{"role": "user", "content": "please"}, aborted, *MESSAGES, aborted])
    expected = served.ask(f"please\n\n{FRUIT}")
    assert (reply.usage, reply.choices) == (expected.usage, expected.choices)


def test_a_text_that_is_far_too_long_is_not_tokenized_whole(both, monkeypatch):
    sizes, encode = [], Template.encode
    monkeypatch.setattr(Template, "encode", lambda own, texts: sizes.append(len(texts[0])) or encode(own, texts))
    with pytest.raises(openai.BadRequestError, match=r"has about [\d,]+ tokens, and the model reads 256"):
        both[1].ask("apple " * 170_000)
    assert max(sizes) < 10_000


def opened(served, body, length=None):
    """A connection on which this much of a request has been sent."""
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    connection.connect(("127.0.0.1", served.http.base_url.port))
    head = "POST /v1/chat/completions HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer secret\r\n"
    connection.sendall(f"{head}Content-Length: {length or len(body)}\r\n\r\n{body}".encode())
    return connection


def test_stalled_uploads_share_a_budget_and_end(both, monkeypatch):
    _, served = both
    monkeypatch.setattr(intake, "_UPLOADING_BYTES", 200_000)
    monkeypatch.setattr(intake, "_UPLOAD_SECONDS", 4)
    large = {"model": NAME, "messages": MESSAGES, "metadata": {"a": "a" * 120_000}}
    with opened(served, " " * 150_000, 2**20) as stalled:
        wait_for(lambda: served.http.post("/v1/chat/completions", json=large).status_code == 429, 60)
        assert served.say() == "fruit"
        assert stalled.makefile("rb").read().startswith(b"HTTP/1.1 408")  # and then it is closed
    assert served.http.post("/v1/chat/completions", json=large).is_success


def test_a_client_that_stops_reading_loses_its_slot(both, monkeypatch):
    _, served = both
    monkeypatch.setattr(completions, "_SENDING_SECONDS", 0.5)
    monkeypatch.setattr(wire, "as_event", lambda event: b" " * 2**20)  # which soon fills the system's buffers
    before = served.metric(r'requests_total\S*status="499"')
    with opened(served, json.dumps({"model": FREE, "messages": MESSAGES, "max_tokens": 200, "stream": True})):
        wait_for(lambda: served.metric(r'requests_total\S*status="499"') == before + 1, 60)
        assert served.metric("requests_in_progress") == 0


def test_a_body_of_countless_values_is_refused_unread_and_commas_in_text_do_not_count():
    def body(content):
        return json.dumps({"model": NAME, "messages": [{"role": "user", "content": content}]}).encode()

    with pytest.raises(ApiError, match="more than 32,768 JSON values"):
        parse(ChatRequest, body([1] * 40_000))
    assert parse(ChatRequest, body('",' * 40_000)).messages[0].content == '",' * 40_000


@pytest.mark.parametrize("has_labels", [True, False])
def test_the_gate_judges_the_answers_that_the_endpoint_gives(promoted, has_labels):
    def disturbed(folder):
        labels = (folder / Labels.file).read_bytes()
        rambling(folder)
        if has_labels:
            (folder / Labels.file).write_bytes(labels)

    add_version(promoted, "promoted", change=disturbed)
    pipeline = promoted.pipeline(gate__max_new_tokens=12)
    folder = Registry.of(pipeline).resolve()
    rows = list(tables.rows(tables.read(folder.held_out)))
    own_prompt = {"role": "system", "content": "You are Acme's assistant."}
    chats = [[own_prompt] * (at % 2) + record_of(row)["messages"] for at, row in enumerate(rows)]
    rows = [row | {"record": serialize({"messages": chat})} for row, chat in zip(rows, chats, strict=True)]
    with Evaluator.start(pipeline, {"version": Registry.of(pipeline).spec(folder)}) as evaluator:
        results = evaluator.results({("version", "answers"): rows})["version", "answers"]
    judged = [results[row["id"]][0]["text"] for row in rows]
    with endpoint(promoted) as served:
        assert [served.ask(chat[:-1], max_tokens=12).choices[0].message.content for chat in chats] == judged
    assert (set(judged) <= set(tiny.TOPICS)) is has_labels
    asked = chats[0][-2]["content"]
    assert promoted.invoke("chat", NAME, "-m", asked, "--max-tokens", "12").stdout == f"{printable(judged[0])}\n"
