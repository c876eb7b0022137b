"""The flows that schedules and Prefect's UI start. Their parameters are the form."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Annotated, Any, cast
from uuid import UUID

import httpx
from prefect import Flow, State, flow, get_client, runtime
from prefect.client.schemas.objects import FlowRun
from prefect.states import Completed
from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from tunegate import notify
from tunegate.config import deployed as deployed_config
from tunegate.config.schema import Pipeline
from tunegate.errors import InputError, explained
from tunegate.flows import finetune as finetune_flow
from tunegate.flows.finetune import monitored
from tunegate.flows.recovery import (
    after_crash,
    champion_now,
    collapse,
    heartbeat,
    is_scheduled,
    make_up,
    mark_abandoned,
)
from tunegate.outcome import Outcome
from tunegate.pipeline.by_hand import Wish, announce, carry_out
from tunegate.pipeline.search import help_with_search
from tunegate.registry.registry import Registry
from tunegate.store import progress
from tunegate.store.home import Home
from tunegate.tasks.artifacts import flow_run_url
from tunegate.tasks.finish import publish
from tunegate.wording import counted, printable, unquoted
from tunegate.worker.processes import end_with_runner

Remark = Annotated[str, Field(max_length=1000)]
Blank = SkipJsonSchema[None]  # a plain None would have the form offer a choice of types
Reason = Annotated[str, Field(description="Why. It is kept in the history.", min_length=1)]


def _crashed(flow: Flow[..., Any], flow_run: FlowRun, state: State[Any]) -> None:
    """The runner calls this when the flow's process has died."""
    name = _pipeline_of(flow_run)
    _say(name, f"The run {flow_run.name} crashed.")
    try:
        pipeline = deployed_config.pipeline(name, {})
    except InputError:
        after_crash(flow_run, name, deployed_config.notify_settings(name), state.message or "")
    else:
        after_crash(flow_run, name, pipeline.notify, f"{state.message} {champion_now(pipeline)}")
        mark_abandoned(pipeline)


def _cancelled(flow: Flow[..., Any], flow_run: FlowRun, state: State[Any]) -> None:
    if "shutting down" not in (state.message or ""):  # by a person's wish
        with suppress(InputError):
            progress.note_cancelled(Home.at(deployed_config.state_folder(), _pipeline_of(flow_run)))
        return
    if is_scheduled(flow_run):
        make_up(flow_run)
    else:
        name, text = _pipeline_of(flow_run), f"The run {flow_run.name} was stopped along with its runner."
        notify.send(deployed_config.notify_settings(name), name, "failed", text, flow_run_url(flow_run.id))


_watched_flow = flow(persist_result=False, on_crashed=[_crashed], on_cancellation=[_cancelled])


@_watched_flow
def finetune(
    model: Annotated[str | Blank, Field(description="The base model: a Hub id, or a folder.")] = None,
    data_source: Annotated[str | Blank, Field(description="The data: a file, folder, glob, URL or Hub id.")] = None,
    max_examples: Annotated[int | Blank, Field(description="Use a stable sample of this many rows.")] = None,
    epochs: Annotated[float | Blank, Field(description="Passes over the training rows.")] = None,
    max_seconds: Annotated[float | Blank, Field(description="The time budget for optimizer steps.")] = None,
    learning_rate: Annotated[float | Blank, Field(description="The peak rate, as in 0.0005.")] = None,
    rank: Annotated[int | Blank, Field(description="The LoRA rank, which sets the adapter's size.")] = None,
    force: Annotated[bool, Field(description="Train even if nothing has changed.")] = False,
    reason: Annotated[Remark | Blank, Field(description="Why it is run. The history keeps it.")] = None,
) -> State[Any]:
    """Train a candidate, judge it, and promote it if it is better. An empty field is as in pipelines.yaml."""
    form = {
        "model.id": model and model.strip(),
        "data.source": data_source and data_source.strip(),
        "data.max_examples": max_examples,
        "train.epochs": epochs,
        "train.max_seconds": max_seconds,
        "train.learning_rate": learning_rate,
        "train.lora.rank": rank,
    }
    end_with_runner()
    if collapsed := _collapse():
        return collapsed
    with _deployed_pipeline({key: value for key, value in form.items() if value not in (None, "")}) as pipeline:
        _say(pipeline.name, f"The run {runtime.flow_run.get_name()} has started. {flow_run_url() or ''}".strip())
        ended = finetune_flow.finetune.fn(pipeline.model_copy(update={"occasion": reason}), force)
    _say(pipeline.name, cast(Outcome, ended.data).sentence())
    return ended


