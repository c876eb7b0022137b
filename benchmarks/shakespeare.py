"""Pretrains a tiny model on a text, or measures memory on that text and on one many times its size."""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import workloads

import tunegate

_TRAIN = {"epochs": 6, "batch_size": 16}


def write_config(folder: Path, text: Path, **train: object) -> Path:
    settings = {"model": {"preset": "tiny"}, "data": {"source": str(text.resolve())}, "train": _TRAIN | train}
    return workloads.write_config(folder, "plays", method="pretrain", **settings)


def learn(text: Path, folder: Path) -> None:
    started = time.perf_counter()
    outcome = tunegate.run("plays", config=write_config(folder, text))
    print(f"{outcome.sentence()} The run took {time.perf_counter() - started:.0f} s. {outcome.training}")


def enlarged(text: Path, times: int, target: Path) -> Path:
    """Its lines in another order each time, since copies would be dropped as duplicates."""
    lines = text.read_text().splitlines(keepends=True)
    with target.open("w") as file:
        for seed in range(times):
            file.writelines(random.Random(seed).sample(lines, len(lines)))
    return target


def peaks(config: Path) -> Counter[str]:
    """In MiB. The system can take mapped files' pages back at any time, so they are counted apart."""
    found = Counter[str]()
    command = [sys.executable, "-m", "tunegate", "run", "plays", "--config", str(config)]
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as run:
        while run.poll() is None:
            with suppress(psutil.Error):
                workers = [each for each in run.children() if "tunegate.worker.child" in " ".join(each.cmdline())]
                for role, process in [("flow", run), *(("worker", each) for each in workers)]:
                    now = process.memory_info()
                    found |= {f"{role}, own": (now.rss - now.shared) >> 20, f"{role}, with files": now.rss >> 20}
            time.sleep(0.05)
    if run.returncode:
        sys.exit(f"The run ended with status {run.returncode}.")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--memory", type=int, nargs="+", metavar="TIMES", help="Train 50 steps at each size.")
    options = parser.parse_args()
    for times in options.memory or [None]:
        with tempfile.TemporaryDirectory() as name:
            if times is None:
                learn(options.text, Path(name))
                continue
            text, started = enlarged(options.text, times, Path(name, "text.txt")), time.perf_counter()
            found = dict(sorted(peaks(write_config(Path(name), text, max_steps=50)).items()))
            print(f"{text.stat().st_size / 1e6:.1f} MB in {time.perf_counter() - started:.0f} s: {found}", flush=True)


if __name__ == "__main__":
    main()
