"""Finds the runs whose process has gone, which Prefect and MLflow would show as running for ever."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from threading import Event, Thread
from uuid import UUID

import httpx
from prefect import get_client, runtime
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowRunFilter, TaskRunFilter
from prefect.client.schemas.objects import FlowRun
from prefect.client.schemas.responses import SetStateStatus
from prefect.exceptions import ObjectNotFound
from prefect.states import Crashed

from tunegate import notify
from tunegate.champion.mirror import Mirror
from tunegate.champion.succession import Succession
from tunegate.config.schema import Pipeline
from tunegate.config.unattended import Notify
from tunegate.errors import explained
from tunegate.flows.missed import make_up
from tunegate.store.home import Home
from tunegate.store.process import Process
from tunegate.tasks.artifacts import flow_run_url
from tunegate.tracking.run import Owner, Run

logger = logging.getLogger(__name__)
SILENT_SECONDS = 900
_PENDING_IN_POOL_SECONDS = 86400  # a cluster may take long to find a machine
_BEAT_SECONDS = 60
_PROCESS, _SEEN = "tunegate.process", "tunegate.seen"
_UNFINISHED = {"type": {"any_": ["PENDING", "RUNNING"]}}
_REASON = "Abandoned: its process ended without a word."


def run_tags(name: str) -> list[str]:
    return ["tunegate", f"pipeline:{name}"]


@contextmanager
def heartbeat() -> Iterator[None]:
    """Label the flow run with its process, for this machine, and with the time, for others."""
    run_id, process, done = UUID(runtime.flow_run.get_id()), Process.this().model_dump_json(), Event()

    def beat() -> None:
        with suppress(httpx.HTTPError), get_client(sync_client=True) as client:
            client.update_flow_run_labels(run_id, {_PROCESS: process, _SEEN: time.time()})

    def keep_beating() -> None:
        while not done.wait(_BEAT_SECONDS):
            beat()

    beat()
    Thread(target=copy_context().run, args=[keep_beating], daemon=True).start()
    try:
        yield
    finally:
        done.set()


def mark_abandoned(pipeline: Pipeline) -> None:
    """A fault here only leaves them for next time."""
    unfinished = FlowRunFilter.model_validate({"tags": {"all_": run_tags(pipeline.name)}, "state": _UNFINISHED})
    try:
        with get_client(sync_client=True) as client:
            for run in filter(_is_abandoned, client.read_flow_runs(flow_run_filter=unfinished)):
                # Of several that find it at once, the server accepts one.
                if client.set_flow_run_state(run.id, Crashed(message=_REASON)).status == SetStateStatus.ACCEPT:
                    after_crash(run, pipeline.name, pipeline.notify, f"{_REASON} {champion_now(pipeline)}")
            for tracked, owner in Run.unfinished(Home.of(pipeline)):
                if owner.process.has_ended() or _is_over(client, owner):
                    tracked.fail(_REASON, was_killed=True)
    except Exception as error:
        logger.warning("Could not look for abandoned runs. %s", explained(error))


def champion_now(pipeline: Pipeline) -> str:
    """A run may have crashed between a promotion and its announcement."""
    try:
        with Succession.open(Mirror(pipeline)) as now:
            return now.standing()
    except Exception as error:
        return f"The registry could not be read. {explained(error)}"


def after_crash(run: FlowRun, name: str, recipients: Notify | None, reason: str) -> None:
    notify.send(recipients, name, "failed", f"The run {run.name} crashed. {reason}", flow_run_url(run.id))
    if run.auto_scheduled:  # its make-up run is not, so a crash that recurs is not repeated for ever
        make_up(run)
    with get_client(sync_client=True) as client:
        steps = TaskRunFilter.model_validate({"flow_run_id": {"any_": [run.id]}, "state": _UNFINISHED})
        for step in client.read_task_runs(task_run_filter=steps):
            client.set_task_run_state(step.id, Crashed(message=_REASON), force=True)


def _is_abandoned(run: FlowRun) -> bool:
    assert run.state
    entered, seen = run.state.timestamp.timestamp(), float(run.labels.get(_SEEN, 0))
    if run.state.is_pending() and run.work_pool_name:
        return time.time() - entered > _PENDING_IN_POOL_SECONDS
    if seen >= entered:  # or else the labels are those of the attempt before a Retry
        process = Process.model_validate_json(str(run.labels[_PROCESS]))
        if process.is_here:
            return process.has_ended()
    return time.time() - max(entered, seen) > SILENT_SECONDS


def _is_over(client: SyncPrefectClient, owner: Owner) -> bool:
    try:
        state = client.read_flow_run(UUID(owner.flow_run_id)).state
    except ObjectNotFound:  # it reports to another server
        return False
    return bool(state and state.is_final())
