"""Decides which rows are held out."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa

from tunegate.errors import InputError
from tunegate.store import tables
from tunegate.store.tables import Keys, Mask

MIN_HELD_OUT_GROUPS = 2
_LEDGER = tables.schema(key=pa.int64(), trained=pa.bool_())


def _no_keys() -> Keys:
    return np.empty(0, np.int64)


@dataclass(frozen=True)
class Ledger:
    """What a version and the champions before it did with each group."""

    trained: Keys = field(default_factory=_no_keys)
    """Groups, and also the ids of their rows, which still tell after `split.group_by` has changed."""
    held: Keys = field(default_factory=_no_keys)
    """Groups that stay held out, even if they were only chosen to top up a small set."""

    def saw(self, ids: Keys, groups: Keys) -> Mask:
        """The rows whose group has been trained on."""
        return np.isin(groups, groups[np.isin(ids, self.trained) | np.isin(groups, self.trained)])

    def with_trained(self, keys: Keys) -> "Ledger":
        return Ledger(np.union1d(self.trained, keys), self.held)

    def store(self, folder: Path) -> Path:
        keys = np.concatenate([self.trained, self.held])
        batch = pa.record_batch([keys, np.arange(len(keys)) < len(self.trained)], schema=_LEDGER)
        return tables.store(folder, _LEDGER, [batch])

    @classmethod
    def read(cls, path: Path) -> Self:
        table = tables.read(path)
        keys, trained = tables.keys(table, "key"), table["trained"].to_numpy()
        return cls(keys[trained], keys[~trained])


def hold_out(
    ids: Keys, groups: Keys, past: Ledger, *, share: float, most: int | None = None, given: Mask | None = None
) -> tuple[Mask, Ledger]:
    """Which rows are held out, and the ledger that follows. `given` marks rows that the user holds out."""
    seen = past.saw(ids, groups)
    if given is not None:
        held = given
    else:
        chosen = np.unique(groups[groups < share * 2**63])[:most]
        held = ~seen & np.isin(groups, np.union1d(chosen, past.held))
        shortfall = max(0, MIN_HELD_OUT_GROUPS - len(np.unique(groups[held])))
        held |= np.isin(groups, np.unique(groups[~held & ~seen])[:shortfall])
    if held.all():
        raise InputError(
            f"Nothing is left to train on: the rows form {len(np.unique(groups))} group(s), and all are held out.\n"
            "Rows that open with the same prompt share a group. Name a finer one in split.group_by, or add rows."
        )
    if len(np.unique(groups[held & ~seen])) < MIN_HELD_OUT_GROUPS:
        raise InputError(
            f"Fewer than {MIN_HELD_OUT_GROUPS} groups of rows can be held out that the champion has not trained on.\n"
            f"Add new rows to data.{'source' if given is None else 'validation_source'}."
        )
    trained = np.unique(np.concatenate([past.trained, groups[~held], ids[~held]]))
    return held, Ledger(trained, np.union1d(past.held, groups[held]))


def set_aside(groups: Keys, share: float, most: int | None) -> Mask:
    """The training rows that early stopping watches. They come from the end of the hashes that is never held out."""
    distinct = np.unique(groups)
    if len(distinct) <= MIN_HELD_OUT_GROUPS or distinct[0] >= (1 - share) * 2**63:
        raise InputError("train.early_stopping would leave nothing to train on. Lower its share, or add rows.")
    count = min(int((distinct >= (1 - share) * 2**63).sum()), most or len(distinct))
    return np.isin(groups, distinct[-max(count, MIN_HELD_OUT_GROUPS) :])
