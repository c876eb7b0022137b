"""What has changed in the data and the settings between the champion and the candidate."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Self

import numpy as np

from tunegate.champion.version import VersionFolder
from tunegate.data.accounting import place
from tunegate.data.records import gist
from tunegate.evaluation.papers import record_of
from tunegate.store import tables
from tunegate.store.tables import Keys
from tunegate.wording import excerpt, flattened

_SAMPLES = 4
_NOT_ABOUT_TRAINING = ("gate.", "gc.", "publish", "schedule", "notify")


@dataclass(frozen=True)
class Sample:
    place: str
    prompt: str
    answer: str


@dataclass(frozen=True)
class Changes:
    before: int
    unchanged: int
    added: int
    edited: int
    removed: int
    samples: dict[str, list[Sample]]
    """Some of the added rows, and some of the edited ones."""
    settings: dict[str, tuple[str, str]]

    @classmethod
    def between(cls, champion: VersionFolder, candidate: VersionFolder, records: Path) -> Self:
        old, new = champion.inventory(), candidate.inventory()
        fresh, edited = new.absent_from(old), new.replacing(old)
        before, after = (_settings(folder) for folder in (champion, candidate))
        return cls(
            before=len(old.ids),
            unchanged=int((~fresh).sum()),
            added=int((fresh & ~edited).sum()),
            edited=int(edited.sum()),
            removed=int((old.absent_from(new) & ~old.replacing(new)).sum()),
            samples={
                "added": list(_samples(records, new.ids[fresh & ~edited])),
                "edited": list(_samples(records, new.ids[edited])),
            },
            settings={
                key: (excerpt(before.get(key, "null"), 200), excerpt(after.get(key, "null"), 200))
                for key in before | after
                if before.get(key, "null") != after.get(key, "null") and not key.startswith(_NOT_ABOUT_TRAINING)
            },
        )

    def sentence(self) -> str:
        counts = {"added": self.added, "edited": self.edited, "removed": self.removed}
        if not any(counts.values()):
            return f"The {self.unchanged:,} rows are the same."
        listed = ", ".join(f"{count:,} {what}" for what, count in counts.items())
        return f"Rows: {listed}, {self.unchanged:,} unchanged. The champion had {self.before:,}."


def _settings(folder: VersionFolder) -> dict[str, str]:
    report = folder.report()
    origin = {"start_from": str(report.origin)} if report.origin else {}
    return dict(flattened(report.settings)) | {"model.revision": report.base.revision} | origin


def _samples(records: Path, ids: Keys) -> Iterator[Sample]:
    table = tables.read(records)
    for row in islice(tables.rows(table, np.isin(tables.keys(table, "id"), np.sort(ids)[:_SAMPLES])), _SAMPLES):
        yield Sample(place(row["source"], row["line"]), *(excerpt(text, 300) for text in gist(record_of(row))))
