from typing import Annotated

import typer

from tunegate.cli.terminal import DEFAULT_CONFIG, AsJson, ConfigFile, Name, Overrides, out, print_json, working
from tunegate.config.loading import Config, parse_override


def check(
    name: Name,
    show: Annotated[int, typer.Option(min=0, metavar="N", help="How many rows to show as the model sees them.")] = 2,
    overrides: Overrides = None,
    config: ConfigFile = DEFAULT_CONFIG,
    as_json: AsJson = False,
) -> None:
    """Read, render and split the data, with no server and no weights."""
    with working(as_json):
        pipeline = Config(config).pipeline(name, dict(map(parse_override, overrides or [])))
        from tunegate.champion.pointer import mirrored_ledger
        from tunegate.data.summary_text import as_text
        from tunegate.preparation import prepare
        from tunegate.store.home import Home

        home = Home.of(pipeline)
        summary = prepare(pipeline, mirrored_ledger(home)).summary(show)
    if as_json:
        print_json(summary.model_dump(mode="json"))
        return
    out.print(as_text(summary))
    if summary.faults:
        out.print(f"\nThe dropped rows are listed in {home.dropped}")
