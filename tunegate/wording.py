"""Formats user text and numbers for messages, with escaping for terminals and Markdown."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from difflib import get_close_matches
from typing import Any

_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Escape control characters, bidirectional overrides and lone surrogates."""
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def redacted(text: str) -> str:
    """The text without the user, password and query of any URL, which is where secrets are."""
    return re.sub(r"(?<=://)(?:[^\s/]*@)?([^\s?'\"]*)(?:\?[^\s'\"]*=[^\s'\"]*)?", r"\1", text)


def fenced(text: str, language: str = "text") -> str:
    """A Markdown code block that nothing in `text` can close."""
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", text)))
    return f"{fence}{language}\n{printable(text)}\n{fence}\n"


def escaped(text: str) -> str:
    """One line of Markdown that shows `text` as it is. A word joiner stops addresses from becoming links."""
    line = re.sub(r"[\\`*_\[\]<>|~&$!#]", r"\\\g<0>", printable(" ".join(text.split())))
    return re.sub(r"(?i)(?<=:)(?=//)|(?<=www)(?=\.)|(?<=@)", "\u2060", line)


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    """A Markdown table."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(escaped, cells))} |" for cells in lines)


def excerpt(text: str, most: int = 90) -> str:
    line = " ".join(text.split())
    return line if len(line) <= most else f"{line[:most]}…"


def quoted(text: str, most: int = 90) -> str:
    """An excerpt of a row or an answer, for a message. Only such text stands in curly quotes."""
    line = re.sub("[“”]", '"', re.sub(r"\s*[^\S ]\s*", " ", text))  # spaces at its ends may be what is wrong with it
    return f"“{line if len(line) <= most else excerpt(line, most)}”"


def unquoted(message: str) -> str:
    """Redact the quoted row text from a message, for destinations where it could not be erased later."""
    return re.sub("“[^”\n]*”?", "“…”", message)


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    return "".join(f' Did you mean "{match}"?' for match in get_close_matches(word, list(choices), n=1))


def first_few(names: Sequence[str], most: int) -> str:
    """The names with commas between them, and an ellipsis if some are left out."""
    shown = ", ".join(names[:most])
    return f"{shown}, …" if len(names) > most else shown


def capitalised(sentence: str) -> str:
    """A sentence that opens with a file's name keeps that as it is."""
    return sentence if ".py:" in sentence.split()[0] else sentence[0].upper() + sentence[1:]


def counted(count: int, noun: str) -> str:
    plural = "" if count == 1 else "s"
    return f"{count:,} {noun}{plural}"


def versions_listed(numbers: Sequence[int]) -> str:
    noun = "versions" if len(numbers) > 1 else "version"
    return f"{noun} {', '.join(map(str, numbers))}"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


def span(time: timedelta) -> str:
    """Roughly, in its largest unit."""
    units = (("day", 86400, 2), ("hour", 3600, 2), ("minute", 60, 1))
    found = (
        counted(round(time.total_seconds() / size), name)
        for name, size, least in units
        if time.total_seconds() >= least * size
    )
    return next(found, "a moment")


def flattened(values: Mapping[str, Any], above: str = "") -> Iterator[tuple[str, str]]:
    """Nested settings as dotted keys and text."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{above}{key}.")
        else:
            yield f"{above}{key}", value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def gibibytes(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB"
