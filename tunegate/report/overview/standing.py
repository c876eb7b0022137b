"""Reads where each pipeline stands. Nothing is changed, and no version's files are opened."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, TypeVar, cast

from tunegate.config.loading import Config, home_of
from tunegate.config.schema import Pipeline
from tunegate.errors import InputError, explained
from tunegate.inspection.savings import Savings, recent_flows
from tunegate.registry.connection import Pages
from tunegate.registry.history import GATE, Decision
from tunegate.registry.registry import Registry
from tunegate.registry.run import Run
from tunegate.registry.snapshot import Snapshot
from tunegate.registry.uris import server_uri
from tunegate.registry.version import Version
from tunegate.report.overview.scheduler import Deployment, Scheduler
from tunegate.store import progress
from tunegate.store.endpoint import EndpointStatus, RecentScope
from tunegate.store.home import Home
from tunegate.store.process import Addresses
from tunegate.store.progress import LastRun
from tunegate.store.traffic import Traffic, Usage

T = TypeVar("T")
_WEEK, _SLOW_SECONDS = 7 * 86400, 0.2
_FRESH_SECONDS = 600
_SINCE = {"passed": "challenger", "promoted": "approved", "rolled_back": "approved"}


@dataclass(frozen=True)
class Registered:
    """What MLflow has of a pipeline."""

    now: Snapshot = field(default_factory=Snapshot)
    pages: Pages = field(default_factory=lambda: Pages(None, "", None))

    @property
    def champion(self) -> Version | None:
        return self.now.versions.get(self.now.champion or 0)

    @property
    def undecided(self) -> list[Version]:
        return [self.now.versions[number] for number in reversed(self.now.undecided)]

    @property
    def takeover(self) -> Decision | None:
        """What made the champion. None if the alias was moved in MLflow, and no command has noticed yet."""
        last = next((each for each in reversed(self.now.history.decisions) if each.sets_champion), None)
        return last if last and last.version == self.now.champion else None

    def report_run(self, version: Version) -> str | None:
        """The MLflow run with the version's report, if it has one."""
        if version.report_run or not version.gate_result:
            return version.report_run
        has_passed = self.now.status(version.number) in ("promoted", "passed", "rolled_back")
        return version.gate_result.run_id if has_passed else version.run_id

    def report_url(self, version: Version) -> str | None:
        return (run := self.report_run(version)) and self.pages.report(run)


@dataclass
class Standing:
    name: str
    configured_at: datetime
    """When pipelines.yaml was last saved."""
    pipeline: Pipeline | None = None
    registered: Registered = field(default_factory=Registered)
    last_run: LastRun | None = None
    runs_here: bool = False
    """Whether runs leave their trace in this state folder. Only then is a skipped one known."""
    endpoint: EndpointStatus | None = None
    endpoint_has_died: bool = False
    recent_scope: RecentScope | None = None
    traffic: dict[str, Usage] = field(default_factory=dict)
    savings: Savings | None = None
    deployment: Deployment | None = None
    """Known only while `tunegate up` runs."""
    errors: list[str] = field(default_factory=list)
    is_complete: bool = False
    """Whether the runs and versions were read. Otherwise a champion or a run that is missing here may exist."""

    @property
    def last_outcome(self) -> str | None:
        """The last run's status, or what has become of the version that it left waiting."""
        if not self.last_run or self.last_run.was_cancelled:
            return "cancelled" if self.last_run else None
        status, now = self.last_run.progress.status, self.registered.now
        last = next((each for each in reversed(now.history.decisions) if each.who == GATE and each.mlflow_run_id), None)
        if status == "challenger":
            passed = next((each for each in reversed(now.history.decisions) if each.action == "passed"), None)
            return _SINCE.get(now.status(passed.version), now.status(passed.version)) if passed else status
        return "undecided" if status == "rejected" and last and now.status(last.version) == "undecided" else status


class Reader:
    """Reading hundreds of versions is slow, so they are kept until something shows that they may have changed."""

    def __init__(self) -> None:
        self._kept: dict[str, tuple[LastRun | None, float, Snapshot]] = {}
        self._counted: dict[object, tuple[float, Any]] = {}

    def read(self, config: Config) -> list[Standing]:
        found = [self._standing(config, name) for name in config.names]
        home = Home(home_of(config.path), "")
        if any(each.pipeline and each.pipeline.schedule for each in found) and Addresses.of(home).are_up(home):
            deployments = Scheduler(Addresses.of(home)).deployments()
            for each in found:
                each.deployment = deployments.get(each.name)
        return found

    def _standing(self, config: Config, name: str) -> Standing:
        """Read one pipeline's state. Errors go into the result, so that the other pipelines are still shown."""
        found = Standing(name, datetime.fromtimestamp(config.path.stat().st_mtime, UTC))
        try:
            try:
                pipeline = config.pipeline(name)
            except InputError as error:
                found.errors.append(f"Runs fail until pipelines.yaml is mended. {error}")
                pipeline = config.for_use(name)
            found.pipeline, home = pipeline, Home(pipeline.home, name)
            found.last_run, found.endpoint = progress.last_run(home), EndpointStatus.of(home)
            found.runs_here, found.endpoint_has_died = found.last_run is not None, EndpointStatus.has_died(home)
            found.recent_scope = RecentScope.of(home)
            if server_uri() or home.mlflow.exists():
                tracked = Run.latest(home)
                found.registered = self._registered(home, tracked)
                found.last_run = max(filter(None, [found.last_run, tracked]), key=lambda run: run.at, default=None)
            found.is_complete = True
            if pipeline.endpoint.log:
                found.traffic = self._lately((name, "usage"), lambda: _usage(pipeline))
            if pipeline.endpoint.fallback:
                flows = self._lately((name, "flows"), lambda: recent_flows(pipeline))
                found.savings = Savings.of(pipeline, found.registered.champion, flows)
        except Exception as error:
            if found.pipeline or not found.errors:
                found.errors.append(f"This could not be read in full. {explained(error)}")
        return found

    def _lately(self, subject: object, count: Callable[[], T]) -> T:
        """Counting a large log is slow, so its result is kept for a hundred times as long as that took."""
        if (started := time.monotonic()) > self._counted.get(subject, (0, None))[0]:
            found, effort = count(), time.monotonic() - started
            self._counted[subject] = started + (100 * effort if effort > _SLOW_SECONDS else 0), found
        return cast(T, self._counted[subject][1])

    def _registered(self, home: Home, tracked: LastRun | None) -> Registered:
        registry = Registry(home)
        last_run, read_at, earlier = self._kept.get(home.name, (None, 0.0, None))
        now = registry.peek(earlier if last_run == tracked and time.time() - read_at < _FRESH_SECONDS else None)
        if now is not earlier:
            self._kept[home.name] = tracked, time.time(), now
        return Registered(now, registry.pages())


def _usage(pipeline: Pipeline) -> dict[str, Usage]:
    traffic, now = Traffic.of(pipeline), time.time()
    found = {"Last 7 days": traffic.usage(now - _WEEK, now)}
    if pipeline.endpoint.log and pipeline.endpoint.log.retention >= 2 * _WEEK:
        found["The 7 before"] = traffic.usage(now - 2 * _WEEK, now - _WEEK)
    return found
