"""What differs between the rows and the settings that two versions were made from."""

from collections import Counter
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from tunegate.data.accounting import place
from tunegate.records import Row, answer_of, gist, key, masked, record_of, records_of, serialize
from tunegate.registry.version import VersionFolder
from tunegate.store import tables
from tunegate.store.tables import Keys
from tunegate.wording import excerpt, flattened

_NOT_ABOUT_TRAINING = ("gate.", "gc.", "publish", "schedule", "notify")
_TRIED_ROWS, _TRIED_LABELS = 20_000, 1000


class ChangedRow(BaseModel):
    place: str
    prompt: str
    answer: str
    earlier_answer: str | None = None
    """What a relabelled row's answer was, if that was one of the other rows' answers."""


class Changes(BaseModel):
    before: int
    unchanged: int
    added: int
    relabelled: int
    """Rows that took the place of a row with the same prompt."""
    removed: int
    samples: dict[str, list[ChangedRow]]
    """Some of the added, relabelled and removed rows. A version keeps only the text of its held-out rows."""
    settings: dict[str, tuple[str, str]]

    @classmethod
    def between(cls, earlier: VersionFolder, later: VersionFolder, today: Path | None, most: int) -> Self:
        """`today` is a table of records in which to look up the rows' text, for at most `most` of each kind."""
        old, new = earlier.inventory(), later.inventory()
        ids = {"added": new.ids[new.added_since(old)], "relabelled": new.ids[new.replacing(old)]}
        ids["removed"] = old.ids[old.added_since(new)]
        known = tables.read(*filter(None, [today, later.held_out, earlier.held_out]))
        replaced = set(old.ids[old.replacing(new)].tolist())
        labels = _commonest_answers(known) if replaced else []

        redacted = later.report().redacted

        def sample(row: Row) -> ChangedRow:
            record = masked(record_of(row), redacted)[0]  # the earlier version may have its rows unmasked
            prompt, answer = (excerpt(text, 300) for text in gist(record))
            was = next((label for label in labels if _id_with(record, label) in replaced), None)
            return ChangedRow(place=place(row["source"], row["line"]), prompt=prompt, answer=answer, earlier_answer=was)

        before, after = _settings(earlier), _settings(later)
        return cls(
            before=len(old.ids),
            unchanged=int((~new.absent_from(old)).sum()),
            **{kind: len(each) for kind, each in ids.items()},
            samples={kind: list(map(sample, _rows_among(known, each, most))) for kind, each in ids.items()},
            settings={
                name: (excerpt(before.get(name, "null"), 200), excerpt(after.get(name, "null"), 200))
                for name in before | after
                if before.get(name, "null") != after.get(name, "null") and not name.startswith(_NOT_ABOUT_TRAINING)
            },
        )

    def sentence(self) -> str:
        counts = {"added": self.added, "relabelled": self.relabelled, "removed": self.removed}
        if not any(counts.values()):
            return f"The {self.unchanged:,} rows are the same."
        listed = ", ".join(f"{count:,} {what}" for what, count in counts.items())
        return f"Rows: {listed}, {self.unchanged:,} unchanged. There were {self.before:,}."


def _settings(folder: VersionFolder) -> dict[str, str]:
    report = folder.report()
    origin = {"start_from": str(report.origin)} if report.origin else {}
    return {"data.redact": "[]"} | dict(flattened(report.settings)) | {"model.revision": report.base.revision} | origin


def _rows_among(known: pa.Table, ids: Keys, most: int) -> list[Row]:
    have = tables.keys(known, "id")
    rows = tables.rows(known, np.isin(have, np.intersect1d(have, ids)[:most]))
    found = {row["id"]: row for row in reversed(list(rows))}  # the first table has the row's present place
    return sorted(found.values(), key=lambda row: (row["source"], row["line"]))


def _commonest_answers(known: pa.Table) -> list[str]:
    answers = Counter(answer_of(record) for record in islice(records_of(known), _TRIED_ROWS))
    return [answer for answer, _ in answers.most_common(_TRIED_LABELS) if answer]


def _id_with(record: Any, answer: str) -> int | None:
    """The id that the record would have with this answer. An id is a hash, so trying answers finds an earlier one."""
    if "messages" not in record:
        return None
    *before, last = record["messages"]
    return key(serialize(record | {"messages": [*before, last | {"content": answer}]}))
