"""llama.cpp's own programs."""

import shutil
import subprocess
import sys
from pathlib import Path

from tunegate.config.publishing import Exports
from tunegate.errors import InputError, TunegateError
from tunegate.wording import printable

QUANTIZER = "llama-quantize"
_QUOTED_LINES = 5
OWN_TYPES, CONVERTER_TYPES = ("f16", "q8_0", "q4_0"), ("f16", "q8_0")


def require_quantizer(settings: Exports, direct: tuple[str, ...]) -> None:
    """Refuse GGUF types that need llama-quantize if that is missing. `direct` are the types that do not need it."""
    for kind in settings.gguf:
        if kind not in direct and not shutil.which(QUANTIZER):
            raise InputError(
                f"GGUF of type {kind} takes {QUANTIZER}, which is not on PATH.\n"
                f"Install llama.cpp, or choose one of {', '.join(direct)}."
            )


def convert(converter: Path, model: Path, target: Path, kind: str) -> None:
    """A converter that needs another Python can be wrapped in a shell script."""
    interpreter = [sys.executable] if converter.suffix == ".py" else []
    _run(
        [*interpreter, str(converter), str(model), "--outfile", str(target), "--outtype", kind], target, converter.name
    )


def quantize(source: Path, target: Path, kind: str) -> None:
    _run([QUANTIZER, str(source), str(target), kind.upper()], target, QUANTIZER)


def _run(command: list[str], target: Path, name: str) -> None:
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise TunegateError(f"Cannot run {name}: {error.strerror}.") from error
    if done.returncode or not _is_gguf(target):
        last = (done.stdout + done.stderr).strip().splitlines()[-_QUOTED_LINES:]
        raise TunegateError(printable("\n  ".join([f"{name} did not write a GGUF file. It ended with:", *last])))


def _is_gguf(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"
