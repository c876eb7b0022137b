"""Chooses among `train.candidates` by successive halving, on rows that the gate never scores.

Each candidate trains on its own schedule, and pauses at the end of each round. A round's jobs and their results are
files, and a job is claimed with a lock. So the search resumes after a crash, and any process that sees the folder can
take a share of it.
"""

import logging
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from contextvars import copy_context
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from tunegate.config.schema import Pipeline
from tunegate.config.training import Train
from tunegate.errors import InputError, TunegateError, may_pass
from tunegate.registry.version import Search, Trial
from tunegate.store.files import Stored, remove
from tunegate.store.home import Home
from tunegate.training.job import CURVES, Curves, Training, TrainJob
from tunegate.wording import unquoted
from tunegate.worker.parent import are_devices_free, devices_of, holding_devices
from tunegate.worker.trainer import OnStep, Trainer

logger = logging.getLogger(__name__)
_ROUND = "round.json"
_CLOSE = 0.1
"""A runner-up whose loss is within this share of the leader's also trains to the end."""
_EARLIEST = 1 / 8  # before that, the rates are still warming up


class _Round(Stored):
    method: str
    jobs: list[TrainJob]


class _Result(Stored):
    training: Training | None = None
    curves: Curves = Curves()
    error: str | None = None
    is_bad_input: bool = False

    @property
    def is_paused(self) -> bool:
        return bool(self.training and self.training.is_paused)

    @property
    def loss(self) -> float:
        return self.training.watched_loss if self.training and self.training.watched_loss is not None else math.inf


def pauses(candidates: int) -> list[float]:
    """The share of a run at which each round ends."""
    halvings = math.ceil(math.log2(candidates))
    return sorted({max(_EARLIEST, 2.0**-left) for left in range(halvings + 1)})


