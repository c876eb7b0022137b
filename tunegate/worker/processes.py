"""Child processes that end when their parent does, however it ends: one-off children, and long-lived services.

The parent holds the child's standard input open. The system closes that pipe even when the parent is killed.
"""

import gc
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from queue import SimpleQueue
from subprocess import PIPE, Popen
from threading import Thread
from typing import Any, Self

from tunegate.errors import TunegateError

RUNNER = "TUNEGATE_RUNNER_PID"
_PYTHON = (sys.executable, "-P", "-m", "tunegate.worker.start")  # -P: the user's files must not shadow a library
READY = "ready"
_GRACE_SECONDS = 45  # Prefect gives a cancelled run 30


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
    """Call `action` when the parent closes the pipe or dies. Until then, the parent's lines arrive in the queue."""
    lines = SimpleQueue[str]()

    def watch() -> None:
        with open(0, encoding="utf-8", closefd=False) as lifeline:  # not sys.stdin, which shutdown would wait for
            for line in lifeline:
                lines.put(line)
        action()

    threading.Thread(target=watch, daemon=True).start()
    return lines


def end_with_runner() -> None:
    """End this process when Prefect's runner does. The runner gives its children no pipe to watch."""

    def watch(runner: int) -> None:
        while os.getppid() == runner:
            time.sleep(0.2)
        os._exit(1)

    if RUNNER in os.environ:
        threading.Thread(target=watch, args=[int(os.environ[RUNNER])], daemon=True).start()


@dataclass
class Service:
    """A long-lived child. It prints READY once it serves, and stops in good order when it is sent a line."""

    name: str
    module: str
    log: Path
    env: Mapping[str, str] = field(default_factory=dict)
    listener: socket.socket | None = None
    """The socket stays open in the parent too, so that clients wait through a restart and are not refused."""
    on_line: Callable[[str], None] = lambda line: None

    def __enter__(self) -> Self:
        descriptors = [self.listener.fileno()] if self.listener else []
        options: dict[str, Any] = {"arguments": [*map(str, descriptors)], "pass_fds": descriptors, "stdout": PIPE}
        self._ending, self._is_ready = ExitStack(), False
        self._process: Popen[str] = self._ending.enter_context(
            child(self.module, log=self.log, env=self.env, grace=_GRACE_SECONDS, **options)
        )
        return self

    def __exit__(self, *error: object) -> None:
        with self._ending, suppress(OSError, ValueError):  # the child may have ended already
            if self._is_ready:
                print("stop", file=self._process.stdin, flush=True)
            else:
                self._process.kill()

    def wait_until_ready(self) -> None:
        lines = self._process.stdout
        assert lines
        if f"{READY}\n" not in lines:
            raise TunegateError(f"{self.name} did not start. Details: {self.log}")
        self._is_ready = True

        def relay() -> None:
            with suppress(ValueError):  # the pipe is closed
                for line in lines:
                    with suppress(OSError):  # the child would block if the pipe were no longer read
                        self.on_line(line.rstrip("\n"))

        Thread(target=relay, daemon=True).start()

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def restart(self) -> None:
        self.__exit__()
        self.__enter__().wait_until_ready()


def serve(make_app: Callable[[], Any], drain_seconds: int = 3) -> None:
    """Serve an ASGI application on the socket that the parent has bound."""
    import uvicorn

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup(sockets)
            if self.started:
                print(READY, flush=True)
                os.dup2(2, 1)

    server = Server(
        uvicorn.Config(make_app, factory=True, log_level="warning", timeout_graceful_shutdown=drain_seconds)
    )
    when_parent_lets_go(lambda: setattr(server, "should_exit", True))
    server.run([socket.socket(fileno=int(sys.argv[1]))])
    gc.freeze()  # the parent waits for this process, whose last collection would take a second
