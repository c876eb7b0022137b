"""Keeps the last few checkpoints, and tells complete ones from those that a crash cut short."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from tunegate.errors import brief
from tunegate.store.files import Stored, flush, remove
from tunegate.training.job import Curves

logger = logging.getLogger(__name__)
_STATE = "tunegate_checkpoint.json"


class TrainerState(Stored):
    """What a run has done so far. This file is written last, so it also marks a checkpoint as complete."""

    steps: int = 0
    seconds: float = 0.0
    tokens: int = 0
    precision: str | None = None
    is_paused: bool = False
    """Whether the run has stopped here on purpose."""
    curves: Curves = Curves()


def latest(folder: Path) -> tuple[Path | None, TrainerState]:
    """The checkpoint to resume from. Incomplete ones are removed."""
    complete = _complete(folder)
    for torn in {*folder.glob("checkpoint-*")} - {*complete}:
        remove(torn)
    return (complete[-1], TrainerState.read(complete[-1] / _STATE)) if complete else (None, TrainerState())


@contextmanager
def writing(folder: Path, state: TrainerState, kept: int) -> Iterator[Path]:
    """The folder for a new checkpoint. If writing fails, as on a full disk, older ones stay and training goes on."""
    checkpoint = folder / f"checkpoint-{state.steps}"
    try:
        checkpoint.mkdir(parents=True, exist_ok=True)
        yield checkpoint
        flush(checkpoint)
        state.write(checkpoint / _STATE)
        for older in _complete(folder)[:-kept]:
            _discard(older)
    except (OSError, RuntimeError, SafetensorError) as error:  # torch and safetensors hide the OSError
        _discard(checkpoint)
        logger.warning("A checkpoint could not be written, and training goes on: %s", brief(error))


def _discard(checkpoint: Path) -> None:
    """Delete a checkpoint, its state file first, so that a crash cannot leave a partial one that looks complete."""
    remove(checkpoint / _STATE)
    remove(checkpoint)


def _complete(folder: Path) -> list[Path]:
    found = [state.parent for state in folder.glob(f"checkpoint-*/{_STATE}")]
    return sorted(found, key=lambda checkpoint: int(checkpoint.name.rpartition("-")[2]))
