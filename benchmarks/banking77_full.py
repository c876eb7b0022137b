"""Trains on all of Banking77 with default training settings, and reports the held-out exact match and the time."""

import argparse
import tempfile
import time
from pathlib import Path

import workloads

import tunegate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("banking77", type=Path)
    parser.add_argument("--folder", type=Path, help="keep the state here, to look at the report or to resume")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.folder or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        config = workloads.write_config(
            folder,
            "banking",
            data={"source": str(options.banking77.resolve()), "columns": {"prompt": "text", "completion": "category"}},
            gate={"checks": [{"metric": "exact_match", "min": 0.8}]},
        )
        started = time.perf_counter()
        outcome = tunegate.run("banking", config=config)
    print(outcome.sentence(), *outcome.reasons[1:], outcome.metrics["candidate"], sep="\n")
    print(f"The run took {time.perf_counter() - started:.0f} s. Training: {outcome.training}")


if __name__ == "__main__":
    main()
