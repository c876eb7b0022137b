"""Seconds a step of the example sft, on an idle machine and beside a busy process."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

BUSY = "while True: pass"


@contextmanager
def neighbour(code: str) -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", code]) as process:
        try:
            yield
        finally:
            process.kill()


def tunegate(folder: str, *arguments: str) -> str:
    return subprocess.check_output([sys.executable, "-m", "tunegate", *arguments], cwd=folder, text=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", default="8", help="timed in each repeat")
    parser.add_argument("--repeats", type=int, default=3, help="of both cases, in turn")
    options, seconds = parser.parse_args(), {"": list[float](), BUSY: list[float]()}
    with tempfile.TemporaryDirectory() as folder:
        tunegate(folder, "init")
        for code in [*seconds] * options.repeats:
            with neighbour(code):
                found = json.loads(tunegate(folder, "probe", "support", "--steps", options.steps, "--json"))
            seconds[code].append(found["seconds_per_step"])
    for name, own in zip(("Idle", "Beside one busy process"), seconds.values(), strict=True):
        print(f"| {name} | {statistics.median(own):.2f} | {min(own):.2f} to {max(own):.2f} |")


if __name__ == "__main__":
    main()
