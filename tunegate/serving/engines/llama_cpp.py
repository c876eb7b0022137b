"""llama.cpp's server as the engine. The adapters of one base model share its weights.

On a CPU, each version has a server, and all map one file. A GPU would hold a copy for each server, so there the
adapters share one. It takes adapters only as it starts, so it is started again for a new one, and requests wait.
"""

import asyncio
import re
import shutil
import subprocess
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Hashable
from contextlib import ExitStack, aclosing, asynccontextmanager, suppress
from functools import cache
from itertools import takewhile
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock

import httpx
import torch

from tunegate.engine.completion import Request, Token, may_start
from tunegate.errors import InputError, TransientError
from tunegate.export.gguf.serving import write_adapter, write_base
from tunegate.methods.scoring import ModelSpec
from tunegate.models.base import Base
from tunegate.serving.engines.remote import TIMEOUT, UNLIMITED, RemoteEngine
from tunegate.store.cache import cache_key
from tunegate.store.files import digest, remove
from tunegate.store.home import Home

_SERVER = "llama-server"
_SLOTS, _CONTEXT = 8, 16_384
_CACHE_TOKENS = 20_480  # so that short requests have room beside one that fills the context
_FAVOURED = 1000  # a bias that no logit outweighs
_UNTIL_THE_PIPE_CLOSES = 'exec 3<&0; (read -r _ <&3; kill -KILL 0) & exec "$@"'
"""Runs a program that ends when this process does, however that ends."""
_SPARE_TOKENS = 256  # the server takes a moment to notice that a request was cancelled
_SHARING = Lock()
_running: dict[Hashable, "_Server"] = {}


class LlamaCppEngine(RemoteEngine):
    """Its file has numbers for tokens, which llama.cpp's own grammars cannot read. So a constraint comes as biases."""

    server = _SERVER

    def __init__(self, spec: ModelSpec, home: Home) -> None:
        if not shutil.which(_SERVER):
            raise InputError(f"endpoint.engine: {_SERVER} is not on PATH. Install llama.cpp, or choose builtin.")
        with ExitStack() as stack:
            folder = Path(stack.enter_context(TemporaryDirectory(prefix="tunegate-")))  # for its owner alone
            base = _shared_base(home, spec.base) if spec.weights else folder / "model.gguf"
            self.context = min(write_base(base, spec.base), _CONTEXT)
            self._adapter = folder / "adapter.gguf" if spec.weights else None
            if self._adapter:
                write_adapter(self._adapter, spec)
            self._key = base if has_gpu() else object()
            with _SHARING:
                self._server = _running[self._key] = _running.get(self._key) or _Server(base, home.service_log(_SERVER))
                self._server.wanted.append(self._adapter)
            self._files = stack.pop_all()
        transport = httpx.AsyncHTTPTransport(uds=self._server.address, limits=UNLIMITED, verify=False)
        self.http = httpx.AsyncClient(base_url="http://localhost", transport=transport, timeout=TIMEOUT)

    async def stream(self, request: Request, allowed: list[int] | None) -> AsyncGenerator[Token]:
        alternatives = request.alternatives or 0
        biases = {**request.logit_bias} | {
            token: _FAVOURED + request.logit_bias.get(token, 0) for token in allowed or []
        }
        body = {
            "prompt": request.prompt,
            "n_predict": request.limit,
            "samplers": ["temperature", "top_p"],
            "temperature": request.temperature,
            "top_p": request.top_p,
            "seed": -1 if request.seed is None else request.seed % (2**32 - 1),
            "logit_bias": list(biases.items()),
            "n_probs": 0 if request.alternatives is None else max(1, alternatives),
        }
        async with (
            self._server.slot(self._adapter, len(request.prompt) + request.limit) as scales,
            aclosing(self.events("/completion", body | {"lora": scales})) as events,
        ):
            async for event in events:
                if event["stop"]:
                    return
                for chosen in event.get("completion_probabilities") or [{"id": each} for each in event["tokens"]]:
                    others = ((each["id"], each["logprob"]) for each in chosen.get("top_logprobs", [])[:alternatives])
                    yield Token(chosen["id"], chosen.get("logprob"), tuple(others))

    def is_alive(self) -> bool:
        return not self._server.has_died()

    async def unload(self) -> None:
        await self.http.aclose()
        await asyncio.to_thread(self._leave)

    def _leave(self) -> None:
        with _SHARING, self._server.starting, self._files:
            self._server.wanted.remove(self._adapter)
            if not self._server.wanted:
                _running.pop(self._key).close()


