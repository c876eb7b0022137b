"""Reads where each pipeline stands. Nothing is changed, and no version's files are opened."""

import time
from dataclasses import dataclass, field
from datetime import UTC, datetime

from tunegate.config.loading import Config
from tunegate.config.schema import Pipeline
from tunegate.errors import InputError, explained
from tunegate.inspection.savings import Savings
from tunegate.registry.connection import Pages
from tunegate.registry.history import Decision
from tunegate.registry.registry import Registry
from tunegate.registry.run import Run
from tunegate.registry.snapshot import Snapshot
from tunegate.registry.uris import server_uri
from tunegate.registry.version import Version
from tunegate.store import progress
from tunegate.store.endpoint import EndpointStatus, RecentScope
from tunegate.store.home import Home
from tunegate.store.progress import LastRun
from tunegate.store.traffic import Traffic, Usage

_WEEK = 7 * 86400
_FRESH_SECONDS = 600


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

    def report_run(self, version: Version) -> str:
        """The MLflow run with the version's report. If later rows have proven it, that is the run that did so."""
        has_passed = version.gate_result and self.now.status(version.number) in ("promoted", "passed", "rolled_back")
        return version.gate_result.run_id if version.gate_result and has_passed else version.run_id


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
    errors: list[str] = field(default_factory=list)
    is_complete: bool = False
    """Whether the runs and versions were read. Otherwise a champion or a run that is missing here may exist."""

    @property
    def last_outcome(self) -> str | None:
        """The last run's status. A rejection that later rows may overturn is called undecided."""
        status = self.last_run.progress.status if self.last_run else None
        newest = max(self.registered.now.versions, default=0)
        return "undecided" if status == "rejected" and newest in self.registered.now.history.undecided else status


class Reader:
    """Reading hundreds of versions is slow, so they are kept until something shows that they may have changed."""

    def __init__(self) -> None:
        self._kept: dict[str, tuple[LastRun | None, float, Snapshot]] = {}

    def read(self, config: Config) -> list[Standing]:
        return [self._standing(config, name) for name in config.names]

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
                traffic, now = Traffic.of(pipeline), time.time()
                found.traffic["Last 7 days"] = traffic.usage(now - _WEEK, now)
                if pipeline.endpoint.log.retention >= 2 * _WEEK:
                    found.traffic["The 7 before"] = traffic.usage(now - 2 * _WEEK, now - _WEEK)
            if pipeline.endpoint.fallback:
                found.savings = Savings.of(pipeline, found.registered.champion)
        except Exception as error:
            if found.pipeline or not found.errors:
                found.errors.append(f"This could not be read in full. {explained(error)}")
        return found

    def _registered(self, home: Home, tracked: LastRun | None) -> Registered:
        registry = Registry(home)
        last_run, read_at, earlier = self._kept.get(home.name, (None, 0.0, None))
        now = registry.peek(earlier if last_run == tracked and time.time() - read_at < _FRESH_SECONDS else None)
        if now is not earlier:
            self._kept[home.name] = tracked, time.time(), now
        return Registered(now, registry.pages())
