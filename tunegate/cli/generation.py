"""The commands that try a version out: chat and sample."""

import base64
import io
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO

import typer

from tunegate.cli.terminal import DEFAULT_CONFIG, ConfigFile, Name, VersionNumber, err, out, working
from tunegate.config.loading import Config
from tunegate.config.paths import require_free_path
from tunegate.errors import InputError
from tunegate.wording import printable

if TYPE_CHECKING:
    from tunegate.serving.version import Reply


def chat(
    name: Name,
    message: Annotated[
        str | None, typer.Option("-m", "--message", metavar="TEXT", help="Answer this and exit.")
    ] = None,
    version: VersionNumber = None,
    max_tokens: Annotated[int, typer.Option(min=1, metavar="N", help="The longest answer.")] = 512,
    remember: Annotated[bool, typer.Option("--remember", help="Give the model the earlier turns too.")] = False,
    config: ConfigFile = DEFAULT_CONFIG,
) -> None:
    """Talk to the champion. Without -m, each line of input is a message."""
    answers = sys.stdout

    with working():
        pipeline = Config(config).for_use(name)
        if message is not None and not message.strip():
            raise InputError("The message is empty.")
        from tunegate.registry.registry import Registry

        registry = Registry.of(pipeline)
        found = registry.find(version)
        folder = registry.folder(found)
        from tunegate.records import Message
        from tunegate.serving.loaded import serving_here
        from tunegate.serving.protocol import Sampling

        history: list[Message] = []
        with serving_here(pipeline, found.number, folder) as (served, portal):
            for text in _typed_lines() if message is None else [message]:
                messages = [*history, Message(role="user", content=text)]
                answer = served.answer({"messages": messages}, Sampling(max_tokens=max_tokens))
                portal.call(_show, answer, answers)
                if remember:
                    history = [*messages, Message(role="assistant", content=answer.sent.content)]


async def _show(answer: "Reply", file: TextIO) -> None:
    """Print the answer as it is written. Its reasoning goes to standard error."""
    async for parts in answer.steps():
        err.print(printable(parts.reasoning), style="dim", end="")
        print(printable(parts.content), end="", file=file, flush=True)
    print(file=file, flush=True)
    if answer.out_of_scope:
        err.print("Out of scope: this message is unlike those that the version learnt from.", style="dim")


def _typed_lines() -> Iterator[str]:
    prompt = "> " if sys.stdin.isatty() else ""
    if prompt:
        err.print("Type a message, or Ctrl-D to leave.", style="dim")
    while True:
        err.print(prompt, end="")
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.rstrip("\r\n")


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
            require_free_path(pipeline, target)
        from tunegate.methods import method
        from tunegate.registry.registry import Registry
        from tunegate.store.files import atomic

        folder = Registry.of(pipeline).resolve(version)
        script = method(folder.report().method).SCRIPT
        if folder.report().is_chat:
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
