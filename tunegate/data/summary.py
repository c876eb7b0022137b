"""What a person should know about the data before training on it, as values and as text."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any, Literal

import numpy as np
import pyarrow.compute as pc
from pydantic import BaseModel, Field
from rich.text import Text

from tunegate.answers.base import FieldSummary, FreeText
from tunegate.data.accounting import MIN_ROWS, Drop, Rows, place
from tunegate.data.examples import examples_of
from tunegate.data.ingest import Records
from tunegate.data.reading import SheetSummary
from tunegate.data.render import Examples, Renderer
from tunegate.data.split import Splits
from tunegate.personal_data import MAY_HAVE_SOME, NAMES, counts
from tunegate.records import answer_of, key, normalise, records_of
from tunegate.store import tables
from tunegate.wording import counted, excerpt, fenced, first_few, printable, quoted

_LISTED = 10
_BINS = 8
_BAR = 30
_SOURCES, _LABELS = 30, 100
_SPLITS = {
    "train": "to train on",
    "validation": "held out",
    "early_stopping": "for early stopping",
    "search": "to choose among the candidates",
    "near_duplicates": "set aside as near-duplicates of rows on the other side",
}
_FEW_HELD_OUT, _FEW_OF_A_LABEL = 20, 2


class LabelCount(BaseModel):
    label: str
    rows: int
    held_out: int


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
    side: Literal["chosen", "rejected", "good", "bad"] | None = Field(None, exclude_if=lambda side: side is None)
    text: str
    trained: list[str]
    trained_at: list[int]
    """Where in `text` each trained span starts."""


class Summary(BaseModel):
    fingerprint: str
    rows: Rows
    split: dict[str, int]
    teacher_requests: int | None = Field(None, exclude_if=lambda count: count is None)
    """How many requests a run would make of `data.teacher`."""
    answers: str
    """The kind, as in `data.answers`."""
    sources: list[SheetSummary]
    faults: list[Drop]
    """The first few dropped rows."""
    notes: list[str]
    unit: str
    lengths: list[Bin]
    labels: list[LabelCount]
    """The labels, commonest first. Empty unless the answers are labels."""
    fields: list[FieldSummary] = Field([], exclude_if=lambda fields: not fields)
    """Of JSON answers."""
    personal_data: dict[str, int] = {}
    """How many values of each kind the rows have. One that a row repeats counts once."""
    masked_personal_data: dict[str, int] = {}
    conflicting_prompts: int
    conflicts: list[Conflict]
    """The first few prompts with conflicting answers."""
    examples: list[Sample]

    def without_rows(self) -> "Summary":
        """The summary with the places of its conflicts, and without the parts that show rows."""
        places = [Conflict(prompt=", ".join(each.answers.values()), answers={}) for each in self.conflicts]
        return self.model_copy(update={"labels": [], "fields": [], "conflicts": places, "examples": []})


def summarise(examples: Examples, splits: Splits, renderer: Renderer, *, show: int) -> Summary:
    records = examples.records
    conflicting, conflicts = _conflicts(examples)
    remarks = [f"In {counted(count, 'row')}, {remark}." for remark, count in sorted(examples.remarks.items())]
    labels = _label_counts(splits)
    unmasked, masked = _personal_data(records)
    return Summary(
        fingerprint=records.fingerprint,
        rows=examples.account.rows,
        split=splits.counts(),
        answers=records.answers.kind,
        sources=records.sheets,
        faults=list(examples.account.faults(_LISTED)),
        notes=records.notes + remarks + data_warnings(splits, labels),
        labels=labels,
        fields=_field_summaries(splits),
        unit=records.unit,
        lengths=_histogram(tables.keys(examples.table(), "longest")[examples.usable()]),
        personal_data=unmasked,
        masked_personal_data=masked,
        conflicting_prompts=conflicting,
        conflicts=conflicts,
        examples=_samples(examples, splits, renderer, show),
    )


def _histogram(lengths: tables.Keys) -> list[Bin]:
    low, high = int(lengths.min()), int(lengths.max())
    width = (high - low) // _BINS + 1
    counts = np.bincount((lengths - low) // width).tolist()
    starts = range(low, high + 1, width)
    return [Bin(shortest=at, longest=min(at + width - 1, high), rows=n) for at, n in zip(starts, counts, strict=True)]


def _samples(examples: Examples, splits: Splits, renderer: Renderer, count: int) -> list[Sample]:
    """The rows with the lowest hashes, training rows first, so that each run shows the same ones."""
    table = examples.table()
    records = tables.read(examples.records.table)
    ids = tables.keys(table, "id")
    usable = np.flatnonzero(examples.usable())
    held = np.isin(ids, tables.keys(tables.read(splits.validation), "id"))
    samples = []
    for at in usable[np.lexsort((ids[usable], held[usable]))][:count]:
        [row] = tables.rows(records, tables.keys(records, "id") == ids[at])
        record = json.loads(row["record"])
        shown = renderer.show(record, examples_of(table.slice(at, 1).to_pylist()[0]))
        mark: Any = {True: "good", False: "bad", None: None}[record.get("is_good")]
        for number, (text, spans) in enumerate(shown):
            samples.append(
                Sample(
                    split="validation" if held[at] else "train",
                    side=("rejected" if number else "chosen") if examples.records.are_pairs else mark,
                    text=text,
                    trained=[text[start:end] for start, end in spans],
                    trained_at=[start for start, _ in spans],
                )
            )
    return samples


def _conflicts(examples: Examples) -> tuple[int, list[Conflict]]:
    """Prompts that are the same but for case, spacing and punctuation, and whose answers differ."""
    if examples.records.are_pairs or examples.records.are_marked:  # one prompt may well have several of those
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


def _label_counts(splits: Splits) -> list[LabelCount]:
    answers = splits.records.answers
    records = tables.read(splits.records.table)
    is_usable = np.isin(tables.keys(records, "id"), splits.inventory().ids)
    if not (classes := answers.classes(records_of(records, is_usable))):
        return []
    rows, held = (
        Counter(label for record in own for label in answers.members(answer_of(record)))
        for own in (records_of(records, is_usable), records_of(tables.read(splits.validation)))
    )
    ranked = sorted(classes, key=lambda label: (-rows[label], label))
    return [LabelCount(label=label, rows=rows[label], held_out=held[label]) for label in ranked]


def _field_summaries(splits: Splits) -> list[FieldSummary]:
    if not splits.records.answers.value_metric:
        return []
    return splits.learnt_answers().field_summaries(records_of(tables.read(splits.records.table)))


def as_text(summary: Summary) -> Text:
    sections = {
        "Rows": _rows(summary),
        "Sources": _sources(summary),
        "Dropped": map(str, summary.faults),
        "Notes": iter(summary.notes),
        "Personal data": _personal_lines(summary),
        counted(len(summary.labels), "label"): _labels(summary),
        counted(len(summary.fields), "field"): _fields(summary),
        f"{summary.unit} in a row": _lengths(summary),
        f"{counted(summary.conflicting_prompts, 'prompt')} with conflicting answers": _conflict_lines(summary),
    }
    blocks = [
        Text.assemble((title, "bold"), *(f"\n  {printable(line)}" for line in lines))
        for title, section in sections.items()
        if (lines := list(section))
    ]
    return Text("\n\n").join([*blocks, *map(_sample, summary.examples)])


def as_markdown(summary: Summary) -> str:
    return f"# Data\n\n{fenced(as_text(summary).plain)}"


def _rows(summary: Summary) -> Iterator[str]:
    rows = summary.rows
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in rows.dropped.items())
    yield f"{rows.read:,} read, {rows.kept:,} kept" + (f", dropped: {reasons}" if reasons else "")
    yield ", ".join(f"{count:,} {_SPLITS[side]}" for side, count in summary.split.items())
    if summary.answers != FreeText().kind:
        yield f"answers: {summary.answers}"
    yield f"fingerprint {summary.fingerprint}"


def _sources(summary: Summary) -> Iterator[str]:
    for source in summary.sources[:_SOURCES]:
        parts = [counted(source.rows, "row")]
        parts += [part if part == column else f'{part} from "{column}"' for part, column in source.columns.items()]
        unused = f" (not read: {', '.join(source.unused)})" if source.unused else ""
        yield f"{source.name}: {', '.join(parts)}{unused}"
    if more := summary.sources[_SOURCES:]:
        yield f"… and {len(more):,} more, with {counted(sum(source.rows for source in more), 'row')}"


def _labels(summary: Summary) -> Iterator[str]:
    yield from _aligned(
        [(each.label, f"{each.rows:>6,}, {each.held_out:,} held out") for each in summary.labels[:_LABELS]]
    )
    if more := summary.labels[_LABELS:]:
        yield f"… and {len(more):,} more, with {counted(sum(each.rows for each in more), 'row')}"


def _fields(summary: Summary) -> Iterator[str]:
    yield from _aligned(
        [(each.path, f"{each.null_share:>4.0%} null  {each.holds}") for each in summary.fields[:_LABELS]]
    )
    if more := summary.fields[_LABELS:]:
        yield f"… and {len(more):,} more"


def _aligned(rows: list[tuple[str, str]]) -> Iterator[str]:
    """Each name, shortened and padded to the longest, with its text."""
    listed = [(excerpt(name, 60), text) for name, text in rows]
    width = max((len(name) for name, _ in listed), default=0)
    return (f"{name:<{width}}  {text}" for name, text in listed)


def _lengths(summary: Summary) -> Iterator[str]:
    most = max(found.rows for found in summary.lengths)
    for found in summary.lengths:
        bar = "█" * -(-found.rows * _BAR // most)
        yield f"{found.shortest:>5} to {found.longest:<5} {bar:<{_BAR}} {found.rows:,}"


def _conflict_lines(summary: Summary) -> Iterator[str]:
    for conflict in summary.conflicts:
        yield excerpt(conflict.prompt)
        yield from (f"  {where}: {excerpt(answer)}" for answer, where in conflict.answers.items())


def _sample(sample: Sample) -> Text:
    side = "training" if sample.split == "train" else "held-out"
    title = f"A {side} example, marked as {sample.side}" if sample.side else f"A {side} example"
    if sample.side in ("chosen", "rejected"):
        title = f"The {sample.side} side of a {side} pair"
    legend = Text.assemble(" (the loss falls on ", ("⟦this⟧", "green"), ")") if sample.trained else ""
    text, end = Text.assemble((title, "bold"), legend, "\n"), 0
    for start, span in zip(sample.trained_at, sample.trained, strict=True):
        text.append(printable(sample.text[end:start]), "dim")
        text.append(f"⟦{printable(span)}⟧", "green")
        end = start + len(span)
    return text.append(printable(sample.text[end:]), "dim")


def data_warnings(splits: Splits, labels: list[LabelCount]) -> list[str]:
    records = splits.records
    found = [*records.answers.warnings(partial(_answers, records), {each.label for each in labels})]
    found += _model_labelled(splits)
    if rare := [each for each in reversed(labels) if each.held_out < _FEW_OF_A_LABEL]:
        names = first_few([f"{quoted(each.label, 60)} ({counted(each.rows, 'row')})" for each in rare], _LISTED)
        found.append(
            f"Too rare to judge, with fewer than {_FEW_OF_A_LABEL} held-out rows: {names}. "
            "The gate cannot tell how well such a label is learnt. Add rows of it."
        )
    if (held := splits.validation_rows) < _FEW_HELD_OUT:
        remedy = "raise split.validation early: a row that a champion has trained on is never held out"
        found.append(
            f"With {counted(held, 'held-out row')}, the gate can prove only a large improvement. "
            + (f"Add rows, or {remedy}." if records.given is None else "Add rows to data.validation_source.")
        )
    return found


def _model_labelled(splits: Splits) -> Iterator[str]:
    records = splits.records
    if records.model_labelled:
        trained, held = splits.model_labelled()
        setting, model = ("endpoint.fallback", "fallback") if records.passed_on else ("data.teacher", "teacher")
        yield (
            f"Model-labelled by {setting}: {trained:,} of the training rows, and {held:,} of the held-out ones. "
            + (
                f"The gate measures agreement with the {model}, until people have answered {MIN_ROWS} untrained rows."
                if held
                else "The gate uses people's answers alone."
            )
        )
    if traffic := records.traffic:
        yield f"The random sample has {counted(len(tables.read(traffic.sample)), 'request')}, to prove a threshold on."
    if traffic and traffic.other_calls:
        own = f"the system prompt {quoted(traffic.system_prompt)}" if traffic.system_prompt else "no system prompt"
        yield (
            f"The pipeline's job is the calls with {own}, and any that are answered alike. "
            f"The fallback goes on answering {counted(len(traffic.other_calls), 'other kind')} of call, "
            f"whose {counted(sum(traffic.other_calls), 'answer')} in the log are not read."
        )


def _personal_data(records: Records) -> tuple[dict[str, int], dict[str, int]]:
    """By kind, how many values the conversations have, and how many have been masked."""
    table = tables.read(records.table)
    unmasked, masked = Counter[str](), Counter[str]()
    searched = pc.match_substring_regex(table["record"], rf'^{{"messages".*(?:{MAY_HAVE_SOME})').to_numpy()
    for record in records_of(table, searched):
        values, placeholders = counts([record["messages"], record.get("rejected")])
        unmasked.update(values)
        masked.update(placeholders)
    return dict(unmasked), dict(masked)


def _personal_lines(summary: Summary) -> Iterator[str]:
    for kind, name in NAMES.items():
        unmasked, masked = summary.personal_data.get(kind, 0), summary.masked_personal_data.get(kind, 0)
        if parts := [f"{count:,} {how}" for count, how in ((unmasked, "not masked"), (masked, "masked")) if count]:
            yield f"{name}: {', '.join(parts)}"
    if summary.personal_data or summary.masked_personal_data:
        advice = "data.redact masks these. " if summary.personal_data else ""
        yield f"{advice}Names, street addresses and other ids are not found."


def _answers(records: Records) -> Iterator[tuple[str, str]]:
    """Each row's place and last answer."""
    table = tables.read(records.table)
    for row, record in zip(tables.rows(table.select(["source", "line"])), records_of(table), strict=True):
        yield place(row["source"], row["line"]), answer_of(record)
