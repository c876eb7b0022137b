"""What one run from the command line, on embedded servers, leaves behind."""

import json
import re
import sqlite3
from contextlib import closing

import psutil
import pytest
import tiny
from peft import PeftModel
from projects import STEPS
from transformers import AutoModelForCausalLM, AutoTokenizer

from tunegate.registry.connection import connect


@pytest.fixture
def project(first_run):
    assert first_run[1].returncode == 0, first_run[1].stderr
    return first_run[0]


def test_it_prints_progress_and_a_verdict_and_nothing_from_libraries(first_run):
    result = first_run[1]
    verdict, trivial, trained, where, report = result.stdout.splitlines()
    assert re.fullmatch(
        r"Promoted version 1: accuracy is (9\d|100)% \(.*\); loss fell from .* held-out rows\. A classifier .*", verdict
    )
    assert re.fullmatch(r"  Accuracy is .*, and 3\d% by always answering “\w+”\.", trivial)
    assert (trained.split()[:2], where.split()[:2]) == (["Trained", "for"], ["The", "champion"])
    assert report.endswith("/reports/topics.html")
    stages = ("Preparing the data", "Loading the model", "step ", "Scoring the held-out rows")
    assert all(line.startswith(stages) for line in result.stderr.splitlines())
    assert "tokens/s" in result.stderr


def test_prefect_recorded_each_step_and_the_reports(project):
    with closing(sqlite3.connect(project.home.prefect / "prefect.db")) as database:
        tasks = database.execute("SELECT name, state_name FROM task_run ORDER BY start_time").fetchall()
        artifacts = dict(database.execute("SELECT key, data FROM artifact"))
    assert [(name.rpartition("-")[0], state) for name, state in tasks] == [(step, "Completed") for step in STEPS]
    assert "Promoted version 1" in artifacts["topics-verdict"]
    assert "160 read, 160 kept" in artifacts["topics-data"]


def test_mlflow_has_the_settings_the_curves_the_reports_and_the_champion(project):
    client = connect(project.home)
    version = client.get_model_version_by_alias("topics", "champion")
    run = client.get_run(version.run_id)
    assert (int(version.version), version.tags["verdict"], run.info.status) == (1, "promoted", "FINISHED")
    assert version.description.startswith("Promoted version 1")
    assert (version.tags["parent"], version.tags["data_fingerprint"]) == ("none", project.ingest().fingerprint)
    assert float(version.tags["metric.loss"]) == pytest.approx(run.data.metrics["candidate/loss"], rel=1e-4)
    assert run.data.params["train.lora.rank"] == "16"
    assert run.data.params["library.torch"].startswith("2.")
    assert run.inputs.dataset_inputs[0].dataset.digest == project.ingest().fingerprint
    assert run.data.metrics["candidate/loss"] < run.data.metrics["base/loss"]
    for curve in ("loss", "learning_rate", "tokens_per_second", "peak_memory_bytes"):
        history = client.get_metric_history(version.run_id, f"train/{curve}")
        assert sorted(point.step for point in history) == list(range(1, int(run.data.metrics["train/steps"]) + 1))
    artifacts = {found.path for found in client.list_artifacts(version.run_id)}
    assert artifacts == set(
        "changed_answers.json data.md dropped.jsonl held_out model report.html verdict.json".split()
    )


def test_the_pointer_leads_to_a_folder_that_plain_peft_loads(project):
    pointer = json.loads((project.home.models / "active_adapter.json").read_text())
    assert (pointer["version"], pointer["training_mode"], pointer["adapter_path"]) == (1, "sft", "versions/1")
    assert pointer["dataset_fingerprint"] == project.ingest().fingerprint
    assert pointer["activated_at"] >= int(project.config.stat().st_mtime)
    folder = project.home.models / pointer["adapter_path"]
    assert json.loads((folder / "training_report.json").read_text())["training"]["computation"].startswith("fused")

    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(pointer["base_model"]), folder)
    tokenizer, right = AutoTokenizer.from_pretrained(folder), 0
    for row in tiny.pairs(20, seed=1):
        messages = [{"role": "system", "content": pointer["system_prompt"]}, {"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        answer = model.generate(**prompt, max_new_tokens=5)[0, prompt["input_ids"].shape[1] :]
        right += tokenizer.decode(answer) == row["completion"] + "<|im_end|>"
    assert right >= 18


def test_it_leaves_no_process_and_no_checkpoint(project):
    others = [p for p in psutil.process_iter(["cwd"]) if p.info["cwd"] == str(project.root)]
    assert others == []
    assert not project.home.work.exists()
