"""Plays the first weeks of year.py's data through real runs of SmolLM2, and scores every version on TEST."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import workloads
from year import FIRST_ROWS, WEEKLY_ROWS, draw_rows

from tunegate.config.loading import Config


def play(train: Path, test: Path, weeks: int, settings: list[str], folder: Path) -> None:
    rows, unseen = draw_rows(*map(workloads.read_banking77, (train, test)), np.random.default_rng(0))
    config = workloads.write_config(folder, "weeks", data={"source": "rows.csv"}, train={"epochs": 2})
    pipeline = Config(config).pipeline("weeks")
    test_rows = workloads.write_pairs(folder / "test.csv", unseen)
    truth, served = [], []
    print("| Week | Rows | Its version | Outcome | Undecided | Champion | Its accuracy | Why |\n" + "|---" * 8 + "|")
    for week in range(1, weeks + 1):
        size = FIRST_ROWS + WEEKLY_ROWS * (week - 1)
        workloads.write_pairs(folder / "rows.csv", rows[:size])
        run = workloads.call(folder, "run", "weeks", *(f"--set={setting}" for setting in settings))
        truth.append(workloads.right_answers(pipeline, run["trained"], test_rows).mean())
        served.append(truth[run["champion"] - 1])
        cells = [week, size, f"{truth[-1]:.1%}", f"{run['outcome']} {run['version']}", run["undecided"]]
        print(
            "|",
            *(f"{cell} |" for cell in [*cells, run["champion"], f"{served[-1]:.1%}", run["reasons"][0]]),
            flush=True,
        )
    gated, always = (100 * (np.maximum.accumulate(truth) - each).mean() for each in (served, truth))
    print(f"\nProduction was {gated:.2f} points behind the best so far. Shipping every version: {always:.2f}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, metavar="TRAIN.csv")
    parser.add_argument("test", type=Path, metavar="TEST.csv")
    parser.add_argument("--weeks", type=int, default=8)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="as in gate.refresh=true")
    parser.add_argument("--folder", type=Path, help="a new folder to keep the state in, to look at the reports")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        if options.folder:
            options.folder.mkdir(parents=True)
        play(options.train, options.test, options.weeks, options.set, options.folder or Path(temporary))


if __name__ == "__main__":
    main()
