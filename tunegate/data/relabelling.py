"""Gives each answer one name across all sources: that of `data.rename`, and for a label its usual spelling."""

import json
import unicodedata
from collections.abc import Callable, Collection, Iterator
from functools import lru_cache
from pathlib import Path

import pyarrow as pa

from tunegate.answers.base import Answers
from tunegate.answers.renaming import Renaming
from tunegate.config.data import Data
from tunegate.data.accounting import place
from tunegate.errors import InputError
from tunegate.records import RECORDS, Row, answer_of, key, records_of, serialize
from tunegate.store import tables
from tunegate.wording import counted, first_few, printable, quoted

Change = Callable[[str], str]
_LISTED = 10


def with_changed_answers(row: Row, change: Change) -> Row:
    """A row of a table of records, with `change` applied to each of its answers. Its group stays."""
    record = json.loads(row["record"])
    turns = [*record.get("messages", ()), *(record.get("rejected", ()) if "messages" in record else ())]
    answers = [(turn, change(turn["content"])) for turn in turns if turn["role"] == "assistant"]
    if all(turn["content"] == answer for turn, answer in answers):
        return row
    for turn, answer in answers:
        turn["content"] = answer
    text = serialize(record)
    return row | {"id": key(text), "record": text}


class Relabeller:
    """Changes the answers in a table of records, with every row in its place, and notes what it has changed."""

    def __init__(self, data: Data, served: Collection[str], folder: Path) -> None:
        self._rename, self._is_declared = Renaming(data.rename), data.answers != "auto"
        self._served, self._folder = set(map(self._rename, served)), folder
        self._unused, self._notes = {old for old, new in data.rename.items() if old != new}, list[str]()

    def renamed(self, table: pa.Table) -> pa.Table:
        if not self._rename:
            return table

        def renamed(answer: str) -> str:
            if self._rename.merges_keys(answer):
                raise InputError(
                    f"data.rename would give the answer {quoted(answer)} the same key twice. Choose another name."
                )
            if (new := self._rename(answer)) != answer and self._unused:
                self._unused.difference_update(list(self._rename.names_in(answer)))
            return new

        return self._changed(table, renamed, "data.rename applies")

    @property
    def notes(self) -> list[str]:
        unused = first_few([f'"{name}"' for name in sorted(self._unused)], _LISTED)
        return self._notes + ([f"data.rename: no row has {unused}."] if unused else [])

    def respelled(self, table: pa.Table, rows: tables.Mask, answers: Answers) -> pa.Table:
        """The table itself if nothing changes. The spellings are counted in `rows`."""
        written = map(answer_of, records_of(table, rows))
        if not (usual := answers.respellings(written, self._served, is_declared=self._is_declared)):
            return table
        if not answers.are_sets:
            what = "a label has another spelling" if answers.has_classes else "the keys or spaces get their usual order"
            return self._changed(table, lambda answer: usual.get(answer, answer), what)
        listed = self._changed(table, lambda answer: usual.get(answer, answer), "the answer becomes a sorted list")
        return self.renamed(listed)  # a delimited cell's labels are apart only now

    def _changed(self, table: pa.Table, change: Change, what: str) -> pa.Table:
        remembered = lru_cache(maxsize=4096)(change)
        examples, first, count = dict[str, str](), "", 0

        def noted(answer: str) -> str:
            if (new := remembered(answer)) != answer and len(examples) <= _LISTED:
                examples[answer] = new
            return new

        def rows() -> Iterator[Row]:
            nonlocal first, count
            for row in tables.rows(table):
                if (changed := with_changed_answers(row, noted)) is not row:
                    first, count = first or place(row["source"], row["line"]), count + 1
                yield changed

        stored = tables.store_rows(self._folder, RECORDS, rows())
        if count:
            pairs = [
                f"{quoted(_visible(old), 60)} is read as {quoted(_visible(new), 60)}" for old, new in examples.items()
            ]
            self._notes.append(
                printable(f"In {counted(count, 'row')} (first {first}), {what}: {first_few(pairs, _LISTED)}.")
            )
        return tables.read(stored)


def _visible(text: str) -> str:
    return "".join(ascii(each)[1:-1] if unicodedata.category(each) == "Cf" else each for each in text)
