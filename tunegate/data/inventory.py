"""Which rows a version was made from, and how that differs from another's."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa

from tunegate.store import tables
from tunegate.store.tables import Keys, Mask

_INVENTORY = tables.schema(id=pa.int64(), group=pa.int64())


@dataclass(frozen=True)
class Inventory:
    ids: Keys
    groups: Keys

    def store(self, folder: Path) -> Path:
        return tables.store(folder, _INVENTORY, [pa.record_batch([self.ids, self.groups], schema=_INVENTORY)])

    @classmethod
    def read(cls, path: Path) -> Self:
        table = tables.read(path)
        return cls(tables.keys(table, "id"), tables.keys(table, "group"))

    def absent_from(self, other: "Inventory") -> Mask:
        return ~np.isin(self.ids, other.ids)

    def replacing(self, earlier: "Inventory") -> Mask:
        """The new rows whose group has lost a row: as a rule, an old prompt with another answer."""
        return self.absent_from(earlier) & np.isin(self.groups, earlier.groups[earlier.absent_from(self)])
