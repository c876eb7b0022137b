"""Logs one run's settings, metrics and reports to MLflow, and its metrics to TensorBoard if asked."""

import json
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from threading import Event, Thread
from typing import Any, Self

from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, RunTag, ViewType
from mlflow.utils.mlflow_tags import MLFLOW_PARENT_RUN_ID
from mlflow.utils.validation import MAX_PARAM_VAL_LENGTH
from pydantic import BaseModel

from tunegate.config.schema import Pipeline
from tunegate.errors import brief
from tunegate.registry.connection import Pages, connect, experiment_id, needing, ui_url
from tunegate.registry.tags import FLOW_RUN_URL
from tunegate.registry.version import Search
from tunegate.store.files import scratch
from tunegate.store.home import Home
from tunegate.store.process import Process
from tunegate.store.progress import LastRun, Progress
from tunegate.training.job import Curves
from tunegate.wording import capitalised, counted, escaped, flattened, unquoted

logger = logging.getLogger(__name__)
_SEND_EVERY_SECONDS = 2
WITHDRAWN = "This was withdrawn, since it may have quoted a row that has been erased."
_FLOW_RUN, _OWNER = "prefect_flow_run_id", "tunegate.owner"
_OWN_REPORT = "report-when-trained.html"
Log = Callable[[int, Mapping[str, float]], None]


class Owner(BaseModel):
    """The flow run and the process that an MLflow run belongs to.

    The process counts, since Retry in Prefect's UI runs again under the same id, perhaps on other data.
    """

    flow_run_id: str
    process: Process


