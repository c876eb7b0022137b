"""Retrain a model, and promote it only if it is provably better."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, cast

from prefect import State, flow, tags
from prefect.logging.handlers import APILogHandler
from prefect.states import Completed

from tunegate import notify
from tunegate.config.schema import Pipeline
from tunegate.data.ingest import Records
from tunegate.errors import DISK_FULL, TunegateError, explained, may_pass
from tunegate.flows.recovery import heartbeat, mark_abandoned, run_tags
from tunegate.outcome import Outcome
from tunegate.pipeline.promote import decisive
from tunegate.store import progress
from tunegate.store.files import is_disk_full
from tunegate.store.home import Home
from tunegate.store.replies import Replies
from tunegate.tasks.artifacts import flow_run_url
from tunegate.tasks.decide import evaluate, gate, prove, revisit, step_for
from tunegate.tasks.erase import erase
from tunegate.tasks.finish import announce, preflight, publish, report, tidy
from tunegate.tasks.prepare import fingerprint, ingest, recall, render, screen, split
from tunegate.tasks.step import if_possible
from tunegate.tasks.track import describe_data, tracked
from tunegate.tasks.train import train
from tunegate.wording import printable, unquoted
from tunegate.worker.parent import sharing_a_worker

logger = logging.getLogger(__name__)


@flow(persist_result=False)
def finetune(pipeline: Pipeline, force: bool = False) -> State[Any]:
    with monitored(pipeline), sole_run(pipeline):
        if pipeline.data.exclude:
            erase(pipeline)
        records = ingest(pipeline)
        if pipeline.upstream:
            _run_first(pipeline.upstream)
        plan = fingerprint(pipeline, records)
        previous = recall(pipeline, plan, force)
        if pipeline.endpoint.fallback and previous.champion:
            prove(pipeline, records, previous.champion)
        if previous.skip:
            return _ended(pipeline, records, previous.skip)
        if pipeline.publish:
            preflight(pipeline, plan)
        with tracked(pipeline, plan) as run_id, sharing_a_worker():
            candidate, outcome = previous.candidate, None
            if candidate is None:
                examples = render(pipeline, records, plan)
                splits = split(pipeline, plan, examples, previous.champion)
                if previous.champion:
                    screen(pipeline, examples, previous.champion)
                if_possible(describe_data, pipeline, plan, examples, splits, run_id)
                candidate = train(pipeline, plan, splits, examples.account.rows, previous.champion, run_id)
            while outcome is None:  # again if the champion changes meanwhile
                judged = gate(pipeline, evaluate(pipeline, plan, candidate), run_id)
                earlier = revisit(pipeline, plan, judged) if previous.champion and not judged.verdict.passed else []
                judgements = [*earlier, judged]
                outcome = step_for(pipeline, decisive(judgements).verdict)(pipeline, plan, judgements, run_id)
            announce(pipeline, outcome)
            if_possible(report, pipeline, plan, judgements, outcome)
        return _ended(pipeline, records, outcome)


def _run_first(upstream: Pipeline) -> None:
    """Run the upstream pipeline.

    Even if that run is skipped or rejected, training starts from the upstream champion.
    """
    with tags(*run_tags(upstream.name)):
        ended = finetune(upstream, return_state=True)
    if ended.is_completed() and ended.data is None:  # after a Retry, Prefect recalls the run and not its result
        return
    logger.info("%s: %s", upstream.name, cast(Outcome, ended.result()).sentence())


def _ended(pipeline: Pipeline, records: Records, outcome: Outcome) -> State[Any]:
    """Publish, clean up and return the flow run's final state.

    A rejection is the gate doing its job, so it completes the run as a promotion does.
    """
    if pipeline.publish:  # after any outcome, which is how a publish that failed is made up for
        progress.post(Home.of(pipeline), "publishing")
        outcome = outcome.model_copy(update={"published": publish(pipeline)})
    tidy(pipeline, records.traffic)
    progress.post(Home.of(pipeline), outcome.outcome, url=flow_run_url())
    name = "Completed" if outcome.outcome == "promoted" else outcome.outcome.capitalize()
    return Completed(name=name, message=printable(unquoted(outcome.sentence())), data=outcome)


class _WithoutQuotes(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return unquoted(super().format(record))


@contextmanager
def monitored(pipeline: Pipeline) -> Iterator[None]:
    """Forward tunegate's log to Prefect, send heartbeats, and notify people if the block fails."""
    package_logger = logging.getLogger("tunegate")
    handler = APILogHandler()
    handler.setFormatter(_WithoutQuotes())
    if not package_logger.level:
        package_logger.setLevel(logging.INFO)
    if not any(isinstance(other, APILogHandler) for other in package_logger.handlers):  # a chain has a run inside a run
        package_logger.addHandler(handler)
    try:
        with heartbeat():
            yield
    except Exception as error:
        notify.send(pipeline.notify, pipeline.name, "failed", explained(error), flow_run_url())
        raise
    finally:
        package_logger.removeHandler(handler)


@contextmanager
def sole_run(pipeline: Pipeline) -> Iterator[None]:
    home = Home.of(pipeline)
    asks_servers = pipeline.data.teacher or pipeline.gate.judge
    with home.sole_run(wait=True), Replies(home.replies).during_run() if asks_servers else nullcontext():
        progress.post(home, "preparing", url=flow_run_url())
        home.log.unlink(missing_ok=True)
        try:
            mark_abandoned(pipeline)
            yield
        except Exception as error:
            failure = TunegateError(DISK_FULL) if may_pass(error) and is_disk_full(home.root) else error
            progress.post(home, "failed", error=printable(explained(failure))[:1000], url=flow_run_url())
            if failure is error:
                raise
            raise failure from error
        except BaseException as error:
            progress.post(home, "interrupted", url=flow_run_url())
            if isinstance(error, KeyboardInterrupt):
                progress.note_cancelled(home)
            raise
