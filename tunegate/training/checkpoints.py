"""Tells whole checkpoints from those that a crash cut short."""

from pathlib import Path

from tunegate.methods.jobs import Curves
from tunegate.store.files import Stored, flush, remove

_SEAL = "tunegate_checkpoint.json"


class Tally(Stored):
    """What a run has done so far. Written last into a checkpoint, it also marks that as whole."""

    steps: int = 0
    seconds: float = 0.0
    tokens: int = 0
    curves: Curves = Curves()


def seal(checkpoint: Path, tally: Tally) -> None:
    flush(checkpoint)
    tally.write(checkpoint / _SEAL)


def last_whole(folder: Path) -> tuple[Path | None, Tally]:
    """The checkpoint to resume from. Torn ones are removed, so that they never push out a whole one."""
    whole: list[tuple[Path | None, Tally]] = [(None, Tally())]
    for checkpoint in folder.glob("checkpoint-*"):
        if (checkpoint / _SEAL).exists():
            whole.append((checkpoint, Tally.read(checkpoint / _SEAL)))
        else:
            remove(checkpoint)
    return max(whole, key=lambda found: found[1].steps)
