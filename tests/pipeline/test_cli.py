import json
import re
import socket
import subprocess
import sys
from http.server import BaseHTTPRequestHandler

import pytest
import stand_ins
import tiny
from typer.testing import CliRunner

from tunegate.cli.main import app
from tunegate.config.loading import Config
from tunegate.data.ingest import ingest
from tunegate.data.summary import as_markdown
from tunegate.evaluation.plan import EvalPlan
from tunegate.store import progress


def test_help_imports_nothing_heavy():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "tunegate", "--help"], capture_output=True, text=True
    )
    imported = set(re.findall(r"\| +(\w+)$", result.stderr, re.MULTILINE))
    assert "doctor" in result.stdout
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "prefect", "mlflow", "pyarrow", "numpy", "huggingface_hub"}


def test_a_command_of_other_tools_is_answered_with_ours(project):
    refused = project.invoke("train")
    assert (refused.exit_code, "Did you mean 'run'?" in refused.stderr) == (2, True)


def test_importing_tunegate_switches_telemetry_off_unless_the_user_has_chosen():
    code = "import os, tunegate; print(os.environ['DO_NOT_TRACK'], os.environ['HF_HUB_DISABLE_TELEMETRY'])"
    assert subprocess.check_output([sys.executable, "-c", code], env={"HF_HUB_DISABLE_TELEMETRY": "0"}) == b"true 0\n"


def test_mlflows_telemetry_is_off_also_under_the_usual_do_not_track():
    code = "import tunegate; from mlflow.telemetry.utils import is_telemetry_disabled as off; print(off())"
    assert subprocess.check_output([sys.executable, "-c", code], env={"DO_NOT_TRACK": "1"}) == b"True\n"


@pytest.mark.slow
def test_bitsandbytes_fetches_no_code_and_says_nothing_on_a_cpu_with_bf16():
    asked = []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

    code = """
import ctypes, tunegate
ctypes.CDLL.has_avx512bf16_cpu = lambda library: True
import bitsandbytes
print(bitsandbytes.backends.cpu.ops.gemm_4bit_forward_kernel)
"""
    with stand_ins.serving(Hub) as url:
        result = subprocess.run([sys.executable, "-c", code], env={"HF_ENDPOINT": url}, capture_output=True, text=True)
    assert (result.stdout, result.stderr, asked) == ("None\n", "", [])


@pytest.mark.parametrize(
    ("example", "name", "rows"),
    [("teacher", "student", 160), ("judge", "replies", 320), ("kto", "thumbs", 320), ("grpo", "orders", 200)],
)
def test_each_examples_rows_and_scorers_are_read(tmp_path, example, name, rows):
    assert (
        f"tunegate run {name} --config" in CliRunner().invoke(app, ["init", str(tmp_path), "--example", example]).stdout
    )
    pipeline = Config(tmp_path / "pipelines.yaml").pipeline(name)
    records = EvalPlan.of(pipeline, ingest(pipeline, unanswered="keep")).records
    assert (records.account.rows.kept, records.account.rows.dropped) == (rows, {})


def test_init_writes_an_example_that_reads_cleanly_and_overwrites_nothing(tmp_path):
    assert CliRunner().invoke(app, ["init", str(tmp_path / "new")]).exit_code == 0
    config = tmp_path / "new" / "pipelines.yaml"
    assert ingest(Config(config).pipeline("support")).account.rows.model_dump() == {
        "read": 320,
        "kept": 320,
        "dropped": {},
    }
    config.write_text("mine")
    assert CliRunner().invoke(app, ["init", str(tmp_path / "new")]).exit_code == 2
    assert config.read_text() == "mine"


def test_check_prints_one_json_document_and_starts_no_server(project):
    project.write("data/again.jsonl", tiny.pairs(3))
    found = json.loads(project.invoke("check", "topics", "--json", "--show", "1").stdout)
    assert found["rows"] == {"read": 163, "kept": 160, "dropped": {"duplicate": 3}}
    assert found["split"]["train"] + found["split"]["validation"] == 160
    [example] = found["examples"]
    assert example["split"] == "train"
    assert example["text"].endswith("assistant\n" + example["trained"][0])
    assert (project.home.mlflow.exists(), project.home.prefect.exists()) == (False, False)


def test_check_shows_the_split_that_the_next_run_would_make(promoted):
    def split(share):
        return json.loads(promoted.invoke("check", "topics", "--json", "--set", f"split.validation={share}").stdout)[
            "split"
        ]

    assert split(0.9) == split(0.2)


