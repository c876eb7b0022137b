"""However many of a schedule's runs were missed or cut short, one run does their work."""

from datetime import UTC, datetime
from typing import Any

from prefect import State, get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import FlowRun
from prefect.states import Cancelled

_MAKE_UP = "make-up"


def is_scheduled(run: FlowRun) -> bool:
    """As opposed to one that a person has asked for, which is never dropped."""
    return run.auto_scheduled or _MAKE_UP in run.tags


def make_up(run: FlowRun) -> None:
    assert run.deployment_id
    with get_client(sync_client=True) as client:
        client.create_flow_run_from_deployment(
            run.deployment_id, parameters=run.parameters, tags=[_MAKE_UP], idempotency_key=f"{_MAKE_UP}-{run.id}"
        )


def collapse(run: FlowRun) -> State[Any] | None:
    """Drop the scheduled runs that are waiting behind this one. Returns its own end if another has been quicker."""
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
    """Those of the same deployment as `run`."""
    wanted = FlowRunFilter.model_validate(
        {"deployment_id": {"any_": [run.deployment_id]}, "state": {"type": {"any_": states}}, **when}
    )
    found: list[FlowRun] = []
    while page := client.read_flow_runs(flow_run_filter=wanted, offset=len(found)):
        found += page
    return [other for other in found if is_scheduled(other) and _form(other) == _form(run)]


def _form(run: FlowRun) -> dict[str, Any]:
    """A schedule that was added in Prefect's UI may fill in the form. Starting a run adds the empty fields."""
    return {name: value for name, value in run.parameters.items() if value}


def _collapsed_into(run: FlowRun) -> State[Any]:
    return Cancelled(name="Collapsed", message=f"The run {run.name} does its work.")
