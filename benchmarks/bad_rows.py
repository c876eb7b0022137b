"""How often a week of new rows is refused as broken, for each usual accident and each kind of sound week.

The decision is tunegate's own. The champion's stand-in is that of year.py, fitted to 360 rows of eight intents with
5% of the labels drawn again, and 40 more rows are held out.
"""

import argparse
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import workloads
from year import NOISE, Embedded, columns, embed, stand_in

from tunegate.answers.screening import AnsweredRows, TextRows, diagnose_labels

INTENTS, OLD_ROWS, HELD_OUT = 8, 400, 40
_embedded: Embedded = {}


def embeddings(texts: np.ndarray) -> np.ndarray:
    if missing := sorted(set(texts) - _embedded.keys()):
        _embedded.update(embed(missing))
    return np.stack([_embedded[text] for text in texts])


def weeks(prompts: np.ndarray, labels: np.ndarray, size: int, seed: int) -> Iterator[tuple[str, bool]]:
    """Each kind of week, and whether it is refused."""
    draw = np.random.default_rng(seed)
    common = [label for label, count in Counter(labels).items() if count >= 120]
    *intents, unknown = draw.choice(common, INTENTS + 1, replace=False).tolist()
    pool = draw.permutation(np.flatnonzero(np.isin(labels, intents)))
    old, spare, novel = pool[:OLD_ROWS], pool[OLD_ROWS:], draw.permutation(np.flatnonzero(labels == unknown))[:size]
    labels = np.where(
        np.isin(labels, intents) & (draw.random(len(labels)) < NOISE), draw.choice(intents, len(labels)), labels
    )
    champion = stand_in(prompts[old[HELD_OUT:]], labels[old[HELD_OUT:]])

    def answered(texts: np.ndarray, expected: np.ndarray) -> AnsweredRows:
        return AnsweredRows(
            texts, expected, np.zeros(len(texts)), champion.predict(texts), embeddings=embeddings(texts)
        )

    def with_typos(text: str) -> str:
        return "".join(draw.choice(list("aeiost")) if draw.random() < 0.3 else letter for letter in text)

    new, swap = spare[:size], {intents[0]: intents[1], intents[1]: intents[0]}
    mixed = np.append(new[: size // 2], novel[: size // 2])
    hardest = spare[champion.predict_proba(prompts[spare]).max(axis=1).argsort()[:size]]
    one_intent = spare[labels[spare] == intents[0]][:size]
    cases = {
        "one default label": (prompts[new], np.full(size, intents[0], object)),
        "one default label that is new": (prompts[new], np.full(size, "other", object)),
        "labels shifted by a row": (prompts[new], np.roll(labels[new], 1)),
        "two labels swapped": (prompts[new], np.array([swap.get(label, label) for label in labels[new]], object)),
        "sound: more of the same": (prompts[new], labels[new]),
        "sound: all of one intent": (prompts[one_intent], labels[one_intent]),
        "sound: all of a new intent": (prompts[novel], labels[novel]),
        "sound: half of a new intent": (prompts[mixed], labels[mixed]),
        "sound: a typo in 30% of letters": (np.array(list(map(with_typos, prompts[new])), object), labels[new]),
        "sound: the champion's hardest rows": (prompts[hardest], labels[hardest]),
    }
    held_out = answered(prompts[old[:HELD_OUT]], labels[old[:HELD_OUT]])
    before = TextRows(prompts[old], labels[old], embeddings=embeddings(prompts[old]))
    for name, case in cases.items():
        yield name, diagnose_labels(before, held_out, answered(*case)) is not None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("banking77", type=Path)
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--sizes", type=int, nargs="+", default=[25, 100])
    options = parser.parse_args()
    prompts, labels = columns(workloads.read_banking77(options.banking77))
    refused = Counter()
    for size in options.sizes:
        for seed in range(options.trials):
            refused.update({(name, size): int(found) for name, found in weeks(prompts, labels, size, seed)})
    print(
        "| New rows |",
        " | ".join(f"{size} rows" for size in options.sizes),
        "|\n|---" + "|--:" * len(options.sizes) + "|",
    )
    for name in dict.fromkeys(name for name, _ in refused):
        print(f"| {name} |", " | ".join(f"{refused[name, size] / options.trials:.0%}" for size in options.sizes), "|")


if __name__ == "__main__":
    main()
