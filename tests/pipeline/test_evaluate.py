"""`evaluate` and `check` say beforehand what a run would."""

import json
import shutil

import pytest
import tiny
from projects import NAME


def test_evaluate_shows_the_checks_and_can_fail_on_them(promoted):
    assert "has no gate.checks" in promoted.json("evaluate", "--check")["error"]
    promoted.write("wrong.jsonl", [{"prompt": f"a {n * 7919} apple", "completion": "colour"} for n in range(10)])
    promoted.set(gate="{checks: [{metric: accuracy, min: 0.6}, {metric: loss, max_regression: 0}]}")
    assert promoted.invoke("evaluate", NAME, "--check").exit_code == 0
    on_the_file = promoted.invoke("evaluate", NAME, "--check", "--json", "--data", str(promoted.root / "wrong.jsonl"))
    assert (on_the_file.exit_code, json.loads(on_the_file.stdout)["checks"][0]["passed"]) == (3, False)

    promoted.set(gate="{checks: [{metric: accuracy, min: 0.6}, {metric: accuracy, min: 0.6, data: wrong.jsonl}]}")
    shown = promoted.invoke("evaluate", NAME)
    assert shown.exit_code == 0
    passed, failed = shown.stdout.splitlines()[-2:]
    assert passed.startswith("Passed  accuracy at least 60%: ")
    assert failed.startswith("FAILED  accuracy at least 60%: ")
    assert failed.endswith("on 10 rows of wrong.jsonl, below the minimum of 60%.")


def test_a_check_by_a_column_is_applied_to_each_slice_and_fails_without_the_column(promoted):
    rows = [
        {"prompt": f"{n * 7919} apple", "completion": "colour" if n < 8 else "fruit", "team": "a" if n < 8 else "b"}
        for n in range(40)
    ]
    promoted.set(gate="{checks: [{metric: accuracy, min: 0.01, by: team}]}")

    def checks(name, content):
        return promoted.json("evaluate", "--data", str(promoted.root / promoted.write(name, content)))["checks"]

    assert [each["name"] for each in checks("teams.jsonl", rows)] == [
        "accuracy at least 1%",
        "accuracy at least 1%, by team",
    ]
    [found] = checks("plain.jsonl", tiny.pairs(200)[160:])
    assert (found["passed"], found["reason"].endswith("have no column team")) == (False, True)


def test_check_refuses_a_base_model_that_a_run_would(promoted, tiny_model):
    other = tiny.save_model(promoted.root / "other", seed=1)
    assert "error" not in promoted.json("check", "--set", f"model={other}")
    refused = promoted.json("check", "--set", f"model={other}", "--set", "start_from=champion")
    assert "was trained on another base model" in refused["error"]

    report = promoted.home.version(1) / "training_report.json"
    report.write_text(report.read_text().replace(str(tiny_model), str(other)))  # as if that folder was overwritten
    assert "is gone, or has changed" in promoted.json("check", "--set", f"model={other}")["error"]


@pytest.mark.parametrize("kind", ["project", "drawing"])
def test_check_refuses_a_model_folder_without_weights(request, kind, tiny_model):
    project = request.getfixturevalue(kind)
    if kind == "drawing":
        import tiny_pictures

        tiny_model = tiny_pictures.save_pipeline(project.root / "whole", "PRXPipeline")
    bare = shutil.copytree(tiny_model, project.root / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    project.set(model=str(bare))
    assert "has no weights in safetensors format" in project.json("check")["error"]
