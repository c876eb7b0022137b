"""Runs of a pipeline that has a champion, against real Prefect and MLflow."""

import asyncio
import json
import random
import re
import shutil

import httpx
import pytest
import tiny
from projects import wait_for

import tunegate
from tunegate import InputError, TunegateError
from tunegate.registry.connection import connect
from tunegate.registry.history import GATE
from tunegate.registry.registry import Registry
from tunegate.registry.store import Store
from tunegate.store import progress, tables
from tunegate.tasks.decide import promote
from tunegate.tasks.train import train
from tunegate.worker import parent


def verdicts(project):
    return {int(v.version): v.tags["verdict"] for v in connect(project.home).search_model_versions()}


def pointed_version(project):
    return json.loads((project.home.models / "active_adapter.json").read_text())["version"]


def last_flow_state(url):
    [run] = httpx.post(f"{url}/flow_runs/filter", json={"sort": "START_TIME_DESC", "limit": 1}).json()
    return run["state_type"], run["state_name"]


def last_tasks(url):
    [run] = httpx.post(f"{url}/flow_runs/filter", json={"sort": "START_TIME_DESC", "limit": 1}).json()
    tasks = httpx.post(f"{url}/task_runs/filter", json={"flow_runs": {"id": {"any_": [run["id"]]}}}).json()
    return {task["name"].rpartition("-")[0] for task in tasks}


def test_the_same_rows_in_another_order_and_format_are_skipped(promoted, prefect_url):
    shutil.rmtree(promoted.root / "data")
    promoted.write("data/export.jsonl", tiny.pairs(160)[::-1] + tiny.pairs(5))
    outcome = promoted.run(train__checkpoint_steps=7, gate__confidence=0.99)
    assert (outcome.outcome, outcome.version, outcome.champion, outcome.training) == ("skipped", 1, 1, None)
    assert last_flow_state(prefect_url) == ("COMPLETED", "Skipped")


@pytest.mark.slow
@pytest.mark.usefixtures("quick_workers_elsewhere")
def test_an_under_trained_candidate_is_rejected_skipped_next_time_and_judged_again_by_a_new_gate(promoted, prefect_url):
    result = promoted.cli("run", "topics", "--set", "train.max_steps=2", "--json")
    outcome = json.loads(result.stdout)
    assert (result.returncode, outcome["outcome"], outcome["version"], outcome["champion"]) == (3, "rejected", 2, 1)
    losses = [outcome["metrics"][model]["loss"] for model in ("champion", "candidate", "base")]
    assert losses == sorted(losses)
    assert outcome["training"]["steps"] == 2
    assert last_flow_state(prefect_url) == ("COMPLETED", "Rejected")
    assert (verdicts(promoted), pointed_version(promoted)) == ({1: "promoted", 2: "rejected"}, 1)

    assert promoted.run(train__max_steps=2).reasons == ["nothing has changed since version 2 was rejected"]
    assert promoted.run().reasons == ["nothing has changed since version 1, the champion"]

    lenient = {"train__max_steps": 2, "gate__min_improvement": -100, "gate__retention": None}
    again = promoted.run(**lenient)
    assert (again.outcome, again.version, again.training) == ("promoted", 2, None)
    assert (verdicts(promoted), pointed_version(promoted)) == ({1: "promoted", 2: "promoted"}, 2)

    connect(promoted.home).set_registered_model_alias("topics", "champion", "1")  # as in MLflow's UI
    rolled_back = promoted.run(**lenient)
    assert (rolled_back.outcome, rolled_back.champion, pointed_version(promoted)) == ("skipped", 1, 1)


@pytest.mark.slow
def test_a_version_is_judged_again_without_training_against_a_champion_that_it_has_not_faced(promoted, prefect_url):
    assert promoted.run(train__max_steps=1).outcome == "rejected"
    assert wait_for(lambda: last_tasks(prefect_url) & {"promote", "reject"}) == {"reject"}
    settings = {"train__max_steps": 30, "gate__approval": "manual"}
    promoted.json("promote", "2", "--reason", "To try it.")
    promoted.json("promote", "1", "--reason", "Better.")
    assert promoted.run(**settings).outcome == "rejected"
    assert promoted.json("rollback", "--reason", "Customers complain.")["champion"] == 2
    again = promoted.run(**settings)
    assert (again.outcome, again.version, again.training) == ("challenger", 3, None)
    assert promoted.run(**settings).outcome == "skipped"
    promoted.json("promote", "1", "--reason", "Better after all.")
    assert (promoted.run(**settings).outcome, promoted.json("status")["challenger"]) == ("rejected", None)


