import os
from contextlib import nullcontext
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
    VersionNumber,
    err,
    out,
    pipeline_with,
    print_json,
    working,
)
from tunegate.config.gate import known_metric
from tunegate.errors import InputError
from tunegate.wording import printable

if TYPE_CHECKING:
    from tunegate.evaluation.assessment import Assessment


def evaluate(
    name: Name,
    version: VersionNumber = None,
    data: Annotated[str | None, typer.Option(metavar="FILE", help="Instead of today's held-out rows.")] = None,
    metric: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Another metric besides the gate's.")] = None,
    overrides: Overrides = None,
    config: ConfigFile = DEFAULT_CONFIG,
    as_json: AsJson = False,
) -> None:
    """Score a version beside its base model and the champion. Nothing is trained or promoted."""
    with working(as_json):
        pipeline = pipeline_with(config, name, overrides)
        try:
            metrics = [known_metric(each) for each in metric or []]
            pipeline.traits.insist_on_metrics(metrics)
        except ValueError as error:
            raise InputError(f"--metric {error}.") from None
        from tunegate.evaluation.assessment import assess

        # On a command line, a path starts at the working folder.
        source = os.path.abspath(data) if data and Path(data).exists() else data
        with err.status("Scoring") if err.is_terminal else nullcontext():
            found = assess(pipeline, version, source, metrics)
    if as_json:
        print_json(found.model_dump(mode="json"))
    else:
        _print_table(found)


def _print_table(found: "Assessment") -> None:
    from tunegate.gate.findings import on_rows, spoken

    names = {
        "candidate": f"version {found.version}",
        "champion": f"version {found.champion} (champion)",
        "base": found.origin or "base",
    }
    table = Table("", *(names[model] for model in found.metrics), box=None, pad_edge=False)

    def cell(model: str, metric: str) -> Text:
        if (mean := found.metrics[model][metric]) is None:
            return Text("none")
        low, high = found.bounds[model][metric]
        return Text.assemble(
            f"{mean:.3g}", ("" if low is None or high is None else f" ({low:.3g} to {high:.3g})", "dim")
        )

    for metric in found.metrics["candidate"]:
        table.add_row(Text(printable(spoken(metric))), *(cell(model, metric) for model in found.metrics))
    where = printable(on_rows(found.rows, found.data))
    out.print(f"Version {found.version} {where}, with {found.confidence * 100:g}% intervals:")
    out.print(table)