def survivors(losses: dict[int, float], share: float) -> list[int]:
    """The candidates that go on after this share of a run, best first: one after a half, two after a quarter."""
    ranked = sorted((number for number in losses if math.isfinite(losses[number])), key=losses.__getitem__)
    count = max(math.ceil(0.5 / share), len(losses) // 4)
    is_close = len(ranked) > 1 and losses[ranked[1]] - losses[ranked[0]] <= _CLOSE * abs(losses[ranked[0]])
    keeps_runner_up = count == 1 and share < 1 and is_close
    return ranked[:2] if keeps_runner_up else ranked[:count]


def search(
    trainer: Trainer, job: TrainJob, folder: Path, on_step: OnStep, call_helpers: Callable[[int], None]
) -> tuple[TrainJob, Training, Search]:
    """The winner's finished job. `call_helpers` asks for that many other processes."""
    pipeline = trainer.pipeline
    candidates = enumerate(job.settings.candidates or [], 1)
    jobs = {number: _job_of(candidate, job, folder / str(number)) for number, candidate in candidates}
    results, alive = dict[int, _Result](), list(jobs)
    for share in pauses(len(jobs)):
        going = (number for number in alive if number not in results or results[number].is_paused)
        due = {number: jobs[number].model_copy(update={"pause_at": share}) for number in going}
        _Round(method=pipeline.method, jobs=[*due.values()]).write(folder / _ROUND)
        _train_round(trainer, [job for job in due.values() if not _result_path(job).exists()], on_step, call_helpers)
        results |= {number: _Result.read(_result_path(job)) for number, job in due.items()}
        if not (ranked := survivors({number: results[number].loss for number in alive}, share)):
            last = results[alive[0]]
            remove(folder)  # or the next run would find these failures, even once their cause is mended
            raise (InputError if last.is_bad_input else TunegateError)(f"No candidate is left. {last.error}")
        for number in (number for number in alive if number not in ranked):
            if error := results[number].error:
                logger.warning("Candidate %d has failed. %s", number, error)
        alive = ranked
    trials = [_trial(pipeline.train, number, result) for number, result in results.items()]
    training = results[alive[0]].training
    assert training
    return jobs[alive[0]], training, Search(chosen=alive[0], trials=trials)


def help_with_search(pipeline: Pipeline) -> int:
    """Train the candidates of the current round that nobody has claimed. Returns how many those were."""
    home, count = Home.of(pipeline), 0
    for path in home.work.glob(f"*/*/{_ROUND}"):
        found = _Round.read(path)
        if found.jobs and are_devices_free(home, settings := found.jobs[0].settings):
            with Trainer(pipeline.model_copy(update={"method": found.method, "train": settings})) as trainer:
                count += _train_unclaimed(trainer, found.jobs, lambda step: None, is_helper=True)
    return count


def _job_of(candidate: dict[str, Any], job: TrainJob, folder: Path) -> TrainJob:
    own = {"settings": job.settings.with_changes(candidate), "watched_beta": job.settings.kl_weight}
    return job.model_copy(update=own | {"checkpoints": folder / "checkpoints", "output": folder / "model"})


def _result_path(job: TrainJob) -> Path:
    return job.output.with_name(f"after-{job.pause_at}.json")


def _train_round(trainer: Trainer, jobs: list[TrainJob], on_step: OnStep, call_helpers: Callable[[int], None]) -> None:
    pipeline = trainer.pipeline
    if len(jobs) > 1 and pipeline.train.launcher == "ray":
        count = min(len(jobs), trainer.worker().jobs_at_once())
        trainer.worker().release()
        # The stack closes first: ending the workers frees the threads.
        with ThreadPoolExecutor(count) as threads, ExitStack() as stack:
            trainers = [stack.enter_context(Trainer(pipeline, count)) for _ in range(count)]
            futures = [threads.submit(copy_context().run, _train_unclaimed, each, jobs, on_step) for each in trainers]
            for future in futures:
                future.result()
    elif len(jobs) > 1:
        call_helpers(len(jobs) - 1)
    _train_unclaimed(trainer, jobs, on_step)
    _train_unclaimed(trainer, jobs, on_step, wait=True)  # for the helpers, and takes over from any that has died


def _train_unclaimed(
    trainer: Trainer, jobs: list[TrainJob], on_step: OnStep, *, wait: bool = False, is_helper: bool = False
) -> int:
    """Claim and train each job that has no result, and return how many those were.

    A helper leaves a job that fails to the others, since the fault may be its machine's.
    """
    home = Home.of(trainer.pipeline)
    gpus = devices_of(trainer.pipeline.train)
    count = 0
    for job in (job for job in jobs if not _result_path(job).exists()):
        # The devices are held for all of a claim, even while a worker restarts, or two processes could deadlock.
        with holding_devices(home, gpus), suppress(Timeout), FileLock(job.output.with_name("lock"), blocking=wait):
            if _result_path(job).exists():
                continue
            result = _attempt(trainer, job, on_step)
            if not (is_helper and result.error):
                result.write(_result_path(job))
                count += 1
    return count


def _attempt(trainer: Trainer, job: TrainJob, on_step: OnStep) -> _Result:
    """Train one candidate. A permanent failure, such as divergence, is returned as its result and not raised."""
    remove(job.output)
    try:
        return _Result(training=trainer.train(job, on_step), curves=Curves.read(job.output / CURVES))
    except TunegateError as error:
        if may_pass(error):
            raise
        return _Result(error=str(error), is_bad_input=isinstance(error, InputError))


def _trial(settings: Train, number: int, result: _Result) -> Trial:
    assert settings.candidates
    done = result.training
    return Trial(
        number=number,
        settings=settings.candidates[number - 1],
        steps=done.steps if done else 0,
        seconds=done.seconds if done else 0,
        is_finished=bool(done and not done.is_paused),
        watched_loss=done.watched_loss if done else None,
        error=result.error and unquoted(result.error),
        curves=result.curves,
    )
