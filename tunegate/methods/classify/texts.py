"""Which records a classifier can read, and how `check` shows them. Tokens are made only when a text is embedded."""

from typing import Any

from tunegate.data.accounting import RowError, malformed
from tunegate.data.examples import Example, Rendered, Shown
from tunegate.records import Record, answer_of, messages_of

MOST_CHARACTERS = 100_000


def unreadable(record: Any) -> RowError | None:
    if not answer_of(record):
        return malformed("has no label, and the method classify learns nothing else")
    before = record["messages"][:-1]
    if any(each["role"] == "assistant" and "weight" not in each for each in before):
        return malformed("has several answers, and a classifier gives one. Give the earlier ones weight: 0")
    if (length := _length(record)) > MOST_CHARACTERS:
        return RowError("too_long", f"has {length:,} characters, and a classifier reads {MOST_CHARACTERS:,}")
    return None


def _length(record: Record) -> int:
    return sum(len(each["content"]) for each in messages_of(record)[:-1] if each["role"] != "system")


class TextRenderer:
    def render(self, records: list[Record]) -> list[Rendered | RowError]:
        return [unreadable(each) or Rendered([], remarks=_remarks(each), length=_length(each)) for each in records]

    def show(self, record: Record, examples: list[Example]) -> list[Shown]:
        from tunegate.methods.classify.tunegate_classifier import text_of  # slow to import

        text, answer = text_of(messages_of(record)[:-1]) + "\n", answer_of(record)
        return [(text + answer, [(len(text), len(text + answer))])]


def _remarks(record: Record) -> tuple[str, ...]:
    has_system_prompt = messages_of(record)[0]["role"] == "system"
    return ("the system prompt is not read, since a classifier takes no instructions",) if has_system_prompt else ()
