"""Holds a correction against the answers that a version was trained on, before it is recorded."""

import json
from difflib import get_close_matches
from typing import Any, NamedTuple

from tunegate.data.answers import fields_of, is_broken_json, json_object
from tunegate.data.profile import JsonShape, Profile
from tunegate.errors import InputError
from tunegate.registry.version import Labels
from tunegate.wording import first_few

_COMPARED_KEYS = 100


class Correction(NamedTuple):
    text: str
    """What to record."""
    is_respelled: bool = False
    """Whether that is a known label, which was typed in another case or spacing."""
    is_new_label: bool = False
    new_keys: tuple[str, ...] = ()

    @classmethod
    def of(cls, given: Any, profile: Profile | None = None, labels: Labels | None = None) -> "Correction":
        """`given` is text, an object or a list. Raises an InputError if it is unlike the version's JSON answers."""
        text = given.strip() if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
        shape, value = profile and profile.json_shape, json_object(text)
        if shape and value is not None:
            return cls(shape.written(value), new_keys=_new_keys(text, value, shape))
        if shape and (is_broken_json(text) or not (shape.takes_text or text.startswith("{"))):
            raise InputError("The answers are JSON objects, and this is not valid as one.")
        if is_broken_json(text) and not (labels and text in labels.answers):
            raise InputError("This opens like JSON, and is not valid as that.")
        if not labels or text in labels.answers:
            return cls(text)
        if isinstance(given, dict):
            raise InputError("The answers are labels, and this is an object. Give the label as text.")
        label = labels.respelled(text)
        return cls(label, is_respelled=True) if label else cls(text, is_new_label=True)


def _new_keys(text: str, value: dict[str, Any], shape: JsonShape) -> tuple[str, ...]:
    """The fields that the version's answers lack. Refuses one that seems misspelt, and an object that is not whole."""
    given = fields_of(text) or {}
    known = {".".join(path.split(".")[:depth]) for path in shape.paths for depth in range(1, path.count(".") + 2)}
    new, absent = [path for path in given if path not in known], [path for path in shape.paths if path not in given]
    for path in new[:_COMPARED_KEYS]:
        parent, _, name = path.rpartition(".")
        siblings = [each.rpartition(".")[2] for each in absent if each.rpartition(".")[0] == parent]
        if meant := get_close_matches(name[:100], siblings, n=1, cutoff=0.75):
            raise InputError(f'The answers have no key "{path[:100]}". Did you mean "{meant[0]}"?')
    if missing := [name for name in shape.required if name not in value]:
        raise InputError(f"Every answer has {first_few(missing, 10)}, and this one does not. Give the whole object.")
    return tuple(new)
