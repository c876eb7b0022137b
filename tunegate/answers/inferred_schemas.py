"""What JSON answers show of their schema: its keys, types and values, what is copied, and what has strayed in."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tunegate.answers.schemas import COPIED, DEEPEST, Schema, branches, either, type_of
from tunegate.answers.spelling import dotted, json_number
from tunegate.wording import quoted

_FEWEST_REPEATS = 3  # a rarer key or value may be a person's name
_MOST_KEYS, _RARE_KEYS_SHARE = 200, 0.1
"""Beyond either, an object is a map, whose keys are data."""
_MOST_VALUES, _FEWEST_FOR_AN_ENUM = 200, 20
_FEWEST_COPIED, _COPIED_SHARE = 5, 0.99
_USUAL_TYPE_SHARE, _REPLACED_SHARE = 2 / 3, 0.8
_PIECES = {"words": re.compile(r"\d+|[A-Za-zÀ-ÖØ-öø-ɏ]+|.", re.DOTALL), "characters": re.compile(".", re.DOTALL)}
_NUMBER = re.compile(r"(-?)0*(\d{1,18}(?:\.\d{1,18})?)", re.ASCII)
_ITEM = "[]"
Objects = Sequence[dict[str, Any]]
KeyPath = tuple[str, ...]


def inferred(values: Sequence[Any], *, with_enums: bool, depth: int = 0) -> Schema:
    """The narrowest schema that these values support. Their order has no effect on it."""
    if not values or depth >= DEEPEST:
        return {}
    by_type = defaultdict[str, list[Any]](list)
    for value in values:
        by_type[type_of(value)].append(value)
    if "number" in by_type:
        by_type.pop("integer", None)

    def inner(own: Sequence[Any]) -> Schema:
        return inferred(own, with_enums=with_enums, depth=depth + 1)

    def branch(name: str, own: list[Any]) -> Schema:
        if name == "object":
            return _object(own, inner)
        if name == "array":
            return {"items": inner([item for each in own for item in each])}
        return {"enum": sorted(set(own))} if name == "string" and with_enums and _is_closed(own) else {}

    names = sorted(by_type, key=lambda name: (name == "null", name))
    return either([{"type": name} | branch(name, by_type[name]) for name in names])


def _is_closed(texts: list[str]) -> bool:
    counts = Counter(texts)
    return len(texts) >= _FEWEST_FOR_AN_ENUM and len(counts) <= _MOST_VALUES and min(counts.values()) >= _FEWEST_REPEATS


def _object(objects: Objects, inner: Callable[[Sequence[Any]], Schema]) -> Schema:
    counts = Counter(name for each in objects for name in each)
    known = {name for name, count in counts.items() if count >= min(_FEWEST_REPEATS, len(objects))}
    rare = sum(count for name, count in counts.items() if name not in known)
    if len(known) > _MOST_KEYS or rare > _RARE_KEYS_SHARE * counts.total():
        others = inner([value for each in objects for value in each.values()])
        return {"properties": {}, "required": [], "additionalProperties": others}
    names = _key_order(Counter(tuple(name for name in each if name in known) for each in objects))
    return {
        "properties": {name: inner([each[name] for each in objects if name in each]) for name in names},
        "required": [name for name in names if counts[name] == len(objects)],
        "additionalProperties": False,
    }


def _key_order(orders: Counter[KeyPath]) -> list[str]:
    """One order that agrees with the rows', and with the commoner ones where they conflict."""
    before = Counter[tuple[str, str]]()
    for order, count in orders.items():
        before.update({(name, later): count for at, name in enumerate(order) for later in order[at + 1 :]})
    left, found = sorted({name for order in orders for name in order}), list[str]()
    while left:
        found.append(min(left, key=lambda name: sum(max(0, before[o, name] - before[name, o]) for o in left)))
        left.remove(found[-1])
    return found


def pieces(text: str, unit: str) -> list[str]:
    """The text in the pieces of which a copy takes a run: "words" or "characters"."""
    return _PIECES[unit].findall(text)


def numbers_in(text: str) -> dict[str, float]:
    """The numbers in a text, by their spellings in JSON. A hyphen before one may be a minus or not."""
    spellings = (each for sign, digits in _NUMBER.findall(text) for each in (digits, sign + digits))
    values = {spelling: json_number(spelling) for spelling in spellings}
    return values | {spelling: own for own in values.values() for spelling in (repr(own), repr(float(own)))}


