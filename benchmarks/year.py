"""Plays a year of weekly runs under five policies, and measures how far production lags behind the best model so far.

The split, the evidence and the decisions are tunegate's own, and so is the model: that of `method: classify`, with its
default encoder. `--stand-in` takes a noisier model instead, as training a language model is.
Both files have the columns `text` and `category`. No policy sees TEST, whose accuracy is the truth.
"""

import argparse
import json
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import workloads
from scipy.special import softmax
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from threadpoolctl import threadpool_limits
from workloads import Pair

from tunegate.answers.labels import Labels
from tunegate.answers.spelling import as_words
from tunegate.config.data import Split
from tunegate.config.gate import Gate, Refresh
from tunegate.config.methods import DEFAULT_ENCODER
from tunegate.data.hold_out import hold_out
from tunegate.data.ledger import Ledger, RowKeys, seen_by
from tunegate.gate.improvement import Evidence
from tunegate.gate.scores import ACCURACY, BASE, CANDIDATE, CHAMPION, LOSS, RowScores, ScoredSet
from tunegate.gate.sequential import Looks
from tunegate.gate.verdict import Verdict, decide
from tunegate.methods.classify.fitting import TrainingSet, fit_classifier
from tunegate.methods.classify.tunegate_classifier import Encoder
from tunegate.records import key, opening, serialize
from tunegate.registry.history import GATE, Decision, History

INTENTS, FEWEST_ROWS = 12, 120
WEEKS, FIRST_ROWS, WEEKLY_ROWS, FROZEN_ROWS = 52, 200, 25, 1000
NOISE, WEAK_WEEKS = 0.05, 0.1
USUAL_SHARE, WEAK_SHARE = 0.9, 0.3
STAND_IN_TOKENS = 6
POLICIES = {
    "default": Gate(),
    "refresh": Gate(refresh=Refresh()),
    "no_wait": Gate(wait=0),
    "always_ship": None,
    "better_mean": Gate(confidence=None),
}
Embedded = dict[str, np.ndarray]


@dataclass(frozen=True)
class Week:
    """One week's data, which are the first rows of the year's, and the version that is trained on them."""

    keys: RowKeys
    held: np.ndarray
    ledger: Ledger
    losses: np.ndarray
    """The version's loss on each row of the year."""
    right: np.ndarray | None
    """Whether it gets each of them right, which is what a classifier has to retain."""
    tokens: int
    """In an answer."""
    accuracy: float
    is_weak: bool


def draw_rows(train: list[Pair], test: list[Pair], draw: np.random.Generator) -> tuple[list[Pair], list[Pair]]:
    """A year's rows in their order of arrival, some with a label drawn again, and the test rows of the same intents."""
    tested, counts = {row["completion"] for row in test}, Counter(row["completion"] for row in train)
    ranked = [intent for intent, _ in counts.most_common() if intent in tested]
    common = [intent for intent in ranked if counts[intent] >= FEWEST_ROWS]
    intents = draw.permutation(common if len(common) >= INTENTS else ranked[:INTENTS])[:INTENTS].tolist()
    pool = list({row["prompt"]: row for row in train if row["completion"] in intents}.values())
    if len(intents) < 2 or len(pool) < FIRST_ROWS:
        sys.exit(f"It takes two categories that both files have, and {FIRST_ROWS} training rows of them.")
    rows = [pool[at] for at in draw.permutation(len(pool))[: FIRST_ROWS + WEEKLY_ROWS * (WEEKS - 1)]]
    noisy = [row | {"completion": str(draw.choice(intents))} if draw.random() < NOISE else row for row in rows]
    return noisy, [row for row in test if row["completion"] in intents]


def columns(rows: list[Pair]) -> tuple[np.ndarray, np.ndarray]:
    return np.array([row["prompt"] for row in rows], object), np.array([row["completion"] for row in rows], object)


def stand_in(prompts: np.ndarray, labels: np.ndarray) -> LogisticRegression:
    return make_pipeline(TfidfVectorizer(sublinear_tf=True), LogisticRegression(C=30, max_iter=300)).fit(
        prompts, labels
    )


@cache
def _encoder() -> Encoder:
    return Encoder({"id": DEFAULT_ENCODER, "revision": None, "trust_remote_code": False, "prefix": ""})


def embed(texts: list[str]) -> Embedded:
    return dict(zip(texts, _encoder().embed(texts), strict=True))


