"""What all commands share: their options, their output, and how they end in an error."""

import io
import json
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

from tunegate.config.loading import Config, parse_override
from tunegate.config.schema import Pipeline
from tunegate.errors import TunegateError, explained
from tunegate.quiet import MLFLOW_OUTPUT_OFF, debugging
from tunegate.wording import printable

Name = Annotated[str, typer.Argument(metavar="NAME", help="A pipeline in pipelines.yaml.")]
NameOrAll = Annotated[str | None, typer.Argument(metavar="[NAME]", help="A pipeline. Default: all of them.")]
ConfigFile = Annotated[Path, typer.Option("--config", metavar="FILE", help="The file that defines the pipelines.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting, as in train.epochs=3.")
]
VersionNumber = Annotated[int | None, typer.Option(min=1, metavar="V", help="Another version than the champion.")]
DEFAULT_CONFIG = Path("pipelines.yaml")
REJECTED, INTERRUPTED = 3, 130

out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)

_QUIET = {
    "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    **MLFLOW_OUTPUT_OFF,
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "DIFFUSERS_VERBOSITY": "error",
    "DATASETS_VERBOSITY": "error",
}


class _Notes(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self._said:
            self._said.add(message)
            err.print(Text(printable(message), "yellow" if record.levelno >= logging.WARNING else "dim"))


def pipeline_with(config: Path, name: str, overrides: list[str] | None) -> Pipeline:
    return Config(config).pipeline(name, dict(map(parse_override, overrides or [])))


def quieten() -> None:
    """Show tunegate's own log and none of its libraries'. Call before those are imported."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a scheduler's locale may be ASCII, and users' text is not
        sys.stdout.reconfigure(errors="backslashreplace")
    logger = logging.getLogger("tunegate")
    logger.addHandler(_Notes())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    if not debugging():
        warnings.simplefilter("ignore")
        for name, value in _QUIET.items():
            os.environ.setdefault(name, value)


def scoring() -> AbstractContextManager[object]:
    """A spinner, on a terminal."""
    return err.status("Scoring") if err.is_terminal else nullcontext()


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2))


@contextmanager
def working(as_json: bool = False) -> Iterator[None]:
    """Keeps libraries off standard output, and turns a failure into a message and an exit code."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (Exception, KeyboardInterrupt) as error:
        message, code = _explain(error)
        if debugging():
            traceback.print_exc()
        err.print(Text(printable(message), "red"))
        if as_json:
            print_json({"error": message, "exit_code": code})
        raise typer.Exit(code) from None


def _explain(error: BaseException) -> tuple[str, int]:
    if isinstance(error, KeyboardInterrupt):
        return f"Interrupted. {error}".strip(), INTERRUPTED
    if isinstance(error, TunegateError):
        return str(error), error.exit_code
    return f"{explained(error)}\nFor the traceback, set TUNEGATE_DEBUG=1.", 1
