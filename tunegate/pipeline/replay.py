"""Experience replay: continues the champion on the rows that it has not learnt, plus a sample of the old rows.

The champion's ledger tells which of today's training rows it has learnt. The rest are new, as are corrections that it
has not had. `train.replay` old rows are sampled for each new row, stratified by label, to limit forgetting. With two
epochs or more, the sample is split into halves that alternate by epoch. The learning rate is scaled down.

Training falls back to all rows if there is no champion to continue, if that had another method or rendering or did not
finish an epoch, if no row is new, if a label is new, or if the rows that were added since the last full training exceed
a quarter of the training rows.
"""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tunegate.config.schema import Pipeline
from tunegate.data.examples import Rendering
from tunegate.data.render import RENDERED
from tunegate.data.split import Splits
from tunegate.records import key, records_of
from tunegate.registry.version import Replay, Report, VersionFolder
from tunegate.store import tables
from tunegate.store.tables import Keys, Mask
from tunegate.training.job import TrainJob
from tunegate.wording import quoted

# docs/training.md has the trials behind both.
_RATE_FACTOR = 0.1  # at a higher rate, a few steps undo the annealing of many
_MOST_SINCE_FULL = 0.25  # of the training rows, the share that only replays may have taught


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
    """Choose the rows of a replay, or return a `NoReplay` with the reason for training on all rows.

    None unless the settings ask for a replay. `champion` is the version that training continues.
    """
    settings = pipeline.train
    if settings.replay_ratio is None or pipeline.start_from != "champion":
        return None
    if champion is None:
        return NoReplay("there is no champion that can be continued")
    report = champion.report()
    examples = tables.read(splits.train)
    if reason := _why_old_rows_are_unlearnt(pipeline.method, rendering, report):
        return NoReplay(reason)
    ids = tables.keys(examples, "id")
    had = champion.inventory()
    # A correction may repeat a row that the champion has had, and still gets wrong.
    new_corrections = np.setdiff1d(splits.records.correction_ids(), had.corrections)
    is_old = np.isin(ids, np.setdiff1d(had.learnt, new_corrections))
    new_rows = int((~is_old).sum())
    since_full = new_rows + (report.replay.since_full if report.replay else 0)
    if not new_rows:
        return NoReplay("none is new to the champion")
    if since_full > _MOST_SINCE_FULL * len(ids):
        return NoReplay(f"{since_full:,} of the {len(ids):,} came after the last such training")
    old_labels, unknown = _labels(splits, ids[is_old], ids[~is_old])
    if unknown:  # a rate that would teach it in a few steps would spoil the other labels
        return NoReplay(f"the label {quoted(min(unknown), 60)} is new to the champion")
    draw = np.random.default_rng([settings.seed, int(np.bitwise_xor.reduce(ids[~is_old]))])
    sample = np.sort(ids[is_old])[stratified_sample(old_labels, math.ceil(settings.replay_ratio * new_rows), draw)]

    def stored(rows: Mask) -> Path:
        return tables.store(splits.train.parent, RENDERED, tables.select(examples, rows))

    count = 2 if settings.passes(1) >= 2 else 1  # the champion knows the old rows, so they come half as often
    parts = np.resize(draw.permutation(sample), (count, math.ceil(len(sample) / count)))
    counts = Replay(new_rows=new_rows, old_rows=len(sample), since_full=since_full)
    return ReplayPlan(counts, stored(~is_old), [stored(np.isin(ids, part)) for part in parts])


def stratified_sample(labels: Keys, size: int, draw: np.random.Generator) -> Mask:
    """A mask of `size` rows, with each label in proportion. Every label gets a row, even if that exceeds `size`."""
    _, strata, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    order = np.lexsort((draw.random(len(labels)), strata))
    rank = np.arange(len(labels)) - (np.cumsum(sizes) - sizes)[strata[order]]
    priority = np.where(rank > 0, (rank + draw.random(len(labels))) / sizes[strata[order]], 0)
    return np.isin(np.arange(len(labels)), order[priority.argsort(kind="stable")[: max(size, len(sizes))]])


def _why_old_rows_are_unlearnt(method: str, rendering: Rendering, champion: Report) -> str | None:
    """The reason why the champion cannot be assumed to know its own training rows, if there is one."""
    if champion.method != method:
        return f"the champion was trained by {champion.method}"
    if champion.rendering != rendering.digest():
        return "the system prompt, the template or data.max_length may not be the champion's"
    if (champion.training.best_step or champion.training.steps) < champion.training.epoch_steps:
        return "the champion's training ended within its first epoch"
    return None


def _labels(splits: Splits, old_ids: Keys, new_ids: Keys) -> tuple[Keys, set[str]]:
    """The hash of each old row's label, and the labels of a closed set that only new rows have.

    The hashes are in the order of the ids, so that the order of a file's rows has no effect on a sample.
    """
    answers = splits.records.answers
    if not answers.has_classes:
        return np.zeros_like(old_ids), set()
    records = tables.read(splits.records.table)
    ids = tables.keys(records, "id")
    is_old, is_new = np.isin(ids, old_ids), np.isin(ids, new_ids)
    old = list(map(answers.stratum, records_of(records, is_old)))
    unknown = answers.classes(records_of(records, is_old | is_new)).difference(old)
    return np.fromiter(map(key, old), np.int64)[ids[is_old].argsort()], unknown
