"""Knows a document again after an edit, which gives it another id and another group.

The ledger has a sample of the hashes of each record's passages, beside its groups.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from tunegate.data.formats.blocks import Codes, window_hashes
from tunegate.data.sides import Ledger
from tunegate.store import tables
from tunegate.store.tables import Keys, Mask

_ONE_IN = 512
_KNOWN_SHARE = 1 / 3


@dataclass(frozen=True)
class Passages:
    keys: Keys
    owners: Keys
    """For each key, the row that has it."""
    rows: int

    @classmethod
    def of(cls, records: pa.Table, kept: Mask, codes_of: Callable[[Any], Codes]) -> Self:
        keys, counts = bytearray(), []
        for row in tables.rows(records.select(["record"]), kept):
            hashes = window_hashes(codes_of(json.loads(row["record"]))) >> np.uint64(1)
            sample = np.unique(hashes[(hashes < 2**63 // _ONE_IN) | (hashes == hashes.min(initial=2**63))])
            keys += sample.tobytes()
            counts.append(len(sample))
        return cls(np.frombuffer(keys, np.int64), np.repeat(np.arange(len(counts)), counts), len(counts))

    def recognise(self, ids: Keys, groups: Keys, past: Ledger) -> Ledger:
        """The ledger, with each new record on the side where much of its text has been."""
        is_new = ~np.isin(groups, past.held) & ~past.saw(ids, groups)
        trained = is_new & self._much_among(past.trained)
        held = is_new & ~trained & self._much_among(past.held)
        return Ledger(np.union1d(past.trained, ids[trained]), np.union1d(past.held, groups[held]))

    def enter(self, ledger: Ledger, held: Mask) -> Ledger:
        is_held = held[self.owners]
        return Ledger(np.union1d(ledger.trained, self.keys[~is_held]), np.union1d(ledger.held, self.keys[is_held]))

    def _much_among(self, known: Keys) -> Mask:
        found = np.bincount(self.owners, np.isin(self.keys, known), self.rows)
        much: Mask = (found > 0) & (found >= _KNOWN_SHARE * np.bincount(self.owners, minlength=self.rows))
        return much
