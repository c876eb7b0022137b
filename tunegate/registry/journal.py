"""Stores the history as the parameters of one MLflow run.

MLflow has neither locks nor transactions, but a parameter can be written only once. So of two machines that both
write the next decision, exactly one succeeds, and no decision is ever changed.
"""

import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from mlflow import MlflowClient
from mlflow.entities import Run
from mlflow.exceptions import MlflowException
from mlflow.utils.validation import MAX_PARAM_VAL_LENGTH

from tunegate.errors import TunegateError
from tunegate.registry.connection import is_missing, needing, registered_model
from tunegate.registry.history import Decision
from tunegate.store.files import Stored
from tunegate.store.process import Process

TAG = "tunegate.history"
_DONE, _MOVE = "carried_out", "moving."
_LONGEST_STALL_SECONDS = 900


class AliasMove(Stored):
    """Says that a process is about to give the champion alias to a version."""

    id: str
    version: int
    process: Process
    at: float

    def is_abandoned(self) -> bool:
        return self.process.has_ended() or time.time() - self.at > _LONGEST_STALL_SECONDS


class Contents(NamedTuple):
    decisions: list[Decision]
    is_carried_out: bool
    """Whether the last decision has been carried out."""
    moves: list[AliasMove]


@dataclass(frozen=True)
class Journal:
    """The store of the history in MLflow."""

    client: MlflowClient
    name: str

    def read(self) -> Contents:
        run, place = self._run(), f"The history of {self.name}"
        params, tags = (run.data.params, run.data.tags) if run else ({}, {})
        return Contents(
            decisions=[Decision.parse(params[key], place) for key in sorted(params)],
            is_carried_out=int(tags.get(_DONE, 0)) >= len(params),
            moves=[AliasMove.parse(tags[key], place) for key in sorted(tags) if key.startswith(_MOVE)],
        )

    def append(self, decision: Decision) -> bool:
        """Write the decision. Returns False if another decision has taken its place in the sequence."""
        run_id = self._writable()
        key = f"{decision.sequence:06}"
        text = decision.model_dump_json()
        if len(text) > MAX_PARAM_VAL_LENGTH:  # MLflow would cut it short
            text = decision.model_copy(update={"metrics": None, "reason": decision.reason[:800]}).model_dump_json()
        try:
            self.client.log_param(run_id, key, text)
        except MlflowException:
            if (written := self.client.get_run(run_id).data.params.get(key)) is None:
                raise
            return bool(written == text)
        return True

    def note_carried_out(self, decision: Decision) -> None:
        self.client.set_tag(self._writable(), _DONE, decision.sequence)

    def begin_move(self, version: int) -> AliasMove:
        move = AliasMove(id=uuid.uuid4().hex, version=version, process=Process.this(), at=time.time())
        self.client.set_tag(self._writable(), _MOVE + move.id, move.model_dump_json())
        return move

    def end_move(self, move: AliasMove) -> None:
        with suppress(MlflowException):  # another process has ended it, or will
            self.client.delete_tag(self._writable(), _MOVE + move.id)

    def require_writable(self) -> None:
        """Refuse a user who may not write the history or the registered model.

        MLflow cannot be asked what a user may do, so this makes a write that changes nothing.
        """
        run = self.client.get_run(run_id := self._writable())
        experiment = self.client.get_experiment(run.info.experiment_id).name
        with needing("EDIT", f'the experiment "{experiment}"'):
            self.client.set_tag(run_id, "pipeline", self.name)
        with needing("EDIT", f'the registered model "{self.name}"'):
            self.client.set_registered_model_tag(self.name, TAG, run_id)

    def create(self) -> str:
        """Create the journal's run, in an experiment of its own, since MLflow gives permissions by experiment."""
        name = f"{TAG}.{self.name}"
        with suppress(MlflowException):  # the experiment exists, or the next call fails too
            self.client.create_experiment(name)
        experiment = self.client.get_experiment_by_name(name)
        if experiment is None or experiment.lifecycle_stage != "active":
            raise TunegateError(f'The MLflow experiment "{name}" was deleted or cannot be created. Restore it.')
        with needing("EDIT", f'the experiment "{name}"'):
            run_id: str = self.client.create_run(experiment.experiment_id, run_name=self.name).info.run_id
        self.client.set_terminated(run_id)
        return run_id

    def _run(self) -> Run | None:
        model = registered_model(self.client, self.name)
        if not (model and (run_id := model.tags.get(TAG))):
            return None
        try:
            return self.client.get_run(run_id)
        except MlflowException as error:
            if not is_missing(error):
                raise
            raise TunegateError(
                f"The history of {self.name} has been purged from MLflow, and with it what was rolled back.\n"
                f"Restore the database. To go on without it, remove the tag {TAG} from the registered model."
            ) from None

    def _writable(self) -> str:
        """The id of the journal's run. A model that someone else has created gets its journal here."""
        run = self._run()
        if run is None:
            self.client.set_registered_model_tag(self.name, TAG, self.create())
            return self._writable()
        if run.info.lifecycle_stage != "active":
            experiment = self.client.get_experiment(run.info.experiment_id).name
            raise TunegateError(f'The history of {self.name} was deleted. Restore its run in "{experiment}" in MLflow.')
        return str(run.info.run_id)
