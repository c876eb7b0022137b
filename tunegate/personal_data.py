"""Finds e-mail addresses, phone numbers, and card and account numbers, and replaces them with placeholders.

A regular expression finds what has the shape of each kind. libphonenumber then checks a phone number, and python-stdnum
a card's or an IBAN's check digits. Names, street addresses and other ids are not found.

A value in a prompt becomes a numbered placeholder, such as EMAIL_1, there and in the answer. So a model learns to copy
the placeholder, which `Masks.restore` turns back into the value. A value that only the answer has becomes
EMAIL_REDACTED, which is never restored, since it may be another person's. Placeholders have no brackets, so that a
copied span cannot lose one.
"""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import count
from typing import Any, Literal, NamedTuple, Self, TypeVar

from tunegate.errors import InputError

T = TypeVar("T")
Kind = Literal["email", "phone", "card", "iban"]
NAMES: dict[Kind, str] = {"email": "e-mail address", "iban": "IBAN", "card": "card number", "phone": "phone number"}
"""In the order of the search, since a part of an IBAN may pass for a card, and a part of a card for a phone number."""
MAY_HAVE_SOME = r"@|\d{2}[A-Za-z\d ]{11}|\d[\d\x{a0} ().–\-/]{6}|_\d|_REDACTED"
"""An RE2 pattern that any text with a value or a placeholder matches."""

_LETTERS = "A-Za-z0-9À-ɏ"  # in Chinese, an address has no spaces around it
_START = rf"(?:(?<![{_LETTERS}])(?<![{_LETTERS}]_)|(?<=\\[nt]))"
_END = rf"(?!_?[{_LETTERS}])"
_PLACEHOLDER = re.compile(rf"{_START}(EMAIL|PHONE|CARD|IBAN)_(\d{{1,6}}|REDACTED){_END}")
_GROUP_END = re.compile(rf"[{_LETTERS}]{_END}")
_JSON_SCALAR = re.compile(r'"(?:[^"\\]++|\\.)*+"|-?\d[\d.eE+-]*')
_NORTH_AMERICAN = re.compile(r"(1[ .-]?)?(\(\d{3}\)\s?|\d{3}[\s.-])\d{3}[\s.-]\d{4}")
_PREFIX = re.compile(r"\(?[+0]")
_DATE_OR_FRACTION = re.compile(r"\d\d?([./-])\d\d?\1(19|20)\d\d\b|(19|20)\d\d-\d\d-\d\d|0\.")
_WITH_TRUNK_ZERO = ("GB", "FR", "AU", "NL", "JP")
_WITHOUT_TRUNK_ZERO = ("ES", "PT", "IT", "PL", "BR", "MX", "IN", "CN")
_MOST_CHECKS = 2000
"""For one kind in one text. Beyond that, all that has the shape is masked, since checking it would take minutes."""
_MOST_REPEATS = 100


class AmbiguousValueError(InputError):
    """A correction has a value that may be any of several in its masked request."""


def _is_iban(text: str) -> bool:
    from stdnum import iban

    return bool(iban.is_valid(text, check_country=False))


def _is_card(text: str) -> bool:
    from stdnum import luhn

    groups = re.findall(r"\d+", text)
    digits = "".join(groups)
    return len(groups[0]) >= 4 and 13 <= len(digits) <= 19 and bool(luhn.is_valid(digits))


def _is_number_in(regions: Iterable[str], text: str, *, by_length: bool = False) -> bool:
    import phonenumbers

    check = phonenumbers.is_possible_number if by_length else phonenumbers.is_valid_number
    for region in regions:
        with suppress(phonenumbers.NumberParseException):
            if check(phonenumbers.parse(text, region)):
                return True
    return False


def _is_phone(text: str) -> bool:
    """A number that is in use, and is international, begins with a trunk prefix of 0, or is North American."""
    is_valid = _may_be_dialled(text) and _is_number_in(_WITH_TRUNK_ZERO if _PREFIX.match(text) else ["US"], text)
    return is_valid or bool(_NORTH_AMERICAN.fullmatch(text))


