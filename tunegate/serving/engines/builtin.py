"""The engine in this process: a thread for each base model, which batches the requests to all its adapters."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Hashable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from threading import Lock, Thread

import torch
from peft import PeftModel

from tunegate.engine.batching import Batcher
from tunegate.engine.choice import choose_decoder
from tunegate.engine.completion import Completion, Request, Token
from tunegate.engine.decoding import Job
from tunegate.engine.shared_base import Adapter, SharedBase, adapts_experts
from tunegate.fastpath.losses import Model
from tunegate.methods.scoring import ModelSpec
from tunegate.models.hardware import Device, choose_device
from tunegate.models.loading import budget_for, load_base
from tunegate.models.memory import SHARE_FOR_CACHES
from tunegate.models.precision import require_no_overflow, within_range

Listener = Callable[[tuple[int, bool] | Exception], object]
"""Hears after each pass how many tokens the answer has and whether it is done, or else what went wrong."""
_DEVICE, _SHARING = Lock(), Lock()
_running: dict[Hashable, "_Runner"] = {}


class BuiltinEngine:
    def __init__(self, spec: ModelSpec) -> None:
        adapter = Adapter.read(spec.weights) if spec.weights and not adapts_experts(spec.weights) else None
        self._key = (spec.base.revision, spec.base.quantization, spec.base.avoids_fp16) if adapter else object()
        with _SHARING:
            if self._key not in _running:
                start = partial(_Runner, spec, is_shared=bool(adapter))
                _running[self._key] = within_range(choose_device(), spec.base, start)
            self._runner = _running[self._key]
            self._adapter = self._runner.base.fit(adapter) if self._runner.base and adapter else None
            self._runner.users += 1
        self.context: float = self._runner.room

    async def generate(self, request: Request) -> AsyncGenerator[Token]:
        job = Job(Completion(request), self._adapter)
        loop = asyncio.get_running_loop()
        news = asyncio.Queue[tuple[int, bool] | Exception]()
        sent = 0
        if job.completion.is_done:
            news.put_nowait((len(job.completion.tokens), True))
        else:
            self._runner.submit(job, lambda heard: loop.call_soon_threadsafe(news.put_nowait, heard))
        try:
            is_done = False
            while not is_done:
                if isinstance(heard := await news.get(), Exception):
                    raise heard
                count, is_done = heard
                for token in job.completion.tokens[sent:count]:
                    yield token
                sent = count
        finally:
            self._runner.cancel(job)

    def is_alive(self) -> bool:
        return self._runner.thread.is_alive()

    async def unload(self) -> None:
        await asyncio.to_thread(self._leave)

    def _leave(self) -> None:
        self._runner.forget(self._adapter)
        with _SHARING:
            self._runner.users -= 1
            if not self._runner.users:
                _running.pop(self._key).stop()


class _Runner:
    """A loaded model and its batching thread. Only that thread touches the model, and others send it commands."""

    def __init__(self, spec: ModelSpec, device: Device, *, is_shared: bool) -> None:
        budget = budget_for(spec.base, device, longest=1, free=device.free_bytes())
        budget.plan("packed")  # refuses a model that does not fit
        model: Model = load_base(spec.base, device).eval()
        require_no_overflow(model)
        self.base = SharedBase(model) if is_shared else None
        self.users = 0
        if spec.weights and not is_shared:
            model = PeftModel.from_pretrained(model, str(spec.weights)).eval()
        self.room = budget.served_tokens(int(device.free_bytes() * SHARE_FOR_CACHES))
        self._batcher = Batcher(model, choose_decoder(model), self.room, self.base.use if self.base else None)
        self._commands = SimpleQueue[Callable[[], None] | None]()
        self._listeners = dict[Job, Listener]()
        self.thread = Thread(target=self._work, daemon=True)
        self.thread.start()

    def submit(self, job: Job, listener: Listener) -> None:
        def add() -> None:
            self._listeners[job] = listener
            self._batcher.jobs.append(job)

        self._commands.put(add)

    def cancel(self, job: Job) -> None:
        self._commands.put(partial(self._drop, job))

    def forget(self, adapter: Adapter | None) -> None:
        self._commands.put(partial(self._batcher.forget, adapter))

    def stop(self) -> None:
        self._commands.put(None)
        self.thread.join()

    def _drop(self, job: Job) -> None:
        self._listeners.pop(job, None)
        self._batcher.jobs = [other for other in self._batcher.jobs if other is not job]

    def _work(self) -> None:
        while True:
            try:
                if (command := self._commands.get(block=not self._batcher.jobs)) is None:
                    return
                command()
            except Empty:
                self._make_pass()

    def _make_pass(self) -> None:
        """Run one batched forward pass, and notify the listeners of its jobs.

        A fault fails the jobs that it concerns, and never ends the thread, which every later request needs.
        """
        concerned, failure = self._batcher.jobs, None
        try:
            chosen = self._batcher.next_pass()
            concerned = list(chosen)
            with _DEVICE, torch.inference_mode():
                self._batcher.run(chosen)
        except Exception as error:
            self._batcher.jobs = [job for job in self._batcher.jobs if job not in concerned]
            failure = error
        for job in concerned:
            with suppress(RuntimeError):  # its event loop is closed
                self._listeners[job](failure or (len(job.completion.tokens), job.completion.is_done))