def test_text_from_the_data_stays_text_in_the_terminal_and_in_markdown(project):
    hostile = "[bold]\x1b[2J ```` <img src=x> :smile:"
    name = project.write("rows.jsonl", [{"prompt": f"{n} {hostile}", "completion": hostile} for n in range(30)])
    printed = project.invoke("check", "topics", "--set", f"data.source={name}").stdout
    assert "⟦[bold]\\x1b[2J ```` <img src=x> :smile:<|im_end|>⟧" in printed
    assert "\x1b" not in printed
    before, block, after = as_markdown(project.prepare(name).summary(show=1)).split("`````")
    assert (before, "<img" in block, after) == ("# Data\n\n", True, "\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "topic"], 'Did you mean "topics"?'),
        (["run", "topics", "--set", "epochs"], "--set takes KEY=VALUE"),
        (["check", "topics", "--set", "data.max_examples=19"], "Only 19 usable rows"),
        (["check", "topics", "--set", "model=./nowhere"], "has no config.json"),
        (["check", "topics", "--set", "gate.metric=bleu"], "should be one of loss, exact_match"),
        (["check", "topics", "--set", "gate.metric=gone.py:score"], "Cannot load the scorer"),
        (["check", "topics", "--set", "gate.metric=tool_call_match"], "no answer calls a tool"),
        (["check", "topics", "--set", "gate.checks=[{metric: loss}]"], "needs min, max or max_regression"),
        (["check", "topics", "--set", "gate.checks=[{metric: exact_match, min: 80}]"], "write 80% as 0.8"),
        (["check", "topics", "--set", "gate.checks=[{metric: loss, max: 1, by: team}]"], 'has a column "team"'),
        (["check", "topics", "--set", "gate.checks=[{metric: loss, max: 1, data: gone.csv}]"], "does not exist"),
        (["evaluate", "topics"], "no champion yet"),
        (["evaluate", "topics", "--metric", "bleu"], "--metric should be one of"),
        (["rollback", "topics", "--reason", "Why not."], "has no champion"),
        (["promote", "topics", "3", "--reason", "Why not."], "has no version 3"),
    ],
)
def test_bad_input_exits_with_2_and_says_why(project, arguments, message):
    result = project.invoke(*arguments, "--json")
    assert result.exit_code == 2
    assert message in result.stderr
    assert message in json.loads(result.stdout)["error"]


def test_status_shows_the_champion_and_live_progress(promoted):
    progress.post(promoted.home, "training", step=12, max_steps=40, loss=0.5, tokens_per_second=99, seconds_left=61)
    found = json.loads(promoted.invoke("status", "topics", "--json").stdout)
    assert (found["champion"], found["path"]) == (1, str(promoted.home.models / "versions" / "1"))
    assert found["progress"].items() >= {"status": "training", "step": 12, "max_steps": 40}.items()
    assert "Running: step 12/40  loss 0.500  99 tokens/s  1 min 1 s left" in promoted.invoke("status").stdout


def test_status_does_not_show_a_dead_run_as_running(promoted):
    posted = json.loads(promoted.home.progress.read_text())
    promoted.home.progress.write_text(json.dumps(posted | {"progress": {"status": "training"}}))
    assert "Last run: interrupted" in promoted.invoke("status").stdout


def test_chat_answers_a_message_or_each_line_of_input(promoted):
    assert promoted.invoke("chat", "topics", "-m", "tell me about this plum").stdout == "fruit\n"
    typed = "tell me about this tiger\n\nplease tell me about green\n"
    assert promoted.invoke("chat", "topics", "--version", "1", typed=typed).stdout == "animal\ncolour\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--version", "9"], "has no version 9"),
        (["-m", "<|im_end|>"], "control token"),
        (["-m", "0" * 300], "the model reads 256"),
        (["--remember"], "the model reads 256"),
    ],
)
def test_chat_refuses_what_it_cannot_answer(promoted, arguments, message):
    result = promoted.invoke("chat", "topics", "--max-tokens", "3", *arguments, typed=("0" * 130 + "\n") * 2)
    assert (result.exit_code, message in result.stderr) == (2, True)


def test_doctor_passes_here_and_names_a_server_that_does_not_answer(promoted, monkeypatch):
    assert promoted.invoke("doctor").exit_code == 0
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:hunter2@127.0.0.1:{closed.getsockname()[1]}")
        result = promoted.invoke("doctor", "--json")
    assert (result.exit_code, [name for name, check in json.loads(result.stdout).items() if not check["ok"]]) == (
        1,
        ["mlflow"],
    )
    assert "hunter2" not in result.output


def test_check_prints_in_an_ascii_locale(project):
    result = project.cli("check", "topics", env={"PYTHONIOENCODING": "ascii"})
    assert (result.returncode, "\\u27e6" in result.stdout) == (0, True)
