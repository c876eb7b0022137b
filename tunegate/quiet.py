"""Keeps tunegate's libraries quiet: no telemetry, and no logs in a program that calls tunegate."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any

_OFF = {
    "DO_NOT_TRACK": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    # On a CPU with bf16, importing bitsandbytes would download this kernel and run it. tunegate has no use for it.
    "LOCAL_KERNELS": f"kernels-community/quantization-bitsandbytes={os.devnull}",
    "MLFLOW_DISABLE_TELEMETRY": "true",  # MLflow ignores the usual DO_NOT_TRACK=1
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "RAY_USAGE_STATS_ENABLED": "0",
}
MLFLOW_OUTPUT_OFF = {"MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false", "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true"}
_LIBRARIES = {
    *("accelerate", "alembic", "bitsandbytes", "datasets", "diffusers", "httpx", "httpx2", "huggingface_hub"),
    *("mlflow", "peft", "sentence_transformers", "torch", "transformers"),
}


def switch_off_telemetry() -> None:
    """Call before the libraries are imported. A variable that the user has set is left alone."""
    for name, value in _OFF.items():
        os.environ.setdefault(name, value)
    logging.getLogger("bitsandbytes.backends.cpu.ops").addFilter(lambda record: os.devnull not in record.getMessage())


def debugging() -> bool:
    return os.environ.get("TUNEGATE_DEBUG", "0") not in ("", "0")


@contextmanager
def quiet_libraries(*loaders: str) -> Iterator[None]:
    """Hold back logs, warnings and progress bars. `loaders` names the libraries that will load weights."""
    with ExitStack() as undo:
        if not debugging():
            undo.enter_context(warnings.catch_warnings(action="ignore"))
            _mute_logs(undo)
            _hide_progress_bars(undo, loaders)
        yield


def _mute_logs(undo: ExitStack) -> None:
    """Mute by record and not by logger, since each library sets its own level and handlers when it is imported."""
    make_record, prefect = logging.getLogRecordFactory(), logging.getLogger("prefect")

    def muted(*arguments: Any, **options: Any) -> logging.LogRecord:
        record = make_record(*arguments, **options)
        if record.levelno < logging.ERROR and str(record.name).partition(".")[0] in _LIBRARIES:
            record.levelno = logging.NOTSET - 1  # below the level of every handler
        return record

    undo.callback(logging.setLogRecordFactory, make_record)
    logging.setLogRecordFactory(muted)
    undo.callback(setattr, prefect, "propagate", prefect.propagate)
    prefect.propagate = False  # a run's log still reaches the server, through handlers further down


def _hide_progress_bars(undo: ExitStack, loaders: tuple[str, ...]) -> None:
    from huggingface_hub.utils.tqdm import disable_progress_bars

    for name in MLFLOW_OUTPUT_OFF.keys() - os.environ.keys():
        os.environ[name] = MLFLOW_OUTPUT_OFF[name]
        undo.callback(os.environ.pop, name, None)
    undo.enter_context(disable_progress_bars("huggingface_hub"))
    for library in (import_module(f"{name}.utils.logging") for name in loaders):
        if library.is_progress_bar_enabled():
            library.disable_progress_bar()
            undo.callback(library.enable_progress_bar)