def _shared_base(home: Home, base: Base) -> Path:
    """Where a base model's GGUF file is kept. Its stale conversions are removed, since each is as large."""
    name = digest([base.revision, base.quantization])
    path = home.gguf_bases / f"{name}.{cache_key()}.gguf"
    for other in home.gguf_bases.glob(f"{name}.*"):
        if not other.name.startswith(path.name):
            remove(other)
    return path


@cache
def has_gpu() -> bool:
    """Whether llama.cpp will use one. It lists each with its memory, and lists BLAS with none."""
    listed = subprocess.run([_SERVER, "--list-devices"], stdin=subprocess.DEVNULL, capture_output=True, text=True)
    return bool(re.search(r"\([1-9]\d* MiB", listed.stdout))


class _Server:
    def __init__(self, base: Path, log: Path) -> None:
        self.wanted: list[Path | None] = []
        """The adapter of each engine that uses it. None stands for a full model."""
        self.starting = Lock()
        self._base = base
        self._log = log
        self._folder = TemporaryDirectory(prefix="tunegate-")
        self.address = str(Path(self._folder.name, "server.sock"))
        self._process: subprocess.Popen[bytes] | None = None
        self._loaded: list[Path | None] = []
        self._door, self._changed = asyncio.Lock(), asyncio.Event()
        self._requests = 0
        self._held: list[int] = []
        self._waiting: dict[object, int] = {}
        """The tokens of each request in progress, and of each that waits, in the order of arrival."""

    @asynccontextmanager
    async def slot(self, adapter: Path | None, tokens: int) -> AsyncIterator[list[dict[str, int]]]:
        """Wait until the server has the adapter, and room for this many tokens. Yields the adapters' scales.

        The slots share one cache, and if that fills up, the server ends every request that is in progress.
        """
        async with self._door:
            if adapter not in self._loaded or self.has_died():
                await self._until(lambda: not self._requests)
                await asyncio.to_thread(self._start)
            self._requests += 1
        try:
            await self._take_room(tokens)
            try:
                yield [{"id": at, "scale": int(each == adapter)} for at, each in enumerate(filter(None, self._loaded))]
            finally:
                self._held.remove(tokens)
        finally:
            self._requests -= 1
            self._changed.set()

    def has_died(self) -> bool:
        return (process := self._process) is not None and process.poll() is not None

    def close(self) -> None:
        self._stop()
        self._folder.cleanup()

    async def _take_room(self, tokens: int) -> None:
        ticket = object()

        def has_room() -> bool:
            ahead = [self._waiting[each] for each in takewhile(lambda each: each is not ticket, self._waiting)]
            return len(self._held) < _SLOTS and may_start(tokens, self._held, ahead, _CACHE_TOKENS - _SPARE_TOKENS)

        self._waiting[ticket] = tokens
        try:
            await self._until(has_room)
            self._held.append(tokens)
        finally:
            del self._waiting[ticket]
            self._changed.set()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    def _start(self) -> None:
        with self.starting:
            if self._loaded == self.wanted and not self.has_died():  # started for a request that was cancelled
                return
            self._stop()
            adapters = self.wanted[:]
            options = f"--parallel {_SLOTS} --ctx-size {_CACHE_TOKENS} --kv-unified --cache-ram 0 --no-jinja --no-webui"
            options += f" --offline --log-verbosity 1 --threads {torch.get_num_threads()}"
            command = [_SERVER, "--model", str(self._base), "--host", self.address, *options.split()]
            if any(adapters):
                command += ["--lora", ",".join(map(str, adapters))]
            self._log.parent.mkdir(parents=True, exist_ok=True)
            with self._log.open("ab") as sink:
                self._process = subprocess.Popen(
                    ["sh", "-c", _UNTIL_THE_PIPE_CLOSES, "sh", *command],
                    stdin=subprocess.PIPE,
                    stdout=sink,
                    stderr=sink,
                    start_new_session=True,
                )
            self._wait_until_ready()
            self._loaded = adapters

    def _stop(self) -> None:
        process = self._process
        self._process = None
        self._loaded = []
        if process:
            process.communicate()  # which closes its pipe
        remove(Path(self.address))

    def _wait_until_ready(self) -> None:
        with httpx.Client(transport=httpx.HTTPTransport(uds=self.address, verify=False)) as http:
            while not self.has_died():
                with suppress(httpx.HTTPError):
                    if http.get("http://localhost/health").is_success:
                        return
                time.sleep(0.05)
        self._stop()
        raise TransientError(f"{_SERVER} did not start. Details: {self._log}")
