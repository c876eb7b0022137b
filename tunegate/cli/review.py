"""The commands that show rows for a person to review: audit and diff."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.table import Table
from rich.text import Text

from tunegate.cli.terminal import (
    DEFAULT_CONFIG,
    AsJson,
    ConfigFile,
    Name,
    Overrides,
    out,
    pipeline_with,
    print_json,
    scoring,
    working,
)
from tunegate.store.spreadsheet import require_new_spreadsheet, write_spreadsheet
from tunegate.wording import counted, excerpt, printable

if TYPE_CHECKING:
    from tunegate.inspection.audit import Audit
    from tunegate.inspection.diff import Diff

_SUSPECTS, _CHANGED_ROWS, _DISAGREEMENTS = 20, 5, 20


def audit(
    name: Name,
    target: Annotated[Path | None, typer.Option("--out", metavar="FILE", help="Write all as .xlsx or .csv.")] = None,
    overrides: Overrides = None,
    config: ConfigFile = DEFAULT_CONFIG,
    as_json: AsJson = False,
) -> None:
    """List the rows whose answers are probably wrong, likeliest first."""
    with working(as_json):
        pipeline = pipeline_with(config, name, overrides)
        if target := target and target.expanduser():
            require_new_spreadsheet(target)
        from tunegate.inspection import audit

        with scoring():
            found = audit.audit(pipeline)
        if target:
            rows = (each.model_dump() | {"score": round(each.score, 3)} for each in found.suspects)
            write_spreadsheet(
                target,
                [
                    [name for name in audit.Suspect.model_fields if name != "chat"],
                    *(list(row.values()) for row in rows),
                ],
            )
    if as_json:
        print_json(found.model_dump(mode="json"))
        return
    _print_suspects(found)
    if target:
        out.print(printable(f"\nWrote {counted(len(found.suspects), 'row')} to {target}"))
    elif len(found.suspects) > _SUSPECTS:
        out.print(f"\nFor all {len(found.suspects):,}, add --out suspects.xlsx")


def _print_suspects(found: "Audit") -> None:
    from tunegate.data.accounting import place

    if found.has_labels:
        likely = sum(suspect.score > 0.5 for suspect in found.suspects)
        doubtful = len(found.suspects) - likely
        summary = f"Of {counted(found.rows, 'label')}: {likely:,} probably wrong, and {doubtful:,} more in doubt."
    else:
        summary = f"Of {counted(found.rows, 'row')}, those with the highest loss under the base model:"
    out.print(Text(summary, "bold"), *map(printable, found.notes), sep="\n")
    for each in found.suspects[:_SUSPECTS]:
        score = f"{min(each.score, 0.99):.0%}" if found.has_labels else f"loss {each.score:.3g}"
        suggestion = f" → {excerpt(each.suggested)}" if each.suggested else ""
        _print_row(f"{place(each.file, each.line)} ({score})", each.prompt, [excerpt(each.answer, 200) + suggestion])


def diff(
    name: Name,
    first: Annotated[int, typer.Argument(min=1, metavar="A", help="A version.")],
    second: Annotated[int, typer.Argument(min=1, metavar="B", help="The version to compare with it.")],
    config: ConfigFile = DEFAULT_CONFIG,
    as_json: AsJson = False,
) -> None:
    """Show what differs between two versions: rows, settings, scores and answers."""
    with working(as_json):
        pipeline = pipeline_with(config, name, None)
        from tunegate.inspection.diff import diff_versions

        with scoring():
            found = diff_versions(pipeline, first, second)
    if as_json:
        document = found.model_dump(mode="json")
        print_json(document | {"settings": document["rows"].pop("settings")})
    else:
        _print_diff(found)


def _print_diff(found: "Diff") -> None:
    from tunegate.gate.findings import figures, spoken

    changes, names = found.rows, [f"version {number}" for number in found.versions]
    out.print(Text(f"From {names[0]} to {names[1]}", "bold"), changes.sentence(), sep="\n")
    for kind, samples in changes.samples.items():
        if shown := samples[:_CHANGED_ROWS]:
            some = f", {len(shown)} of them" if len(shown) < getattr(changes, kind) else ""
            _heading(f"{kind.capitalize()} rows{some}")
        for row in shown:
            was = f"{excerpt(row.earlier_answer)} → " if row.earlier_answer else ""
            _print_row(row.place, row.prompt, [was + excerpt(row.answer, 200)])
    _heading("Settings" if changes.settings else "The settings are the same.")
    _print_table(names, changes.settings.items())
    if found.scores:
        _heading(f"Scores on {counted(found.scored_rows, 'held-out row')} that neither has trained on")
        measured = ((name, a, b) for name, (a, b) in found.scores.items() if a is not None and b is not None)
        _print_table(names, ((spoken(name), figures(name, a, b)) for name, a, b in measured))
    if found.answered_rows:
        _heading(f"They answer {len(found.answers):,} of {counted(found.answered_rows, 'row')} differently")
    for each in found.answers[:_DISAGREEMENTS]:
        answers = zip(["expected", *names], [each.expected, *each.answers], strict=True)
        _print_row(each.place, each.prompt, [f"{who + ':':<12}{excerpt(text, 200)}" for who, text in answers])
    if len(found.answers) > _DISAGREEMENTS:
        out.print("  For the rest, add --json.")


def _heading(text: str) -> None:
    out.print(Text(f"\n{text}", "bold"))


def _print_row(where: str, prompt: str, below: list[str]) -> None:
    lines = (f"\n    {printable(line)}" for line in below if line)
    out.print(Text.assemble((f"  {printable(where)}  ", "dim"), printable(excerpt(prompt, 200)), *lines))


def _print_table(names: list[str], rows: Iterable[tuple[str, tuple[str, str]]]) -> None:
    table = Table("", *names, box=None, padding=(0, 0, 0, 2))
    for name, values in rows:
        table.add_row(*(Text(printable(cell), overflow="fold") for cell in (name, *values)))
    if table.rows:
        out.print(table)
