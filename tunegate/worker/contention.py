"""Keeps torch's threads from spinning while other programs need the cores.

Between two kernels, an OpenMP thread spins for the others. That is fastest on an idle machine. On a busy one, it
uses up the time of the very thread that it waits for, and a step takes tens of times as long.

GNU OpenMP reads its spin count only at start-up, but it cuts the spinning short whenever it has more threads than
there are CPUs (see GOMP_SPINCOUNT in its manual). So idle thread pools are kept for as long as the machine is busy.
The threads that compute stay the same, and with them every result.
"""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event, Thread

import psutil
import torch

_INTERVAL_SECONDS, _CALM_INTERVALS = 0.25, 8
_TOLERATED_CORES = 0.3
_PARALLEL_ELEMENTS = 2**20  # enough for torch to share the work among its threads


@contextmanager
def yielding_when_busy() -> Iterator[None]:
    done, threads = Event(), torch.get_num_threads()
    if threads > 1 and psutil.LINUX:
        Thread(target=_watch, args=(threads, done), daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _watch(threads: int, done: Event) -> None:
    cpus = psutil.Process().cpu_affinity()
    is_busy = (load + threads > len(cpus) + _TOLERATED_CORES for load in _load_of_others(cpus, done))
    while any(is_busy):
        with _idle_pools(math.ceil(len(cpus) / (threads - 1))):
            calm = 0
            for busy in is_busy:
                calm = 0 if busy else calm + 1
                if calm == _CALM_INTERVALS:
                    break


def _load_of_others(cpus: list[int], done: Event) -> Iterator[float]:
    """In each interval, how many of these CPUs other processes have kept busy."""

    def seconds() -> tuple[float, float]:
        times = psutil.cpu_times(percpu=True)
        total = sum(each.user + each.nice + each.system for cpu, each in enumerate(times) if cpu in cpus)
        return total - time.process_time(), time.monotonic()

    used, clock = seconds()
    while not done.wait(_INTERVAL_SECONDS):
        (before, then), (used, clock) = (used, clock), seconds()
        yield (used - before) / (clock - then)


@contextmanager
def _idle_pools(count: int) -> Iterator[None]:
    """Keep `count` idle OpenMP thread pools alive during the block.

    A thread gets an OpenMP pool with its first kernel, and keeps it until it ends.
    """
    released = Event()

    def hold_a_pool() -> None:
        torch.ones(_PARALLEL_ELEMENTS)
        released.wait()

    for _ in range(count):
        Thread(target=hold_a_pool, daemon=True).start()
    try:
        yield
    finally:
        released.set()
