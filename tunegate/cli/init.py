import shlex
from pathlib import Path
from typing import Annotated, Literal

import typer

from tunegate.cli.examples import EXAMPLES, FOLDER
from tunegate.cli.terminal import DEFAULT_CONFIG, ConfigFile, out, working
from tunegate.errors import InputError

Name = Literal["sft", "tutorial", "teacher", "judge", "kto", "grpo", "all-weights", "search", "pretrain", "diffusion"]


def init(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="Where to write them.")] = Path(),
    method: Annotated[Name, typer.Option("--example", "--method", help="Which example.")] = "sft",
    config: ConfigFile = DEFAULT_CONFIG,
) -> None:
    """Write a working pipelines.yaml and its example data."""
    target = folder / config
    settings, data, commands = EXAMPLES[method]
    with working():
        own = {target.parent / "examples" / path: content for path, content in data()}
        files = {target: (FOLDER / settings).read_bytes()} | own
        for path, content in files.items():
            if path.exists() and not (path.is_file() and path.read_bytes() == content):
                raise InputError(f"{path} already exists, so nothing was written. Choose another folder.")
        for path, content in files.items():
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
            except OSError as error:
                raise InputError(f"Cannot write {path}: {error.strerror}.") from error
    option, first = "" if target == DEFAULT_CONFIG else f" --config {shlex.quote(str(target))}", next(iter(own))
    out.print(f"Wrote {target} and {first.parent if len(own) > 1 else first}. Next:\n")
    for command, background, _ in (each.partition(" &") for each in commands):
        out.print(f"  {command}{option * command.startswith('tunegate')}{background}")
