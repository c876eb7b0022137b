"""The commands that take files of messages and answers: predict and feedback."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer
from rich.progress import MofNCompleteColumn, Progress

from tunegate.cli.terminal import DEFAULT_CONFIG, AsJson, ConfigFile, Name, VersionNumber, err, out, print_json, working
from tunegate.config.loading import Config
from tunegate.errors import InputError
from tunegate.wording import counted, printable

_LINE_EVERY_SECONDS = 15


def predict(
    name: Name,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Rows with prompts, in any format that is read.")],
    target: Annotated[
        Path, typer.Option("--out", metavar="FILE", help="A new .csv, .tsv, .xlsx, .jsonl, .json or .parquet file.")
    ],
    version: VersionNumber = None,
    config: ConfigFile = DEFAULT_CONFIG,
    as_json: AsJson = False,
) -> None:
    """Answer every row of a file. After an interruption, the same command goes on where it stopped."""
    with working(as_json):
        pipeline = Config(config).for_use(name)
        from tunegate.serving.predict import predict_file

        with _progress() as show:
            done = predict_file(pipeline, file.expanduser(), target.expanduser(), version, show)
    if as_json:
        print_json(done.model_dump(mode="json"))
        return
    out.print(printable(f"Version {done.version} has answered {counted(done.rows - done.failed, 'row')}, in {target}"))
    if done.failed:
        out.print(f"{counted(done.failed, 'row')} got no whole answer. The column error says why.", style="yellow")


@contextmanager
def _progress() -> Iterator[Callable[[int, int], None]]:
    """A bar on a terminal, and elsewhere a line now and then."""
    columns, due = (*Progress.get_default_columns(), MofNCompleteColumn()), time.monotonic() + _LINE_EVERY_SECONDS
    with Progress(*columns, console=err, transient=True, disable=not err.is_terminal, refresh_per_second=2) as bar:
        task = bar.add_task("Answering", total=None)

        def show(done: int, total: int) -> None:
            nonlocal due
            bar.update(task, completed=done, total=total)
            if not err.is_terminal and time.monotonic() >= due:
                err.print(f"{done:,} of {counted(total, 'row')} answered")
                due = time.monotonic() + _LINE_EVERY_SECONDS

        yield show


def feedback(
    name: Name,
    target: Annotated[Path | None, typer.Option("--out", metavar="FILE", help="Write a new .xlsx or .csv.")] = None,
    source: Annotated[Path | None, typer.Option("--read", metavar="FILE", help="Record its corrections.")] = None,
    rows: Annotated[int, typer.Option(min=1, metavar="N", help="How many requests to write.")] = 200,
    config: ConfigFile = DEFAULT_CONFIG,
    as_json: AsJson = False,
) -> None:
    """Write the least confident requests as a spreadsheet to correct, or read that back."""
    with working(as_json):
        pipeline = Config(config).for_use(name)
        from tunegate.data.sources.feedback import reads_feedback
        from tunegate.serving.labelling import export_least_confident, read_corrections

        if target and not source:
            count = export_least_confident(pipeline, target.expanduser(), rows)
            document = {"rows": count, "out": str(target)}
            lines = [f"Wrote {counted(count, 'request')} to {target}, least confident first."]
            lines += [f"Fill in the column correction, and then run: tunegate feedback {name} --read {target}"]
        elif source and not target:
            document = (found := read_corrections(pipeline, source.expanduser())).model_dump()
            lines = [f"Recorded {counted(found.recorded, 'correction')}."]
            lines += [f"  {place}: this request is not in the log, or no longer." for place in found.unknown]
            lines += [f'  "{typed}" was read as "{label}".' for typed, label in found.respelled.items()]
            lines += [
                f'  "{label}" is a new label. If it is a typo, mend it and read again.' for label in found.new_labels
            ]
            lines += [f'  "{name}" is a new key. If it is a typo, mend it and read again.' for name in found.new_keys]
            if not reads_feedback(pipeline):
                lines.append("To train on them, put {feedback: true} into data.source.")
        else:
            raise InputError("Give either --out FILE, to get requests to correct, or --read FILE, to hand them back.")
    if as_json:
        print_json(document)
    else:
        out.print(*map(printable, lines), sep="\n")
