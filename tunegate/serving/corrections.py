"""Holds a correction against the answers that a version was trained on, before it is recorded."""

import json
from difflib import get_close_matches
from typing import Any, NamedTuple

from tunegate.data.answers import json_object
from tunegate.data.profile import JsonShape, Profile
from tunegate.errors import InputError
from tunegate.registry.version import Labels
from tunegate.wording import first_few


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
        if profile and profile.json_shape:
            value = _checked_object(text, profile.json_shape)
            new_keys = tuple(name for name in value if name not in profile.json_shape.keys)
            return cls(profile.json_shape.written(value), new_keys=new_keys)
        if not labels or text in labels.answers:
            return cls(text)
        if isinstance(given, dict):
            raise InputError("The answers are labels, and this is an object. Give the label as text.")
        label = labels.respelled(text)
        return cls(label, is_respelled=True) if label else cls(text, is_new_label=True)


def _checked_object(text: str, shape: JsonShape) -> dict[str, Any]:
    value = json_object(text)
    if value is None:
        raise InputError("The answers are JSON objects, and this is not valid as one.")
    absent = [name for name in shape.keys if name not in value]
    for name in (name for name in value if name not in shape.keys):
        if meant := get_close_matches(name[:100], absent, n=1, cutoff=0.75):
            raise InputError(f'The answers have no key "{name[:100]}". Did you mean "{meant[0]}"?')
    if missing := [name for name in shape.required if name not in value]:
        raise InputError(f"Every answer has {first_few(missing, 10)}, and this one does not. Give the whole object.")
    return value
