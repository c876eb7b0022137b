"""Weekly runs of SmolLM2 on a growing sample of Banking77 under `train.replay`, against retraining from the base.

The gate is open, so each week continues the one before, and any loss adds up. Accuracy is on rows that no run sees.
"""

import argparse
import random
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

import workloads
from scipy.stats import sem

from tunegate.config.loading import Config

OPEN_GATE = {"confidence": None, "min_improvement": -1, "retention": None}


def timed_run(folder: Path, *options: str) -> dict[str, float]:
    started = time.perf_counter()
    run = workloads.call(folder, "run", "weeks", *options)
    assert run["champion"] == run["version"], run
    return {"version": run["version"], "whole": time.perf_counter() - started, "steps": 0} | (run["training"] or {})


def right_answers(folder: Path, run: dict[str, float]) -> Any:
    return workloads.right_answers(Config(folder / "pipelines.yaml").pipeline("weeks"), int(run["version"]), "test.csv")


def play(options: argparse.Namespace, folder: Path) -> None:
    rows = workloads.read_banking77(options.banking77)
    random.Random(0).shuffle(rows)
    weekly, full = folder / "weekly", folder / "full"
    weekly.mkdir(parents=True, exist_ok=True)
    settings = {"data": {"source": "rows.csv"}, "train": {"epochs": 2, "replay": options.replay}, "gate": OPEN_GATE}
    workloads.write_config(weekly, "weeks", start_from="champion", **settings)
    workloads.write_pairs(weekly / "test.csv", rows[-options.test_rows :])
    print(
        "| Week | Rows | Run | Steps | Seconds in steps | In all | Accuracy | Against retraining |\n" + "|---" * 8 + "|"
    )
    for week in range(options.weeks + 1):
        size = round(options.rows * (1 - options.new) ** (options.weeks - week))
        workloads.write_pairs(weekly / "rows.csv", rows[:size])

        def show(name: str, run: dict[str, float], *more: str, week: int = week, size: int = size) -> None:
            cells = [
                week,
                f"{size:,}",
                name,
                run["steps"],
                f"{run.get('seconds', 0):.0f}",
                f"{run['whole']:.0f}",
                *more,
            ]
            print("|", *(f"{cell} |" for cell in cells), flush=True)

        if week not in options.compare:
            show("replay" if week else "first", timed_run(weekly))
            continue
        shutil.rmtree(full, ignore_errors=True)
        shutil.copytree(weekly, full)
        replay, retraining = timed_run(weekly), timed_run(full, "--set=start_from=base")
        ours, theirs = right_answers(weekly, replay), right_answers(full, retraining)
        gap, error = 100 * (ours - theirs).mean(), 100 * sem(ours - theirs)
        against = f"{retraining['whole'] / replay['whole']:.1f}× as quick, {gap:+.1f} ± {1.96 * error:.1f} points"
        show("replay", replay, f"{ours.mean():.1%}", against)
        show("retraining", retraining, f"{theirs.mean():.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("banking77", type=Path)
    parser.add_argument("--rows", type=int, default=3000, help="in the last week")
    parser.add_argument("--new", type=float, default=0.05, help="the share of a week's rows that is new")
    parser.add_argument("--weeks", type=int, default=10)
    parser.add_argument("--replay", type=float, default=1)
    parser.add_argument("--compare", type=int, nargs="*", default=[5, 10], help="the weeks that are also retrained")
    parser.add_argument("--test-rows", type=int, default=2000)
    parser.add_argument("--folder", type=Path, help="keep the state here, to look at the reports")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        play(options, options.folder or Path(temporary))


if __name__ == "__main__":
    main()
