"""Scores of several models on the same rows."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tunegate.store import tables
from tunegate.store.tables import Keys, Mask

SCORES = tables.schema(model=pa.string(), id=pa.int64(), group=pa.int64(), loss=pa.float64(), weight=pa.int64())
CANDIDATE, CHAMPION, BASE = "candidate", "champion", "base"
Values = NDArray[np.float64]


@dataclass(frozen=True)
class Scores:
    groups: Keys
    weights: Values
    """The candidate's trained tokens in each row. One scale for all keeps models with other tokenizers comparable."""
    losses: dict[str, Values]
    """For each model, each row's summed loss. NaN where a score is missing."""

    def __len__(self) -> int:
        return len(self.groups)

    def mean(self, model: str) -> float:
        return float(self.losses[model].sum() / self.weights.sum()) if len(self) else float("nan")

    def only(self, rows: Mask) -> "Scores":
        return Scores(self.groups[rows], self.weights[rows], {m: values[rows] for m, values in self.losses.items()})

    @classmethod
    def read(cls, scores: Path, records: Path, models: list[str]) -> Self:
        """The scores of the rows in `records`, less any row that the champion's template cannot render."""
        found = {(row["model"], row["id"]): row for row in tables.rows(tables.read(scores))}
        rows = list(tables.rows(tables.read(records).select(["id", "group"])))
        rows = [row for row in rows if CHAMPION not in models or (CHAMPION, row["id"]) in found]

        def column(model: str, name: str) -> Values:
            return np.array([found.get((model, row["id"]), {}).get(name, np.nan) for row in rows], np.float64)

        groups = np.array([row["group"] for row in rows], np.int64)
        return cls(groups, column(CANDIDATE, "weight"), {model: column(model, "loss") for model in models})
