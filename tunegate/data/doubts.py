"""What is allowed in the data, and probably not meant."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator

from tunegate.data.accounting import place
from tunegate.data.ingest import Records
from tunegate.data.split import Sides
from tunegate.store import tables
from tunegate.wording import counted

_FEW_HELD_OUT = 20
_MOST_LABELS, _LONGEST_LABEL = 1000, 80
_LISTED = 10


def doubts(records: Records, sides: Sides) -> list[str]:
    found = list(_stray_spellings(records))[:_LISTED]
    if (held := sides.counts()["validation"]) < _FEW_HELD_OUT:
        remedy = "raise split.validation early: a row that a champion has trained on is never held out"
        found.append(
            f"With {counted(held, 'held-out row')}, the gate can prove only a large improvement. "
            + (f"Add rows, or {remedy}." if records.given is None else "Add rows to data.validation_source.")
        )
    return found


def _stray_spellings(records: Records) -> Iterator[str]:
    """Where the answers are labels: those that differ from a more common one only in case or spacing."""
    counts, first_at = Counter[str](), dict[str, str]()
    for row in tables.rows(tables.read(records.table).select(["record", "source", "line"])):
        record = json.loads(row["record"])
        if "messages" not in record or len(counts) > _MOST_LABELS:
            return
        counts[answer := record["messages"][-1]["content"]] += 1
        first_at.setdefault(answer, place(row["source"], row["line"]))
    alike: dict[str, list[str]] = defaultdict(list)
    for answer, _ in counts.most_common():
        if len(answer) <= _LONGEST_LABEL:
            alike["".join(answer.casefold().split())].append(answer)
    for usual, *others in alike.values():
        for other in others:
            yield (
                f'The answer "{other}" ({counted(counts[other], "row")}, first at {first_at[other]}) is trained '
                f'apart from "{usual}" ({counted(counts[usual], "row")}).'
            )
