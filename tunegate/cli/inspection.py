"""The commands that measure a pipeline and change nothing: check and evaluate."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.table import Column, Table
from rich.text import Text

from tunegate.cli.terminal import (
    DEFAULT_CONFIG,
    REJECTED,
    AsJson,
    ConfigFile,
    Name,
    Overrides,
    VersionNumber,
    out,
    pipeline_with,
    print_json,
    scoring,
    working,
)
from tunegate.config.metrics import known_metric
from tunegate.errors import InputError
from tunegate.wording import counted, printable

if TYPE_CHECKING:
    from tunegate.inspection.assess import Assessment


def check(
    name: Name,
    show: Annotated[int, typer.Option(min=0, metavar="N", help="How many rows to show as the model sees them.")] = 2,
    overrides: Overrides = None,
    config: ConfigFile = DEFAULT_CONFIG,
    as_json: AsJson = False,
) -> None:
    """Read, render and split the data, with no server and no weights."""
    with working(as_json):
        pipeline = pipeline_with(config, name, overrides)
        from tunegate.data.summary import as_text
        from tunegate.evaluation.plan import EvalPlan
        from tunegate.export.preflight import gguf_note, require_publishable
        from tunegate.models.trainable import experts_note
        from tunegate.pipeline.prepare import prepare_as_next_run, shrinkage
        from tunegate.pipeline.renames import require_one_name
        from tunegate.pipeline.requests import add_requests
        from tunegate.registry.pointer import mirrored_champion, mirrored_latest
        from tunegate.registry.uris import require_supported_registry
        from tunegate.store.home import Home

        require_supported_registry()
        home = Home.of(pipeline)
        champion, prepared = mirrored_champion(home), prepare_as_next_run(pipeline)
        EvalPlan.of(pipeline, prepared.examples.records)  # refuses scorers and checks' data as a run would
        require_publishable(prepared.pipeline, prepared.rendering)
        if problem := shrinkage(pipeline.data, prepared.examples.account.rows, prepared.splits.inventory(), champion):
            raise InputError(problem)
        require_one_name(pipeline, prepared.examples.records, champion, mirrored_latest(home))
        if champion:
            from tunegate.pipeline.train import require_can_follow  # slow to import

            require_can_follow(prepared.pipeline, prepared.rendering, champion)
        summary = prepared.summary(show)
        summary.notes += gguf_note(pipeline, prepared.rendering)
        if pipeline.traits.writes_answers and not pipeline.is_full_model:
            summary.notes += experts_note(prepared.rendering.tokenizer, pipeline.model.trust_remote_code)
        add_requests(summary, prepared)
        if replay := prepared.replay():
            summary.notes.append(str(replay))
    if as_json:
        print_json(summary.model_dump(mode="json"))
        return
    out.print(as_text(summary))
    if summary.faults:
        out.print(f"\nThe dropped rows are listed in {home.dropped}")


def evaluate(
    name: Name,
    version: VersionNumber = None,
    data: Annotated[str | None, typer.Option(metavar="FILE", help="Instead of today's held-out rows.")] = None,
    against: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="Also score the answers in this column, or those of `fallback`."),
    ] = None,
    must_pass: Annotated[bool, typer.Option("--check", help="Exit with 3 if one of gate.checks fails.")] = False,
    metric: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Another metric besides the gate's.")] = None,
    overrides: Overrides = None,
    config: ConfigFile = DEFAULT_CONFIG,
    as_json: AsJson = False,
) -> None:
    """Score a version beside its base and the champion, and apply gate.checks. Nothing is trained or promoted."""
    with working(as_json):
        pipeline = pipeline_with(config, name, overrides)
        try:
            metrics = [known_metric(each) for each in metric or []]
            pipeline.traits.require_metrics(metrics)
        except ValueError as error:
            raise InputError(f"--metric {error}.") from None
        if must_pass and not pipeline.gate.checks:
            raise InputError(f"--check: {name} has no gate.checks. Add one, as in {{metric: accuracy, min: 0.9}}.")
        from tunegate.inspection.assess import assess

        # On a command line, a path starts at the working folder.
        source = os.path.abspath(data) if data and Path(data).exists() else data
        with scoring():
            found = assess(pipeline, version, source, metrics, against)
    if as_json:
        print_json(found.model_dump(mode="json"))
    else:
        _print_assessment(found)
    if must_pass and not all(each.passed for each in found.checks):
        raise typer.Exit(REJECTED)


def _print_assessment(found: "Assessment") -> None:
    from tunegate.gate.findings import on_rows, shown, spoken

    names = {
        "candidate": f"version {found.version}",
        "champion": f"version {found.champion} (champion)",
        "base": found.origin or "base",
        "against": found.against.name if found.against else "",
    }
    table = Table("", *(Column(Text(printable(names[model]))) for model in found.metrics), box=None, pad_edge=False)

    def cell(model: str, metric: str) -> Text:
        if (mean := found.metrics[model].get(metric)) is None:
            return Text("none" if metric in found.metrics[model] else "not measured")
        low, high = found.bounds[model][metric]
        bounds = "" if low is None or high is None else f" ({shown(metric, low)} to {shown(metric, high)})"
        return Text.assemble(shown(metric, mean), (bounds, "dim"))

    for metric in found.metrics["candidate"]:
        table.add_row(Text(printable(spoken(metric))), *(cell(model, metric) for model in found.metrics))
    where = printable(on_rows(found.rows, found.data))
    out.print(f"Version {found.version} {where}, with {found.confidence * 100:g}% intervals:")
    out.print(table)
    if found.against:
        if found.against.unanswered:
            out.print(
                printable(
                    f"Left out: {counted(found.against.unanswered, 'row')} without an answer of {found.against.name}."
                )
            )
        out.print(*map(printable, found.against.findings), sep="\n")
    for each in found.checks:
        result = ("Passed", "green") if each.passed else ("FAILED", "bold red")
        out.print(Text.assemble(result, printable(f"  {each.name}: {each.reason}.")))