class RealModel:
    """What `method: classify` fits, with the interface of the stand-in."""

    def __init__(self, prompts: np.ndarray, labels: np.ndarray, embedded: Embedded) -> None:
        self._embed = lambda texts: np.stack([embedded[text] for text in texts])
        rows = [_row(prompt, label) for prompt, label in zip(prompts, labels, strict=True)]
        self._classifier = fit_classifier(TrainingSet.of(rows, Labels(answers=sorted(set(labels))), self._embed))
        self.classes_ = np.array(self._classifier.labels, object)

    def predict_proba(self, texts: np.ndarray) -> np.ndarray:
        logits = [each.logits for each in self._classifier.classify(texts, self._embed(texts))]
        return softmax(logits * self._classifier.head.steadying, axis=1)


def _row(prompt: str, label: str) -> dict[str, Any]:
    chat = {"messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": label}]}
    return {"id": key(prompt), "group": key(opening(chat)), "record": serialize(chat)}


def train_weeks(
    rows: list[Pair],
    test: list[Pair],
    sizes: list[int],
    weak: np.ndarray,
    draw: np.random.Generator,
    embedded: Embedded | None,
) -> list[Week]:
    """Without `embedded`, the model is the stand-in."""
    fit = partial(RealModel, embedded=embedded) if embedded else stand_in
    usual_share, tokens = (1, 1) if embedded else (USUAL_SHARE, STAND_IN_TOKENS)
    (prompts, labels), (test_prompts, test_labels) = columns(rows), columns(test)
    records = pa.Table.from_pylist([_row(text, "") for text in prompts])
    weeks, ledger = [], Ledger()
    for size, is_weak in zip(sizes, weak, strict=True):
        is_same = weeks and len(weeks[-1].keys.ids) == size
        if is_same and embedded:  # equal rows give an equal model
            weeks.append(weeks[-1])
            continue
        keys = weeks[-1].keys if is_same else RowKeys.of(records.slice(0, size))
        held, _, ledger = hold_out(keys, ledger, Split(), strata=np.array(list(map(key, labels[:size]))))
        fitted = draw.permutation(np.flatnonzero(~held))
        fitted = fitted[: round(len(fitted) * (WEAK_SHARE if is_weak else usual_share))]
        model = fit(prompts[fitted], labels[fitted])
        probabilities = model.predict_proba(prompts)
        losses = -np.log(np.maximum((probabilities * (labels[:, None] == model.classes_)).sum(axis=1), 1e-4))
        right = model.classes_[probabilities.argmax(axis=1)] == labels if embedded else None
        accuracy = (model.classes_[model.predict_proba(test_prompts).argmax(axis=1)] == test_labels).mean()
        weeks.append(Week(keys, held, ledger, losses, right, tokens, accuracy, is_weak))
    return weeks


@dataclass
class Registry:
    """What the registry would hold under one policy. Version 1 is the first week's, and the first champion."""

    policy: Gate
    versions: dict[int, Week]
    decisions: list[Decision] = field(default_factory=list)
    looks: dict[int, Looks] = field(default_factory=dict)

    @property
    def history(self) -> History:
        return History(self.decisions)

    def run(self, candidate: int) -> None:
        """As a run does: judge the candidate, and if that fails, the undecided versions, newest first."""
        today, champion = self.versions[candidate], self.history.champion
        verdict = self.judge(candidate, today, today.held, champion)
        for number in [] if verdict.passed else self.history.undecided[::-1]:
            if len(today.keys.ids) > len(self.versions[number].keys.ids):
                later = self.judge(number, today, np.ones(len(today.keys.ids), bool), champion)
                if not later.undecided:
                    self.record(number, passed=later.passed)
                if later.passed:
                    break
        self.record(candidate, passed=verdict.passed, undecided=verdict.undecided)
        for number in self.history.beyond(self.policy.wait):
            self.record(number, passed=False)

    def judge(self, number: int, today: Week, rows: np.ndarray, champion: int) -> Verdict:
        ours, theirs = self.versions[number], self.versions[champion]

        def scored(week: Week, among: np.ndarray) -> ScoredSet:
            among = among & ~seen_by([ours.ledger, theirs.ledger], week.keys)
            at, tokens = np.flatnonzero(among), np.full(among.sum(), week.tokens, float)
            losses = {CANDIDATE: ours.losses[at], CHAMPION: theirs.losses[at], BASE: tokens * 5}
            scores = {(LOSS, model): RowScores(each, tokens) for model, each in losses.items()}
            if ours.right is not None:
                scores[ACCURACY, CANDIDATE] = RowScores(ours.right[at].astype(float), tokens)
                scores[ACCURACY, CHAMPION] = RowScores(theirs.right[at].astype(float), tokens)
            return ScoredSet("rows", week.keys.clusters[at], scores)

        evidence = Evidence(
            scored(today, rows),
            champion,
            retained=scored(theirs, theirs.held),
            answers=Labels(),
            growth=len(ours.keys.ids) / len(theirs.keys.ids) - 1,
            is_undecided=number in self.history.undecided,
            looks=self.looks.get(number),
            other_looks=[each for other, each in self.looks.items() if other != number],
        )
        verdict = decide(self.policy, evidence)
        if verdict.looks:
            self.looks[number] = verdict.looks
        return verdict

    def record(self, number: int, *, passed: bool, undecided: bool = False) -> None:
        about = {"version": number, "fingerprint": "", "previous": self.history.champion, "who": GATE, "reason": ""}
        action = "promoted" if passed else "rejected"
        self.decisions.append(Decision(sequence=len(self.decisions), action=action, undecided=undecided, **about))


