import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from tunegate.cli.terminal import DEFAULT_CONFIG, ConfigFile, Name, VersionNumber, err, working
from tunegate.config.loading import Config
from tunegate.errors import InputError
from tunegate.wording import printable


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

    def show(text: str) -> None:
        print(printable(text), end="", file=answers, flush=True)

    with working():
        pipeline = Config(config).for_use(name)
        if message is not None and not message.strip():
            raise InputError("The message is empty.")
        from tunegate.champion.bases import as_served
        from tunegate.champion.serving import resolve_folder

        folder = resolve_folder(pipeline, version)
        if folder.report().is_whole:
            raise InputError(f"{name} was not trained to answer messages. Try it with: tunegate sample {name} PROMPT")
        served = as_served(pipeline, folder)
        from tunegate.data.records import Message
        from tunegate.models.assistant import Assistant

        assistant = Assistant.load(served)
        history: list[Message] = []
        for text in _typed_lines() if message is None else [message]:
            messages = [*history, Message(role="user", content=text)]
            answer = assistant.answer(messages, max_tokens=max_tokens, on_text=show)
            show("\n")
            if remember:
                history = [*messages, Message(role="assistant", content=answer)]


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
