"""The `tunegate` command."""

import atexit
from collections.abc import Callable
from gc import freeze
from importlib.metadata import version
from itertools import chain
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from tunegate.cli import (
    answers,
    doctor,
    generation,
    init,
    inspection,
    probe,
    review,
    run,
    shipping,
    status,
    terminal,
    unattended,
    versions,
)
from tunegate.worker.start import spare_full_collections

_GROUPS: dict[str, list[Callable[..., None]]] = {
    "Train": [init.init, inspection.check, review.audit, probe.probe, run.run],
    "See how the models are doing": [
        status.overview,
        status.status,
        versions.history,
        review.diff,
        inspection.evaluate,
    ],
    "Use a model": [generation.chat, generation.sample, answers.predict, unattended.endpoint, answers.feedback],
    "Overrule the gate": [versions.promote, versions.close, versions.rollback],
    "Ship a model": [shipping.export, shipping.push, shipping.hub],
    "Run unattended": [unattended.up, unattended.serve, unattended.deploy, versions.gc, doctor.doctor],
}
_USUAL_NAMES = {"train": "run", "finetune": "run", "infer": "predict", "list": "status"}


class _ByTask(TyperGroup):
    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if meant := _USUAL_NAMES.get(args[0]):
            ctx.fail(f"No such command '{args[0]}'. Did you mean '{meant}'?")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for title, commands in _GROUPS.items():
            with formatter.section(title):
                names = (command.__name__ for command in commands)
                formatter.write_dl([(name.ljust(width), self.commands[name].get_short_help_str(200)) for name in names])


app = typer.Typer(
    cls=_ByTask,
    help="Retrain a model, and ship it only when it is provably better.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in chain(*_GROUPS.values()):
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
