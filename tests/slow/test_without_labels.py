"""A teacher, a judge, KTO, GRPO, all weights and a search, each through whole runs that are killed and resumed."""

import json
import signal
import time
from threading import Event

import llama_cpp
import mlflow.pyfunc
import pandas as pd
import pytest
import tiny
import zygote
from projects import NAME, Project, wait_for
from servers import Prefect, started
from stand_ins import Account, ChatModel, serving
from tensorboard_files import scalars
from trials import Trial

import tunegate
from tunegate import InputError, TunegateError
from tunegate.export.card import model_card
from tunegate.registry.connection import connect
from tunegate.registry.store import Store
from tunegate.registry.version import VersionFolder
from tunegate.store import tables

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick_workers_elsewhere", "on_shared_prefect")]
KEY = "sk-proj-the0very0secret"
ADAPTER = "adapter_model.safetensors"
FRUIT = "tell me about this pear"


def killing_the_run_in_step(number):
    """A prelude under which the worker kills the process whose id is in the file that RUN_PID names."""
    return f"""
import itertools, os, pathlib, time, torch
steps, step = itertools.count(1), torch.optim.AdamW.step

def kill(*arguments):
    if next(steps) == {number}:
        os.kill(int(pathlib.Path(os.environ["RUN_PID"]).read_text()), 9)
        time.sleep(60)
    return step(*arguments)

torch.optim.AdamW.step = kill
"""


def kill_in_step(project, number, name=NAME):
    env = {zygote.PRELUDE: killing_the_run_in_step(number), "RUN_PID": str(project.root / "pid")}
    process = project.start("run", name, env=env)
    project.write("pid", str(process.pid))
    _, err = process.communicate()
    assert process.returncode == -signal.SIGKILL, err


def kill_at_request(project, server, number):
    usual, killed, process = server.answer, Event(), project.start("run", NAME)
    server.answer = lambda messages: killed.wait() and 500 if len(server.requests) >= number else usual(messages)
    wait_for(lambda: len(server.requests) >= number or process.poll() is not None)
    process.kill()
    _, err = process.communicate()
    killed.set()
    server.answer = usual
    assert process.returncode == -signal.SIGKILL, err


def assert_key_is_nowhere(project, prefect_url):
    assert [path for path in project.root.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()] == []
    api = Prefect(prefect_url)
    time.sleep(3)  # for Prefect's last logs
    for kind in ("flow_runs", "task_runs", "logs", "artifacts"):
        latest = {"logs": "TIMESTAMP_DESC", "artifacts": "CREATED_DESC"}.get(kind, "EXPECTED_START_TIME_DESC")
        assert KEY not in json.dumps(api.post(f"/{kind}/filter", sort=latest))


def test_a_student_learns_from_a_teacher_that_is_paid_once(project, monkeypatch, prefect_url):
    prompts = [f"please tell me about this one and that one: {row['prompt']}" for row in tiny.pairs(160)]
    project.write("asked.jsonl", [{"prompt": prompt} for prompt in prompts])
    monkeypatch.setenv("TEACHER_KEY", KEY)
    with ChatModel(lambda messages: tiny.topic_of(messages[-1]["content"]), key="another").serving() as teacher:
        own = teacher.settings | {"key_env": "TEACHER_KEY", "concurrency": 1}
        project.set(
            data=json.dumps({"source": "asked.jsonl", "teacher": own, "exclude": project.write("gone.txt", "")})
        )
        wrong = project.cli("run", NAME)
        assert (wrong.returncode, "TEACHER_KEY" in wrong.stderr, KEY in wrong.stderr) == (2, True, False)
        teacher.key, teacher.requests = KEY, []
        kill_at_request(project, teacher, 70)
        outcome = project.run()
        assert (outcome.outcome, project.run().outcome, len(teacher.requests)) == ("promoted", "skipped", 161)
        assert "model-labelled held-out rows" in outcome.reasons[0]
        card = model_card("me/x", Store(project.home).champion(), VersionFolder(outcome.path).report(), [])
        assert all("Model-labelled by big" in text for text in (card, project.home.report.read_text()))
        assert_key_is_nowhere(project, prefect_url)

        assert prompts[7].encode() in project.home.replies.read_bytes()
        project.write("gone.txt", prompts[7])
        project.run()
        assert (prompts[7].encode() in project.home.replies.read_bytes(), len(teacher.requests)) == (False, 161)


def knows_the_topics(messages):
    asked = json.loads(messages[1]["content"])
    topic = tiny.topic_of(asked["conversation"][-1]["content"])
    winner = "A" if asked["answer_A"] == topic else "B" if asked["answer_B"] == topic else "tie"
    return json.dumps({"reason": f"It is <b>{topic}</b>.", "winner": winner})


