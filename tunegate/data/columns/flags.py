"""Flags, verdicts and ratings that are not read. One that splits the rows or the answers may mean "do not learn this".

Only the data's owner knows, so their values are counted over all sources, and a single refusal names them all.
"""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any

from pydantic import BaseModel

from tunegate.config.data import Data
from tunegate.data.columns.advice import as_yaml
from tunegate.data.columns.paths import Cells, as_step
from tunegate.data.columns.profiles import FEWEST_ROWS, NUMBER, Sample, text_at
from tunegate.data.shapes.content import TurnFlag
from tunegate.data.shapes.dialects import (
    COLUMNS,
    REVIEWS,
    VERDICTS,
    is_numbering,
    is_rating,
    plain,
    words_in,
)
from tunegate.data.shapes.values import as_switch, is_placeholder, is_verdict, verdict_of
from tunegate.records import Message
from tunegate.wording import first_few, quoted

_MOST_VALUES, _MOST_KEYS, _LISTED = 12, 200, 10


class Flag(BaseModel):
    name: str
    """A column, a path, or the key of a turn, as `data.ignore` spells it."""
    path: str
    """As JMESPath spells it: from the row, or else from a turn."""
    is_of_turns: bool = False
    turns: str | None = None
    """The column that has the turns, if one has them all."""
    source: str
    counts: Counter[str] = Counter()
    """How many rows or answers have each value, in lower case. A blank stands for those that have none."""

    @property
    def values(self) -> list[str]:
        return [value for value, _ in self.counts.most_common() if value]

    @property
    def is_rating(self) -> bool:
        return is_rating(self.name)

    @property
    def splits(self) -> bool:
        values = self.values
        if self.is_rating and len(values) > 1:
            return len(self.counts) <= _MOST_VALUES or 2 * sum(bool(NUMBER.match(each)) for each in values) > len(
                values
            )
        if None not in (switches := set(map(as_switch, values))):
            return len(switches) + ("" in self.counts) > 1
        known = sum(is_verdict(value) or (as_switch(value) is not None and not value.isdecimal()) for value in values)
        return 1 < len(self.counts) <= _MOST_VALUES and 2 * known >= len(values)

    def condition(self) -> str:
        """A JMESPath condition for the rows or turns that are likeliest to be wanted."""
        path, values = self.path, self.values
        if self.is_rating and (numbers := [float(each) for each in values if re.fullmatch(r"-?\d+(\.\d+)?", each)]):
            middle = (min(numbers) + max(numbers)) / 2
            return f"{path} >= `{math.floor(middle) + 1 if all(map(float.is_integer, numbers)) else middle:g}`"
        words = [value for value in values if is_verdict(value) and as_switch(value) is None]
        good = [value for value in words if REVIEWS(value) == "good" or verdict_of(value)]
        if good := good or ([max(values).replace("'", "")] if self.is_rating and not words else []):
            either = " || ".join(f"{path} == '{value}'" for value in good)
            return f"({either})" if len(good) > 1 else either
        if words:
            return " && ".join(f"{path} != '{value}'" for value in words)
        meaning = next(filter(None, (REVIEWS(word) or VERDICTS(word) for word in words_in(self.name))), None)
        is_usual = as_switch(max(self.counts, key=lambda value: (self.counts[value], not value)))
        if meaning == "good" or (meaning is None and is_usual):
            return path
        return f"!{path}" if path.isidentifier() else f"!({path})"


