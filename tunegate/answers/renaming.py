"""`data.rename`: new names for labels, alone or in a list, and for the keys of JSON answers."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

from tunegate.answers.spelling import as_set, label_key, listed_labels
from tunegate.errors import InputError

_STRING = re.compile(r'("(?:[^"\\]|\\.)*")(\s*:)?')
LONGEST_LABEL = 200


class Renaming:
    """A function from an answer to the same answer under the new names. Applying it twice changes nothing more."""

    def __init__(self, names: Mapping[str, str]) -> None:
        self._names = {old: new for old, new in names.items() if old != new}
        self._labels = {label_key(old): new for old, new in self._names.items()}
        for old, new in self._names.items():
            if (later := self._labels.get(label_key(new), new)) != new:
                raise InputError(
                    f'data.rename: "{old}" becomes "{new}", which becomes "{later}".\n'
                    "Give each old name its final one. To swap two names, change the rows."
                )

    def __bool__(self) -> bool:
        return bool(self._names)

    def __call__(self, answer: str) -> str:
        if not self._names:
            return answer
        if len(answer) <= LONGEST_LABEL and (new := self._labels.get(label_key(answer))):
            return new
        if (labels := listed_labels(answer)) and (new_labels := list(map(self, labels))) != labels:
            return as_set(new_labels) if labels == sorted(labels) else json.dumps(new_labels, ensure_ascii=False)
        return answer if self.merges_keys(answer) else _with_keys(answer, self._names)

    def merges_keys(self, answer: str) -> bool:
        """Whether renaming would give an object of a JSON answer the same key twice."""
        clashes = []

        def note(pairs: list[tuple[str, Any]]) -> None:
            names = {name for name, _ in pairs}
            clashes.append(len(set(map(self.key, names))) < len(names))

        with suppress(ValueError, RecursionError):
            json.loads(answer if answer.lstrip().startswith(("{", "[")) else "0", object_pairs_hook=note)
        return any(clashes)

    def names_in(self, answer: str) -> Iterator[str]:
        """The old names that an answer has."""
        label = label_key(answer) if len(answer) <= LONGEST_LABEL else None
        return (old for old in self._names if label_key(old) == label or json.dumps(old, ensure_ascii=False) in answer)

    def key(self, name: str) -> str:
        return self._names.get(name, name)

    def path(self, dotted: str) -> str:
        return ".".join(map(self.key, dotted.split(".")))

    def old_labels(self, answer: str) -> list[str]:
        """The old names that this answer stands for."""
        return [old for old, new in self._names.items() if new == answer]

    def with_old_keys(self, answer: str, known: Collection[str]) -> str:
        """A JSON answer as a version would write it that knows these keys."""
        return _with_keys(answer, {new: old for old, new in self._names.items() if old in known and new not in known})


def _with_keys(answer: str, names: Mapping[str, str]) -> str:
    """Rename the keys of a JSON answer at any depth, and leave every other character as it is."""

    def renamed(string: re.Match[str]) -> str:
        name = json.loads(string[1], strict=False) if string[2] else ""
        return json.dumps(names[name], ensure_ascii=False) + string[2] if name in names else string[0]

    try:
        return _STRING.sub(renamed, answer) if answer.lstrip().startswith(("{", "[")) else answer
    except ValueError:  # it is not JSON after all
        return answer
