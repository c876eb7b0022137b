"""Runs training jobs in a worker, within the memory that there is."""

import logging
from collections.abc import Callable
from contextlib import ExitStack

from tunegate.config.schema import Pipeline
from tunegate.errors import OutOfMemoryError, TunegateError, brief
from tunegate.store.home import Home
from tunegate.training.job import MAX_OOM_RETRIES, Step, Training, TrainJob
from tunegate.worker.parent import Worker

logger = logging.getLogger(__name__)
OnStep = Callable[[Step], None]


class Trainer(ExitStack):
    """A context manager whose worker starts when first needed, restarts after a lack of memory, and ends with it."""

    def __init__(self, pipeline: Pipeline, jobs: int = 1) -> None:
        """`jobs` is the number of trainers that share a Ray cluster."""
        super().__init__()
        self.pipeline, self._jobs = pipeline, jobs
        self._worker: Worker | None = None

    def worker(self) -> Worker:
        if self._worker is None:
            method, home = self.pipeline.method, Home.of(self.pipeline)
            self._worker = self.enter_context(Worker.start(method, home, parallel=self.pipeline.train, jobs=self._jobs))
        return self._worker

    def train(self, job: TrainJob, on_step: OnStep) -> Training:
        """Run the job. After running out of memory, resume from the last checkpoint with smaller micro-batches."""
        for retries in range(MAX_OOM_RETRIES + 1):
            if retries:
                logger.warning(
                    "Training ran out of memory, and goes on in smaller passes (%d of %d).", retries, MAX_OOM_RETRIES
                )
            try:
                return self.worker().train(job.model_copy(update={"oom_retries": retries}), on_step)
            except OutOfMemoryError as error:
                last, self._worker = brief(error), None
                self.close()
            finally:
                if self._worker and self._jobs > 1:  # another trainer may be waiting for room on the cluster
                    self._worker.release()
        raise TunegateError(
            f"Training runs out of memory even with one example at a time. {last}\n"
            "Free some memory, choose a smaller model, or shorten the examples."
        )