def test_a_judge_promotes_the_better_model_and_rejects_the_worse(project, monkeypatch, prefect_url):
    monkeypatch.setenv("JUDGE_KEY", KEY)
    with ChatModel(knows_the_topics, key=KEY).serving() as judge:
        own = judge.settings | {"key_env": "JUDGE_KEY", "concurrency": 1, "rubric": project.write("r.md", "Be right.")}
        project.set(gate=json.dumps({"metric": "judge", "judge": own}))
        project.set(
            data="{source: data, system_prompt: Name the topic., answers: text}"
        )  # or a poor model guesses right
        kill_at_request(project, judge, 20)
        outcome = project.run()
        rows = len(tables.read(VersionFolder(outcome.path).held_out))
        assert (outcome.outcome, outcome.version, len(judge.requests)) == ("promoted", 1, 2 * rows + 1)
        assert outcome.metrics["candidate"]["judge"] == pytest.approx(1 - outcome.metrics["base"]["judge"], abs=1e-9)
        page = project.home.report.read_text()
        assert all(
            part in page for part in ("It is &lt;b&gt;", "changed the judge&#39;s mind on 0", "longer answer won")
        )

        worse = project.run(train__max_steps=1)
        assert (worse.outcome, worse.undecided, worse.metrics["champion"]["judge"] > 0.9) == ("rejected", [], True)
        assert project.json("evaluate")["metrics"]["candidate"]["judge"] > 0.9
        assert project.json("diff", "1", "2")["scores"]["judge"][0] > 0.9
        assert_key_is_nowhere(project, prefect_url)

        judge.answer, own = lambda messages: "The first is better.", own | {"model": "small"}
        mute = project.run(train__epochs=9, gate__judge=own, gate__min_improvement=-0.1)
        assert (
            mute.outcome,
            "no readable verdict" in str(mute.reasons) or mute.metrics["candidate"]["judge"] == 0.5,
        ) == ("rejected", True)


def test_a_real_llama_server_teaches_and_judges(project, tmp_path_factory, tiny_model):
    project.set(model=str(tiny.save_model(project.root / "long", max_position_embeddings=2048)))  # for the rubric
    assert project.run().outcome == "promoted"
    project.json("export", "--format", "gguf", "--quant", "f16", "--out", str(file := project.root / "big.gguf"))
    student, rows = Project.create(tmp_path_factory.mktemp("student"), tiny_model), tiny.pairs(300)[160:]
    student.write("asked.jsonl", [{"prompt": row["prompt"]} for row in rows])
    with llama_cpp.serving(file, context=2048) as server:
        own = {"url": f"{str(server.http.base_url).rstrip('/')}/v1", "model": "big", "concurrency": 2}
        data = {"source": "asked.jsonl", "system_prompt": "Name the topic.", "teacher": own | {"max_tokens": 1}}
        student.set(data=json.dumps(data))
        with pytest.raises(InputError, match="140 teacher_cut_off"):
            student.run()
        student.set(data=json.dumps(data | {"teacher": own}))
        assert student.run().outcome == "promoted"
        scores = student.json("evaluate", "--data", str(project.root / "data/rows.csv"))["metrics"]["candidate"]
        assert scores["accuracy"] > 0.8

        judged = student.run(
            train__max_steps=1, data__answers="text", gate__metric="judge", gate__judge=own | {"max_tokens": 12}
        )
        assert (judged.outcome, judged.metrics["candidate"]["judge"] < 0.1) == ("rejected", True)
        assert "The judge gave no readable verdict" in str(judged.reasons)  # this one knows only three words
        assert "longer than gate.judge.max_tokens" in student.home.report.read_text()


def test_kto_is_promoted_and_rejected_with_its_marks_inverted(project):
    project.write("marked.jsonl", tiny.thumbs(160))
    train = "{epochs: 4, learning_rate: 2e-3, beta: 0.1, checkpoint_steps: 10}"  # this model has far to go
    project.set(method="kto", data="{source: marked.jsonl}", train=train)
    kill_in_step(project, 25)
    outcome = project.run()
    assert (outcome.outcome, outcome.training.resumed_from) == ("promoted", 20), outcome.reasons
    assert (outcome.metrics["base"]["loss"], outcome.metrics["candidate"]["preference_accuracy"] > 0.8) == (0.5, True)
    assert "marked as bad" in project.home.report.read_text()

    project.write("marked.jsonl", tiny.thumbs(160, inverted=True))
    inverted = project.run()
    assert (inverted.outcome, inverted.champion, inverted.undecided) == ("rejected", 1, [])
    project.write("marked.jsonl", tiny.thumbs(160) + tiny.thumbs(220, inverted=True)[320:])
    with pytest.raises(InputError, match="good and bad marks seem to be swapped"):
        project.run(force=True)


