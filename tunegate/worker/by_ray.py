"""Launches several workers on the Ray cluster in RAY_ADDRESS."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from importlib.metadata import version

import ray
from ray.train import RunConfig, ScalingConfig, get_context
from ray.train.v2.api.config import FailureConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.util.queue import Empty, Queue

from tunegate.errors import InputError
from tunegate.worker.group import run_worker
from tunegate.worker.protocol import Event, Rendezvous

_WAITS = 30  # one-minute waits for a busy cluster. Ray's default is to wait forever.
_TIDYING_SECONDS = 30


@contextmanager
def launch(rendezvous: Rendezvous) -> Iterator[Iterator[Event]]:
    """Yields the workers' events. Ray ends the workers when this process does."""
    ray.init(ignore_reinit_error=True)
    queue = Queue(actor_options={"num_cpus": 0})
    text = rendezvous.model_dump_json()
    own_version = version("tunegate")

    def run_rank() -> None:
        if version("tunegate") != own_version:
            problem = f"A Ray node has tunegate {version('tunegate')}. Install {own_version} there."
            return queue.put({"refusal": problem, "bad_input": True})
        return run_worker(Rendezvous.model_validate_json(text), get_context().get_world_rank(), queue.put)

    # Not TorchTrainer, whose rendezvous store listens on every network interface.
    trainer = DataParallelTrainer(
        run_rank,
        scaling_config=scaling(rendezvous.workers, _nodes(), rendezvous.jobs),
        run_config=RunConfig(
            storage_path=str(rendezvous.folder), failure_config=FailureConfig(controller_failure_limit=_WAITS)
        ),
    )
    fitting = ThreadPoolExecutor(1).submit(trainer.fit)

    def events() -> Iterator[Event]:
        while not (fitting.done() and queue.empty()):
            with suppress(Empty):
                yield queue.get(timeout=1)
        fitting.result()

    try:
        yield events()
    finally:  # or on a cluster without a dashboard, each job would leave one of Ray's processes behind
        wait([fitting], _TIDYING_SECONDS)


def jobs_at_once(rendezvous: Rendezvous) -> int:
    ray.init(ignore_reinit_error=True)
    return max(1, sum(_devices(_nodes())[1]) // rendezvous.workers)


def _nodes() -> list[dict[str, float]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _devices(nodes: list[dict[str, float]]) -> tuple[str, list[int]]:
    kind = "GPU" if any(node.get("GPU") for node in nodes) else "CPU"
    return kind, [int(node.get(kind, 0)) for node in nodes]


def scaling(workers: int, nodes: list[dict[str, float]], jobs: int = 1) -> ScalingConfig:
    """The resources of each worker: a GPU if the cluster has any, and otherwise as many cores as its nodes can give."""
    kind, counts = _devices(nodes)
    if sum(counts) < workers:  # Ray would wait for ever
        raise InputError(f"train.workers is {workers}, and the Ray cluster's number of {kind}s is {sum(counts)}.")
    if kind == "GPU":
        return ScalingConfig(num_workers=workers, use_gpu=True)
    shares = range(1, max(counts) + 1)
    cores = max((share for share in shares if sum(count // share for count in counts) >= workers * jobs), default=1)
    return ScalingConfig(num_workers=workers, resources_per_worker={"CPU": cores})
