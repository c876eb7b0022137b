"""How an answer's text is read: in one spelling, and as JSON."""

import json
import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any

_DEEPEST = 16
_EXPONENTS = {ord(raised): f"^{digit}" for digit, raised in enumerate("⁰¹²³⁴⁵⁶⁷⁸⁹")}  # 10² is not 102
_EMOJI_STYLE = "\ufe0f"
_SPACE_OUTSIDE_NUMBERS = re.compile(r"(?<!\d) | (?!\d)")
_ENDING = re.compile(r"\A([-+]?\d+)\.0{1,2}\Z|(?<![.。])[.。]\Z")
_NEXT_KEY = re.compile(r'\s*[{,]\s*("(?:[^"\\]|\\.)*")\s*:\s*')
_DECODER = json.JSONDecoder(parse_constant=int)  # which refuses NaN and Infinity


def canonical(answer: str) -> str:
    """An answer in one spelling: without spaces at its ends and, if it is a JSON object, with sorted keys."""
    value = json_object(answer)
    return answer.strip() if value is None else canonical_json(value)


def canonical_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, sort_keys=True)


def label_key(answer: str) -> str:
    """What all spellings of one label share.

    Case, spaces, Unicode form, invisible characters, a final full stop and the ".0" of a whole number do not count.
    So 1.1 and 1.10 stay apart, as do C and C++.
    """
    text = unicodedata.normalize("NFKC", canonical(answer).translate(_EXPONENTS)).casefold()
    if not text.isascii():
        text = "".join(each for each in text if unicodedata.category(each) != "Cf" and each != _EMOJI_STYLE)
    text = _SPACE_OUTSIDE_NUMBERS.sub("", " ".join(text.split()))
    return _ENDING.sub(lambda found: found[1] or "", text) or answer


def listed_labels(answer: str) -> list[str] | None:
    """The items of a JSON list of texts and numbers, as text. None for any other answer."""
    if not answer.lstrip().startswith("["):
        return None
    try:
        items = json.loads(answer, parse_int=str, parse_float=str)
    except (ValueError, RecursionError):
        return None
    return items if all(isinstance(item, str) for item in items) else None


def as_words(label: str) -> str:
    """A label such as track_order or trackOrder, as a text that an encoder can read."""
    return re.sub(r"_|(?<=[a-z])(?=[A-Z])", " ", label)


def as_set(labels: Iterable[str]) -> str:
    """The answer that has these labels."""
    return json.dumps(sorted(set(labels)), ensure_ascii=False)


def as_text(given: Any) -> str:
    """The text of an answer that a person gives as a text, an object or a list."""
    return given.strip() if isinstance(given, str) else json.dumps(given, ensure_ascii=False)


def parse_answer(text: str) -> Any:
    """The value of a JSON answer, in which 1.0 is 1. Raises ValueError for anything else, NaN and Infinity included."""
    try:
        return json.loads(text, parse_float=json_number, parse_constant=int)
    except RecursionError:
        raise ValueError("nested too deeply") from None


def json_number(text: str) -> float:
    return int(float(text)) if float(text).is_integer() else float(text)


def json_object(text: str) -> dict[str, Any] | None:
    if not text.lstrip().startswith("{"):
        return None
    try:
        value: dict[str, Any] = parse_answer(text)
    except ValueError:
        return None
    return value


def is_broken_json(text: str) -> bool:
    """Whether a text opens like JSON, and is neither one value nor several, as in JSON Lines."""
    if not re.match(r'\s*(\{|\[\s*[{"])', text):
        return False
    try:
        while text := text.lstrip():
            text = text[_DECODER.raw_decode(text)[1] :]
    except (ValueError, RecursionError):
        return True
    return False


def fields_of(answer: str) -> dict[str, str] | None:
    """A JSON object's values as JSON text, by their dotted paths. A list is one value. None if it is no object."""
    value = json_object(answer)
    return None if value is None else dict(_fields(value, []))


def _fields(value: dict[str, Any], above: list[str]) -> Iterator[tuple[str, str]]:
    for name, inner in value.items():
        path = [*above, name]
        if inner and isinstance(inner, dict) and len(path) < _DEEPEST:
            yield from _fields(inner, path)
        else:
            yield dotted(path), canonical_json(inner)


def dotted(path: Iterable[str]) -> str:
    return ".".join(json.dumps(name, ensure_ascii=False) if "." in name else name for name in path)


def field_ends(answer: str) -> dict[str, int]:
    """For each of the `fields_of` a valid object, the index of the character that shows its value to be complete."""
    ends = {}

    def scan(at: int, above: list[str]) -> int:
        while key := _NEXT_KEY.match(answer, at):
            path = [*above, json.loads(key[1])]
            if _NEXT_KEY.match(answer, key.end()) and len(path) < _DEEPEST:
                at = scan(key.end(), path)
            else:
                at = _DECODER.raw_decode(answer, key.end())[1]
                ends[dotted(path)] = at if answer[at - 1].isdigit() else at - 1
        return answer.index("}", at) + 1

    scan(0, [])
    return ends
