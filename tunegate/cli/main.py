"""The `tunegate` command."""

import atexit
from gc import freeze
from importlib.metadata import version
from typing import Annotated

import typer

from tunegate.cli import (
    answers,
    doctor,
    generation,
    init,
    inspection,
    review,
    run,
    shipping,
    status,
    terminal,
    unattended,
    versions,
)
from tunegate.worker.start import spare_full_collections

app = typer.Typer(
    help="Retrain a model, and ship it only when it is provably better.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    init.init,
    inspection.check,
    review.audit,
    inspection.probe,
    run.run,
    status.status,
    versions.history,
    review.diff,
    generation.chat,
    generation.sample,
    answers.predict,
    answers.feedback,
    inspection.evaluate,
    versions.promote,
    versions.close,
    versions.rollback,
    shipping.export,
    shipping.push,
    shipping.hub,
    unattended.up,
    unattended.endpoint,
    unattended.serve,
    unattended.deploy,
    versions.gc,
    doctor.doctor,
):
    app.command()(command)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"tunegate {version('tunegate')}")
        raise typer.Exit


_Version = Annotated[bool, typer.Option("--version", callback=_show_version, help="Show tunegate's release.")]


@app.callback()
def _options(_: _Version = False) -> None:
    pass


def main() -> None:
    spare_full_collections()
    terminal.quieten()
    atexit.register(freeze)  # or Python spends two seconds on collecting the libraries' objects
    app(prog_name="tunegate")
