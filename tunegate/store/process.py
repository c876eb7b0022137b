"""Records which process does something, and where it listens, so that others can find it while it runs."""

import errno
import os
import socket
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Self

import psutil
from pydantic import BaseModel

from tunegate.errors import InputError
from tunegate.store.files import Posted, digest
from tunegate.store.home import Home

LOOPBACK, OVERVIEW_PORT, PREFECT_PORT, MLFLOW_PORT, ENDPOINT_PORT = "127.0.0.1", 4100, 4200, 5000, 8000
_UNREAD_MILLISECONDS = 120_000


def listen(port: int = 0, flag: str = "", host: str = LOOPBACK) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        problem = "is taken" if error.errno == errno.EADDRINUSE else f"cannot be used on {host}: {error.strerror}"
        raise InputError(f"Port {port} {problem}. Choose another with {flag}.") from None
    # Without this, Nagle's algorithm delays each reply's body by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # or a client that never reads would keep its connection for ever
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNREAD_MILLISECONDS)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Process(BaseModel):
    machine: str
    pid: int
    started: float
    """Seconds after the machine's boot, so that setting the clock changes nothing."""

    @classmethod
    def this(cls) -> Self:
        return cls(machine=_machine(), pid=os.getpid(), started=_started(psutil.Process()))

    @property
    def is_here(self) -> bool:
        return self.machine == _machine()

    def has_ended(self) -> bool:
        """Whether the process has ended. False for a process on another machine, of which nothing is known."""
        if not self.is_here:
            return False
        try:
            process = psutil.Process(self.pid)
            # Process ids are reused, so the start time has to match as well.
            return process.status() == psutil.STATUS_ZOMBIE or _started(process) != self.started
        except psutil.Error:
            return True


def _started(process: psutil.Process) -> float:
    return round(process.create_time() - psutil.boot_time(), 2)


@cache
def _machine() -> str:
    """An id for this machine and PID namespace, since containers may share a host name but not their process ids."""
    marks = []
    with suppress(OSError):
        marks.append(os.readlink("/proc/self/ns/pid"))
        marks.append(Path("/etc/machine-id").read_text())
    return f"{socket.gethostname()}/{digest(marks)[:8]}"


class Addresses(Posted):
    """Where `tunegate up` serves a state folder, or last did."""

    prefect: str = f"http://{LOOPBACK}:{PREFECT_PORT}"
    mlflow: str = f"http://{LOOPBACK}:{MLFLOW_PORT}"
    endpoint: str | None = None
    overview: str | None = None
    process: Process | None = None

    @classmethod
    def of(cls, home: Home) -> Self:
        return cls.read(_path(home)) if _path(home).exists() else cls()

    @property
    def prefect_pages(self) -> str:
        """Links without the prefix lead to the UI that Prefect has deprecated."""
        return f"{self.prefect}/v2"

    def post(self, home: Home) -> None:
        self.write(_path(home))

    def are_up(self, home: Home) -> bool:
        """Whether `tunegate up` serves this folder.

        The lock is checked too, because a copy of the folder would name the same running process.
        """
        return bool(self.process and self.process.is_here and not self.process.has_ended()) and home.is_locked("up")


def _path(home: Home) -> Path:
    return home.root / "up.json"