def champions(policy: Gate | None, weeks: list[Week]) -> np.ndarray:
    """After each week, the index of the week whose version is in production."""
    if policy is None:
        return np.arange(len(weeks))
    registry, found = Registry(policy, dict(enumerate(weeks, 1))), [0]
    registry.record(1, passed=True)
    for number in range(2, len(weeks) + 1):
        registry.run(number)
        found.append(registry.history.champion - 1)
    return np.array(found)


def measure(policy: Gate | None, growing: list[Week], frozen: list[Week]) -> dict[str, float]:
    served, truth = champions(policy, growing), np.array([week.accuracy for week in growing])
    promoted = np.flatnonzero(np.diff(served)) + 1
    return {
        "behind": 100 * (np.maximum.accumulate(truth) - truth[served]).mean(),
        "promotions": len(promoted),
        "drops": (truth[served[promoted - 1]] - truth[served[promoted]] > 0.01 + 1e-9).sum(),
        "weak_shipped": sum(growing[at].is_weak for at in served[promoted]),
        "frozen_years_with_promotion": champions(policy, frozen).any(),
    }


def train_years(
    train: list[Pair], test: list[Pair], embedded: Embedded | None, seed: int
) -> tuple[list[Week], list[Week]]:
    """A year in which the data grow, and one in which the same rows are trained on again and again."""
    draw = np.random.default_rng(seed)
    rows, test = draw_rows(train, test, draw)
    sizes = sorted({min(len(rows), FIRST_ROWS + WEEKLY_ROWS * week) for week in range(WEEKS)})
    if len(sizes) < WEEKS:
        print(f"Seed {seed}: the rows last for {len(sizes)} weeks.", file=sys.stderr)
    weak = np.append(False, draw.random(len(sizes) - 1) < WEAK_WEEKS)
    growing = train_weeks(rows, test, sizes, weak, draw, embedded)
    frozen = [min(len(rows), FROZEN_ROWS)] * WEEKS
    return growing, train_weeks(rows, test, frozen, np.zeros(WEEKS, bool), draw, embedded)


def play(train: list[Pair], test: list[Pair], embedded: Embedded | None, seed: int) -> dict[str, dict[str, float]]:
    torch.set_num_threads(1)
    with threadpool_limits(1):
        years = train_years(train, test, embedded, seed)
        return {name: measure(policy, *years) for name, policy in POLICIES.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, metavar="TRAIN.csv")
    parser.add_argument("test", type=Path, metavar="TEST.csv")
    parser.add_argument("--seeds", type=int, default=10, metavar="N")
    parser.add_argument("--stand-in", action="store_true")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    train, test = map(workloads.read_banking77, (options.train, options.test))
    texts = {text for row in train + test for text in (row["prompt"], as_words(row["completion"]))}
    embedded = None if options.stand_in else embed(sorted(texts))
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        years = list(pool.map(partial(play, train, test, embedded), range(options.seeds)))
    means = {
        name: {figure: round(float(np.mean([year[name][figure] for year in years])), 3) for figure in figures}
        for name, figures in years[0].items()
    }
    if options.json:
        print(json.dumps(means, indent=2))
        return
    print("| policy |", " | ".join(means["default"]), "|\n|---" + "|--:" * len(means["default"]) + "|")
    for name, figures in means.items():
        print(f"| {name} |", " | ".join(f"{value:.2f}" for value in figures.values()), "|")


if __name__ == "__main__":
    main()
