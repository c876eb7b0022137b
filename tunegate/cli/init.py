import io
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

import typer

from tunegate.cli.terminal import DEFAULT_CONFIG, ConfigFile, out, working
from tunegate.errors import InputError

_EXAMPLE = Path(__file__).parent.parent / "example"
_DIGITS = "zero one two three four five six seven eight nine".split()
Files = Iterator[tuple[str, bytes]]


def init(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="Where to write them.")] = Path(),
    method: Annotated[Literal["sft", "pretrain", "diffusion"], typer.Option(help="Which example.")] = "sft",
    config: ConfigFile = DEFAULT_CONFIG,
) -> None:
    """Write a working pipelines.yaml and its example data."""
    target = folder / config
    name, settings, data = {
        "sft": ("support", "pipelines.yaml", _support),
        "pretrain": ("manual", "pretrain.yaml", _manual),
        "diffusion": ("digits", "diffusion.yaml", _digits),
    }[method]
    with working():
        own = {target.parent / "examples" / path: content for path, content in data()}
        files = {target: (_EXAMPLE / settings).read_bytes()} | own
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
    out.print(f"  tunegate check {name}{option}\n  tunegate run {name}{option}")


def _support() -> Files:
    yield "support.csv", (_EXAMPLE / "support.csv").read_bytes()


def _manual() -> Files:
    """Python's own reference, less the paragraphs that its topics repeat."""
    from pydoc_data.topics import topics

    paragraphs = dict.fromkeys(paragraph for text in topics.values() for paragraph in text.split("\n\n"))
    yield "manual.txt", "\n\n".join(paragraphs).encode()


def _digits() -> Files:
    from PIL import Image
    from sklearn.datasets import load_digits

    digits, listing = load_digits(), "file_name,text\n"
    for number, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        Image.fromarray((pixels * 255 / 16).round().astype("uint8")).save(file := io.BytesIO(), "PNG")
        yield f"digits/{number:04}.png", file.getvalue()
        listing += f"{number:04}.png,the digit {_DIGITS[label]}\n"
    yield "digits/metadata.csv", listing.encode()
