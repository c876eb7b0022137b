"""Hands jobs to a child process. Its memory goes back to the system afterwards, and its crash is survivable."""

import json
import logging
import os
import signal
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from subprocess import PIPE, Popen
from threading import Event
from typing import Any, Self
from urllib.parse import quote

from pydantic import BaseModel

from tunegate.config.training import Train
from tunegate.errors import InputError, OutOfMemoryError, TransientError, TunegateError
from tunegate.methods.scoring import ScoreJob
from tunegate.store.files import digest, scratch
from tunegate.store.home import Home
from tunegate.training.job import SizingJob, Step, Training, TrainJob
from tunegate.worker.processes import child
from tunegate.worker.protocol import Rendezvous, Verb, WorkerRequest

logger = logging.getLogger(__name__)


@dataclass
class _Child:
    """A worker process, with the locks on its devices."""

    gpus: list[str]
    process: Popen[str]
    ending: ExitStack
    is_busy: bool = False
    """It stays set if a request fails, and such a process is never used again."""


_idle = ContextVar[list[_Child] | None]("idle workers", default=None)


@contextmanager
def sharing_a_worker() -> Iterator[None]:
    """In the block, a worker hands its process and its devices on to the next, since each start takes seconds."""
    token = _idle.set(idle := list[_Child]())
    try:
        yield
    finally:
        _idle.reset(token)
        for each in idle:
            each.ending.close()


@contextmanager
def _child_on(gpus: list[str], home: Home) -> Iterator[_Child]:
    idle, found = _idle.get(), None
    with suppress(IndexError):  # a search's threads take from the same list
        found = (idle or []).pop()
    if found and found.gpus != gpus:
        found.ending.close()
    if not (found and found.gpus == gpus):
        with ExitStack() as ending:
            ending.enter_context(holding_devices(home, gpus))
            env = {"CUDA_VISIBLE_DEVICES": ",".join(gpus)}  # each of several workers picks its own from these
            process = ending.enter_context(child("tunegate.worker.child", log=home.log, env=env, stdout=PIPE))
            found = _Child(gpus, process, ending.pop_all())
    try:
        yield found
    finally:
        if idle is None or found.is_busy:
            found.ending.close()
        else:
            idle.append(found)


@dataclass(frozen=True)
class Worker:
    method: str
    child: _Child
    home: Home
    earlier_kills: int
    rendezvous: Rendezvous | None
    has_answered: Event = field(default_factory=Event)
    """Set from a request's result until the next request."""

    @classmethod
    @contextmanager
    def start(
        cls, method: str, home: Home, *, parallel: Train | None = None, cpu_only: bool = False, jobs: int = 1
    ) -> Iterator[Self]:
        """Start a worker once its devices are free. With `cpu_only`, it takes no GPU and does not wait.

        `parallel` says how many processes train and score, and where. Without that, the worker does so itself.
        `jobs` is the number of such workers that share a Ray cluster.
        """
        if parallel and parallel.launcher == "ray":
            require_ray()
        elif parallel and parallel.workers == 1:
            parallel = None
        gpus = [] if cpu_only else devices_of(parallel)
        with _rendezvous(home, parallel, jobs) as rendezvous, _child_on(gpus, home) as own:
            worker = cls(method, own, home, _kills_for_memory(), rendezvous)
            try:
                yield worker
            finally:
                worker.release()

    def release(self) -> None:
        """End a group of workers that awaits its next request, which frees its devices on a Ray cluster."""
        if self.rendezvous and self.has_answered.is_set():
            with suppress(TunegateError):  # the process may have ended already
                self._call("release", None)

    def train(self, job: TrainJob, report: Callable[[Step], None]) -> Training:
        return Training.model_validate(self._call("train", job, [job.rendering.tokenizer], report))

    def score(self, job: ScoreJob) -> None:
        job = job.model_copy(update={"cache": self.home.renderings})
        self._call("score", job, [each.spec.rendering.tokenizer for each in job.requests])

    def longest_fitting(self, job: SizingJob) -> int:
        return int(self._call("size up the examples", job))

    def export(self, function: str, job: BaseModel) -> Any:
        """The result, as JSON, of the function that `module:name` names. Naming it spares this process its imports."""
        return self._call("export", job, function=function)

    def encode(self, function: str, job: BaseModel) -> Any:
        """The same for a function that runs an encoder."""
        return self._call("run the encoder", job, function=function)

    def jobs_at_once(self) -> int:
        """How many trainings like this worker's the Ray cluster has room for."""
        return int(self._call("size up the cluster", self.rendezvous, function="tunegate.worker.by_ray:jobs_at_once"))

    def device(self) -> str:
        """The kind of device and the precision that it computes in."""
        return str(self._call("find a device", None))

    def _call(
        self,
        verb: Verb,
        job: BaseModel | None,
        shared: Sequence[Path] = (),
        report: Callable[[Step], None] = lambda step: None,
        function: str | None = None,
    ) -> Any:
        process = self.child.process
        rendezvous = None if function else self.rendezvous
        assert process.stdin
        assert process.stdout
        request = WorkerRequest(
            method=self.method,
            verb=verb,
            job=job and job.model_dump(mode="json"),
            rendezvous=rendezvous,
            shared=list(shared),
            function=function,
        )
        self.has_answered.clear()
        self.child.is_busy = True
        with suppress(BrokenPipeError):  # the worker has ended, which is reported below
            print(request.model_dump_json(), file=process.stdin, flush=True)
        for line in process.stdout:
            if not line.endswith("\n"):
                break
            match json.loads(line):
                case {"step": step}:
                    report(Step.model_validate(step))
                case {"log": message, "level": level}:
                    logger.log(level, "%s", message)
                case {"result": result}:
                    self.has_answered.set()
                    self.child.is_busy = False
                    return result
                case {"refusal": message, "bad_input": bad_input}:
                    raise InputError(message) if bad_input else TunegateError(message)
                case {"crash": message, "out_of_memory": out_of_memory}:
                    was_killed = rendezvous and _kills_for_memory() > self.earlier_kills
                    fault = OutOfMemoryError if out_of_memory or was_killed else TransientError
                    raise fault(f"The process that was to {verb} failed: {message}\nDetails: {self.home.log}")
        code = process.wait()
        if code == -signal.SIGKILL and _kills_for_memory() > self.earlier_kills:
            raise OutOfMemoryError(f"The process that was to {verb} was killed for lack of memory.")
        ending = "was killed" if code == -signal.SIGKILL else f"ended with status {code}"
        raise TransientError(f"The process that was to {verb} {ending}.\nDetails: {self.home.log}")