class Run:
    def __init__(self, home: Home, run_id: str) -> None:
        self._home = home
        self._client = connect(home)
        self.id = run_id

    @classmethod
    def open(cls, home: Home, owner: Owner, *, name: str, flow_run_url: str | None) -> Self:
        """Create the owner's MLflow run, or return its unfinished one, so that a retry creates no second run."""
        if found := [run for run, other in cls.unfinished(home) if other == owner]:
            return found[0]
        client = connect(home)
        tags = {_FLOW_RUN: owner.flow_run_id, _OWNER: owner.model_dump_json()}
        tags |= {FLOW_RUN_URL: flow_run_url} if flow_run_url else {}
        with needing("EDIT", f'the experiment "{home.name}"'):
            return cls(home, client.create_run(experiment_id(client, home), tags=tags, run_name=name).info.run_id)

    @classmethod
    def unfinished(cls, home: Home) -> list[tuple[Self, Owner]]:
        client = connect(home)
        experiment = client.get_experiment_by_name(home.name)
        runs = client.search_runs([experiment.experiment_id], "status = 'RUNNING'") if experiment else []
        owners = {run.info.run_id: run.data.tags.get(_OWNER) for run in runs}
        return [(cls(home, run_id), Owner.model_validate_json(owner)) for run_id, owner in owners.items() if owner]

    @classmethod
    def all(cls, home: Home) -> Iterator[Self]:
        """The pipeline's runs, with those that were deleted, since they keep their artifacts."""
        client, token = connect(home), None
        experiment = client.get_experiment_by_name(home.name)
        while experiment:
            page = client.search_runs([experiment.experiment_id], run_view_type=ViewType.ALL, page_token=token)
            yield from (cls(home, run.info.run_id) for run in page)
            if not (token := page.token):
                return

    def withdraw(self, is_erased: Callable[[str], bool]) -> None:
        """Replace each report, and the message of a failure, with a notice if it quotes an erased row."""
        for name in (file.path for file in self._client.list_artifacts(self.id) if not file.is_dir):
            if is_erased(self.read_text(name)):
                self.log_text(name, json.dumps({"withdrawn": WITHDRAWN}) if ".json" in name else WITHDRAWN)
        run = self._client.get_run(self.id)
        if run.info.lifecycle_stage == "active" and is_erased(run.data.tags.get("error", "")):
            self.log_tags({"error": WITHDRAWN})
            self.describe(WITHDRAWN)

    @classmethod
    def latest(cls, home: Home) -> LastRun | None:
        """The last run that got as far as MLflow, on any machine. One that was skipped did not."""
        client = connect(home)
        experiment = client.get_experiment_by_name(home.name)
        runs = experiment and client.search_runs([experiment.experiment_id], f"tags.`{_OWNER}` != ''", max_results=1)
        if not runs:
            return None
        info, tags = runs[0].info, runs[0].data.tags
        at = datetime.fromtimestamp((info.end_time or info.start_time) / 1000, UTC)
        status = {"RUNNING": "training", "FAILED": "failed", "KILLED": "interrupted"}.get(info.status)
        if info.status == "RUNNING" and Owner.model_validate_json(tags[_OWNER]).process.has_ended():
            status = "interrupted"
        progress = Progress(status=status or tags.get("verdict", "idle"))
        return LastRun(progress=progress, at=at, error=tags.get("error"), url=tags.get(FLOW_RUN_URL))

    def pages(self) -> Pages:
        return Pages(ui_url(self._home), self._home.name, self._client.get_run(self.id).info.experiment_id)

    def url(self) -> str | None:
        return self.pages().run(self.id)

    def describe(self, text: str) -> None:
        url = self._client.get_run(self.id).data.tags.get(FLOW_RUN_URL)
        self.log_tags(
            {"mlflow.note.content": escaped(unquoted(text)) + (f" [The run in Prefect]({url})" if url else "")}
        )

    def log_params(self, values: Mapping[str, Any]) -> None:
        params = [Param(key, value[:MAX_PARAM_VAL_LENGTH]) for key, value in flattened(values)]
        self._client.log_batch(self.id, params=params)

    def log_tags(self, values: Mapping[str, Any]) -> None:
        self._client.log_batch(self.id, tags=[RunTag(key, value) for key, value in flattened(values)])

    def log_dataset(self, name: str, digest: str, sources: list[str]) -> None:
        dataset = Dataset(name, digest, source_type="local", source=json.dumps({"uri": ", ".join(sources)[:2000]}))
        self._client.log_inputs(self.id, [DatasetInput(dataset, [InputTag("mlflow.data.context", "training")])])

    def log_metrics(self, values: Mapping[str, float]) -> None:
        self._client.log_batch(self.id, metrics=_metrics(values, 0))

    @contextmanager
    def curves(self) -> Iterator[Log]:
        """A function that logs a step's values. They are sent on the side, so an outage never holds training up."""
        unsent, done = list[Metric](), Event()

        def keep_sending() -> None:
            is_last = has_warned = False
            while not is_last:
                is_last = done.wait(_SEND_EVERY_SECONDS)
                try:
                    if count := len(unsent):
                        self._client.log_batch(self.id, metrics=unsent[:count])
                        del unsent[:count]
                except Exception as error:
                    if not has_warned:
                        logger.warning("MLflow did not take the metrics, and training goes on: %s", brief(error))
                    has_warned = True

        sender = Thread(target=keep_sending, daemon=True)
        sender.start()
        try:
            yield lambda step, values: unsent.extend(_metrics(values, step))
        finally:
            done.set()
        sender.join()

    def log_search(self, search: Search) -> None:
        """A nested run for each candidate, however often this is called."""
        experiment = self._client.get_run(self.id).info.experiment_id
        children = self._client.search_runs([experiment], f"tags.{MLFLOW_PARENT_RUN_ID} = '{self.id}'")
        for trial in search.trials:
            name = f"candidate {trial.number}"
            outcome = search.outcome_of(trial)
            found = next((run for run in children if run.info.run_name == name), None)
            found = found or self._client.create_run(experiment, tags={MLFLOW_PARENT_RUN_ID: self.id}, run_name=name)
            child = Run(self._home, found.info.run_id)
            child.log_params({"train": trial.settings})
            child.log_tags({"outcome": outcome})
            child.describe(trial.error or f"{capitalised(outcome)} after {counted(trial.steps, 'step')}.")
            child.log_curves(trial.curves)
            if trial.watched_loss is not None:
                child.log_metrics({"search/loss": trial.watched_loss, "train/seconds": trial.seconds})
            self._client.set_terminated(child.id, {"failed": "FAILED", "stopped": "KILLED"}.get(outcome, "FINISHED"))

    def log_curves(self, curves: Curves) -> None:
        series = {"loss": curves.losses} | curves.measures
        points = ((name, *point) for name, values in series.items() for point in enumerate(values, 1))
        metrics = [each for name, step, value in points for each in _metrics({f"train/{name}": value}, step)]
        self._client.log_batch(self.id, metrics=metrics)

    def log_text(self, name: str, text: str) -> None:
        self._client.log_text(self.id, text, name)

    def replace_report(self, page: str) -> None:
        """Show a later run's report on this run's version. This run's own stays, under another name."""
        names = {file.path for file in self._client.list_artifacts(self.id)}
        if "report.html" in names and _OWN_REPORT not in names:
            self.log_text(_OWN_REPORT, self.read_text("report.html"))
        self.log_text("report.html", page)

    def read_text(self, name: str) -> str:
        with scratch(self._home.tables) as folder:
            folder.mkdir()
            return Path(self._client.download_artifacts(self.id, name, str(folder))).read_text("utf-8", "replace")

    def log_picture(self, path: Path) -> None:
        try:
            self._client.log_artifact(self.id, str(path), "samples")
        except Exception as error:
            logger.warning("MLflow did not take a picture, and training goes on: %s", brief(error))

    def finish(self) -> None:
        self._client.set_terminated(self.id, "FINISHED")

    def fail(self, reason: str, *, was_killed: bool) -> None:
        self.log_tags({"error": unquoted(reason)[:1000]})
        self.describe(reason[:1000])
        self._client.set_terminated(self.id, "KILLED" if was_killed else "FAILED")


def _metrics(values: Mapping[str, float], step: int) -> list[Metric]:
    return [Metric(key, value, int(time.time() * 1000), step) for key, value in values.items()]


@contextmanager
def tensorboard_logger(pipeline: Pipeline, run_id: str) -> Iterator[Log]:
    """A function that logs a step's values, if `train.tensorboard` asks for that."""
    if not pipeline.train.tensorboard:
        yield lambda step, values: None
        return
    from tensorboardX import SummaryWriter

    with SummaryWriter(str(Home.of(pipeline).tensorboard / run_id), flush_secs=10) as writer:

        def log(step: int, values: Mapping[str, float]) -> None:
            for name, value in values.items():
                writer.add_scalar(name, value, step)

        yield log
