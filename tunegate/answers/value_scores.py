"""Precision, recall and F1 of the values in JSON answers. A null is no value, so a right one earns nothing."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple, Self

from scipy.special import betaincinv

from tunegate.answers.spelling import fields_of

_EMPTY = ("null", '""', "{}", "[]")
_NO_OBJECT = "(not an object)"
_TAIL = 0.025
Value = tuple[str, str]
"""A field's path, and a value of it as JSON."""


def is_null(value: str) -> bool:
    """Whether a value's JSON says that there is none."""
    return value in _EMPTY


def values_of(answer: str) -> set[Value]:
    """Each item of a list counts by itself. An answer that is no object is one value."""
    if (fields := fields_of(answer)) is None:
        return {(_NO_OBJECT, answer.strip())}
    found = set()
    for path, value in fields.items():
        items = [json.dumps(item, ensure_ascii=False) for item in json.loads(value)] if value[0] == "[" else [value]
        found |= {(path, item) for item in items if not is_null(item)}
    return found


class Share(NamedTuple):
    value: float
    low: float
    high: float

    @classmethod
    def of(cls, hits: int, total: int, rows: int) -> Self | None:
        """With a 95% Clopper-Pearson interval, in which the values of one row count as one observation."""
        if not total:
            return None
        right, wrong = hits / total * rows, (total - hits) / total * rows
        low = betaincinv(right, wrong + 1, _TAIL) if right else 0.0
        return cls(hits / total, low, betaincinv(right + 1, wrong, 1 - _TAIL) if wrong else 1.0)

    def __str__(self) -> str:
        return "{} ({} to {})".format(*(f"{each:.1%}" if 0.995 <= each < 1 else f"{each:.0%}" for each in self))


class ValueScores(NamedTuple):
    """A score is None if there is nothing to measure it on."""

    expected: int
    precision: Share | None
    recall: Share | None
    f1: Share | None

    @classmethod
    def of(cls, rows: Collection[tuple[set[Value], set[Value]]]) -> Self:
        """From each row's values as they should be, and as they were given."""
        hits = sum(len(wanted & given) for wanted, given in rows)

        def share(sets: Iterable[set[Value]]) -> Share | None:
            sizes = [len(each) for each in sets if each]
            return Share.of(hits, sum(sizes), len(sizes))

        jaccard = share(wanted | given for wanted, given in rows)
        return cls(
            expected=sum(len(wanted) for wanted, _ in rows),
            precision=share(given for _, given in rows),
            recall=share(wanted for wanted, _ in rows),
            f1=jaccard and Share(*(2 * each / (1 + each) for each in jaccard)),
        )

    @classmethod
    def overall(cls, expected: Iterable[str], given: Iterable[str]) -> Self:
        return cls.of(list(zip(map(values_of, expected), map(values_of, given), strict=True)))

    @classmethod
    def by_field(cls, expected: Sequence[str], given: Sequence[str]) -> dict[str, Self]:
        rows = defaultdict[str, list[tuple[set[Value], set[Value]]]](list)
        for wanted, own in zip(map(values_of, expected), map(values_of, given), strict=True):
            for path in {path for path, _ in wanted | own}:
                rows[path].append(({v for v in wanted if v[0] == path}, {v for v in own if v[0] == path}))
        return {path: cls.of(rows[path]) for path in sorted(rows)}
