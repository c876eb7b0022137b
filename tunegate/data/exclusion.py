"""The list in `data.exclude`, and which text has one of its entries."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import date
from numbers import Number
from typing import Any, Self
from uuid import UUID

from tunegate.config.schema import Pipeline
from tunegate.data.accounting import RowError
from tunegate.data.formats.sheet import File
from tunegate.data.formats.text import Decoded
from tunegate.data.questions import NoPromptError, QuestionReader
from tunegate.data.shapes.dialects import PARTS, ROLES, TURN_KEYS
from tunegate.data.shapes.turns import structure
from tunegate.data.shapes.values import Typed
from tunegate.errors import InputError
from tunegate.records import UNSPACED, Record
from tunegate.store.files import digest

_WORD = re.compile(rf"[{UNSPACED}]|[^\W_{UNSPACED}]+")
_TABLES = (".csv", ".tsv", ".xlsx", ".xlsm", ".json", ".parquet", ".arrow")


class Exclusion:
    """The entries of `data.exclude`, indexed for searching text.

    An entry is found as whole words in a row, whatever their case and the punctuation between them.
    """

    def __init__(self, entries: Iterable[tuple[str, str]] = ()) -> None:
        """Each entry comes with its place in the list, by which messages name it without repeating it."""
        self.entries = [(text, place) for text, place in entries if words_of(text)]
        self.erased: list[Record] | None = None
        """If a list is put here, it gets the record of each row that is left out."""
        self.found: set[str] = set()
        """The places of the entries that have been found so far."""
        self._by_longest_word = defaultdict[str, dict[str, str]](dict)
        for text, place in self.entries:
            self._by_longest_word[max(words := words_of(text), key=len)][_spaced(words)] = place
        spelt = sorted(entry for some in self._by_longest_word.values() for entry in some)
        self.digest = digest(spelt) if spelt else None

    @classmethod
    def of(cls, pipeline: Pipeline) -> Self:
        if not (name := pipeline.data.exclude):
            return cls()
        path = pipeline.root / name.expanduser()
        if path.suffix.lower() in _TABLES:
            raise InputError(f"data.exclude: {name} is a table. Save it as a .txt file, with one entry on each line.")
        try:
            plain = pipeline.data.model_copy(update={"encoding": None})
            lines = list(Decoded(File(str(name), path, plain, lambda note: None)).lines())
        except OSError as error:
            raise InputError(f"data.exclude: cannot read {path}: {error.strerror}. An empty file will do.") from None
        read = QuestionReader(pipeline.data)
        return cls((text, f"line {n} of {name}") for n, line in enumerate(lines, 1) for text in _entries(line, read))

    def find(self, value: Any) -> str | None:
        """The place of an entry that is in this text, or anywhere in these cells."""
        words = words_of(" ".join(_texts(value)))
        candidates = [self._by_longest_word[word] for word in sorted(self._by_longest_word.keys() & words)]
        text = _spaced(words) if candidates else ""
        places = [place for some in candidates for entry, place in some.items() if entry in text]
        self.found.update(places)
        return min(places, default=None)


def require_narrow(erased: Counter[str], total: int, what: str) -> None:
    """Refuse an entry that matches more than half of the rows, as a heading or a common word would.

    `erased` counts the matches by their reason, such as "has line 1 of …".
    """
    for reason, count in erased.most_common(1):
        if 2 * count > total:
            raise InputError(
                f"data.exclude: more than half of the {what} would be erased, since each of {count:,} {reason}.\n"
                "List only what belongs to one person, such as an address, an id or a whole message."
            )


def words_of(text: str) -> list[str]:
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())


def _spaced(words: list[str]) -> str:
    return f" {' '.join(words)} "


def _entries(line: str, read: QuestionReader) -> list[str]:
    """The texts to search for, given one line of the list.

    For a row that was pasted as JSON, that is its longest user message. Its answer may be a label that many rows share.
    """
    if not isinstance(row := _opened(line), dict):
        return [line]
    with suppress(RowError, NoPromptError):
        return [max((each["content"] for each in read(row)["messages"] if each["role"] == "user"), key=len)]
    return list(_texts(row, with_keys=False))


def _texts(value: Any, *, with_keys: bool = True, is_row: bool = True) -> Iterator[str]:
    """Yield the user-written text in a value, without column names and without a message's keys, role and type."""
    if isinstance(value, str):
        value, is_row = _opened(value), False  # JSON in a cell may hold messages, and its escapes would hide a name
    if isinstance(value, Mapping):
        own = {name: item for name, item in value.items() if not _is_structure(name, item)}
        is_message = len(own) < len(value)
        for name, item in own.items():
            if with_keys and not (is_row or is_message):
                yield str(name)
            yield from _texts(item, with_keys=with_keys, is_row=False)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts(item, with_keys=with_keys, is_row=is_row)
    elif isinstance(value, str | Number | UUID | date):
        yield value.text if isinstance(value, Typed) else str(value)


def _is_structure(name: Any, value: Any) -> bool:
    is_role = TURN_KEYS(name) == "role" and ROLES(value)
    return bool(is_role or (name == "type" and PARTS(value)) or (name == "weight" and value == 0))


def _opened(text: str) -> Any:
    """The JSON in a text, or else the text."""
    with suppress(RowError):
        return structure(text, "it") if text.lstrip().startswith(("{", "[")) else text
    return text
