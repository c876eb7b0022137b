"""What a run would ask of its teacher and its judge."""

import math

from tunegate.config.methods import JUDGE
from tunegate.config.schema import Pipeline
from tunegate.data.chat_server import ChatServer
from tunegate.data.split import Splits
from tunegate.data.summary import Summary
from tunegate.errors import InputError
from tunegate.gate.judge import Judge
from tunegate.pipeline.prepare import Prepared
from tunegate.store.home import Home
from tunegate.training.schedule import planned_steps
from tunegate.wording import counted

_WATCHED_EVALUATIONS = 11  # after each tenth of a run, and at its end


def most_judge_requests(pipeline: Pipeline, splits: Splits, *, has_champion: bool) -> int:
    """Two for each held-out row and baseline, and for each rollout. Earlier versions that are judged again add more."""
    train, count = pipeline.train, 0
    if JUDGE in pipeline.gate.metrics():
        count += 2 * splits.validation_rows * (2 if has_champion else 1)
    for own in map(train.with_changes, train.candidates or [{}]) if train.reward == JUDGE else ():
        prompts = planned_steps(own, math.ceil(splits.train_rows / own.batch_size)) * own.batch_size
        count += 2 * (prompts * own.rollouts + _WATCHED_EVALUATIONS * splits.watched_rows)
    return count


def require_judge(pipeline: Pipeline, splits: Splits, *, has_champion: bool) -> None:
    """Refuse, before any training, a judge that has no key or too low a cap."""
    if JUDGE in (pipeline.train.reward, *pipeline.gate.all_metrics()):
        (server := Judge.of(pipeline).server()).api_key()
        server.require_allowance(most_judge_requests(pipeline, splits, has_champion=has_champion), of_whole_cap=True)


def add_requests(summary: Summary, prepared: Prepared) -> None:
    """Add to the summary that `check` shows how many requests a run would make, and whether a key is missing."""
    pipeline, requests = prepared.pipeline, prepared.examples.records.teacher_requests
    if pipeline.data.teacher:
        summary.teacher_requests = requests
        note = f"A run would make {counted(requests, 'request')} of the teacher."
        summary.notes.append(note + " Until then, those rows are shown without an answer." * bool(requests))
    if pipeline.gate.judge:
        count = most_judge_requests(pipeline, prepared.splits, has_champion=bool(prepared.champion))
        cap = pipeline.gate.judge.max_requests
        summary.notes.append(f"A run would make up to {counted(count, 'request')} of the judge, whose cap is {cap:,}.")
    for name, settings in (("data.teacher", pipeline.data.teacher), ("gate.judge", pipeline.gate.judge)):
        try:
            if settings:
                ChatServer(settings, name, Home.of(pipeline).replies).api_key()
        except InputError as error:
            summary.notes.append(f"A run from this shell would be refused. {error}")
