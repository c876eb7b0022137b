"""Flags, verdicts and ratings that are not read. One that splits the rows or the answers may mean "do not learn this".

Only the data's owner knows, so their values are counted over all sources, and a single refusal names them all.
"""

import json
import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Self

from pydantic import BaseModel

from tunegate.config.data import Data
from tunegate.data.shapes.advice import as_yaml
from tunegate.data.shapes.content import TurnFlag
from tunegate.data.shapes.dialects import COLUMNS, REVIEWS, VERDICTS, is_rating, plain, words_in
from tunegate.data.shapes.paths import Cells, as_step
from tunegate.data.shapes.profiles import FEWEST_ROWS, NUMBER, Sample, is_about_the_row, text_at
from tunegate.data.shapes.values import as_switch, is_verdict, verdict_of
from tunegate.records import Message
from tunegate.wording import first_few, quoted

_MOST_VALUES, _LISTED = 12, 10


class Flag(BaseModel):
    name: str
    """A column, a path, or the key of a turn."""
    path: str | None
    """As `data.where` spells it. None for the key of a turn."""
    source: str
    counts: Counter[str]
    """How many rows or answers have each value, in lower case. A blank stands for those that have none."""

    def joined(self, other: Self) -> Self:
        return self.model_copy(update={"counts": self.counts + other.counts})

    @property
    def is_rating(self) -> bool:
        return is_rating(self.name) and all(NUMBER.match(value) for value in self.counts if value)

    @property
    def splits(self) -> bool:
        values = list(filter(None, self.counts))
        if self.is_rating:
            return len(values) > 1
        if None not in (switches := set(map(as_switch, values))):
            return len(switches) + ("" in self.counts) > 1
        return 1 < len(self.counts) <= _MOST_VALUES and 2 * sum(map(is_verdict, values)) >= len(values)

    def condition(self) -> str:
        """A JMESPath condition for the rows that are likeliest to be wanted."""
        path = self.path or as_step(self.name)
        ranked = [value for value, _ in self.counts.most_common()]
        if self.is_rating and (numbers := [float(each) for each in ranked if each.replace(".", "", 1).isdecimal()]):
            middle = (min(numbers) + max(numbers)) / 2
            return f"{path} >= `{math.floor(middle) + 1 if all(map(float.is_integer, numbers)) else middle:g}`"
        words = [value for value in ranked if is_verdict(value) and as_switch(value) is None]
        if good := [value for value in words if REVIEWS(value) == "good" or verdict_of(value)]:
            either = " || ".join(f"{path} == '{value}'" for value in good)
            return f"({either})" if len(good) > 1 else either
        if words:
            return " && ".join(f"{path} != '{value}'" for value in words)
        last_word = words_in(self.name)[-1]
        meaning = REVIEWS(last_word) or VERDICTS(last_word)
        if meaning == "good" or (meaning is None and as_switch(ranked[0])):
            return path
        return f"!{path}" if path.isidentifier() else f"!({path})"