def test_new_data_is_promoted_once_although_every_write_to_the_registry_fails_once(promoted, monkeypatch):
    failed = set()

    def failing_after(name):
        real = getattr(Store, name)

        def write(*arguments):
            result = real(*arguments)
            if name not in failed:
                failed.add(name)
                raise ConnectionError("the reply was lost")
            return result

        monkeypatch.setattr(Store, name, write)

    for name in ("register", "set_alias", "mark"):
        failing_after(name)
    for step in (train, promote):
        monkeypatch.setattr(step, "retry_delay_seconds", 0)
    promoted.write("data/new.jsonl", [{"prompt": f"{n} {n * 7919}", "completion": "user"} for n in range(60)])
    outcome = promoted.run(gate__retention=0.5)
    assert failed == {"register", "set_alias", "mark"}
    assert (outcome.outcome, outcome.version, outcome.champion) == ("promoted", 2, 2)
    assert verdicts(promoted) == {1: "promoted", 2: "promoted"}
    assert [(each["version"], each["who"]) for each in promoted.json("history")["decisions"]] == [(1, GATE), (2, GATE)]
    assert "Rows: 60 added, 0 relabelled, 0 removed, 160 unchanged." in promoted.home.report.read_text()
    assert tunegate.resolve("topics", config=promoted.config) == outcome.path

    mirror = Registry.of(promoted.pipeline())
    old, new = (mirror.folder(mirror.version(number)) for number in (1, 2))
    old_ids, new_ids = (set(tables.keys(tables.read(folder.held_out), "id")) for folder in (old, new))
    assert old_ids < new_ids
    assert not new_ids & {*old.ledger().trained.ids, *new.ledger().trained.ids}


def test_a_broken_export_wins_on_its_own_rows_and_is_still_rejected(promoted):
    rows, draw = tiny.pairs(160), random.Random(0)
    tiny.write_csv(promoted.root / "data/rows.csv", [row | {"completion": draw.choice([*tiny.TOPICS])} for row in rows])
    outcome = promoted.run()
    assert outcome.metrics["candidate"]["loss"] < outcome.metrics["champion"]["loss"]
    assert (outcome.outcome, outcome.champion) == ("rejected", 1)
    assert "rows that it was judged on" in outcome.reasons[-1]
    forgotten = promoted.home.report.read_text().split("of those that version 1 was judged on</h2>")[1]
    shown = re.findall(r'<div class="text">(.*?)</div>', forgotten)
    assert shown
    assert set(zip(shown[::4], shown[1::4], strict=True)) <= {(row["prompt"], row["completion"]) for row in rows}


@pytest.mark.slow
def test_force_trains_again_and_an_equal_candidate_is_not_promoted(promoted):
    outcome = promoted.run(force=True)
    assert (outcome.outcome, outcome.version, outcome.champion) == ("rejected", 2, 1)
    assert "0 rows newly right and 0 newly wrong; loss stayed at" in outcome.reasons[0]


def test_the_champion_is_scored_on_its_own_base_and_system_prompt_and_compared_per_byte(promoted):
    other = tiny.save_model(promoted.root / "other", "qwen3", own_tokenizer=tiny.tokenizer(template=None, merges=False))
    before = promoted.run().metrics
    outcome = promoted.run(model=str(other), data__system_prompt="Other.", train__max_steps=1)
    after = outcome.metrics
    assert f"; loss per byte rose from {after['champion']['loss_per_byte']:.3g} (version 1)" in outcome.reasons[0]
    assert after["champion"]["loss"] == pytest.approx(before["candidate"]["loss"], rel=1e-3)
    assert after["base"]["loss"] != pytest.approx(before["base"]["loss"], rel=1e-3)


def test_bad_data_fails_at_once_and_its_faults_reach_prefect(promoted, prefect_url, caplog):
    promoted.write("data/bad.jsonl", [{"prompt": f"what is number {n}?", "completion": ""} for n in range(40)])
    with pytest.raises(InputError, match=r"20\.0% of the rows are unusable"):
        promoted.run()
    assert "transient error" not in caplog.text
    assert last_flow_state(prefect_url) == ("FAILED", "Failed")
    assert "data/bad.jsonl:40: the answer is empty" in httpx.get(f"{prefect_url}/artifacts/topics-dropped/latest").text
    assert (progress.current(promoted.home).status, pointed_version(promoted)) == ("failed", 1)


def test_a_diverged_run_fails_in_mlflow_and_leaves_the_champion(promoted):
    with pytest.raises(TunegateError, match="Training diverged"):
        promoted.run(train__learning_rate=1e30)
    client = connect(promoted.home)
    runs = client.search_runs([client.get_experiment_by_name("topics").experiment_id])
    assert [run.info.status for run in runs] == ["FAILED", "FINISHED"]
    assert verdicts(promoted) == {1: "promoted"}


def test_a_second_run_at_the_same_time_exits_with_4(promoted):
    with promoted.home.sole_run():
        result = promoted.cli("run", "topics", "--json")
    assert (result.returncode, json.loads(result.stdout)["exit_code"]) == (4, 4)
    assert "already running" in result.stderr


def test_a_run_works_inside_an_event_loop_as_in_a_notebook(promoted):
    async def cell():
        return promoted.run()

    assert asyncio.run(cell()).outcome == "skipped"


def test_a_run_starts_one_worker(promoted, monkeypatch):
    started, start = [], parent.child
    monkeypatch.setattr(parent, "child", lambda *given, **how: started.append(given) or start(*given, **how))
    promoted.add_rows()
    assert promoted.run(train__max_steps=2, gate__check_new_rows=True).trained == 2
    assert len(started) == 1
