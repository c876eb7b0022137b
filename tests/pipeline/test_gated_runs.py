"""Runs under a gate with checks, approval and a changing champion."""

import json
import re

import httpx
import pytest
import tiny

from tunegate import InputError
from tunegate.registry.connection import connect
from tunegate.tasks import decide as promote_task
from tunegate.worker.parent import Worker

HOSTILE = "<script>alert(1)</script> | ![x](http://example.invalid/x)"
NEW = [{"prompt": f"{n} {n * 7919} {HOSTILE}", "completion": "user"} for n in range(60)]


@pytest.fixture
def scored(monkeypatch):
    """What workers were asked to score."""
    asked, score = [], Worker.score

    def watched(worker, job):
        requests = [] if job.dry_run else job.requests
        asked.extend((each.spec.weights and each.spec.weights.name, each.kind) for each in requests)
        score(worker, job)

    monkeypatch.setattr(Worker, "score", watched)
    return asked


@pytest.mark.slow
def test_a_continued_champion_passes_its_checks_is_approved_and_stays_rolled_back(promoted, prefect_url, scored):
    promoted.write("data/new.jsonl", NEW)
    promoted.write("own.py", "def brevity(answer, expected): return 1 / (1 + len(answer))")
    promoted.write("guard.jsonl", [{"q": row["prompt"], "a": row["completion"]} for row in tiny.pairs(30, seed=5)])
    checks = [
        {"metric": "exact_match", "min": 0.8, "by": "completion"},
        {"metric": "stop_rate", "min": 0.95},
        {"metric": "token_f1", "data": "guard.jsonl", "max_regression": 0.2},
        {"metric": "own.py:brevity", "max": 0.01},
    ]
    settings = {"start_from": "champion", "train__epochs": 3, "gate__retention": 0.5, "gate__metric": "exact_match"}
    settings |= {"gate__approval": "manual", "gate__checks": checks}
    strict = promoted.run(**settings)
    assert (strict.outcome, len(strict.reasons)) == ("rejected", 1)
    assert re.fullmatch(r"own.py:brevity is 0\.1\d+ on \d+ held-out rows, above the maximum of 0.01", strict.reasons[0])
    assert strict.metrics["candidate"]["exact_match"] > 0.9 > strict.metrics["champion"]["exact_match"]

    scored.clear()
    checks[-1]["max"] = 0.5
    passed = promoted.run(**settings)
    assert (passed.outcome, passed.version, passed.champion, passed.training, scored) == ("challenger", 2, 1, None, [])
    client = connect(promoted.home)
    challenger = client.get_model_version_by_alias("topics", "challenger")
    assert [challenger.tags[key] for key in ("verdict", "parent", "start_from")] == ["passed", "1", "champion"]
    curves = [json.loads((promoted.home.models / f"versions/{n}/curves.json").read_text()) for n in (1, 2)]
    assert sum(curves[1]["losses"][:3]) < sum(curves[0]["losses"][:3]) / 2

    page = promoted.home.report.read_text()
    summary = httpx.get(f"{prefect_url}/artifacts/topics-verdict/latest").json()["data"]
    assert "&lt;script&gt;alert(1)" in page
    assert not re.search(r'<script|src=|(?<!<a )href=(?!"data:,")|url\(', page)  # the empty icon spares a request
    assert "alert(1)" not in summary  # Prefect is sent no text of rows
    assert all("none of 4 slices by completion" in text.lower() for text in (page, summary))

    assert promoted.run(**settings).reasons == ["nothing has changed since version 2, which awaits approval"]
    assert promoted.json("promote", "2", "--reason", "Read the report.")["champion"] == 2
    assert client.get_registered_model("topics").aliases.keys() == {"champion"}
    assert promoted.run(**settings).reasons == ["nothing has changed since version 2, the champion"]
    promoted.json("rollback", "--reason", "Too early.")
    again = promoted.run(**settings | {"gate__approval": "auto"})
    assert (again.reasons, again.champion) == (["nothing has changed since version 2 was rolled back"], 1)


@pytest.mark.slow
def test_a_candidate_is_judged_again_if_the_champion_changes_meanwhile(promoted, monkeypatch, scored):
    client, act_on_verdicts = connect(promoted.home), promote_task.act_on_verdicts
    client.delete_registered_model_alias("topics", "champion")
    baselines = []

    def after_a_person_has_acted(pipeline, plan, judgements, run_id):
        baselines.append((judgements[-1].verdict.baseline, judgements[-1].verdict.passed))
        client.set_registered_model_alias("topics", "champion", "1")
        return act_on_verdicts(pipeline, plan, judgements, run_id)

    monkeypatch.setattr(promote_task, "act_on_verdicts", after_a_person_has_acted)
    outcome = promoted.run(train__seed=1, train__epochs=9)
    assert baselines == [(None, True), (1, False)]
    assert (outcome.outcome, outcome.version, outcome.champion) == ("rejected", 2, 1)
    assert [each for each in scored if each[1] == "loss"] == [("2", "loss")]


def test_an_export_that_has_lost_most_of_its_rows_is_refused(promoted):
    tiny.write_csv(promoted.root / "data/rows.csv", tiny.pairs(70))
    with pytest.raises(InputError, match="shrunk from the champion's 160 rows to 70"):
        promoted.run()
    assert "shrunk from the champion's 160 rows to 70" in promoted.json("check")["error"]
    assert promoted.json("check", "--set", "data.max_shrink=1")["rows"]["kept"] == 70
    tiny.write_csv(promoted.root / "data/rows.csv", NEW)
    assert promoted.json("check")["rows"]["kept"] == len(NEW)


def test_a_champion_with_another_rank_cannot_be_continued(promoted):
    with pytest.raises(InputError, match="has the LoRA rank 16 and alpha 32, not 4 and 32"):
        promoted.run(start_from="champion", train__lora__rank=4)


def test_evaluate_scores_held_out_rows_or_a_file_and_never_a_trained_row(promoted):
    judged = promoted.json("history")["decisions"][0]["metrics"]
    today = promoted.json("evaluate")
    assert (today["version"], today["metrics"]) == (1, judged)

    promoted.write("more.jsonl", tiny.pairs(160) + NEW[:10])
    found = promoted.json("evaluate", "--data", "more.jsonl", "--metric", "exact_match")
    assert (found["rows"], found["left_out"]) == (today["rows"] + 10, 160 - today["rows"])
    low, high = found["bounds"]["candidate"]["exact_match"]
    assert 0.4 < low < found["metrics"]["candidate"]["exact_match"] <= today["rows"] / found["rows"] < high
    assert len(promoted.json("history")["decisions"]) == 1


def test_a_champion_whose_base_folder_has_changed_is_not_scored_on_the_new_weights(promoted, tiny_model):
    promoted.write(tiny_model / "changed.json", "{}")
    try:
        with pytest.raises(InputError, match="is gone, or has changed"):
            promoted.run()
    finally:
        (tiny_model / "changed.json").unlink()


def test_a_broken_export_is_rejected_although_it_trains_on_the_rows_that_the_champion_was_judged_on(promoted):
    broken = [row | {"completion": "user"} for row in tiny.pairs(200)]
    files = {"data__source": promoted.write("all.jsonl", broken[:160])}
    files["data__validation_source"] = promoted.write("this-week.jsonl", broken[160:])
    outcome = promoted.run(**files, train__epochs=2, gate__check_new_rows=False)
    assert outcome.metrics["candidate"]["loss"] < outcome.metrics["champion"]["loss"]
    assert (outcome.outcome, "rows that it was judged on" in outcome.reasons[0]) == ("rejected", True)
