"""What JSON answers show of their schema: its keys, types and values, and which of those are copied from the prompt."""

import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from typing import Any

from tunegate.answers.schemas import COPIED, DEEPEST, Schema, branches, either, has_type, type_of
from tunegate.answers.spelling import json_number
from tunegate.personal_data import has_placeholder

FEWEST_REPEATS = 3  # a rarer key or value may be a person's name
MOST_KEYS, _RARE_KEYS_SHARE = 200, 0.1
"""Beyond either, an object is a map, whose keys are data."""
_MOST_VALUES, _FEWEST_FOR_AN_ENUM = 200, 20
_COUNTED = re.compile(r"\d\d|\b\d")  # as in a date, a time or an id, of which next month has new ones
_FEWEST_COPIED, _COPIED_SHARE, _MOST_MARKERS = 5, 0.99, 3
_PIECES = {"words": re.compile(r"\d+|[A-Za-zÀ-ÖØ-öø-ɏ]+|.", re.DOTALL), "characters": re.compile(".", re.DOTALL)}
_NUMBER = re.compile(r"(-?)0*(\d{1,18}(?:\.\d{1,18})?)", re.ASCII)
_THOUSANDS = r"(?<=\d)[{}'’ ](?=(\d\d,)*\d{{3}}(?!\d))"
_COUNTING = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
_NUMBER_WORDS = {word: str(n) for n, word in enumerate(f"{_COUNTING} seventeen eighteen nineteen twenty".split())}
Objects = Sequence[dict[str, Any]]
KeyPath = tuple[str, ...]


def as_written(answer: str) -> Any:
    """A valid answer's value. 20.00 is a decimal, and 20.0 an integer, since tables write those so."""
    return json.loads(answer, parse_float=lambda text: json_number(text) if text.endswith(".0") else float(text))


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
    if len(texts) < _FEWEST_FOR_AN_ENUM or not 1 < len(counts) <= _MOST_VALUES:
        return False
    return min(counts.values()) >= FEWEST_REPEATS and 2 * len(list(filter(_COUNTED.search, counts))) < len(counts)


def _object(objects: Objects, inner: Callable[[Sequence[Any]], Schema]) -> Schema:
    counts = Counter(name for each in objects for name in each)
    known = {name for name, count in counts.items() if count >= min(FEWEST_REPEATS, len(objects))}
    rare = sum(count for name, count in counts.items() if name not in known)
    if is_map := len(known) > MOST_KEYS or rare > _RARE_KEYS_SHARE * counts.total():
        known = {name for name in known if 2 * counts[name] > len(objects) and len(known) <= MOST_KEYS}
    names = _key_order(Counter(tuple(name for name in each if name in known) for each in objects))
    return {
        "properties": {name: inner([each[name] for each in objects if name in each]) for name in names},
        "required": [name for name in names if counts[name] == len(objects)],
        "additionalProperties": is_map and inner([each[name] for each in objects for name in each.keys() - known]),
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


def numbers_in(text: str) -> set[Decimal]:
    """Each number that a text may mean, under any reading of its points, commas and hyphens."""
    text = re.sub(r"\d", lambda digit: str(int(digit[0])), unicodedata.normalize("NFKC", text))
    readings = (
        text,
        re.sub(r"(?<!\d)\.(?=\d)", "0.", re.sub(_THOUSANDS.format(","), "", text)),
        re.sub(_THOUSANDS.format("."), "", text).replace(",", "."),
        " ".join(_NUMBER_WORDS.get(word, "") for word in pieces(text.lower(), "words")),
    )
    found = (each for reading in readings for each in _NUMBER.findall(reading))
    return {Decimal(each) for sign, digits in found for each in (digits, sign + digits)}


def with_copies_marked(schema: Schema, found: Sequence[tuple[Any, str]], *, is_declared: bool) -> Schema:
    """Mark the branches whose values are in their prompts. `found` has each value with its prompt.

    A declared enum, pattern or bound says more, so its branch stays. An inferred enum gives way.
    """

    def inner(own: Schema, values: Sequence[tuple[Any, str]]) -> Schema:
        return with_copies_marked(own, values, is_declared=is_declared)

    def marked(branch: Schema) -> Iterator[Schema]:
        name = branch.get("type")
        own = [each for each in found if has_type(each[0], name)]
        keywords = branch.keys() - {"type", "minItems", "maxItems"} - (set() if is_declared else {"enum"})
        if keywords == {"items"} and branch["items"]:
            yield branch | {"items": inner(branch["items"], [(item, text) for each, text in own for item in each])}
        elif keywords == {"properties", "required", "additionalProperties"} and branch["additionalProperties"] is False:
            properties = {
                key: inner(field, [(each[key], text) for each, text in own if key in each])
                for key, field in branch["properties"].items()
            }
            yield branch | {"properties": properties}
        elif not keywords and name in ("string", "integer", "number"):
            yield from _as_copies(branch, own) or [branch]
        else:
            yield branch

    return either([each for branch in branches(schema) for each in marked(branch)])


def _as_copies(branch: Schema, found: Sequence[tuple[Any, str]]) -> list[Schema] | None:
    """A copied branch, and an enum of any markers: the few values, such as "N/A", that stand for what a prompt lacks.

    None if the values are not copied, or if the prompts list them to choose from.
    """
    name, choices = branch["type"], branch.get("enum", ())
    is_masked = any(has_placeholder(str(value)) for value, _ in found)  # so that many values are written alike
    if not is_masked and 2 * sum(each in text for _, text in found for each in choices) > len(found) * len(choices):
        return None
    for unit in _PIECES if name == "string" else ["numbers"]:
        copies, others = Counter[Any](), Counter[Any]()
        for value, text in found:
            (copies if _is_copy(value, text, unit) else others)[value] += 1
        repeated = [value for value, count in others.items() if count >= FEWEST_REPEATS and value not in copies]
        markers = {*(repeated if len(repeated) <= _MOST_MARKERS and not choices else ()), *others.keys() & {""}}
        strays = sum(count for value, count in others.items() if value not in markers)
        if (is_masked or len(copies) >= _FEWEST_COPIED) and copies.total() >= _COPIED_SHARE * (copies.total() + strays):
            return [{"type": name, COPIED: unit}, *([{"type": name, "enum": sorted(markers)}] if markers else [])]
    return None


def _is_copy(value: Any, text: str, unit: str) -> bool:
    if unit == "numbers":
        return Decimal(repr(value)) in numbers_in(text)
    if not (value := value.strip()) or value not in text:
        return False
    if unit == "characters":
        return True
    inner, outer = ("\0".join(["", *pieces(each, unit), ""]) for each in (value, text))
    return inner in outer
