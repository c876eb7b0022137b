"""Chooses the rows for continuing a champion: those that it has not learnt, and a sample of the others."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tunegate.config.schema import Pipeline
from tunegate.data.answers import label_of
from tunegate.data.examples import Rendering
from tunegate.data.records import key, records_of
from tunegate.data.render import RENDERED
from tunegate.data.split import Splits
from tunegate.registry.version import Replay, Report, VersionFolder
from tunegate.store import tables
from tunegate.store.tables import Keys, Mask
from tunegate.training.job import TrainJob

_RATE_FACTOR = 0.25  # at the full rate, a few steps undo the annealing of many
_MOST_SINCE_FULL = 0.5  # of the training rows, the share that only replays may have taught


@dataclass(frozen=True)
class ReplayPlan:
    counts: Replay
    new: Path
    old: list[Path]
    """The sample, in equal parts. The epochs take one each, in turn."""

    def applied_to(self, job: TrainJob) -> TrainJob:
        return job.model_copy(update={"examples": self.new, "replayed": self.old, "rate_factor": _RATE_FACTOR})

    def __str__(self) -> str:
        return f"train.replay: training is on {self.counts}."


@dataclass(frozen=True)
class NoReplay:
    reason: str
    counts: None = None

    def applied_to(self, job: TrainJob) -> TrainJob:
        return job

    def __str__(self) -> str:
        return f"train.replay: training is on all rows, since {self.reason}."


def plan_replay(
    pipeline: Pipeline, rendering: Rendering, splits: Splits, champion: VersionFolder | None
) -> ReplayPlan | NoReplay | None:
    """None unless the settings ask for a replay. `champion` is the version that training continues."""
    settings = pipeline.train
    if settings.replay is None or pipeline.start_from != "champion":
        return None
    if champion is None:
        return NoReplay("there is no champion to continue")
    report, examples = champion.report(), tables.read(splits.train)
    if reason := _why_old_rows_are_unlearnt(pipeline, rendering, report):
        return NoReplay(reason)
    ids = tables.keys(examples, "id")
    # The ledger also has the rows of earlier champions, such as an answer that was changed and then changed back.
    is_old = np.isin(ids, champion.ledger().trained) & np.isin(ids, champion.inventory().ids)
    new_rows = int((~is_old).sum())
    since_full = new_rows + (report.replay.since_full if report.replay else 0)
    if not new_rows:
        return NoReplay("none is new to the champion")
    if since_full > _MOST_SINCE_FULL * len(ids):
        return NoReplay(f"{since_full:,} rows have come since the last such training, and there are {len(ids):,}")
    draw = np.random.default_rng([settings.seed, int(np.bitwise_xor.reduce(ids[~is_old]))])
    old_ids = np.sort(ids[is_old])  # so that the order of a file's rows has no effect
    sample = old_ids[stratified_sample(_labels(splits, old_ids), math.ceil(settings.replay * new_rows), draw)]

    def stored(rows: Mask) -> Path:
        return tables.store(splits.train.parent, RENDERED, tables.select(examples, rows))

    count = 2 if settings.epochs >= 2 else 1  # the champion knows the old rows, so they come half as often
    parts = np.resize(draw.permutation(sample), (count, math.ceil(len(sample) / count)))
    counts = Replay(new_rows=new_rows, old_rows=len(sample), since_full=since_full)
    return ReplayPlan(counts, stored(~is_old), [stored(np.isin(ids, part)) for part in parts])


def stratified_sample(labels: Keys, size: int, draw: np.random.Generator) -> Mask:
    """A row of each label, even if that is more than `size`, and then each label in proportion to its rows."""
    _, strata, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    order = np.lexsort((draw.random(len(labels)), strata))
    rank = np.arange(len(labels)) - (np.cumsum(sizes) - sizes)[strata[order]]
    priority = np.where(rank > 0, (rank + draw.random(len(labels))) / sizes[strata[order]], 0)
    return np.isin(np.arange(len(labels)), order[priority.argsort(kind="stable")[: max(size, len(sizes))]])


def _why_old_rows_are_unlearnt(pipeline: Pipeline, rendering: Rendering, champion: Report) -> str | None:
    if champion.method != pipeline.method:
        return f"the champion was trained by {champion.method}"
    if champion.rendering not in (None, rendering.digest()) or champion.system_prompt != rendering.system_prompt:
        return "the system prompt, the template or data.max_length is not the champion's"
    if (champion.training.best_step or champion.training.steps) < champion.training.epoch_steps:
        return "the champion's training ended within its first epoch"
    if champion.split.get("early_stopping") and not pipeline.train.early_stopping:
        return "early stopping kept some from the champion"
    return None


def _labels(splits: Splits, ids: Keys) -> Keys:
    """The hash of each row's label, for ids in ascending order. Without labels, all rows have the same."""
    if not splits.records.has_labels:
        return np.zeros_like(ids)
    records = tables.read(splits.records.table)
    all_ids = tables.keys(records, "id")
    wanted = np.isin(all_ids, ids)
    labels: Keys = np.fromiter((key(label_of(record)) for record in records_of(records, wanted)), np.int64)
    return labels[all_ids[wanted].argsort()]