class FlagCounter:
    """Counts the flags of one sheet's rows."""

    def __init__(self, source: str, is_settled: Callable[[tuple[str, ...]], bool]) -> None:
        """`is_settled` says whether a setting explains these keys of a turn."""
        self._source, self._is_settled = source, lru_cache(maxsize=256)(is_settled)
        self._of_rows: dict[str, Flag] = {}
        self._of_turns: dict[tuple[str, ...], Flag] = {}
        self._rows = self._answers = 0
        self._first_answers: dict[tuple[str, str], str] = {}
        self._unlike_the_answer = set[str]()

    def watch(self, sample: Sample, places: Iterable[str]) -> list[Flag]:
        """Those of the unread places that may turn out to be flags, for `count`."""
        watched = []
        for column in map(sample.column, places):
            if column.holds == "list" and not any("," in value for value in column.values):
                column = sample.column(f"{sample.path_of(column)}[0]", column.name)
            has_few = len(set(column.values)) <= _MOST_VALUES and column.holds not in ("prose", "date")
            are_numbers = column.values and all(map(str.isdecimal, column.values))
            is_stray_part = COLUMNS(column.name) and len(sample.rows) < FEWEST_ROWS
            if (has_few or is_rating(column.name)) and not (
                is_stray_part or (are_numbers and is_numbering(column.name))
            ):
                flag = Flag(name=column.place, path=sample.path_of(column), source=self._source)
                watched.append(self._of_rows.setdefault(column.place, flag))
        return watched

    def count(self, watched: list[Flag], cells: Cells, answer: str) -> None:
        self._rows += 1
        for flag in watched:
            if len(flag.counts) <= _MOST_VALUES:
                flag.counts[value := _value(text_at(flag.name, cells))] += 1
                if self._first_answers.setdefault((flag.name, value), answer) != answer:
                    self._unlike_the_answer.add(flag.name)

    def count_turns(self, flags: list[TurnFlag], messages: list[Message], column: str | None) -> None:
        """Count the flags on the answers of a row that has any, besides the row itself."""
        self._answers += sum(each["role"] == "assistant" and "weight" not in each for each in messages) - 1
        for keys, value in (each for each in flags if not self._is_settled(each.keys)):
            if keys not in self._of_turns and len(self._of_turns) < _MOST_KEYS:
                path = ".".join(map(as_step, keys))
                self._of_turns[keys] = Flag(
                    name=keys[-1], path=path, is_of_turns=True, turns=column, source=self._source
                )
            if (flag := self._of_turns.get(keys)) and len(flag.counts) <= _MOST_VALUES:
                flag.counts[_value(value)] += 1

    def flags(self) -> list[Flag]:
        """The counts, less those of flags that only restate the answer, as a label's number does."""
        found = []
        for flag in (*self._of_rows.values(), *self._of_turns.values()):
            if len(flag.counts) > _MOST_VALUES:  # counting has stopped
                found += [flag] if flag.is_rating else []
                continue
            blanks = self._rows + self._answers * flag.is_of_turns - flag.counts.total()
            is_twin = not (flag.is_of_turns or blanks or flag.name in self._unlike_the_answer)
            if is_twin and self._rows >= max(FEWEST_ROWS, 2 * len(flag.counts)):
                continue
            changes: dict[str, Any] = {"counts": flag.counts + Counter({"": blanks})}
            if flag.turns and not self._answers:  # each row has one answer, so it is as good as the row's
                changes |= {"is_of_turns": False, "path": f"{flag.turns}[-1].{flag.path}"}
            found.append(flag.model_copy(update=changes))
        return found


def _value(text: str) -> str:
    return "" if is_placeholder(text) else text[:40].lower()


def splitting(flags: Iterable[Flag]) -> list[Flag]:
    """The flags that split the rows, once those of one name in several sheets are joined."""
    joined: dict[tuple[str, bool], Flag] = {}
    for flag in flags:
        first = joined.setdefault((plain(flag.name), flag.is_of_turns), flag.model_copy(update={"counts": Counter()}))
        first.counts.update(flag.counts)
    return [flag for flag in joined.values() if flag.splits]


def question_about(flags: list[Flag], data: Data) -> str:
    """What these flags are, and the settings that say what they mean."""
    return "\n".join([*map(_described, flags[:_LISTED]), *_remedies(flags, data)])


def _described(flag: Flag) -> str:
    counts = [f"{quoted(value, 20) if value else 'none'} in {count:,}" for value, count in flag.counts.most_common()]
    what = "answers" if flag.is_of_turns else "rows"
    return f'"{flag.name[:60]}" is not read, and may say which {what} not to learn: {first_few(counts, 6)}.'


def _remedies(flags: list[Flag], data: Data) -> Iterator[str]:
    if conditions := [flag.condition() for flag in flags[:_LISTED] if not flag.is_of_turns]:
        condition = " && ".join([f"({data.where})", *conditions] if data.where else conditions)
        yield f"To train on some rows only, say which, as in data.where: {json.dumps(condition, ensure_ascii=False)}"
    if of_turns := [flag for flag in flags[:_LISTED] if flag.is_of_turns]:
        kept = " && ".join(f"({flag.path} == `null` || {flag.condition()})" for flag in of_turns)
        path = json.dumps(f"{of_turns[0].turns}[?{kept}]", ensure_ascii=False)
        selecting = f", or select the others as in data.columns.messages: {path}" if of_turns[0].turns else "."
        yield f"To leave out some answers, give them weight: 0{selecting}"
    names = ", ".join(map(as_yaml, dict.fromkeys([*data.ignore, *(flag.name for flag in flags)])))
    yield f"If {'it has' if len(flags) == 1 else 'they have'} no bearing, set data.ignore: [{names}]"
