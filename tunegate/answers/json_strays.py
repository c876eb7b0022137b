"""The keys and types that have strayed into some JSON answers, as when two exports name one field differently."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from tunegate.answers.inferred_schemas import FEWEST_REPEATS, MOST_KEYS, KeyPath, Objects
from tunegate.answers.schemas import DEEPEST, type_of
from tunegate.answers.spelling import dotted
from tunegate.wording import quoted

_USUAL_TYPE_SHARE, _REPLACED_SHARE, _ALIKE_SHARE = 2 / 3, 0.8, 0.7
_FEWEST_MEETINGS = 5  # two keys that would be in this many rows together by chance, and are in none, exclude each other
_ITEM = "[]"


class Strays:
    """The keys that stand in for a usual one, and the types that a field has by exception.

    Neither is a stray if another field tells those rows from the others, as `kind` does in a tagged union.
    """

    def __init__(self, sample: Objects) -> None:
        self._keys, self._types = dict[KeyPath, str](), dict[tuple[KeyPath, str], str]()
        by_path = defaultdict[KeyPath, list[dict[str, Any]]](list)
        for path, value in (node for each in sample for node in _nodes(each)):
            if isinstance(value, dict):
                by_path[path].append(value)
        for path, objects in by_path.items():
            for name, count in Counter(name for each in objects for name in each).most_common(MOST_KEYS):
                if count < len(objects):
                    self._find_stand_ins(path, name, objects)
                self._find_types(path, name, [each for each in objects if each.get(name) is not None])

    def fault(self, answer: dict[str, Any]) -> str | None:
        for path, value in _nodes(answer) if self._keys or self._types else ():
            if usual := self._keys.get(path):
                return (
                    f"the key {quoted(_shown(path))} stands where other rows have {quoted(usual)}. "
                    "Map it in data.rename, or list both in data.schema"
                )
            if usual := self._types.get((path, _kind(value))):
                return (
                    f"the field {quoted(_shown(path))} has the type {_kind(value)}, and in most rows {usual}. "
                    "Change the rows, or allow both in data.schema"
                )
        return None

    def _find_stand_ins(self, path: KeyPath, name: str, objects: Objects) -> None:
        """A stand-in is rarer than the usual key, and never beside it.

        If it is all that its rows differ in, its values need only look alike. Otherwise they must be the same ones.
        """
        having, lacking = [each for each in objects if name in each], [each for each in objects if name not in each]
        beside = set[str]().union(*having)
        always = beside.intersection(*having) - {name}
        swapped = sum(len(each.keys() - beside) == 1 and always <= each.keys() for each in lacking)
        is_swapped = always and len(having) >= len(lacking) and swapped >= _REPLACED_SHARE * len(lacking)
        usual = [each[name] for each in having if each[name] is not None]
        for key, count in Counter(key for each in lacking for key in each.keys() - beside).most_common(MOST_KEYS):
            odd = [each for each in lacking if key in each]
            values = [each[key] for each in odd if each[key] is not None]
            if is_swapped:
                stands_in = (count, name) < (len(having), key) and _are_among(values, usual, _look)
            else:
                is_apart = 2 * count <= len(having) and count * len(having) >= _FEWEST_MEETINGS * len(objects)
                is_varied = len(set(map(repr, values))) >= FEWEST_REPEATS
                stands_in = is_apart and is_varied and _are_among(values, usual, repr)
            if stands_in and not _is_tagged(having, odd, name):
                self._keys[*path, key] = name

    def _find_types(self, path: KeyPath, name: str, objects: Objects) -> None:
        by_kind = defaultdict[str, list[dict[str, Any]]](list)
        for each in objects:
            by_kind[_kind(each[name])].append(each)
        for usual, own in by_kind.items():
            if len(own) > _USUAL_TYPE_SHARE * len(objects) and len(own) >= FEWEST_REPEATS:
                odd = (kind for kind in by_kind.keys() - {usual} if not _is_tagged(own, by_kind[kind], name))
                self._types |= {((*path, name), kind): usual for kind in odd}


def _are_among(values: list[Any], usual: list[Any], by: Callable[[Any], Hashable]) -> bool:
    known = set(map(by, usual))
    return sum(by(each) in known for each in values) >= _ALIKE_SHARE * len(values)


def _look(value: Any) -> Hashable:
    """A value's type, and whether a text has digits and letters."""
    text = value if isinstance(value, str) else ""
    return type_of(value), any(map(str.isdigit, text)), any(map(str.isalpha, text))


def _is_tagged(some: Objects, others: Objects, but: str) -> bool:
    """Whether a field of both groups has a few repeated texts, of which they share none."""

    def is_tag(name: str) -> bool:
        ours, theirs = ({json.dumps(each.get(name)) for each in own} for own in (some, others))
        are_few = FEWEST_REPEATS * len(ours | theirs) <= len(some) + len(others)
        is_repeated = len(theirs) == 1 or FEWEST_REPEATS * len(theirs) <= len(others)
        return are_few and is_repeated and ours.isdisjoint(theirs)

    shared = (others[0].keys() & some[0].keys()) - {but}
    return any(is_tag(name) for name in shared if isinstance(others[0][name], str | bool))


def _nodes(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    yield path, value
    if len(path) < DEEPEST and isinstance(value, dict | list):
        for name, inner in value.items() if isinstance(value, dict) else ((_ITEM, item) for item in value):
            yield from _nodes(inner, (*path, name))


def _kind(value: Any) -> str:
    return type_of(value).replace("integer", "number")


def _shown(path: KeyPath) -> str:
    return dotted([name for name in path if name != _ITEM])