def test_grpo_raises_the_reward_on_prompts_alone_and_a_check_rejects_a_gamed_one(project):
    project.write("asked.jsonl", [{"prompt": row["prompt"]} for row in tiny.pairs(160)])
    reward = f"{project.write('reward.py', tiny.REWARD)}:vowels"
    train = {"reward": reward, "max_new_tokens": 4, "max_steps": 30, "learning_rate": 0.005, "checkpoint_steps": 10}
    project.set(method="grpo", data="{source: asked.jsonl}", train=json.dumps(train))
    kill_in_step(project, 15)
    outcome = project.run()
    assert (outcome.outcome, outcome.training.resumed_from) == ("promoted", 10), outcome.reasons
    assert outcome.metrics["candidate"][reward] > 1.3 * outcome.metrics["base"][reward]
    page = project.home.report.read_text()
    assert all(title in page for title in ("<b>Reward", "Tokens in an answer", "Distance from the reference"))
    assert len(connect(project.home).get_metric_history(outcome.mlflow_run_id, "train/kl")) == 20
    assert project.run().outcome == "skipped"

    project.write("reward.py", tiny.REWARD.replace("/ 10", "/ 5"))
    gamed = project.run(gate__min_improvement=-10, gate__checks=[{"metric": "stop_rate", "min": 0.5}])
    assert (gamed.outcome, gamed.trained, "stop rate" in gamed.reasons[0]) == ("rejected", 2, True)


def test_grpo_learns_from_a_judge(project):
    def likes_vowels(messages):
        a, b = (sum(map(json.loads(messages[1]["content"])[f"answer_{side}"].count, "aeiou")) for side in "AB")
        return json.dumps({"winner": "tie" if a == b else "A" if a > b else "B"})

    with ChatModel(likes_vowels).serving() as judge:
        train = {"reward": "judge", "max_new_tokens": 3, "max_steps": 20, "learning_rate": 0.01, "batch_size": 4}
        project.set(method="grpo", train=json.dumps(train), gate=json.dumps({"judge": judge.settings}))
        with pytest.raises(InputError, match=r"up to 1,3\d\d requests"):
            project.run(gate__judge=judge.settings | {"max_requests": 1000})
        outcome = project.run()
    assert (outcome.outcome, outcome.metrics["candidate"]["judge"] > 0.7) == ("promoted", True), outcome.reasons


def test_all_weights_are_resumed_served_exported_pushed_and_tuned_further(project, point_hub_at, monkeypatch):
    project.set(train="{epochs: 6, learning_rate: 1e-3, lora: false, checkpoint_steps: 10}")
    kill_in_step(project, 25)
    outcome = project.run()
    assert (outcome.outcome, outcome.training.resumed_from) == ("promoted", 20), outcome.reasons
    assert [path.name for path in outcome.path.glob("*.safetensors")] == ["model.safetensors"]
    assert project.invoke("chat", NAME, "-m", FRUIT).stdout == "fruit\n"
    for engine in ("builtin", "llama.cpp"):
        project.set(endpoint=f"{{engine: {engine}}}")
        assert tunegate.predict(NAME, pd.DataFrame({"prompt": [FRUIT]}), project.config)["answer"][0] == "fruit"
    source = connect(project.home).get_model_version(NAME, "1").source
    reply = mlflow.pyfunc.load_model(source).predict({"messages": [{"role": "user", "content": FRUIT}]})
    assert reply["choices"][0]["message"]["content"] == "fruit"

    assert project.json("export", "--out", str(project.root / "out"))["format"] == "merged"
    assert "Name the topic." in (project.root / "out/chat_template.jinja").read_text()
    project.json("export", "--format", "gguf", "--out", str(file := project.root / "full.gguf"))
    with llama_cpp.serving(file) as server:
        assert server.chat([{"role": "user", "content": FRUIT}])["choices"][0]["message"]["content"] == "fruit"
    with serving((account := Account()).handler()) as url:
        point_hub_at(url)
        monkeypatch.setenv("HF_TOKEN", account.token)
        assert project.json("push")["pushed"]
    files = account.models[f"me/{NAME}"].files
    assert ({"config.json", "model.safetensors"} <= files.keys(), "held_out.arrow" in files) == (True, False)
    code = files["README.md"].decode().split("```python")[1].split("```")[0]
    exec(code.replace(f"me/{NAME}", str(outcome.path)).replace("Your message", FRUIT), {"print": (said := []).append})
    assert (said, b"peft" in files["README.md"]) == (["fruit"], False)

    with pytest.raises(InputError, match="is a full model, and no adapter"):
        project.run(start_from="champion", train__lora=True)
    project.write("pairs.jsonl", tiny.preferences(300)[160:])
    own = "  polite: {method: dpo, start_from: topics, data: {source: pairs.jsonl}, train: {learning_rate: 1e-4}}\n"
    project.write("pipelines.yaml", project.config.read_text() + own)
    further = tunegate.run("polite", config=project.config)
    assert (further.outcome, VersionFolder(further.path).report().is_full_model) == ("promoted", True), further.reasons


