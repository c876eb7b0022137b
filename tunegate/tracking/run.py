"""One MLflow run: its settings, metrics and reports."""

import json
import logging
import time
from collections.abc import Mapping
from typing import Any, Self

from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from tunegate.errors import brief
from tunegate.store.home import Home
from tunegate.tracking.connection import connect, experiment_id
from tunegate.wording import flattened

logger = logging.getLogger(__name__)
_PARAM_CHARACTERS = 6000
_PAUSE_AFTER_FAULT_SECONDS = 60


class Run:
    def __init__(self, home: Home, run_id: str) -> None:
        self._client, self.id = connect(home), run_id
        self._unsent: list[Metric] = []
        self._quiet_until = 0.0

    @classmethod
    def open(cls, home: Home, *, flow_run_id: str, name: str) -> Self:
        """A flow run has one MLflow run, however often this is called."""
        client = connect(home)
        experiment = experiment_id(client, home)
        found = client.search_runs([experiment], f"tags.prefect_flow_run_id = '{flow_run_id}'", max_results=1)
        run = (
            found[0]
            if found
            else client.create_run(experiment, tags={"prefect_flow_run_id": flow_run_id}, run_name=name)
        )
        return cls(home, run.info.run_id)

    def log_params(self, values: Mapping[str, Any]) -> None:
        params = [Param(key, value[:_PARAM_CHARACTERS]) for key, value in flattened(values)]
        self._client.log_batch(self.id, params=params)

    def log_tags(self, values: Mapping[str, Any]) -> None:
        self._client.log_batch(self.id, tags=[RunTag(key, value) for key, value in flattened(values)])

    def log_dataset(self, name: str, digest: str, sources: list[str]) -> None:
        dataset = Dataset(name, digest, source_type="local", source=json.dumps({"uri": ", ".join(sources)[:2000]}))
        self._client.log_inputs(self.id, [DatasetInput(dataset, [InputTag("mlflow.data.context", "training")])])

    def log_metrics(self, values: Mapping[str, float]) -> None:
        self._queue(values, 0)
        self._send()

    def log_step(self, step: int, values: Mapping[str, float]) -> None:
        """A fault here must not stop training, so the metrics wait for a later call."""
        self._queue(values, step)
        if time.monotonic() < self._quiet_until:
            return
        try:
            self._send()
        except MlflowException as error:
            logger.warning("MLflow did not take the metrics, and training goes on: %s", brief(error))
            self._quiet_until = time.monotonic() + _PAUSE_AFTER_FAULT_SECONDS

    def log_text(self, name: str, text: str) -> None:
        self._client.log_text(self.id, text, name)

    def close(self, status: str) -> None:
        self._client.set_terminated(self.id, status)

    def _queue(self, values: Mapping[str, float], step: int) -> None:
        self._unsent += [Metric(key, value, int(time.time() * 1000), step) for key, value in values.items()]

    def _send(self) -> None:
        self._client.log_batch(self.id, metrics=self._unsent)
        self._unsent = []
