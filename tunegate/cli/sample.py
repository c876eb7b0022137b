import base64
import io
from pathlib import Path
from typing import Annotated, Any

import typer

from tunegate.cli.terminal import DEFAULT_CONFIG, ConfigFile, Name, VersionNumber, out, working
from tunegate.config.loading import Config
from tunegate.config.places import insist_on_free
from tunegate.errors import InputError
from tunegate.wording import printable


def _count(text: str) -> Any:
    return typer.Option(min=1, metavar="N", help=text)


def sample(
    name: Name,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="A caption, or the opening of a text.")],
    out_path: Annotated[
        Path | None, typer.Option("--out", metavar="FILE", help="A new file. A picture needs it.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**32, metavar="N", help="Another seed gives another sample.")] = 0,
    width: Annotated[int | None, _count("Of a picture. Default: the most common in training.")] = None,
    height: Annotated[int | None, _count("Of a picture.")] = None,
    steps: Annotated[int | None, _count("Denoising steps for a picture.")] = None,
    guidance: Annotated[float | None, typer.Option(min=1, metavar="X", help="How closely a picture follows.")] = None,
    max_tokens: Annotated[int | None, _count("Of a text. Default: 200.")] = None,
    temperature: Annotated[float | None, typer.Option(min=0, metavar="X", help="For a text. Default: 0.8.")] = None,
    version: VersionNumber = None,
    config: ConfigFile = DEFAULT_CONFIG,
) -> None:
    """Have the champion draw a picture, or continue a text."""
    options = {"width": width, "height": height, "steps": steps, "guidance": guidance}
    options |= {"max_tokens": max_tokens, "temperature": temperature, "seed": seed}
    with working():
        pipeline, target = Config(config).for_use(name), out_path and out_path.expanduser().absolute()
        if target:
            insist_on_free(pipeline, target)
        from tunegate.champion.serving import resolve_folder
        from tunegate.methods import method
        from tunegate.store.files import atomic

        folder = resolve_folder(pipeline, version)
        script = method(folder.report().method).SCRIPT
        if not folder.report().is_whole:
            raise InputError(f"{name} answers messages. Talk to it with: tunegate chat {name}")
        is_picture = script.task == "text-to-image"
        if is_picture and not (target and target.suffix.lower() in (".png", ".jpg", ".jpeg", ".webp")):
            raise InputError("A picture needs a .png, .jpg or .webp file, as in: --out picture.png")
        model = script.open(folder.path)
        try:
            answer = model.predict({"prompt": prompt} | {key: own for key, own in options.items() if own is not None})
        except ValueError as error:
            raise InputError(str(error)) from None
        if target:
            with atomic(target) as partial:
                partial.write_bytes(
                    _converted(answer["png"], target) if is_picture else (prompt + answer["text"]).encode()
                )
    out.print(printable(f"Wrote {out_path}" if target else prompt + answer["text"]))


def _converted(png: str, target: Path) -> bytes:
    from PIL import Image

    kind = Image.registered_extensions()[target.suffix.lower()]
    Image.open(io.BytesIO(base64.b64decode(png))).save(file := io.BytesIO(), kind)
    return file.getvalue()