@_watched_flow
def promote(
    version: Annotated[int, Field(description="Its number in MLflow's registry.", ge=1)],
    reason: Reason,
) -> State[Any]:
    """Make a version the champion: approve a challenger, or overrule the gate."""
    return _decide("promote", version, reason)


@_watched_flow
def rollback(reason: Reason) -> State[Any]:
    """Restore the champion before this one. A second rollback goes further back."""
    return _decide("rollback", None, reason)


@flow(persist_result=False)
def sweep() -> State[Any]:
    """Mark the runs whose worker has gone, and check that this worker could send notifications."""
    if collapsed := _collapse():
        return collapsed
    pipeline = deployed_config.pipeline(str(runtime.deployment.get_name()), {})
    mark_abandoned(pipeline)
    notify.check(pipeline.notify)
    return Completed()


@flow(persist_result=False)
def search() -> State[Any]:
    """Train some of `train.candidates` beside the run that searches among them. That run starts this one."""
    end_with_runner()
    with heartbeat():
        count = help_with_search(deployed_config.pipeline(str(runtime.deployment.get_name()), {}))
    idle = "Nothing to do: the candidates are taken, the device is busy, or this worker has another state folder."
    return Completed(message=f"Trained {counted(count, 'candidate')}." if count else idle)


def _decide(wish: Wish, version: int | None, reason: str) -> State[Any]:
    who = f"Prefect run {runtime.flow_run.get_id()}"
    with _deployed_pipeline() as pipeline, monitored(pipeline):
        with Registry.of(pipeline).writing() as writer:
            # A Retry must not roll back a second time.
            earlier = [decision for decision in writer.now.history.decisions if decision.who == who]
            decision = earlier[0] if earlier else carry_out(pipeline, writer, wish, version, reason, who)
        announce(pipeline, decision, flow_run_url())
        _say(pipeline.name, decision.sentence())
        if pipeline.publish:
            publish(pipeline)
    return Completed(message=printable(decision.sentence()))


@contextmanager
def _deployed_pipeline(overrides: dict[str, Any] | None = None) -> Iterator[Pipeline]:
    """The deployed pipeline, as its file has it now and under the form's overrides. A failure is announced."""
    name = str(runtime.deployment.get_name())
    try:
        try:
            pipeline = (
                deployed_config.unpacked().for_use(name)
                if overrides is None
                else deployed_config.pipeline(name, overrides)
            )
        except Exception as error:
            notify.send(deployed_config.notify_settings(name), name, "failed", explained(error), flow_run_url())
            with suppress(InputError):
                home = Home.at(deployed_config.state_folder(), name)
                if overrides is not None and not progress.current(home).is_active:
                    progress.post(home, "failed", error=printable(explained(error))[:1000], url=flow_run_url())
            raise
        yield pipeline
    except Exception as error:
        _say(name, f"Failed: {explained(error)}")
        raise


def _collapse() -> State[Any] | None:
    with suppress(httpx.HTTPError), get_client(sync_client=True) as client:  # a run too many does no harm
        return collapse(client.read_flow_run(UUID(runtime.flow_run.get_id())))
    return None


def _pipeline_of(run: FlowRun) -> str:
    assert run.deployment_id
    with get_client(sync_client=True) as client:
        return client.read_deployment(run.deployment_id).name


def _say(name: str, text: str) -> None:
    """Print a line to the runner's terminal."""
    with suppress(OSError):
        print(printable(f"{name}: {unquoted(text)}"), flush=True)
