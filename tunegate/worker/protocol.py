"""The requests that a worker process gets, and the events that it answers with: steps, lines of the log, and an end."""

import gc
import json
import logging
import os
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Literal

from pydantic import BaseModel, TypeAdapter, validate_call

from tunegate.errors import InputError, TunegateError, explained, is_out_of_memory
from tunegate.methods import method
from tunegate.methods.scoring import ScoreJob
from tunegate.training.job import SizingJob, TrainJob

Event = dict[str, Any]
Send = Callable[[Event], None]
Verb = Literal[
    "train",
    "score",
    "export",
    "run the encoder",
    "size up the examples",
    "size up the cluster",
    "find a device",
    "release",
]


class Rendezvous(BaseModel):
    """Where and how several workers meet."""

    workers: int
    jobs: int = 1
    """How many such groups of workers run side by side."""
    launcher: str
    folder: Path
    """Where the workers' file store and their requests go."""
    log: Path


class WorkerRequest(BaseModel):
    method: str
    verb: Verb
    job: Any
    rendezvous: Rendezvous | None = None
    shared: list[Path] = []
    """The paths that each of several workers must be able to see."""
    function: str | None = None
    """The function that takes the job, as `module:name`."""


class RelayedError(Exception):
    """Carries the event in which one of several workers reported its error."""


def to_standard_output() -> Send:
    """A function that sends events to standard output. From then on, whatever libraries print goes to the log."""
    stream = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    return lambda event: print(json.dumps(event) + "\n", end="", file=stream, flush=True)


def perform(request: WorkerRequest, send: Send) -> Any:
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "true"  # or transformers asks the Hub to convert the user's model
    from tunegate.worker.contention import yielding_when_busy

    with yielding_when_busy():
        return _result(request, send)


def _result(request: WorkerRequest, send: Send) -> Any:
    chosen = method(request.method)
    gc.collect()  # an earlier job's model would count as memory in use
    match request.verb:
        case "train":
            from tunegate.training.loop import train

            job = TrainJob.model_validate(request.job)
            return train(
                job, chosen.make_recipe, lambda step: send({"step": step.model_dump(mode="json")})
            ).model_dump()
        case "score":
            return chosen.score(ScoreJob.model_validate(request.job))
        case "size up the examples":
            from tunegate.methods.chat.planning import longest_fitting_here

            return longest_fitting_here(SizingJob.model_validate(request.job))
        case "export" | "run the encoder" | "size up the cluster":
            assert request.function
            return TypeAdapter(Any).dump_python(validate_call(resolve_name(request.function))(request.job), mode="json")
        case "find a device":
            from tunegate.models.hardware import choose_device

            return str(choose_device())


@contextmanager
def reporting(send: Send) -> Iterator[None]:
    """Sends tunegate's log, and an error that ends the block."""

    class Relay(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            send({"log": record.getMessage(), "level": record.levelno})

    logger = logging.getLogger("tunegate")
    handler = Relay(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    except RelayedError as error:
        send(error.args[0])
    except TunegateError as error:
        send({"refusal": str(error), "bad_input": isinstance(error, InputError)})
    except Exception as error:
        with suppress(OSError):  # the log may be on a full disk
            traceback.print_exc()
        send({"crash": explained(error), "out_of_memory": is_out_of_memory(error)})
    finally:
        logger.removeHandler(handler)
