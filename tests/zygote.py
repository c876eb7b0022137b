"""Forks tunegate's workers from a process that has done their imports, which take ten seconds each time.

Runs in other processes start their workers as a user's do, unless a test asks for `quick_workers_elsewhere`.
"""

import gc
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import patch

ADDRESS, PRELUDE = "TEST_ZYGOTE", "TEST_WORKER_PRELUDE"


def stopping_in_step(number):
    """A prelude under which training fails in this step, and is not retried."""
    return f"""
import itertools, torch, tunegate
steps, step = itertools.count(1), torch.optim.AdamW.step

def stop(*arguments):
    if next(steps) == {number}:
        raise tunegate.TunegateError("Interrupted")
    return step(*arguments)

torch.optim.AdamW.step = stop
"""


@contextmanager
def running():
    """Yields its address. Workers that are asked for meanwhile wait for the imports."""
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.create_server(f"{folder}/z", family=socket.AF_UNIX) as server,
        subprocess.Popen([sys.executable, "-P", __file__], stdin=server) as process,
    ):
        try:
            yield server.getsockname()
        finally:
            process.kill()


@contextmanager
def in_use(address):
    os.environ[ADDRESS] = address
    with patch("tunegate.worker.parent.child", child):
        yield


@contextmanager
def child(module, *, log, env, stdout):
    """Takes the place of `lifeline.child`."""
    log.parent.mkdir(parents=True, exist_ok=True)
    (reads, requests), (replies, writes) = os.pipe(), os.pipe()
    with socket.socket(socket.AF_UNIX) as connection, log.open("ab") as sink:
        connection.connect(os.environ[ADDRESS])
        socket.send_fds(connection, [json.dumps([module, os.environ | env]).encode()], [reads, writes, sink.fileno()])
    os.close(reads)
    os.close(writes)
    with open(requests, "w", encoding="utf-8") as lifeline, open(replies, encoding="utf-8") as output:
        try:
            yield SimpleNamespace(stdin=lifeline, stdout=output, wait=lambda: 1)
        finally:
            with suppress(BrokenPipeError):
                lifeline.close()
            output.read()  # until it has ended


def become_worker(order, streams):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    module, env = json.loads(order)
    os.environ.update(env)
    exec(env.get(PRELUDE, ""), {})
    import_module(module).main()


def serve():
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    for module in (
        "tunegate.worker.child",
        "tunegate.training.loop",
        "tunegate.methods.chat.recipe",
        "tunegate.methods.chat.scoring",
        "tunegate.methods.classify.recipe",
        "tunegate.methods.diffusion.recipe",
        "sentence_transformers",
        "diffusers.pipelines.prx.pipeline_prx",
        "transformers.models.llama.modeling_llama",
    ):
        import_module(module)
    import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")  # built on first use
    gc.freeze()  # or each worker's first collection would copy all of this memory
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    server = socket.socket(fileno=os.dup(0))
    while True:
        with server.accept()[0] as connection:
            order, streams, _, _ = socket.recv_fds(connection, 2**20, 3)
        if os.fork() == 0:
            try:
                become_worker(order, streams)
            finally:
                os._exit(1)
        for stream in streams:
            os.close(stream)


if __name__ == "__main__":
    serve()
