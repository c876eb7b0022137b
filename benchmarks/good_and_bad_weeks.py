"""Replays good and bad weeks of a pipeline on Banking77 with the default gate. Exits with 1 if a week ends wrongly."""

import argparse
import random
import sys
import tempfile
from pathlib import Path

import workloads


class Replay:
    def __init__(self, folder: Path) -> None:
        self.folder, self.export, self.wrong = folder, folder / "export.csv", 0
        workloads.write_config(folder, "weeks", data={"source": self.export.name}, train={"epochs": 2})

    def call(self, *arguments: str) -> dict:
        return workloads.call(self.folder, arguments[0], "weeks", *arguments[1:])

    def week(self, what: str, expected: set[str], champion: int, *options: str) -> None:
        found = self.call("run", *options)
        outcome = found.get("outcome") or ("refused" if found["exit_code"] == 2 else "failed")
        reason = found.get("error", "").partition("\n")[0] or "; ".join(found["reasons"])
        current_champion = self.call("status")["champion"]
        is_right = outcome in expected and current_champion == champion
        self.wrong += not is_right
        print(f"| {what} | {outcome}{'' if is_right else ' (WRONG)'} | {current_champion} | {reason} |", flush=True)


def replay(banking77: Path, folder: Path) -> int:
    workload, draw, weeks = workloads.intents(banking77), random.Random(0), Replay(folder)
    rows, spare = workload.rows[:300], workload.unseen
    first = rows[:200]  # four intents of the six
    print("| Week | Outcome | Champion | Why |\n|---|---|--:|---|")

    workloads.write_pairs(weeks.export, first)
    weeks.week("First data: 4 intents", {"promoted"}, 1)

    workloads.write_pairs(weeks.export, draw.sample(first, len(first)))
    weeks.week("The same rows, reordered", {"skipped"}, 1)

    workloads.write_pairs(weeks.export, rows)
    weeks.week("Two new intents", {"promoted"}, 2)

    labels = draw.sample([row["completion"] for row in rows], len(rows))
    workloads.write_pairs(weeks.export, [row | {"completion": label} for row, label in zip(rows, labels, strict=True)])
    weeks.week("All labels shuffled, held-out ones too", {"rejected"}, 2)

    later = draw.sample([row for row in spare if row["completion"] in labels], 25)
    shifted = [row | {"completion": later[at - 1]["completion"]} for at, row in enumerate(later)]
    workloads.write_pairs(weeks.export, rows + shifted)
    weeks.week("25 new rows, with labels shifted by a row", {"refused"}, 2)

    workloads.write_pairs(weeks.export, rows)
    weeks.week("Learning rate 0.5", {"rejected", "failed"}, 2, "--set", "train.learning_rate=0.5")

    whole = weeks.export.read_bytes()
    weeks.export.write_bytes(whole[: whole.index(b"\n", len(whole) // 2) + 12])
    weeks.week("Export cut inside a row", {"refused"}, 2)
    workloads.write_pairs(weeks.export, rows[:150])
    weeks.week("Export cut at the end of a row", {"refused"}, 2)

    weeks.call("rollback", "--reason", "The new intents are not live yet.")
    workloads.write_pairs(weeks.export, rows)
    weeks.week("Rollback, then version 2's data again", {"skipped"}, 1)
    return weeks.wrong


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("banking77", type=Path)
    parser.add_argument("--folder", type=Path, help="a new folder to keep the state in, to look at the reports")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        if options.folder:
            options.folder.mkdir(parents=True)
        sys.exit(1 if replay(options.banking77, options.folder or Path(temporary)) else 0)


if __name__ == "__main__":
    main()