def _may_be_phone(text: str) -> bool:
    """After a prefix, the right length will do. Other countries' national numbers count if spaces group them."""
    if not _may_be_dialled(text):
        return False
    if _PREFIX.match(text):
        return _is_number_in(["DE"], text, by_length=True)  # whose numbers have any length
    return bool(re.fullmatch(r"[\d()]{2,5}(\s[\d-]{2,10})+", text)) and _is_number_in(_WITHOUT_TRUNK_ZERO, text)


def _may_be_dialled(text: str) -> bool:
    has_country = text.lstrip("(").startswith(("+", "00"))
    return has_country or (9 <= sum(map(str.isdigit, text)) <= 12 and not _DATE_OR_FRACTION.match(text))


class _Detector(NamedTuple):
    shape: re.Pattern[str]
    """It may run on into the next number, so a match is shortened group by group until it passes a check."""
    checks: tuple[Callable[[str], bool], ...]

    def spans(self, text: str) -> Iterator[tuple[int, int]]:
        at, checked = 0, count()
        while found := self.shape.search(text, at):
            start = found.start()
            ends = [each.end() for each in _GROUP_END.finditer(text, start, found.end()) if each.end() > start + 6]
            passing = (
                end
                for check in self.checks
                for end in reversed(ends)
                if next(checked) > _MOST_CHECKS or check(text[start:end])
            )
            if end := next(passing, None):
                yield start, end
            at = end or start + 1


_DETECTORS: dict[Kind, _Detector] = {
    "email": _Detector(
        re.compile(
            rf"{_START}[{_LETTERS}_][{_LETTERS}_.%+'-]{{0,63}}@(?:[{_LETTERS}-]{{1,63}}\.){{1,8}}[A-Za-z]{{2,24}}{_END}"
        ),
        (),
    ),
    "iban": _Detector(re.compile(rf"{_START}[A-Za-z]{{2}}\d\d(?:[ \xa0-]?[A-Za-z0-9]){{11,30}}{_END}"), (_is_iban,)),
    "card": _Detector(re.compile(rf"{_START}(?<!\d\.)(?<!\+)[2-6](?:[ \xa0.–-]{{0,2}}\d){{12,18}}{_END}"), (_is_card,)),
    "phone": _Detector(
        re.compile(rf"{_START}(?<![#+])(?<!\d[.:-])(?:(?<!\w-)|(?=[+0]))\(?\+?\d[\d \xa0().–\-/]{{5,22}}\d{_END}"),
        (_is_phone, _may_be_phone),
    ),
}


def _replaced(text: str, kinds: Collection[Kind], replacement: Callable[[Kind, str], str]) -> str:
    for kind in (each for each in NAMES if each in kinds):
        detector, parts, at = _DETECTORS[kind], [], 0
        spans = detector.spans(text) if detector.checks else (each.span() for each in detector.shape.finditer(text))
        for start, end in spans:
            parts += [text[at:start], replacement(kind, text[start:end])]
            at = end
        text = "".join([*parts, text[at:]])
    return text


def _mapped(value: Any, change: Callable[[str], str]) -> Any:
    """Apply `change` to each text in a value. JSON in a text keeps its spelling, and stays valid."""

    def scalar(found: re.Match[str]) -> str:
        text = json.loads(found[0]) if found[0].startswith('"') else found[0]
        if (new := change(text)) == text:
            return found[0]
        return json.dumps(new, ensure_ascii=False).encode(errors="backslashreplace").decode()  # as for half an emoji

    if isinstance(value, Mapping):
        return {name: _mapped(item, change) for name, item in value.items()}
    if isinstance(value, list):
        return [_mapped(item, change) for item in value]
    if isinstance(value, int):
        return value if (masked := change(str(value))) == str(value) else masked
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            json.loads(value)
            return _JSON_SCALAR.sub(scalar, value)
    return change(value)


def _texts(value: Any) -> list[str]:
    found = list[str]()

    def noted(text: str) -> str:
        found.append(text)
        return text

    _mapped(value, noted)
    return found