def with_copies_marked(schema: Schema, found: Sequence[tuple[Any, str]], *, is_declared: bool) -> Schema:
    """Mark the branches whose values are in their prompts. `found` has each value with its prompt.

    A declared enum, pattern or bound says more, so its branch stays. An inferred enum gives way.
    """

    def inner(own: Schema, values: Sequence[tuple[Any, str]]) -> Schema:
        return with_copies_marked(own, values, is_declared=is_declared)

    def marked(branch: Schema) -> Iterator[Schema]:
        name = branch.get("type")
        own = [each for each in found if type_of(each[0]) in (name, "integer" if name == "number" else name)]
        keywords = branch.keys() - {"type", "minItems", "maxItems"} - (set() if is_declared else {"enum"})
        if keywords == {"items"} and branch["items"]:
            yield branch | {"items": inner(branch["items"], [(item, text) for each, text in own for item in each])}
        elif keywords == {"properties", "required", "additionalProperties"} and branch["additionalProperties"] is False:
            properties = {
                key: inner(field, [(each[key], text) for each, text in own if key in each])
                for key, field in branch["properties"].items()
            }
            yield branch | {"properties": properties}
        elif not keywords and (unit := _copied_as(name, [each for each in own if each[0] != ""])):
            yield {"type": name, COPIED: unit}
            if any(value == "" for value, _ in own):
                yield {"type": name, "enum": [""]}
        else:
            yield branch

    return either([each for branch in branches(schema) for each in marked(branch)])


def _copied_as(name: str | None, found: Sequence[tuple[Any, str]]) -> str | None:
    if name not in ("string", "integer", "number") or len({value for value, _ in found}) < _FEWEST_COPIED:
        return None

    def is_copy(value: Any, text: str, unit: str) -> bool:
        if unit == "numbers":
            return value in numbers_in(text).values()
        if (value := value.strip()) not in text or unit == "characters":
            return value in text
        inner, outer = ("\0".join(["", *pieces(each, unit), ""]) for each in (value, text))
        return inner in outer

    units = _PIECES if name == "string" else ["numbers"]
    enough = _COPIED_SHARE * len(found)
    return next((unit for unit in units if sum(is_copy(*each, unit) for each in found) >= enough), None)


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
            for name, count in Counter(name for each in objects for name in each).most_common(_MOST_KEYS):
                if len(objects) <= 2 * count < 2 * len(objects):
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
        having, lacking = [each for each in objects if name in each], [each for each in objects if name not in each]
        beside = set[str]().union(*having)
        always = beside.intersection(*having) - {name}
        odd = [each for each in lacking if len(each.keys() - beside) == 1 and always <= each.keys()]
        if always and len(odd) >= _REPLACED_SHARE * len(lacking) and not _is_tagged(having, odd, name):
            stand_ins = Counter(key for each in odd for key in each.keys() - beside)
            is_rarer = (key for key, count in stand_ins.items() if (count, name) < (len(having), key))
            self._keys |= {(*path, key): name for key in is_rarer}

    def _find_types(self, path: KeyPath, name: str, objects: Objects) -> None:
        by_kind = defaultdict[str, list[dict[str, Any]]](list)
        for each in objects:
            by_kind[_kind(each[name])].append(each)
        for usual, own in by_kind.items():
            if len(own) > _USUAL_TYPE_SHARE * len(objects) and len(own) >= _FEWEST_REPEATS:
                odd = (kind for kind in by_kind.keys() - {usual} if not _is_tagged(own, by_kind[kind], name))
                self._types |= {((*path, name), kind): usual for kind in odd}


def _is_tagged(some: Objects, others: Objects, but: str) -> bool:
    """Whether a field has a few repeated texts, of which the two groups share none."""

    def is_tag(name: str) -> bool:
        ours, theirs = ({json.dumps(each.get(name)) for each in own} for own in (some, others))
        are_few = _FEWEST_REPEATS * len(ours | theirs) <= len(some) + len(others)
        is_repeated = len(theirs) == 1 or _FEWEST_REPEATS * len(theirs) <= len(others)
        return are_few and is_repeated and ours.isdisjoint(theirs)

    return any(is_tag(name) for name, value in others[0].items() if name != but and isinstance(value, str | bool))


def _nodes(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    yield path, value
    if len(path) < DEEPEST and isinstance(value, dict | list):
        for name, inner in value.items() if isinstance(value, dict) else ((_ITEM, item) for item in value):
            yield from _nodes(inner, (*path, name))


def _kind(value: Any) -> str:
    return type_of(value).replace("integer", "number")


def _shown(path: KeyPath) -> str:
    return dotted([name for name in path if name != _ITEM])
