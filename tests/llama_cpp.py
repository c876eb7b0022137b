"""A real llama-server, on loopback."""

import shutil
from contextlib import contextmanager
from subprocess import DEVNULL

import httpx
from projects import wait_for
from servers import answers, free_port, started

MIXED = [
    "Hello, world! It's 2026-01-05, and we've  paid €1,234.50.",
    "Olá, não sei. Привет, мир! 你好，世界。こんにちは مرحبا بالعالم नमस्ते 🙂👍🏽",
    "  def f(x):\n\treturn x**2  # naïve\n\n\n   12345 ",
]


class Server:
    def __init__(self, url):
        self.http = httpx.Client(base_url=url, timeout=120)

    def post(self, path, **body):
        return self.http.post(path, json=body).raise_for_status().json()

    def tokenize(self, text, **options):
        return self.post("/tokenize", content=text, **options)["tokens"]

    def chat(self, messages, **options):
        return self.post("/v1/chat/completions", messages=messages, temperature=0, **options)


@contextmanager
def serving(file, context=256):
    assert shutil.which("llama-server"), "install llama.cpp"
    port = free_port()
    options = f"--host 127.0.0.1 --port {port} --offline --no-webui --jinja --ctx-size {context}"
    options += " --parallel 1 --threads 1"
    command = ["llama-server", "--model", file, *options.split(), "--log-file", f"{file}.log"]
    with started(command, stdout=DEVNULL, stderr=DEVNULL) as process:
        wait_for(lambda: answers(f"http://127.0.0.1:{port}") or process.poll() is not None, pause=0.1)
        assert process.poll() is None, file.with_name(f"{file.name}.log").read_text()[-2000:]
        yield Server(f"http://127.0.0.1:{port}")
