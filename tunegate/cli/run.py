"""The command that runs a pipeline, and its live progress."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from tunegate.cli.terminal import (
    DEFAULT_CONFIG,
    REJECTED,
    AsJson,
    ConfigFile,
    Name,
    Overrides,
    err,
    out,
    pipeline_with,
    print_json,
    working,
)
from tunegate.outcome import Outcome
from tunegate.store import progress
from tunegate.store.home import Home
from tunegate.store.progress import Progress
from tunegate.wording import capitalised, counted, duration, printable, versions_listed

_COLOURS = {"promoted": "green", "rejected": "red", "skipped": "cyan", "challenger": "yellow"}
_LOG_EVERY_SECONDS = 30


def run(
    name: Name,
    overrides: Overrides = None,
    force: Annotated[bool, typer.Option("--force", help="Train even if nothing has changed.")] = False,
    config: ConfigFile = DEFAULT_CONFIG,
    as_json: AsJson = False,
) -> None:
    """Train a candidate, judge it, and promote it if it is better.

    Exits with 0 if promoted, skipped or awaiting approval, 1 if failed, 2 for bad input, 3 if rejected, and 4 if
    already running.
    """
    with working(as_json):
        pipeline = pipeline_with(config, name, overrides)
        from tunegate.flows.launch import launch

        home = Home.of(pipeline)
        with showing_progress([Home.of(each) for each in pipeline.chain()]):
            try:
                outcome = launch(pipeline, force=force)
            except KeyboardInterrupt:
                raise KeyboardInterrupt("The next run goes on from the last checkpoint, if there is one.") from None
    if as_json:
        print_json(outcome.model_dump(mode="json"))
    else:
        _print_verdict(name, outcome, home.report)
    if outcome.outcome == "rejected":
        raise typer.Exit(REJECTED)


def _print_verdict(name: str, outcome: Outcome, report: Path) -> None:
    out.print(Text(printable(outcome.sentence()), f"bold {_COLOURS[outcome.outcome]}"))
    for reason in outcome.reasons[1:]:
        out.print(f"  {printable(capitalised(reason))}.")
    if training := outcome.training:
        other = f" version {outcome.trained}" if outcome.trained != outcome.version else ""
        out.print(f"  Trained{other} for {counted(training.steps, 'step')} in {duration(training.seconds)}.")
    stays = f"Version {outcome.champion} stays the champion." if outcome.champion else "There is no champion yet."
    next_steps = {
        "promoted": f"The champion is in {outcome.path}",
        "skipped": "To train anyway, add --force.",
        "rejected": stays,
        "challenger": f"{stays} To approve: tunegate promote {name} {outcome.version} --reason TEXT",
    }
    out.print(f"  {next_steps[outcome.outcome]}")
    if outcome.undecided:
        out.print(f"  Undecided: {versions_listed(outcome.undecided)}, which later rows may still prove better.")
    for place in outcome.published:
        out.print(f"  Published: {place}")
    if outcome.outcome != "skipped" and report.exists():
        out.print(f"  The report is {report}")


@contextmanager
def showing_progress(chain: list[Home]) -> Iterator[None]:
    """A terminal gets one line that changes. A log gets a line for each stage, and one every half minute."""
    done, spinner = threading.Event(), Spinner("dots")
    live = Live(console=err, transient=True, auto_refresh=False, redirect_stdout=False, redirect_stderr=False)

    def watch() -> None:
        stage, logged = None, 0.0
        while not done.wait(0.2):
            posted = {home.name: progress.current(home, only_own=True) for home in chain}
            name, now = next(((n, p) for n, p in posted.items() if p.is_active), posted.copy().popitem())
            text = f"{name}: {now}" if len(chain) > 1 and now.is_active else str(now)
            if err.is_terminal:
                live.update(_line(now, text, spinner), refresh=True)
            elif now.is_active:
                is_due = now.step and time.monotonic() - logged > _LOG_EVERY_SECONDS
                if is_due or stage != (name, now.status, bool(now.step)):
                    err.print(text)
                    stage, logged = (name, now.status, bool(now.step)), time.monotonic()

    watcher = threading.Thread(target=watch, daemon=True)
    with live:
        watcher.start()
        try:
            yield
        finally:
            done.set()
            watcher.join()


def _line(now: Progress, text: str, spinner: Spinner) -> Table:
    line = Table.grid(padding=(0, 1))
    if now.step and now.max_steps:
        line.add_row(ProgressBar(now.max_steps, now.step, width=20), Text(text))
    else:
        line.add_row(spinner, Text(text or ("Starting" if now.status == "idle" else "Finishing")))
    return line