@contextmanager
def _rendezvous(home: Home, parallel: Train | None, jobs: int) -> Iterator[Rendezvous | None]:
    if not parallel:
        yield None
        return
    with scratch(home.tables) as folder:
        yield Rendezvous(workers=parallel.workers, jobs=jobs, launcher=parallel.launcher, folder=folder, log=home.log)


@contextmanager
def holding_devices(home: Home, gpus: list[str]) -> Iterator[None]:
    """Wait for these devices, and keep them for the block. The same thread may start workers on them meanwhile."""
    with ExitStack() as stack:
        for gpu in sorted(gpus):
            stack.enter_context(home.in_turn(_device_lock(gpu), "Another run has the device. This one waits for it."))
        yield


def are_devices_free(home: Home, parallel: Train) -> bool:
    return not any(home.is_locked(_device_lock(gpu)) for gpu in devices_of(parallel))


def devices_of(parallel: Train | None) -> list[str]:
    """The devices of this machine that a worker takes. Without a GPU, they stand for the CPU."""
    if parallel is None:
        count = 1
    elif parallel.launcher == "ray":
        count = 0
    else:
        count = parallel.workers
    return os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")[:count]


def _device_lock(gpu: str) -> str:
    """The name of a device's lock, which is unique to this machine.

    Machines may share the state folder. Containers on one machine share its devices, and its boot id.
    """
    boot = Path("/proc/sys/kernel/random/boot_id")
    return f"device-{quote(gpu, safe='')}-{digest(boot.read_text() if boot.exists() else socket.gethostname())[:8]}"


def require_ray() -> None:
    """Raise unless Ray is installed and RAY_ADDRESS names a cluster.

    tunegate starts no cluster of its own, which would be open to the network.
    """
    if not find_spec("ray"):
        raise InputError("train.launcher: ray is not installed. Install tunegate with its extra [ray].")
    if os.environ.get("RAY_ADDRESS", "local") in ("", "local"):
        raise InputError("train.launcher: ray needs a cluster. Set RAY_ADDRESS to its HOST:PORT, or to auto.")


def _kills_for_memory() -> int:
    """How many processes Linux has killed for lack of memory, also under a container's limit."""
    counters = Path("/proc/vmstat")
    lines = counters.read_text().splitlines() if counters.exists() else []
    return next((int(line.split()[1]) for line in lines if line.startswith("oom_kill ")), 0)