def test_a_search_finds_the_good_rate_on_rows_that_the_gate_never_scores(project):
    rates = [1e-6, 2e-3, 1e30, 1e-5]
    candidates = [{"learning_rate": rate} for rate in rates]
    project.set(train=json.dumps({"epochs": 8, "tensorboard": True, "candidates": candidates}))
    kill_in_step(project, 70)
    outcome = project.run()
    folder, client = VersionFolder(outcome.path), connect(project.home)
    search, steps = folder.search(), outcome.training.steps
    assert (outcome.outcome, folder.report().settings["train"]["learning_rate"]) == ("promoted", 2e-3)
    assert [trial.steps for trial in search.trials] == [steps // 4, steps, 0, steps // 2]
    experiment = client.get_run(outcome.mlflow_run_id).info.experiment_id
    children = client.search_runs([experiment], f"tags.mlflow.parentRunId = '{outcome.mlflow_run_id}'")
    found = {float(run.data.params["train.learning_rate"]): run.data.tags["outcome"] for run in children}
    assert found == dict(zip(rates, ["stopped", "chosen", "failed", "stopped"], strict=True))
    assert "Training diverged" in project.home.report.read_text()
    mirrored = scalars(project.home.tensorboard / outcome.mlflow_run_id)
    assert [value for tag, _, value in mirrored if tag == "train/loss"] == pytest.approx(folder.curves().losses)

    splits = project.prepare().splits
    watched, held = (set(tables.keys(tables.read(each), "id")) for each in (splits.watched, folder.held_out))
    assert (len(watched) > 5, watched & held, watched <= set(folder.ledger().trained.ids)) == (True, set(), True)
    alone = Trial(project, train__learning_rate=2e-3).train()  # pauses and kills have no effect on the weights
    assert (alone.job.output / ADAPTER).read_bytes() == (outcome.path / ADAPTER).read_bytes()
    with pytest.raises(TunegateError, match=r"No candidate is left\. Training diverged"):
        project.run(train__candidates=[{"learning_rate": 1e30}, {"learning_rate": 1e31}])


def test_a_second_worker_of_a_pool_takes_a_share_of_the_search(project, prefect_url, monkeypatch, tmp_path_factory):
    """Each worker has a device of its own, and they share the state folder."""
    api, pool = Prefect(prefect_url), "searching"
    api.post("/work_pools/", name=pool, type="process")
    project.write("pipelines.yaml", project.config.read_text().replace(NAME, name := "searched"))
    project.set(train=json.dumps({"epochs": 8, "candidates": [{"learning_rate": 1e-6}, {"learning_rate": 2e-3}]}))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db")
    assert project.invoke("deploy", "--work-pool", pool).exit_code == 0
    second = project.root / ".tunegate" / "work" / name
    waiting = f"""
import pathlib, time, torch
step = torch.optim.AdamW.step

def after_the_helper(*arguments):
    while not any(pathlib.Path({str(second)!r}).glob("*/search/2/after-*")):
        time.sleep(0.1)
    return step(*arguments)

torch.optim.AdamW.step = after_the_helper
"""
    env = {"TUNEGATE_CONFIG": str(project.config), "PREFECT_WORKER_QUERY_SECONDS": "1"}
    command = ["prefect", "worker", "start", "--pool", pool, "--limit", "1"]
    with started(command, env | {"CUDA_VISIBLE_DEVICES": "7", zygote.PRELUDE: waiting}, cwd=project.root):
        run = api.start(name=name)
        wait_for(lambda: any(second.glob("*/search/1/lock")) or api.state(run)["type"] == "FAILED", pause=0.5)
        with started(command, env | {"CUDA_VISIBLE_DEVICES": "8"}, cwd=project.root):
            assert api.end_of(run)["message"].startswith("Promoted version 1")
            [helper] = api.runs(deployment_id={"any_": [api.deployment("search", name)["id"]]})
            assert api.end_of(helper["id"])["message"] == "Trained 1 candidate."
