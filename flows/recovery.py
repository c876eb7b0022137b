"""Recovers from runs that did not happen: those whose process died, and those that a schedule missed."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from datetime import UTC, datetime
from threading import Event, Thread
from typing import Any
from uuid import UUID

import httpx
from prefect import State, get_client, runtime
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowRunFilter, TaskRunFilter
from prefect.client.schemas.objects import FlowRun
from prefect.client.schemas.responses import SetStateStatus
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelled, Crashed

from tunegate import notify
from tunegate.config.schema import Pipeline
from tunegate.config.unattended import Notify
from tunegate.errors import explained
from tunegate.registry.registry import Registry
from tunegate.registry.run import Owner, Run
from tunegate.store.home import Home
from tunegate.store.process import Process
from tunegate.tasks.artifacts import flow_run_url, pipeline_tag

logger = logging.getLogger(__name__)
SILENT_SECONDS = 900
_PENDING_IN_POOL_SECONDS = 86400  # a cluster may take long to find a machine
_BEAT_SECONDS = 60
_PROCESS, _SEEN = "tunegate.process", "tunegate.seen"
_UNFINISHED = {"type": {"any_": ["PENDING", "RUNNING"]}}
_REASON = "Abandoned: its process ended without a word."
_MAKE_UP = "make-up"


def run_tags(name: str) -> list[str]:
    return ["tunegate", pipeline_tag(name)]


@contextmanager
def heartbeat() -> Iterator[None]:
    """Label the flow run with its process, for this machine, and with the time, for others."""
    run_id = UUID(runtime.flow_run.get_id())
    process = Process.this().model_dump_json()
    done = Event()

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
    """Mark the pipeline's runs whose process has gone as crashed. After a fault, the next sweep tries again."""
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
    """A sentence on the champion, since a run may have crashed between a promotion and its announcement."""
    try:
        return Registry.of(pipeline).snapshot().standing()
    except Exception as error:
        return f"The registry could not be read. {explained(error)}"


def after_crash(run: FlowRun, name: str, recipients: Notify | None, reason: str) -> None:
    notify.send(recipients, name, "failed", f"The run {run.name} crashed. {reason}", flow_run_url(run.id))
    if run.auto_scheduled:  # a make-up run is not, so a recurring crash does not repeat for ever
        make_up(run)
    with get_client(sync_client=True) as client:
        steps = TaskRunFilter.model_validate({"flow_run_id": {"any_": [run.id]}, "state": _UNFINISHED})
        for step in client.read_task_runs(task_run_filter=steps):
            client.set_task_run_state(step.id, Crashed(message=_REASON), force=True)


def _is_abandoned(run: FlowRun) -> bool:
    assert run.state
    entered = run.state.timestamp.timestamp()
    seen = float(run.labels.get(_SEEN, 0))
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
    except ObjectNotFound:  # the run reports to another server
        return False
    return bool(state and state.is_final())


def is_scheduled(run: FlowRun) -> bool:
    """Whether a schedule started the run. A run that a person asked for is never dropped."""
    return run.auto_scheduled or _MAKE_UP in run.tags


def make_up(run: FlowRun) -> None:
    assert run.deployment_id
    with get_client(sync_client=True) as client:
        client.create_flow_run_from_deployment(
            run.deployment_id, parameters=run.parameters, tags=[_MAKE_UP], idempotency_key=f"{_MAKE_UP}-{run.id}"
        )


def collapse(run: FlowRun) -> State[Any] | None:
    """Cancel the overdue scheduled runs that are queued behind this run, since it does their work.

    Returns a cancelled state for this run if another has already started in its place, and otherwise None.
    """
    if not is_scheduled(run):
        return None
    with get_client(sync_client=True) as client:
        since = {"after_": run.expected_start_time}
        started = _scheduled(client, run, ["RUNNING", "COMPLETED"], start_time=since)
        first = min(started, key=lambda each: (each.start_time, each.id), default=run)
        if first.id != run.id and run.run_count <= 1:  # a Retry is a person's wish
            return _collapsed_into(first)
        for waiting in _scheduled(client, run, ["SCHEDULED"], expected_start_time={"before_": datetime.now(UTC)}):
            if not waiting.run_count:
                client.set_flow_run_state(waiting.id, _collapsed_into(run))
    return None


def _scheduled(client: SyncPrefectClient, run: FlowRun, states: list[str], **when: Any) -> list[FlowRun]:
    """The scheduled runs in these states that have the same deployment and parameters as `run`."""
    wanted = FlowRunFilter.model_validate(
        {"deployment_id": {"any_": [run.deployment_id]}, "state": {"type": {"any_": states}}, **when}
    )
    found: list[FlowRun] = []
    while page := client.read_flow_runs(flow_run_filter=wanted, offset=len(found)):
        found += page
    return [other for other in found if is_scheduled(other) and _form(other) == _form(run)]


def _form(run: FlowRun) -> dict[str, Any]:
    """The run's non-empty parameters. Empty ones are ignored, since starting a run adds them."""
    return {name: value for name, value in run.parameters.items() if value}


def _collapsed_into(run: FlowRun) -> State[Any]:
    return Cancelled(name="Collapsed", message=f"The run {run.name} does its work.")
