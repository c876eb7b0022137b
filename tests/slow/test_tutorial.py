"""The tutorial's commands, with the real model, print what it says."""

import os
import re
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
from servers import PATH, free_port, started

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick_workers_elsewhere", "on_shared_prefect")]
ROOT = Path(__file__).parents[2]


def pattern(line):
    """A loss or an accuracy may differ."""
    words = re.split(r"(?<![\d.])\d+\.\d+(?![\d.])|\d+(?=%)", line)
    return r"[\d.e-]+".join(map(re.escape, words)).replace("…", ".*")


def test_each_command_prints_what_the_tutorial_says(tmp_path):
    page = (ROOT / "docs/tutorial.md").read_text().replace("8000", str(free_port()))
    steps = "".join(re.findall(r"(?s)```console\n(.*?)```", page)).split("$ ")[1:]
    missing = []
    with ExitStack() as background:
        for command, *expected in map(str.splitlines, steps):
            if command.endswith("&"):
                background.enter_context(started(command.split()[:-1], cwd=tmp_path))
                continue
            options = {"cwd": tmp_path, "env": os.environ | {"PATH": PATH}, "text": True}
            done = subprocess.run(command, shell=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options)
            print("$", command, "\n", done.stdout)
            assert done.returncode == (2 if "look broken" in str(expected) else 0), done.stdout
            missing += [(line, done.stdout) for line in expected if not re.search(pattern(line), done.stdout)]
    assert (len(steps) > 12, missing) == (True, [])
    assert (tmp_path / "pipelines.yaml").read_text() in page
    assert "look broken" in (tmp_path / "overview.html").read_text()
