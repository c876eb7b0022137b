"""What a run costs besides its training and scoring, against the whole process of an empty Prefect flow."""

import argparse
import json
import os
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import tunegate  # noqa: F401  switches telemetry off for the empty flow too

EMPTY_FLOW = "from prefect import flow\n\n@flow\ndef empty():\n    pass\n\nempty()\n"
TASK_SECONDS = (
    """SELECT name, (julianday(end_time) - julianday(start_time)) * 86400 FROM task_run ORDER BY start_time"""
)


def timed(folder: Path, *arguments: str) -> tuple[float, str]:
    env = {"PREFECT_HOME": str(folder / "prefect"), "PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS": "120"}
    started = time.perf_counter()
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=os.environ | env, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - started, done.stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="of the empty flow and the skipped run, in turn")
    repeats, run = parser.parse_args().repeats, ("-m", "tunegate", "run", "support", "--json")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        timed(folder, "-m", "tunegate", "init")
        (folder / "empty.py").write_text(EMPTY_FLOW)
        first_empty, (demo, printed) = timed(folder, "empty.py")[0], timed(folder, *run)
        with closing(sqlite3.connect(folder / ".tunegate/prefect/prefect.db")) as database:
            tasks = {name.rpartition("-")[0]: seconds for name, seconds in database.execute(TASK_SECONDS)}
        pairs = [(timed(folder, "empty.py")[0], timed(folder, *run)[0]) for _ in range(repeats)]
    empty, skipped = map(statistics.median, zip(*pairs, strict=True))
    steps = json.loads(printed)["training"]["seconds"]
    rows = {
        "An empty flow": empty,
        "An empty flow, on a new database": first_empty,
        "A skipped run": skipped,
        "The example sft, on new databases": demo,
        "The example sft, less the tasks train and evaluate": demo - tasks["train"] - tasks["evaluate"],
        "The task train, less its optimizer steps": tasks["train"] - steps,
        "The task evaluate": tasks["evaluate"],
    }
    for name, seconds in rows.items():
        print(f"| {name} | {seconds:.1f} | {seconds / empty:.2f}× |")
    print(", ".join(f"{name} {seconds:.1f} s" for name, seconds in tasks.items()))


if __name__ == "__main__":
    main()
