"""Precision, recall and F1 of the values in JSON answers. A null is no value, so a right one earns nothing."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple, Self

from scipy.special import betaincinv

from tunegate.answers.schemas import DEEPEST
from tunegate.answers.spelling import canonical_json, dotted, json_object

_EMPTY = ("null", '""', "{}", "[]")
_NO_OBJECT = "(not an object)"
_TAIL = 0.025
Value = tuple[str, str]
"""A field's path, and one of its values with its place in the answer."""
Pair = tuple[set[Value], set[Value]]
"""A row's values as they should be, and as they were given."""
Object = dict[str, Any]


def is_null(value: str) -> bool:
    """Whether a value's JSON says that there is none."""
    return value in _EMPTY


def paired_values(expected: str, given: str) -> Pair:
    """The values of two answers, in which those that agree are equal. An answer that is no object is one value."""
    objects = json_object(expected), json_object(given)
    found = _paired(objects[0], objects[1], [])
    for values, answer, own in zip(found, (expected, given), objects, strict=True):
        if own is None:
            values.add((_NO_OBJECT, answer.strip()))
    return found


def _paired(wanted: Any, given: Any, path: list[str]) -> Pair:
    """Each item of a list counts by itself, in any order, and an object's fields count one by one."""
    found: Pair = set(), set()
    objects = list[Object](), list[Object]()
    for side, values, own in zip((wanted, given), found, objects, strict=True):
        repeats = Counter[str]()
        for item in side if isinstance(side, list) else [side]:
            if isinstance(item, dict) and len(path) < DEEPEST:
                own.append(item)
            elif not is_null(text := canonical_json(item)):
                repeats[text] += 1
                values.add((dotted(path), f"{repeats[text]} {text}"))
    for number, (one, other) in enumerate(_matched(*objects)):
        for name in one.keys() | other.keys():
            for values, inner in zip(found, _paired(one.get(name), other.get(name), [*path, name]), strict=True):
                values |= {(field, f"{number} {value}") for field, value in inner}
    return found


def _matched(wanted: list[Object], given: list[Object]) -> Iterable[tuple[Object, Object]]:
    """The objects in pairs, so that the most fields agree. One that is left over gets an empty partner."""
    count = max(len(wanted), len(given))
    wanted, given = ([*own, *[{}] * (count - len(own))] for own in (wanted, given))
    if count > 1:
        from scipy.optimize import linear_sum_assignment  # slow to import

        ours, theirs = (list(map(_filled, own)) for own in (wanted, given))
        _, order = linear_sum_assignment([[len(one & other) for other in theirs] for one in ours], maximize=True)
        given = [given[at] for at in order]
    return zip(wanted, given, strict=True)


def _filled(item: Object) -> set[tuple[str, str]]:
    return {(name, text) for name, value in item.items() if not is_null(text := canonical_json(value))}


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
    def of(cls, rows: Collection[Pair]) -> Self:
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
        return cls.of([paired_values(*row) for row in zip(expected, given, strict=True)])

    @classmethod
    def by_field(cls, expected: Sequence[str], given: Sequence[str]) -> dict[str, Self]:
        rows = defaultdict[str, list[Pair]](list)
        for wanted, own in map(paired_values, expected, given):
            for path in {path for path, _ in wanted | own}:
                rows[path].append(({v for v in wanted if v[0] == path}, {v for v in own if v[0] == path}))
        return {path: cls.of(rows[path]) for path in sorted(rows)}
