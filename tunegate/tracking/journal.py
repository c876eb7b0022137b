"""A model's history, kept as the parameters of one MLflow run.

MLflow has neither locks nor transactions, but a parameter can be written only once. Of two machines that both want to
write the next event, exactly one does, and no event is ever changed.
"""

from contextlib import suppress
from dataclasses import dataclass

from mlflow import MlflowClient
from mlflow.entities import Run
from mlflow.exceptions import MlflowException
from mlflow.utils.validation import MAX_PARAM_VAL_LENGTH

from tunegate.champion.history import Event
from tunegate.errors import TunegateError
from tunegate.tracking.connection import is_missing, registered_model

TAG = "tunegate.history"
_EXPERIMENT, _DONE = "tunegate.history", "carried_out"


@dataclass(frozen=True)
class Journal:
    client: MlflowClient
    name: str

    def read(self) -> tuple[list[Event], bool]:
        """The events, and whether the last of them has been carried out."""
        run = self._run()
        events = [Event.parse(text, f"The history of {self.name}") for text in run.data.params.values()] if run else []
        return events, not run or int(run.data.tags.get(_DONE, 0)) >= len(events)

    def append(self, event: Event) -> bool:
        """False if another event has taken its place in the sequence."""
        run_id, key, text = self._writable(), f"{event.sequence:06}", event.model_dump_json()
        if len(text) > MAX_PARAM_VAL_LENGTH:  # MLflow would cut it short
            text = event.model_copy(update={"metrics": None, "reason": event.reason[:800]}).model_dump_json()
        try:
            self.client.log_param(run_id, key, text)
        except MlflowException:
            if (written := self.client.get_run(run_id).data.params.get(key)) is None:
                raise
            return bool(written == text)
        return True

    def note_carried_out(self, event: Event) -> None:
        self.client.set_tag(self._writable(), _DONE, event.sequence)

    def create(self) -> str:
        with suppress(MlflowException):  # it exists, or the next call fails too
            self.client.create_experiment(_EXPERIMENT)
        experiment = self.client.get_experiment_by_name(_EXPERIMENT)
        if experiment is None or experiment.lifecycle_stage != "active":
            raise TunegateError(f'The MLflow experiment "{_EXPERIMENT}" was deleted or cannot be created. Restore it.')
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
        """A model gets its journal when it is created. One that someone else has created gets it here."""
        run = self._run()
        if run is None:
            self.client.set_registered_model_tag(self.name, TAG, self.create())
            return self._writable()
        if run.info.lifecycle_stage != "active":
            raise TunegateError(
                f'The history of {self.name} was deleted. Restore its run in "{_EXPERIMENT}" in MLflow.'
            )
        return str(run.info.run_id)