def _values(value: Any, kinds: Collection[Kind]) -> dict[str, Kind]:
    found = dict[str, Kind]()
    for text in _texts(value):
        _replaced(text, kinds, lambda kind, own: found.setdefault(own, kind))
    return found


def counts(value: Any) -> tuple[Counter[str], Counter[str]]:
    """By kind, the distinct values in the texts, and the distinct placeholders."""
    placeholders = {each for text in _texts(value) for each in _PLACEHOLDER.findall(text)}
    return Counter(_values(value, NAMES).values()), Counter(kind.lower() for kind, _ in placeholders)


def has_placeholder(text: str) -> bool:
    return bool(_PLACEHOLDER.search(text))


def pseudonym(value: str) -> str:
    """A hash by which a masked address or user can still be erased. A number's hash could be undone by trying all."""
    return "masked" + hashlib.sha256(re.sub(r"[\W_]", "", value.casefold()).encode()).hexdigest()[:24]


class Masks:
    """The placeholders of one conversation. Masking a text twice changes nothing more."""

    def __init__(self, kinds: Collection[Kind], placeholders: dict[str, str], kept: str | None = None) -> None:
        self._kinds, self._placeholders, self._kept = kinds, placeholders, kept

    @classmethod
    def of(cls, kinds: Collection[Kind], messages: Iterable[Mapping[str, Any]], kept: str | None = None) -> Self:
        """`kept` is a text that stays as it is: the pipeline's own system prompt."""
        turns = [each for each in messages if not kept or each.get("content") != kept] if kinds else []
        asked = [each.get("content") for each in turns if each["role"] != "assistant"]
        prompt = "\n".join(_texts(asked))
        copied = list(_values([each for each in turns if each["role"] == "assistant"], kinds).items())[:_MOST_REPEATS]
        values = _values(asked, kinds) | {value: kind for value, kind in copied if value in prompt}
        taken = {each[0] for each in _PLACEHOLDER.finditer(prompt)}
        names = {kind: map(f"{kind.upper()}_{{}}".format, count(1)) for kind in kinds}
        return cls(
            kinds, {value: next(n for n in names[kind] if n not in taken) for value, kind in values.items()}, kept
        )

    @classmethod
    def of_correction(cls, kinds: Collection[Kind], masked: Any, correction: str) -> Self:
        """For a person's answer to a prompt that is masked already, and whose values are no longer known."""
        values, placeholders = _values(correction, kinds), dict[str, str]()
        offered = {each[0] for text in _texts(masked) for each in _PLACEHOLDER.finditer(text) if each[2].isdigit()}
        for value, kind in values.items():
            own = sorted(each for each in offered if each.startswith(kind.upper()))
            if len(own) > 1 or (own and list(values.values()).count(kind) > 1):
                raise AmbiguousValueError(
                    f"data.redact has masked the request, so write {' or '.join(own[:5])} for each {NAMES[kind]}. "
                    "They are numbered in the request's order."
                )
            placeholders |= dict.fromkeys([value], own[0]) if own else {}
        return cls(kinds, placeholders)

    def __bool__(self) -> bool:
        """Whether there is anything to restore."""
        return bool(self._placeholders)

    def pseudonyms(self) -> list[str]:
        return [pseudonym(value) for value, own in self._placeholders.items() if own.startswith("EMAIL")]

    def mask(self, value: T) -> T:
        """A text, or all the texts in nested lists and dictionaries."""
        masked: T = _mapped(value, self._masked) if self._kinds else value
        return masked

    def restore(self, value: T) -> T:
        originals = {placeholder: own for own, placeholder in self._placeholders.items()}
        restored: T = _mapped(value, lambda text: _PLACEHOLDER.sub(lambda each: originals.get(each[0], each[0]), text))
        return restored

    def _masked(self, text: str) -> str:
        if text == self._kept:
            return text
        text = _replaced(text, self._kinds, lambda kind, own: self._placeholders.get(own, f"{kind.upper()}_REDACTED"))
        for value in list(self._placeholders)[:_MOST_REPEATS]:  # where what stands beside it has hidden it
            text = (
                re.sub(rf"{_START}{re.escape(value)}{_END}", self._placeholders[value], text) if value in text else text
            )
        return text
