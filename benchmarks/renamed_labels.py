"""How often a week is refused for a renamed label: when one was renamed, and when none was.

DATA is a CSV file with a text and a label in each row, such as Banking77's.
"""

import argparse
import csv
import random
from collections import Counter
from pathlib import Path

import numpy as np

from tunegate.answers.renamed_labels import renamed_labels

Rows = list[tuple[str, str]]
SIZES = ((8, 240, 80), (12, 600, 120), (77, 2300, 500))
"""The number of labels, of earlier rows, and of the week's rows."""


def is_refused(earlier: Rows, week: Rows) -> bool:
    texts, labels = np.array(earlier + week, object).T
    batches = np.repeat([0, 1], [len(earlier), len(week)])
    return any(renamed_labels(labels, batches, lambda rows: list(texts[rows]), ()))


def trial(rows: Rows, count: int, old: int, new: int, draw: random.Random) -> dict[str, bool]:
    labels = draw.sample(sorted({label for _, label in rows}), count)
    drawn = draw.sample([row for row in rows if row[1] in labels], old + new)
    earlier, week = drawn[:old], drawn[old:]

    def without(some: Rows, unwanted: list[str]) -> Rows:
        return [row for row in some if row[1] not in unwanted]

    return {
        "has one label under a new name": is_refused(
            earlier, [(text, "renamed" if label == labels[0] else label) for text, label in week]
        ),
        "has a new label, and lacks an old one": is_refused(without(earlier, labels[:1]), without(week, labels[1:2])),
        "has a new label": is_refused(without(earlier, labels[:1]), week),
        "has only other labels": is_refused(without(earlier, labels[::2]), without(earlier, labels[1::2])),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--trials", type=int, default=50)
    options = parser.parse_args()
    with options.data.open(newline="", encoding="utf-8") as file:
        rows = [(text, label) for text, label in csv.reader(file)][1:]
    for count, old, new in SIZES:
        refused = Counter[str]()
        for seed in range(options.trials):
            refused.update(trial(rows, count, old, new, random.Random(seed)))
        for case, times in refused.items():
            print(f"{count} labels, {new} rows after {old}; the week {case}: {times / options.trials:.0%}")


if __name__ == "__main__":
    main()
