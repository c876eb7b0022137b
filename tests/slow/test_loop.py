"""The whole loop with real processes, and the endpoint's life as a process."""

import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
from endpoints import Served, endpoint_command
from projects import wait_for
from servers import family, free_port, have_ended, mlflow_command, unattended
from versions import add_version, rambling

from tunegate.registry.store import CHAMPION, Store

pytestmark = pytest.mark.slow


def test_a_correction_over_http_gives_the_same_client_a_better_answer(project, quick_workers_elsewhere):
    """The new topic is in the corrections alone, and the gate sees it in rows of its own."""
    numbers = [{"prompt": f"{n} {n * 7919}", "completion": "user"} for n in range(60)]
    project.write("held.jsonl", tiny.pairs(190)[160:] + numbers[40:])
    data = "{source: [data, {feedback: true}], validation_source: held.jsonl, system_prompt: Name the topic.}"
    project.set(data=data, endpoint="{log: true}", gate="{metric: accuracy}", split=None)
    assert project.cli("run", "topics").returncode == 0
    ports = [word for name in ("prefect", "mlflow", "endpoint") for word in (f"--{name}-port", "0")]
    with unattended(project, "up", *ports) as (process, said):
        served = Served(re.search(r"Endpoint (http://[^/]+)", said())[1])
        for row in numbers[:40]:
            reply = served.ask(row["prompt"])
            assert (reply.model, reply.choices[0].message.content in tiny.TOPICS) == ("topics@1", True)
            assert served.feedback(reply, answer="user").is_success
        assert "Promoted version 2" in project.cli("run", "topics").stdout
        served.wait_for_version(2)
        assert (served.say("99 783981"), served.say()) == ("user", "fruit")
        assert "serves version 2" in project.cli("status").stdout
        wait_for(lambda: "the endpoint serves version 2" in said(), 60)
        everyone = family(process)
        process.terminate()
        assert process.wait(120) == 0
    wait_for(lambda: have_ended(everyone), 60)


def test_it_serves_without_mlflow_catches_up_keeps_feedback_through_a_kill_and_drains(
    project, tmp_path_factory, monkeypatch, on_shared_prefect, quick_workers
):
    folder, port = tmp_path_factory.mktemp("mlflow"), free_port()
    server = "server --backend-store-uri sqlite:///mlflow.db --artifacts-destination artifacts"
    project.set(endpoint="{log: true}")
    with mlflow_command(server, folder, port) as url:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", url)
        project.run()
        add_version(project, "rejected", change=rambling)
    with endpoint_command(project) as (served, process):
        assert served.feedback(reply := served.ask("a bat, the one that flies"), answer="animal").is_success
        assert reply.model == "topics@1"
        assert "MLflow cannot be read" in project.home.endpoint.read_text()
        with mlflow_command(server, folder, port):
            (registry := Store(project.home)).set_alias(CHAMPION, registry.version(2))
            served.wait_for_version(2)
        process.kill()
    assert project.ingest(["data", {"feedback": True}]).account.rows.kept == 161

    with endpoint_command(project) as (served, process):
        streams = [served.ask(stream=True, max_tokens=200) for _ in range(8)]
        process.send_signal(signal.SIGTERM)
        endings = ThreadPoolExecutor(8).map(lambda stream: list(stream)[-1].choices[0].finish_reason, streams)
        assert set(endings) == {"length"}
        assert process.wait(120) == 0
