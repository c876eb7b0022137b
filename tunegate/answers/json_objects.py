"""Answers that are JSON objects, as in extraction. A version remembers their fields, to check corrections by."""

import json
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from itertools import filterfalse, islice
from typing import Any, Literal, Self

from pydantic import Field

from tunegate.answers.base import Answers, Breakdown, Correction
from tunegate.answers.renaming import Renaming
from tunegate.answers.spelling import as_text, fields_of, is_broken_json, json_object
from tunegate.errors import InputError
from tunegate.records import Record, answer_of
from tunegate.store.tables import Texts
from tunegate.wording import counted, first_few, quoted

_FEWEST_WITH_A_KEY = 3  # a rarer key may be a person's name
_STRAY_SHARE = 0.02
_INSPECTED_ROWS, _COMPARED_KEYS, _LISTED_ROWS, _LISTED_FIELDS = 5000, 100, 20, 200


class JsonObjects(Answers):
    kind: Literal["json"] = "json"
    keys: list[str] = Field(default_factory=list)
    """The keys at the top of the answers, in their order."""
    required: list[str] = Field(default_factory=list)
    """Those that every answer has."""
    paths: list[str] = Field(default_factory=list)
    """The dotted paths of the fields, nested ones too."""
    takes_text: bool = False
    """Whether some answers are plain text, such as a question back."""
    is_compact: bool = False
    """Whether the answers have no spaces after their commas and colons."""

    file = "fields.json"
    is_structured = True
    reported_metrics = ("accuracy", "json_fields")

    @classmethod
    def fits(cls, sample: Sequence[Record]) -> bool:
        """Most answers are meant as objects, and some of those are valid."""
        braced = [answer for answer in map(answer_of, sample) if answer.lstrip().startswith("{")]
        return 2 * len(braced) > len(sample) and any(json_object(answer) is not None for answer in braced)

    def validator(self, sample: Sequence[Record], *, is_declared: bool) -> Callable[[str, bool], str | None]:
        """Plain text is a fault if the kind is declared, and in a correction if no other row has that."""
        takes_text = _has_plain_text(list(map(answer_of, sample)))

        def fault(answer: str, is_correction: bool) -> str | None:
            needs_json = is_declared or (is_correction and not takes_text)
            if is_broken_json(answer) or (needs_json and _is_plain_text(answer)):
                return "the answers are JSON objects, and this one is not valid as one"
            return None

        return fault

    def warnings(self, rows: Callable[[], Iterator[tuple[str, str]]], classes: Collection[str]) -> Iterator[str]:
        if invalid := [(where, answer) for where, answer in rows() if answer and json_object(answer) is None]:
            places = first_few([where for where, _ in invalid], _LISTED_ROWS)
            yield (
                f"Most answers are JSON objects, but not those of {counted(len(invalid), 'row')}, "
                f"which would be learnt as written: {places}. The first is: {quoted(invalid[0][1], 200)}"
            )

    def learnt(self, usable: Iterable[Record], trained: Iterable[Record]) -> Self:
        answers = [answer_of(record) for record in islice(trained, _INSPECTED_ROWS)]
        objects = [(text, value) for text in answers if (value := json_object(text)) is not None]
        keys = Counter(name for _, value in objects for name in value)
        paths = Counter(path for text, _ in objects for path in fields_of(text) or {})
        fewest = min(_FEWEST_WITH_A_KEY, len(objects))
        return type(self)(
            keys=[name for name, count in keys.items() if count >= fewest],
            required=[name for name, count in keys.items() if count == len(objects)],
            paths=[path for path, count in paths.items() if count >= fewest],
            takes_text=_has_plain_text(answers),
            is_compact=2 * sum('": ' in text for text, _ in objects) < len(objects),
        )

    def without(self, is_erased: Callable[[str], bool]) -> Self:
        lists = {name: list(filterfalse(is_erased, getattr(self, name))) for name in ("keys", "required", "paths")}
        return self.model_copy(update=lists)

    def renamed(self, rename: Renaming) -> Self:
        def path(dotted: str) -> str:
            return ".".join(map(rename.key, dotted.split(".")))

        lists = {name: list(map(rename.key, getattr(self, name))) for name in ("keys", "required")}
        return self.model_copy(update=lists | {"paths": list(map(path, self.paths))})

    def own_spellings(self, expected: str, rename: Renaming) -> list[str]:
        if not rename:
            return []
        known = {name for path in self.paths for name in path.split(".")}
        return [own] if (own := rename.with_old_keys(expected, known)) != expected else []

    def correction(self, given: Any) -> Correction:
        """An object is recorded as the rows would spell it."""
        text = as_text(given)
        if (value := json_object(text)) is None:
            if is_broken_json(text) or not (self.takes_text or text.startswith("{")):
                raise InputError("The answers are JSON objects, and this is not valid as one.")
            return Correction(text)
        new_keys = self._new_fields(fields_of(text) or {})
        if missing := [name for name in self.required if name not in value]:
            raise InputError(
                f"Every answer has {first_few(missing, 10)}, and this one does not. Give the whole object."
            )
        ordered = {name: value[name] for name in self.keys if name in value} | value
        separators = (",", ":") if self.is_compact else None
        return Correction(json.dumps(ordered, ensure_ascii=False, separators=separators), new_keys=new_keys)

    def breakdowns(self, expected: Texts, answers: Mapping[str, Texts]) -> list[Breakdown]:
        wanted = [fields_of(each) or {} for each in expected]
        sizes = Counter(path for fields in wanted for path in fields)

        def right_by_field(given: Texts) -> Counter[str]:
            rows = zip(wanted, map(fields_of, given), strict=True)
            return Counter(path for fields, own in rows for path, _ in fields.items() & (own or {}).items())

        right = list(map(right_by_field, answers.values()))
        weakest = sorted(sizes, key=lambda path: right[0][path] / sizes[path])[:_LISTED_FIELDS]
        rows = [[path, str(sizes[path]), *(f"{own[path] / sizes[path]:.0%}" for own in right)] for path in weakest]
        return [Breakdown("Right answers by JSON field, weakest first", ["Field", "Rows", *answers], rows)]

    def _new_fields(self, given: Collection[str]) -> tuple[str, ...]:
        """The paths that the version's answers lack. Refuses one that looks like a misspelling of an absent one."""
        known = {".".join(path.split(".")[:depth]) for path in self.paths for depth in range(1, path.count(".") + 2)}
        new = [path for path in given if path not in known]
        absent = [path.rpartition(".") for path in self.paths if path not in given]
        for path in new[:_COMPARED_KEYS]:
            parent, _, name = path.rpartition(".")
            siblings = [other for above, _, other in absent if above == parent]
            if meant := get_close_matches(name[:100], siblings, n=1, cutoff=0.75):
                raise InputError(f'The answers have no key "{path[:100]}". Did you mean "{meant[0]}"?')
        return tuple(new)


def _is_plain_text(answer: str) -> bool:
    return bool(answer) and not answer.lstrip().startswith(("{", "["))


def _has_plain_text(answers: list[str]) -> bool:
    return sum(map(_is_plain_text, answers)) > _STRAY_SHARE * len(answers)
