import shlex
from pathlib import Path
from typing import Annotated

import typer

from tunegate.cli.terminal import DEFAULT_CONFIG, ConfigFile, out, working
from tunegate.errors import InputError

_EXAMPLE = Path(__file__).parent.parent / "example"
_DATA = Path("examples/support.csv")


def init(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="Where to write them.")] = Path(),
    config: ConfigFile = DEFAULT_CONFIG,
) -> None:
    """Write a working pipelines.yaml and its example data."""
    target = folder / config
    files = {target: _EXAMPLE / DEFAULT_CONFIG, target.parent / _DATA: _EXAMPLE / _DATA.name}
    with working():
        for path, source in files.items():
            if path.exists() and not (path.is_file() and path.read_bytes() == source.read_bytes()):
                raise InputError(f"{path} already exists, so nothing was written. Choose another folder.")
        for path, source in files.items():
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(source.read_bytes())
            except OSError as error:
                raise InputError(f"Cannot write {path}: {error.strerror}.") from error
    option = "" if target == DEFAULT_CONFIG else f" --config {shlex.quote(str(target))}"
    out.print(f"Wrote {' and '.join(map(str, files))}. Next:\n")
    out.print(f"  tunegate check support{option}\n  tunegate run support{option}")
