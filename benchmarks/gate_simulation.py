"""How often the gate promotes an equal, a worse and a better candidate, on real scores of single rows.

Four adapters are trained on eight Banking77 intents and scored on all the other rows of those intents. That pool is
the truth. Each trial draws held-out rows from the pool, with replacement, and then more for each later look.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import workloads

from tunegate.answers.base import FreeText
from tunegate.answers.labels import Labels
from tunegate.config.data import Data
from tunegate.config.gate import Gate
from tunegate.config.models import Model
from tunegate.config.schema import Pipeline
from tunegate.config.training import SftTrain
from tunegate.data.ledger import Ledger
from tunegate.evaluation.eval_set import EvalSet
from tunegate.evaluation.evaluator import Evaluator
from tunegate.gate.findings import ROUNDING
from tunegate.gate.improvement import Evidence
from tunegate.gate.scores import BASE, CANDIDATE, CHAMPION, LOSS, RowScores, ScoredSet
from tunegate.gate.statistics import compare
from tunegate.gate.verdict import decide
from tunegate.methods import sft
from tunegate.methods.scoring import ModelSpec
from tunegate.models.base import pin
from tunegate.pipeline.prepare import prepare
from tunegate.training.job import TrainJob
from tunegate.training.loop import train

ADAPTERS = {
    "full": SftTrain(epochs=1, seed=1),
    "twin": SftTrain(epochs=1, seed=2),
    "short": SftTrain(epochs=0.7, seed=3),
    "shorter": SftTrain(epochs=0.4, seed=4),
}
METRICS = (LOSS, "accuracy")
CASES = {"capped loss": (LOSS, True), "plain loss": (LOSS, False), "accuracy": ("accuracy", False)}
LOOKS = range(30, 181, 25)


def score_pool(banking77: Path, folder: Path) -> ScoredSet:
    workload = workloads.intents(banking77, spare=1000)
    data = Data(
        source=[workloads.write_pairs(folder / "rows.csv", workload.rows)],
        validation_source=[workloads.write_pairs(folder / "pool.csv", workload.unseen)],
    )
    pipeline = Pipeline(name="pool", root=folder, home=folder, model=Model(id=workloads.SMALL_MODEL), data=data)
    prepared = prepare(pipeline)
    splits, rendering = prepared.splits, prepared.rendering
    model = {"base": pin(pipeline.model, folder, rendering.tokenizer), "rendering": rendering}
    for name, settings in ADAPTERS.items():
        if not (folder / name).exists():
            job = TrainJob.of(pipeline, model["base"], rendering, splits, folder / f"{name}-checkpoints", folder / name)
            train(job.model_copy(update={"settings": settings}), sft.make_recipe, lambda step: None)
    specs = {name: ModelSpec(**model, weights=folder / name) for name in ADAPTERS}
    eval_set = EvalSet.of("rows", splits.validation, dict.fromkeys(ADAPTERS, METRICS), unseen_by=[Ledger()])
    with Evaluator.start(pipeline, specs) as evaluator:
        return evaluator.score_sets([eval_set])[0].scored()


def first_pass(policy: Gate, trial: list[Evidence]) -> int | None:
    """The look at which the candidate passes."""
    looks = None
    for look, evidence in enumerate(trial):
        verdict = decide(policy, replace(evidence, looks=looks, is_undecided=look > 0))
        if verdict.passed:
            return look
        if not verdict.undecided:
            break
        looks = verdict.looks
    return None


def promoted_shares(pool: ScoredSet, case: str, candidate: str, champion: str, trials: int, equal: bool) -> np.ndarray:
    """By the gate at its first look and in all, by looks that each spend 5%, and by the better mean at one look."""
    metric, has_labels = CASES[case]
    draw, promoted = np.random.default_rng(0), np.zeros(4)
    chances = equalising_chances(pool, case, candidate, champion) if equal else None
    for _ in range(trials):
        drawn = draw.choice(len(pool.groups), LOOKS[-1], p=chances)
        trial = [
            Evidence(
                rows_of(pool, drawn[:size], candidate, champion), 1, answers=Labels() if has_labels else FreeText()
            )
            for size in LOOKS
        ]
        gate = first_pass(Gate(metric=metric), trial)
        naive = (compare(each.today.scores(metric, CANDIDATE, CHAMPION), CHAMPION, 0.95) for each in trial)
        repeated = next((look for look, found in enumerate(naive) if found.at_least > ROUNDING), None)
        better_mean = decide(Gate(metric=metric, confidence=None), trial[0]).passed
        promoted += [gate == 0, gate is not None, repeated is not None, better_mean]
    return promoted / trials


def rows_of(pool: ScoredSet, drawn: np.ndarray, candidate: str, champion: str) -> ScoredSet:
    """The base is made hopeless, so that only the champion stops a candidate."""
    row_scores = {}
    for name in METRICS:
        for role, model in {CANDIDATE: candidate, CHAMPION: champion}.items():
            row_scores[name, role] = RowScores(*(values[drawn] for values in pool.row_scores[name, model]))
        weights = row_scores[name, CANDIDATE].weights
        row_scores[name, BASE] = RowScores(weights * (100 if name == LOSS else 0), weights)
    return ScoredSet("rows", np.arange(len(drawn)), row_scores)


def equalising_chances(pool: ScoredSet, case: str, first: str, second: str) -> np.ndarray:
    """The rows that the better model wins are drawn less often, until the two are exactly equal."""
    metric, has_labels = CASES[case]
    ours, theirs = (pool.row_scores[metric, model].totals for model in (first, second))
    difference = (
        np.minimum(ours, Labels.loss_cap) - np.minimum(theirs, Labels.loss_cap) if has_labels else ours - theirs
    )
    chances = np.where(difference > 0, -difference[difference < 0].sum() / difference[difference > 0].sum(), 1)
    return chances / chances.sum()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("banking77", type=Path)
    parser.add_argument("--folder", type=Path, help="keep the adapters and their scores here")
    parser.add_argument("--trials", type=int, default=500)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = (options.folder or Path(temporary)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        pool = score_pool(options.banking77, folder)
    print(f"The pool has {len(pool.groups)} rows: {pool.means()}\n")
    print("| Metric | Candidate | Truth | First look | Any look | 5% at each look | Better mean |\n" + "|---" * 7 + "|")
    pairs = [("equal", "twin", "full"), ("equal", "full", "twin"), ("equal", "full", "short")]
    pairs += [("worse", "short", "full"), ("better", "full", "short"), ("better", "full", "shorter")]
    for case, (metric, _) in CASES.items():
        for kind, *pair in pairs:
            after, before = (pool.means()[model][metric] for model in pair)
            cells = " | ".join(
                f"{share:.1%}" for share in promoted_shares(pool, case, *pair, options.trials, kind == "equal")
            )
            truth = f"{pair[1]} → {pair[0]}" if kind == "equal" else f"{before:.3f} → {after:.3f}"
            print(f"| {case} | {kind} | {truth} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
