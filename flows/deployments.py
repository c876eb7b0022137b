"""A pipeline as Prefect deployments: one that trains on its schedule, and one for each of a person's decisions."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from prefect import Flow, get_client
from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.client.schemas.filters import DeploymentFilter
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.schedules import CronSchedule, IntervalSchedule
from prefect.deployments.runner import RunnerDeployment
from prefect.exceptions import ObjectNotFound
from prefect.types.entrypoint import EntrypointType

from tunegate.config import deployed
from tunegate.config.loading import Config
from tunegate.config.schema import Pipeline
from tunegate.config.unattended import Schedule
from tunegate.errors import InputError, brief
from tunegate.flows.deployed import finetune, promote, rollback, search, sweep
from tunegate.flows.recovery import run_tags

QUEUES = {each.name: "default" for each in (finetune, search)} | {
    each.name: "decisions" for each in (promote, rollback, sweep)
}
"""Each flow's work queue. Decisions have their own, so that a rollback does not wait for training to end."""
_HOURLY = Schedule(interval=3600)


@dataclass(frozen=True)
class ProjectDeployments:
    """The deployments of one pipelines.yaml, on a server that may have others."""

    project: str
    work_pool: str | None = None

    def describe(self, pipeline: Pipeline, env: dict[str, str] | None = None) -> list[RunnerDeployment]:
        timed: list[tuple[Flow[..., Any], Schedule | None]]
        timed = [(finetune, pipeline.schedule), (promote, None), (rollback, None)]
        if self.work_pool:  # without a work pool, the runner marks abandoned runs itself
            timed.append((sweep, _HOURLY))
        if self.work_pool and pipeline.train.candidates:
            timed.append((search, None))
        return [self._describe(flow, pipeline.name, schedule, env) for flow, schedule in timed]

    def retire(self, *, but: Collection[str]) -> list[str]:
        """Delete the deployments of pipelines that are gone, and with them their future runs. Past runs stay."""
        own = DeploymentFilter.model_validate({"tags": {"all_": ["tunegate", self._tag]}})
        found: list[DeploymentResponse] = []
        with get_client(sync_client=True) as client:
            while page := client.read_deployments(deployment_filter=own, offset=len(found)):
                found += page
            gone = [each for each in found if each.name not in but and each.work_pool_name == self.work_pool]
            for deployment in gone:
                client.delete_deployment(deployment.id)
        return sorted({deployment.name for deployment in gone})

    @property
    def _tag(self) -> str:
        return f"project:{self.project}"

    def _take_over(self, flow: Flow[..., Any], name: str) -> DeploymentResponse | None:
        """The existing deployment, if any, so that a pause by a person can be kept. Another project's is refused."""
        with get_client(sync_client=True) as client:
            try:
                before = client.read_deployment_by_name(f"{flow.name}/{name}")
            except ObjectNotFound:
                return None
            if other := next((tag for tag in before.tags if tag.startswith("project:") and tag != self._tag), None):
                raise InputError(
                    f'On this Prefect server, {name} belongs to the project "{other.removeprefix("project:")}".\n'
                    "If that is this one, name it with --project. Otherwise rename the pipeline."
                )
            for each in before.schedules:
                if each.slug:  # Prefect's update does not replace a schedule with a slug, and fails if one is left
                    client.delete_deployment_schedule(before.id, each.id)
        return before

    def _describe(
        self, flow: Flow[..., Any], name: str, schedule: Schedule | None, env: dict[str, str] | None
    ) -> RunnerDeployment:
        timing = [_timing(schedule)] if schedule else []
        before = self._take_over(flow, name)
        is_active = not (before and before.schedules) or any(each.active for each in before.schedules)
        deployment = RunnerDeployment.from_flow(
            flow,
            name,
            schedules=[DeploymentScheduleCreate(schedule=each, active=is_active) for each in timing],
            paused=bool(before and before.paused),
            tags=[*run_tags(name), self._tag],
            job_variables={"env": env} if env else None,
            entrypoint_type=EntrypointType.MODULE_PATH,
        )
        deployment.work_pool_name = self.work_pool
        deployment.work_queue_name = self.work_pool and QUEUES[flow.name]
        for field in deployment._parameter_openapi_schema.properties.values():
            # The UI's run form would submit a null default, which the server rejects as not a number.
            if field.get("default", ...) is None:
                del field["default"]
        return deployment


def timetable(pipeline: Pipeline, deployments: list[RunnerDeployment]) -> str:
    """A sentence on when the pipeline trains."""
    training = deployments[0]
    is_paused = training.paused or not all(getattr(each, "active", True) for each in training.schedules or [])
    when = f"{pipeline.name}: runs {pipeline.schedule or 'only when it is started'}"
    return when + (", once it is resumed in Prefect's UI." if pipeline.schedule and is_paused else ".")


def deploy(config: Config, pipelines: list[Pipeline], project: str, work_pool: str) -> dict[str, str]:
    """Deploy the pipelines to a work pool. Returns a status line for each, and for each that was retired."""
    with get_client(sync_client=True) as client:
        try:
            client.read_work_pool(work_pool)
        except ObjectNotFound:
            raise InputError(
                f'There is no work pool "{work_pool}". Create it: prefect work-pool create NAME --type process'
            ) from None
    own_deployments = ProjectDeployments(project, work_pool)
    described = [own_deployments.describe(each, deployed.packed(config, each.name)) for each in pipelines]
    for deployments in described:
        for deployment in deployments:
            deployment.apply()
    own = {each.name: timetable(each, deployments) for each, deployments in zip(pipelines, described, strict=True)}
    return own | {name: f"{name}: no longer scheduled." for name in own_deployments.retire(but=config.names)}


def _timing(schedule: Schedule) -> CronSchedule | IntervalSchedule:
    if schedule.interval:
        every = timedelta(seconds=schedule.interval)
        return IntervalSchedule(interval=every, anchor_date=schedule.anchor, timezone=schedule.timezone)
    try:
        return CronSchedule(cron=str(schedule.cron), timezone=schedule.timezone)
    except ValueError as error:
        raise InputError(f'schedule.cron: Prefect cannot read "{schedule.cron}": {brief(error)}') from error
