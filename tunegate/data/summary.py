"""What a person should know about the data before training on it."""

import json
from collections import defaultdict
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, Field

from tunegate.data.accounting import Drop, Rows, place
from tunegate.data.doubts import doubts
from tunegate.data.examples import examples_of
from tunegate.data.reading import SheetSummary
from tunegate.data.records import key, normalise
from tunegate.data.render import Examples, Renderer
from tunegate.data.split import Sides
from tunegate.store import tables
from tunegate.wording import counted

_LISTED = 10
_BINS = 8


class Bin(BaseModel):
    shortest: int
    longest: int
    rows: int


class Conflict(BaseModel):
    prompt: str
    answers: dict[str, str]
    """Each answer, and the first place that gives it."""


class Sample(BaseModel):
    split: Literal["train", "validation"]
    side: Literal["chosen", "rejected"] | None = Field(None, exclude_if=lambda side: side is None)
    text: str
    trained: list[str]
    trained_at: list[int]
    """Where in `text` each trained span starts."""


class Summary(BaseModel):
    fingerprint: str
    rows: Rows
    split: dict[str, int]
    sources: list[SheetSummary]
    faults: list[Drop]
    """The first few."""
    notes: list[str]
    unit: str
    lengths: list[Bin]
    conflicting_prompts: int
    conflicts: list[Conflict]
    """The first few."""
    examples: list[Sample]


def summarise(examples: Examples, sides: Sides, renderer: Renderer, *, show: int) -> Summary:
    records = examples.records
    conflicting, conflicts = _conflicts(examples)
    remarks = [f"In {counted(count, 'row')}, {remark}." for remark, count in sorted(examples.remarks.items())]
    return Summary(
        fingerprint=records.fingerprint,
        rows=examples.account.rows,
        split=sides.counts(),
        sources=records.sheets,
        faults=list(examples.account.faults(_LISTED)),
        notes=records.notes + remarks + doubts(records, sides),
        unit=records.unit,
        lengths=_histogram(tables.keys(examples.table(), "longest")[examples.usable()]),
        conflicting_prompts=conflicting,
        conflicts=conflicts,
        examples=_samples(examples, sides, renderer, show),
    )


def _histogram(lengths: tables.Keys) -> list[Bin]:
    low, high = int(lengths.min()), int(lengths.max())
    width = (high - low) // _BINS + 1
    counts = np.bincount((lengths - low) // width).tolist()
    starts = range(low, high + 1, width)
    return [Bin(shortest=at, longest=min(at + width - 1, high), rows=n) for at, n in zip(starts, counts, strict=True)]


def _samples(examples: Examples, sides: Sides, renderer: Renderer, count: int) -> list[Sample]:
    """The rows with the lowest hashes, training rows first, so that each run shows the same ones."""
    table, records = examples.table(), tables.read(examples.records.table)
    ids, usable = tables.keys(table, "id"), np.flatnonzero(examples.usable())
    held = np.isin(ids, tables.keys(tables.read(sides.validation), "id"))
    samples = []
    for at in usable[np.lexsort((ids[usable], held[usable]))][:count]:
        [row] = tables.rows(records, tables.keys(records, "id") == ids[at])
        shown = renderer.show(json.loads(row["record"]), examples_of(table.slice(at, 1).to_pylist()[0]))
        for number, (text, spans) in enumerate(shown):
            samples.append(
                Sample(
                    split="validation" if held[at] else "train",
                    side=("rejected" if number else "chosen") if examples.records.are_pairs else None,
                    text=text,
                    trained=[text[start:end] for start, end in spans],
                    trained_at=[start for start, _ in spans],
                )
            )
    return samples


def _conflicts(examples: Examples) -> tuple[int, list[Conflict]]:
    """Prompts that are the same but for case, spacing and punctuation, and whose answers differ."""
    if examples.records.are_pairs:  # one prompt may well have several pairs
        return 0, []
    table = tables.read(examples.records.table)
    _, member_of, sizes = np.unique(tables.keys(table, "group"), return_inverse=True, return_counts=True)
    shares_group = sizes[member_of] > 1 if examples.records.grouped_by_prompt else np.ones(len(table), bool)
    pairs: Any = np.fromiter(map(_exchange_keys, tables.rows(table, shares_group)), np.dtype((np.int64, 2)))
    prompts, answer_counts = np.unique(np.unique(pairs, axis=0)[:, 0], return_counts=True)
    conflicting = prompts[(answer_counts > 1) & (prompts >= 0)]

    listed = np.zeros(len(table), bool)
    listed[np.flatnonzero(shares_group)[np.isin(pairs[:, 0], conflicting[:_LISTED])]] = True
    found: dict[int, list[dict[str, Any]]] = defaultdict(list)
    for row in tables.rows(table, listed):
        found[_exchange_keys(row)[0]].append(row)
    return len(conflicting), [_conflict(rows) for rows in found.values()]


def _exchange_keys(row: dict[str, Any]) -> tuple[int, int]:
    record = json.loads(row["record"])
    if "messages" not in record:
        return -1, -1
    *before, answer = record["messages"]
    return key(json.dumps([[normalise(m["content"]) for m in before], record.get("tools")])), key(json.dumps(answer))


def _conflict(rows: list[dict[str, Any]]) -> Conflict:
    answers: dict[str, str] = {}
    for row in rows:
        *before, answer = json.loads(row["record"])["messages"]
        calls = [call["function"] for call in answer.get("tool_calls", [])]
        if len(answers) < _LISTED:
            answers.setdefault(json.dumps(calls) if calls else answer["content"], place(row["source"], row["line"]))
    return Conflict(prompt=before[-1]["content"], answers=answers)
