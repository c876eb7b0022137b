"""What a run would ask of its teacher and its judge."""

import logging
import math

from tunegate.chat_server import ChatServer
from tunegate.config.metrics import JUDGE
from tunegate.config.schema import Pipeline
from tunegate.config.training import GrpoTrain
from tunegate.data.ingest import ingest_check_data
from tunegate.data.split import Splits
from tunegate.data.summary import Summary
from tunegate.errors import InputError
from tunegate.evaluation.sample import MOST_JUDGED
from tunegate.gate.judge import Judge
from tunegate.pipeline.prepare import Prepared
from tunegate.registry.pointer import mirrored_precedent
from tunegate.store import tables
from tunegate.store.home import Home
from tunegate.training.schedule import planned_steps, watching_interval
from tunegate.wording import counted

logger = logging.getLogger(__name__)
_UNUSED = "gate.judge has no effect, since no metric and no reward is judge. Set gate.metric: judge."


def most_judge_requests(pipeline: Pipeline, splits: Splits, *, has_champion: bool) -> int:
    """Two for each judged row and baseline, and for each rollout. Earlier versions that are judged again add more."""
    train, gate = pipeline.train, pipeline.gate
    rows = splits.validation_rows if JUDGE in gate.metrics() else 0
    for check in gate.checks:
        if check.metric == JUDGE and check.data:
            rows += len(
                tables.read(
                    ingest_check_data(pipeline, check.data, check.columns, [], mirrored_precedent(pipeline)).table
                )
            )
    comparisons = rows * (2 if has_champion else 1)
    if (traffic := splits.records.traffic) and not splits.records.answers.is_structured:
        comparisons += min(MOST_JUDGED, len(tables.read(traffic.sample)))
    if isinstance(train, GrpoTrain) and train.reward == JUDGE:
        comparisons += sum(_rewarded(train.with_changes(changes), splits) for changes in train.candidates or [{}])
    return 2 * comparisons


def _rewarded(train: GrpoTrain, splits: Splits) -> int:
    """The answers that one training has rewarded: its rollouts, and its answers to the watched rows."""
    epoch_steps = math.ceil(splits.train_rows / train.batch_size)
    steps = planned_steps(train, epoch_steps)
    every = (train.early_stopping and train.early_stopping.every_steps) or watching_interval(steps, epoch_steps)
    return steps * train.batch_size * train.rollouts + (steps // every + 1) * splits.watched_rows


def _uses_judge(pipeline: Pipeline) -> bool:
    """With a fallback, the judge also compares free text with that one's."""
    compares = pipeline.endpoint.fallback and pipeline.gate.judge
    return bool(compares) or JUDGE in (pipeline.train.reward_metric, *pipeline.gate.all_metrics())


def require_judge(pipeline: Pipeline, splits: Splits, *, has_champion: bool) -> None:
    """Refuse, before any training, a judge that has no key or too low a cap."""
    if _uses_judge(pipeline):
        (server := Judge.of(pipeline).server()).api_key()
        server.require_allowance(most_judge_requests(pipeline, splits, has_champion=has_champion), of_whole_cap=True)
    elif pipeline.gate.judge:
        logger.warning(_UNUSED)


def add_requests(summary: Summary, prepared: Prepared) -> None:
    """Add to the summary that `check` shows how many requests a run would make, and whether a key is missing."""
    pipeline, requests = prepared.pipeline, prepared.examples.records.teacher_requests
    if pipeline.data.teacher:
        summary.teacher_requests = requests
        note = f"A run would make {counted(requests, 'request')} of the teacher."
        summary.notes.append(f"{note} Until then, those rows are shown without an answer." if requests else note)
    if pipeline.gate.judge and not _uses_judge(pipeline):
        summary.notes.append(_UNUSED)
    elif pipeline.gate.judge:
        count = most_judge_requests(pipeline, prepared.splits, has_champion=bool(prepared.champion))
        cap = pipeline.gate.judge.max_requests
        summary.notes.append(f"A run would make up to {counted(count, 'request')} of the judge, whose cap is {cap:,}.")
    for name, settings in (("data.teacher", pipeline.data.teacher), ("gate.judge", pipeline.gate.judge)):
        try:
            if settings:
                ChatServer(settings, name, Home.of(pipeline).replies).api_key()
        except InputError as error:
            summary.notes.append(f"A run from this shell would be refused. {error}")
