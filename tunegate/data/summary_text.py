"""A data summary as text, for the terminal and for the artifacts of a run."""

from collections.abc import Iterator

from rich.text import Text

from tunegate.data.summary import Sample, Summary
from tunegate.wording import counted, excerpt, fenced, printable

_BAR = 30
_SOURCES = 30
_SIDES = {"train": "to train on", "validation": "held out", "early_stopping": "for early stopping"}


def as_text(summary: Summary) -> Text:
    sections = {
        "Rows": _rows(summary),
        "Sources": _sources(summary),
        "Dropped": map(str, summary.faults),
        "Notes": iter(summary.notes),
        f"{summary.unit} in a row": _lengths(summary),
        f"{counted(summary.conflicting_prompts, 'prompt')} with conflicting answers": _conflicts(summary),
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
    yield ", ".join(f"{count:,} {_SIDES[side]}" for side, count in summary.split.items())
    yield f"fingerprint {summary.fingerprint}"


def _sources(summary: Summary) -> Iterator[str]:
    for source in summary.sources[:_SOURCES]:
        parts = [counted(source.rows, "row")]
        parts += [part if part == column else f'{part} from "{column}"' for part, column in source.columns.items()]
        unused = f" (not read: {', '.join(source.unused)})" if source.unused else ""
        yield f"{source.name}: {', '.join(parts)}{unused}"
    if more := summary.sources[_SOURCES:]:
        yield f"… and {len(more):,} more, with {counted(sum(source.rows for source in more), 'row')}"


def _lengths(summary: Summary) -> Iterator[str]:
    most = max(found.rows for found in summary.lengths)
    for found in summary.lengths:
        bar = "█" * -(-found.rows * _BAR // most)
        yield f"{found.shortest:>5} to {found.longest:<5} {bar:<{_BAR}} {found.rows:,}"


def _conflicts(summary: Summary) -> Iterator[str]:
    for conflict in summary.conflicts:
        yield excerpt(conflict.prompt)
        yield from (f"  {where}: {excerpt(answer)}" for answer, where in conflict.answers.items())


def _sample(sample: Sample) -> Text:
    side = "training" if sample.split == "train" else "held-out"
    title = f"The {sample.side} side of a {side} pair" if sample.side else f"A {side} example"
    legend = Text.assemble(" (the loss falls on ", ("⟦this⟧", "green"), ")") if sample.trained else ""
    text, end = Text.assemble((title, "bold"), legend, "\n"), 0
    for start, span in zip(sample.trained_at, sample.trained, strict=True):
        text.append(printable(sample.text[end:start]), "dim")
        text.append(f"⟦{printable(span)}⟧", "green")
        end = start + len(span)
    return text.append(printable(sample.text[end:]), "dim")