class FlagCounter:
    """Counts the flags of one sheet's rows."""

    def __init__(self, source: str, ignore: Collection[str]) -> None:
        self._source, self._ignore = source, ignore
        self._flags: dict[tuple[str, bool], Flag] = {}
        self._rows = self._answers = 0
        self._first_answers: dict[tuple[str, str], str] = {}
        self._unlike_the_answer = set[str]()

    def watch(self, sample: Sample, places: Iterable[str], *, with_ratings: bool) -> list[Flag]:
        """Those of the unread places that may turn out to be flags, for `count`."""
        watched = []
        for column in map(sample.column, places):
            if column.holds == "list" and not any("," in value for value in column.values):
                column = sample.column(f"{sample.path_of(column)}[0]", column.name)
            distinct = set(column.values)
            if distinct and is_rating(column.name) and all(map(NUMBER.match, distinct)):
                may_be = with_ratings
            else:
                is_numbering = is_about_the_row(column.name) and all(map(str.isdecimal, distinct))
                may_be = len(distinct) <= _MOST_VALUES and not is_numbering and column.holds not in ("prose", "date")
            if may_be and not (COLUMNS(column.name) and len(sample.rows) < FEWEST_ROWS):
                watched.append(self._flag(column.place, sample.path_of(column)))
        return watched

    def count(self, watched: list[Flag], cells: Cells, of_turns: list[TurnFlag], messages: list[Message]) -> None:
        self._rows += 1
        self._answers += (
            sum(each["role"] == "assistant" and "weight" not in each for each in messages) if of_turns else 1
        )
        answer = messages[-1]["content"] if messages else str(self._rows)
        for flag in watched:
            if len(flag.counts) <= _MOST_VALUES:
                flag.counts[value := text_at(flag.name, cells)[:40].lower()] += 1
                if self._first_answers.setdefault((flag.name, value), answer) != answer:
                    self._unlike_the_answer.add(flag.name)
        for key, value in of_turns:
            if key not in self._ignore and len((flag := self._flag(key, None)).counts) <= _MOST_VALUES:
                flag.counts[value.strip().lower()] += 1

    def flags(self) -> list[Flag]:
        """Less those that only restate the answer, as a label's number does, and those that proved to be no flags."""
        found = []
        for flag in self._flags.values():
            is_whole = len(flag.counts) <= _MOST_VALUES
            blanks = (self._rows if flag.path else self._answers) - flag.counts.total() if is_whole else 0
            is_twin = flag.path and flag.name not in self._unlike_the_answer and not blanks
            if (is_whole or flag.is_rating) and not (is_twin and self._rows >= max(FEWEST_ROWS, 2 * len(flag.counts))):
                found.append(flag.model_copy(update={"counts": flag.counts + Counter({"": blanks})}))
        return found

    def _flag(self, name: str, path: str | None) -> Flag:
        if (name, not path) not in self._flags:
            self._flags[name, not path] = Flag(name=name, path=path, source=self._source, counts=Counter())
        return self._flags[name, not path]


def splitting(flags: Iterable[Flag]) -> list[Flag]:
    """The flags that split the rows, once those of one name in several sheets are joined."""
    joined: dict[tuple[str, bool], Flag] = {}
    for flag in flags:
        name = plain(flag.name), not flag.path
        joined[name] = joined[name].joined(flag) if name in joined else flag
    return [flag for flag in joined.values() if flag.splits]


def question_about(flags: list[Flag], data: Data) -> str:
    """What these flags are, and the settings that say what they mean."""
    return "\n".join([*map(_described, flags[:_LISTED]), *_remedies(flags, data)])


def _described(flag: Flag) -> str:
    counts = [f"{quoted(value, 20) if value else 'none'} in {count:,}" for value, count in flag.counts.most_common()]
    what = "rows" if flag.path else "answers"
    return f'"{flag.name[:60]}" is not read, and may say which {what} not to learn: {first_few(counts, 6)}.'


def _remedies(flags: list[Flag], data: Data) -> Iterator[str]:
    if conditions := [flag.condition() for flag in flags[:_LISTED] if flag.path]:
        condition = " && ".join([f"({data.where})", *conditions] if data.where else conditions)
        yield f"To train on some rows only, say which, as in data.where: {json.dumps(condition, ensure_ascii=False)}"
    if of_turns := [flag for flag in flags[:_LISTED] if not flag.path]:
        kept = " && ".join(f"({as_step(flag.name)} == `null` || {flag.condition()})" for flag in of_turns)
        path = json.dumps(f"messages[?{kept}]", ensure_ascii=False)
        yield f"To leave out some turns, give them weight: 0, or select the others as in data.columns.messages: {path}"
    names = ", ".join(map(as_yaml, dict.fromkeys([*data.ignore, *(flag.name for flag in flags)])))
    yield f"If {'it has' if len(flags) == 1 else 'they have'} no bearing, set data.ignore: [{names}]"
