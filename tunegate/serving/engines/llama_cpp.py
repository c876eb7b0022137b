"""A llama-server for each version. Adapters map one file of the base model, so they share its memory."""

import asyncio
import shutil
import subprocess
import time
from collections.abc import AsyncGenerator
from contextlib import ExitStack, aclosing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import torch

from tunegate.data.completion import Request, Token
from tunegate.errors import InputError, TunegateError
from tunegate.export.gguf.serving import write_adapter, write_base
from tunegate.methods.scoring import ModelSpec
from tunegate.serving.engines.remote import TIMEOUT, UNLIMITED, RemoteEngine
from tunegate.store.files import digest
from tunegate.store.home import Home

_SERVER = "llama-server"
_SLOTS, _CONTEXT = 8, 16_384
_FAVOURED = 1000  # a bias that no logit outweighs
_UNTIL_THE_PIPE_CLOSES = 'exec 3<&0; (read -r _ <&3; kill -KILL 0) & exec "$@"'
"""Runs a program that ends when this process does, however that ends."""


class LlamaCppEngine(RemoteEngine):
    server = _SERVER

    def __init__(self, spec: ModelSpec, home: Home) -> None:
        if not shutil.which(_SERVER):
            raise InputError(f"endpoint.engine: {_SERVER} is not on PATH. Install llama.cpp, or choose builtin.")
        with ExitStack() as stack:
            folder = Path(stack.enter_context(TemporaryDirectory(prefix="tunegate-")))  # for its owner alone
            shared = home.gguf_bases / f"{digest([spec.base.revision, spec.base.quantization])}.gguf"
            base = shared if spec.weights else folder / "model.gguf"
            self.context = min(write_base(base, spec.base), _CONTEXT)
            if spec.weights:
                write_adapter(folder / "adapter.gguf", spec)
            address, log = str(folder / "server.sock"), home.service_log(_SERVER)
            options = f"--parallel {_SLOTS} --ctx-size {_CONTEXT} --kv-unified --cache-ram 0 --no-jinja --no-webui"
            options += f" --offline --log-verbosity 1 --threads {torch.get_num_threads()}"
            options += " --lora adapter.gguf" * bool(spec.weights)
            command = [_SERVER, "--model", str(base), "--host", address, *options.split()]
            log.parent.mkdir(parents=True, exist_ok=True)
            with log.open("ab") as sink:
                self._process = stack.enter_context(
                    subprocess.Popen(
                        ["sh", "-c", _UNTIL_THE_PIPE_CLOSES, "sh", *command],
                        cwd=folder,
                        stdin=subprocess.PIPE,
                        stdout=sink,
                        stderr=sink,
                        start_new_session=True,
                    )
                )
            self._wait_until_ready(address, log)
            self._ending = stack.pop_all()
        transport = httpx.AsyncHTTPTransport(uds=address, limits=UNLIMITED, verify=False)
        self.http = httpx.AsyncClient(base_url="http://localhost", transport=transport, timeout=TIMEOUT)

    async def stream(self, request: Request, allowed: list[int] | None) -> AsyncGenerator[Token]:
        alternatives = request.alternatives or 0
        body = {
            "prompt": request.prompt,
            "n_predict": request.limit,
            "samplers": ["temperature", "top_p"],
            "temperature": request.temperature,
            "top_p": request.top_p,
            "seed": -1 if request.seed is None else request.seed % (2**32 - 1),
            "logit_bias": [[token, _FAVOURED] for token in allowed or []],
            "n_probs": 0 if request.alternatives is None and not allowed else max(1, alternatives),
        }
        async with aclosing(self.events("/completion", body)) as events:
            async for event in events:
                if event["stop"]:
                    return
                for chosen in event.get("completion_probabilities") or [{"id": each} for each in event["tokens"]]:
                    others = ((each["id"], each["logprob"]) for each in chosen.get("top_logprobs", [])[:alternatives])
                    yield Token(chosen["id"], chosen.get("logprob"), tuple(others))

    def is_alive(self) -> bool:
        return self._process.poll() is None

    async def unload(self) -> None:
        await self.http.aclose()
        await asyncio.to_thread(self._ending.close)

    def _wait_until_ready(self, address: str, log: Path) -> None:
        with httpx.Client(transport=httpx.HTTPTransport(uds=address, verify=False)) as http:
            while self.is_alive():
                with suppress(httpx.HTTPError):
                    if http.get("http://localhost/health").is_success:
                        return
                time.sleep(0.05)
        raise TunegateError(f"{_SERVER} did not start. Details: {log}")
