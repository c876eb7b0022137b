"""The GPU's tests and benchmark on a machine that has the libraries for training, no others, and no network."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
ABSENT = "apprise diffusers ftfy gguf mlflow openai openpyxl prefect ray sqlalchemy starlette tensorboardX uvicorn"


@pytest.fixture
def run(tmp_path):
    """Runs a command in the checkout. Its Python, and that of each worker, lacks the ABSENT libraries and pip."""
    hiding = f"import sys\nsys.modules.update(dict.fromkeys({[*ABSENT.split(), 'pip']}))\n"
    (tmp_path / "sitecustomize.py").write_text(hiding)
    bare = {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST_", "MAKE"))}
    bare |= {"PYTHONPATH": str(tmp_path), "HF_HUB_OFFLINE": "1", "TEST_REHEARSAL_DEVICE": "cpu"}
    return lambda *command, **env: subprocess.run(command, cwd=ROOT, env=bare | env, capture_output=True, text=True)


def test_the_gpu_tests_install_nothing_and_pass_on_the_cpu_where_they_can(run, tmp_path):
    chosen = "-k '(Blocks or learns or dpo or grpo or head_sizes or engine) and not compile'"
    done = run("make", "test-gpu", f"VENV={tmp_path / 'venv'}", f"PYTHON={sys.executable}", PYTEST_ADDOPTS=chosen)
    assert re.search(r"= 10 passed, 1 skipped", done.stdout), done.stdout + done.stderr
    assert not (tmp_path / "venv").exists()


def test_the_gpu_benchmark_gives_its_table(run):
    options = "--workloads intents --scale 0.125 --steps 1 --micro-batch 2".split()
    done = run(sys.executable, "benchmarks/speed.py", *options)
    assert re.findall(r"(?m)^\| intents \| (\w+)", done.stdout) == ["tunegate", "trl"], done.stderr
