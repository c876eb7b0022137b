"""Child processes that end when their parent does, however it ends.

The parent holds the child's standard input open. The system closes it even when the parent is killed.
"""

import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any

RUNNER = "TUNEGATE_RUNNER_PID"
_PYTHON = (sys.executable, "-P", "-m", "tunegate.worker.start")  # -P: the user's files must not shadow a library


@contextmanager
def child(
    module: str, *, log: Path, env: Mapping[str, str], arguments: Sequence[str] = (), grace: float = 0, **options: Any
) -> Iterator[subprocess.Popen[str]]:
    """Run a module. When the block ends, it has `grace` seconds to finish."""
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("ab") as sink:
        options.setdefault("stdout", sink)
        process = subprocess.Popen(
            [*_PYTHON, module, *arguments],
            stdin=subprocess.PIPE,
            stderr=sink,
            env={**os.environ, **env},
            encoding="utf-8",
            start_new_session=True,  # Ctrl-C goes to the parent alone, which then ends the child in good order
            **options,
        )
    with process:
        try:
            yield process
        finally:
            with suppress(subprocess.TimeoutExpired, BrokenPipeError):
                if process.stdin:
                    process.stdin.close()
                process.wait(grace)
            process.kill()


def when_parent_lets_go(action: Callable[[], object]) -> SimpleQueue[str]:
    """Until then, the lines that the parent sends arrive in the queue."""
    lines = SimpleQueue[str]()

    def watch() -> None:
        with open(0, encoding="utf-8", closefd=False) as lifeline:  # not sys.stdin, which shutdown would wait for
            for line in lifeline:
                lines.put(line)
        action()

    threading.Thread(target=watch, daemon=True).start()
    return lines


def end_with_runner() -> None:
    """For a process that Prefect's runner has started, and so has no lifeline."""

    def watch(runner: int) -> None:
        while os.getppid() == runner:
            time.sleep(0.2)
        os._exit(1)

    if RUNNER in os.environ:
        threading.Thread(target=watch, args=[int(os.environ[RUNNER])], daemon=True).start()
