"""Every row that is read is either kept, or dropped for a reason."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from tunegate.errors import InputError
from tunegate.store import tables
from tunegate.store.files import atomic
from tunegate.wording import counted

DROPS = tables.schema(source=pa.string(), line=pa.int64(), reason=pa.string(), detail=pa.string())
MIN_ROWS = 20
DUPLICATE, NOT_SAMPLED, HELD_OUT_OVERLAP = "duplicate", "not_sampled", "overlaps_validation"
IDENTICAL_PAIR, OTHER_SIZE = "identical_pair", "other_size"
MARKED_BAD, MARKED_TEST, ERASED = "marked_bad", "marked_test", "erased"
UNMARKED, NOT_ASKED, CORRECTED = "unmarked", "not_asked", "corrected"
FILTERED, HIDDEN, CUT_OFF, MARGIN = "filtered", "hidden", "cut_off", "header_or_footer"
SAMPLED, OUTDATED, UNREADABLE, REFUSED = "sampled", "outdated", "unreadable_request", "refused"
NOT_FAULTS = {
    *(SAMPLED, OUTDATED, UNREADABLE, REFUSED),
    *(DUPLICATE, NOT_SAMPLED, HELD_OUT_OVERLAP, IDENTICAL_PAIR, OTHER_SIZE),
    *(MARKED_BAD, MARKED_TEST, ERASED, UNMARKED, NOT_ASKED, CORRECTED),
    *(FILTERED, HIDDEN, CUT_OFF, MARGIN),
}
_NOT_OFFERED = (DUPLICATE, NOT_ASKED, UNMARKED, FILTERED, HIDDEN, SAMPLED)
_QUOTED_DROPS = 5


class RowError(Exception):
    """Why one row cannot be used. A fatal one stops the run, because the fault is not the row's alone."""

    def __init__(self, reason: str, detail: str, *, fatal: bool = False) -> None:
        super().__init__(detail)
        self.reason, self.detail, self.fatal = reason, detail, fatal


def malformed(detail: str) -> RowError:
    return RowError("malformed", detail)


def unsure(detail: str) -> RowError:
    """A fatal error for an ambiguous row, which refuses the whole data."""
    return RowError("malformed", detail, fatal=True)


class Drop(BaseModel):
    source: str
    line: int
    reason: str
    detail: str

    def __str__(self) -> str:
        return f"{place(self.source, self.line)}: {self.detail}"


class Rows(BaseModel):
    read: int
    kept: int
    dropped: dict[str, int]

    @property
    def offered(self) -> int:
        """The usable rows before any were erased, or a sample was drawn."""
        return self.kept + sum(self.dropped.get(reason, 0) for reason in (NOT_SAMPLED, NOT_ASKED, ERASED, OUTDATED))


class Account(BaseModel):
    rows: Rows
    drops: list[Path] = []
    """Tables that give the place and the reason of each dropped row, bar those outside the sample."""
    usable_share: float = 1.0

    @classmethod
    def of(cls, read: int) -> Self:
        return cls(rows=Rows(read=read, kept=read, dropped={}))

    def less(self, drops: Path, not_sampled: int = 0) -> "Account":
        """The account after one step has dropped these rows."""
        counts = tables.read(drops)["reason"].value_counts().to_pylist()
        dropped = Counter({count["values"]: count["counts"] for count in counts})
        faults = sum(count for reason, count in dropped.items() if reason not in NOT_FAULTS)
        # Shares multiply, because a step after sampling sees only the sample.
        share = 1 - faults / max(1, self.rows.kept - sum(dropped[reason] for reason in _NOT_OFFERED))
        dropped[NOT_SAMPLED] += not_sampled
        rows = Rows(
            read=self.rows.read,
            kept=self.rows.kept - dropped.total(),
            dropped=dict(Counter(self.rows.dropped) + dropped),
        )
        return Account(rows=rows, drops=[*self.drops, drops], usable_share=self.usable_share * share)

    def faults(self, most: int | None = None) -> Iterator[Drop]:
        """The dropped rows that someone should look at."""
        table = tables.read(*self.drops)
        is_meant = np.isin(table["reason"].to_numpy(), [DUPLICATE, ERASED, FILTERED, SAMPLED, OUTDATED])
        return islice(map(Drop.model_validate, tables.rows(table, ~is_meant)), most)

    def listing(self) -> Iterator[str]:
        """The faults as JSON Lines."""
        return (drop.model_dump_json() + "\n" for drop in self.faults())

    def settle(self, max_dropped: float, listing: Path, least: int = MIN_ROWS, hint: str = "") -> None:
        """List the faults in a file, and refuse data that has too many of them or too few rows."""
        with atomic(listing) as partial, partial.open("w", encoding="utf-8") as file:
            file.writelines(self.listing())
        counts = ", ".join(f"{count:,} {reason}" for reason, count in self.rows.dropped.items())
        summary = f"{self.rows.read:,} read" + (f"; dropped: {counts}" if counts else "")
        if 1 - self.usable_share > max_dropped + 1e-9:
            problem = f"{1 - self.usable_share:.1%} of the rows are unusable ({summary})."
            remedy = f"Mend them, or raise data.max_dropped, which is {max_dropped:g}."
        elif self.rows.kept < least:
            problem = f"Only {counted(self.rows.kept, 'usable row')} ({summary})."
            remedy = f"It takes at least {least}. {hint}".strip()
        else:
            return
        first = [f"  {drop}" for drop in self.faults(_QUOTED_DROPS + 1)]
        if len(first) > _QUOTED_DROPS:
            first[-1] = f"  … all are listed in {listing}"
        raise UnusableDataError("\n".join([problem, *first, remedy]), self)


class UnusableDataError(InputError):
    def __init__(self, message: str, account: Account | None = None) -> None:
        super().__init__(message)
        self.account = account


def place(source: str, line: int | str) -> str:
    """A row's location, as file:line. A row that is a whole file has the line 0, or its name in the folder `source`."""
    if isinstance(line, str):
        return f"{source}/{line}"
    return f"{source}:{line}" if line else source
