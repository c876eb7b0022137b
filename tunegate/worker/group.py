"""Several workers that do each request together.

They start with the first request and stay for the next ones, since a start takes much longer than a small request.
Requests reach them as numbered files, and their events come back through the launcher.
"""

import gc
import logging
import os
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from datetime import timedelta
from importlib import import_module
from itertools import count
from pathlib import Path
from typing import Any

from tunegate.errors import InputError
from tunegate.store.files import atomic, remove
from tunegate.worker.protocol import Event, RelayedError, Rendezvous, Send, WorkerRequest, perform, reporting

# With these set, transformers and TRL would start a distributed setup of their own.
_LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
_PATIENCE = timedelta(hours=2)  # one worker may still be downloading the model
_POLL_SECONDS = 0.1
_REQUESTS = "requests"


class WorkerGroup:
    """Starts the workers and hands them requests. An error ends them all, and the next request starts new ones."""

    def __init__(self) -> None:
        self._ending = ExitStack()
        self._running: tuple[Iterator[Path], Iterator[Event]] | None = None

    def perform(self, request: WorkerRequest, send: Send) -> Any:
        assert request.rendezvous
        if request.verb == "release":
            return self._end()
        try:
            if not self._running:
                self._running = self._start(request.rendezvous)
            paths, events = self._running
            with atomic(next(paths)) as partial:
                partial.write_text(request.model_dump_json(), encoding="utf-8")
            return _relay_until_result(events, send)
        except Exception:
            self._end()
            raise

    def _start(self, rendezvous: Rendezvous) -> tuple[Iterator[Path], Iterator[Event]]:
        own = rendezvous.model_copy(update={"folder": rendezvous.folder / uuid.uuid4().hex})
        (requests := own.folder / _REQUESTS).mkdir(parents=True)
        events = self._ending.enter_context(import_module(f"tunegate.worker.by_{own.launcher}").launch(own))
        self._ending.callback(remove, requests)  # which tells the workers to end, also on a full disk
        return _numbered(requests), events

    def _end(self) -> None:
        self._running = None
        self._ending.close()


def run_worker(rendezvous: Rendezvous, rank: int, send: Send) -> None:
    """Do one worker's part of each request. Rank 0 reports progress and results, and the other ranks only errors."""
    logging.getLogger("tunegate").setLevel(logging.ERROR if rank else logging.INFO)
    tell: Send = (lambda event: None) if rank else send
    with reporting(send):
        from torch import distributed

        _meet(rendezvous, rank)
        for request in _arriving(rendezvous.folder / _REQUESTS):
            _require_shared(request.shared, rank)
            result = perform(request, tell)
            gc.collect()  # the model would count as memory in use in the next request
            distributed.all_gather_object([None] * distributed.get_world_size(), None)  # all have finished
            tell({"result": result})
        return
    raise ChildProcessError(f"Worker {rank} has failed.")  # the launcher then ends the others, which would wait for it


def _numbered(folder: Path) -> Iterator[Path]:
    return (folder / f"{number}.json" for number in count())


def _arriving(folder: Path) -> Iterator[WorkerRequest]:
    """Each request as it is written, until the folder is removed."""
    with suppress(FileNotFoundError):
        for path in _numbered(folder):
            while path not in folder.iterdir():  # NFS would cache the answer of exists() for up to a minute
                time.sleep(_POLL_SECONDS)
            yield WorkerRequest.model_validate_json(path.read_bytes())


def _relay_until_result(events: Iterable[Event], send: Send) -> Any:
    """Pass the workers' events on, until the result or the first error."""
    for event in events:
        match event:
            case {"result": result}:
                return result
            case {"step": _} | {"log": _}:
                send(event)
            case _:
                raise RelayedError(event)
    raise ChildProcessError("one of its workers ended early")


def _require_shared(paths: Iterable[Path], rank: int) -> None:
    if missing := [path for path in paths if not path.exists()]:
        raise InputError(
            f"Worker {rank} cannot see {missing[0]}.\n"
            "Put the state folder and the model's files on a disk that all nodes share, at the same path."
        )


def _meet(rendezvous: Rendezvous, rank: int) -> None:
    """Start the process group through a file, as torch's own meeting point would listen on every interface."""
    from torch import distributed

    from tunegate.models.hardware import choose_device

    size, device = rendezvous.workers, choose_device()
    _require_shared([rendezvous.folder], rank)
    for name in _LAUNCHER_VARIABLES:
        os.environ.pop(name, None)
    store = distributed.FileStore(str(rendezvous.folder / "store"), size)  # type: ignore[attr-defined]
    store.set(f"device {rank}", f"{device.kind} in {device.precision}")
    if len(set(devices := [store.get(f"device {each}").decode() for each in range(size)])) > 1:
        raise InputError(f"train.workers: the workers need equal devices, one each, and found {', '.join(devices)}.")
    backend = "cpu:gloo,cuda:nccl" if device.kind == "cuda" else "gloo"
    distributed.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_PATIENCE)
