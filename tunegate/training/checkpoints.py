"""Tells whole checkpoints from those that a crash cut short."""

from pathlib import Path

from tunegate.store.files import Stored, flush, remove
from tunegate.training.job import Curves

_SEAL = "tunegate_checkpoint.json"


class Tally(Stored):
    """What a run has done so far. Written last into a checkpoint, it also marks that as whole."""

    steps: int = 0
    seconds: float = 0.0
    tokens: int = 0
    curves: Curves = Curves()


def seal(checkpoint: Path, tally: Tally, kept: int) -> None:
    """Mark a checkpoint as whole, and only then let an older one go."""
    flush(checkpoint)
    tally.write(checkpoint / _SEAL)
    for older in _whole(checkpoint.parent)[:-kept]:
        discard(older)


def discard(checkpoint: Path) -> None:
    """The seal goes first, so that what a crash leaves of the rest does not pass for whole."""
    remove(checkpoint / _SEAL)
    remove(checkpoint)


def last_whole(folder: Path) -> tuple[Path | None, Tally]:
    """The checkpoint to resume from. Torn ones are removed."""
    whole = _whole(folder)
    for torn in {*folder.glob("checkpoint-*")} - {*whole}:
        remove(torn)
    return (whole[-1], Tally.read(whole[-1] / _SEAL)) if whole else (None, Tally())


def _whole(folder: Path) -> list[Path]:
    found = [seal.parent for seal in folder.glob(f"checkpoint-*/{_SEAL}")]
    return sorted(found, key=lambda checkpoint: int(checkpoint.name.rpartition("-")[2]))
