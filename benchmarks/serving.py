"""The endpoint and `predict` beside `mlflow models serve`, llama-server and transformers, on eight Banking77 intents.

It trains a model in the folder, unless that has one. `soak` sends 10,000 requests across 20 changes of champion.
`bystander` times a short request while other clients send what is large, long or never complete.
"""

import argparse
import asyncio
import itertools
import json
import os
import shutil
import socket
import statistics
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
import pandas as pd
import psutil
import workloads

import tunegate
from tunegate.config.loading import Config
from tunegate.registry.registry import Registry

CLIENTS, NEW_TOKENS, STORY = 16, 128, "Write a long story about a lighthouse."
LLAMA_SETTINGS = ("-np 16 -fa off", "-np 16 -fa on", "-np 4 -fa off", "-np 4 -fa on")
TUNEGATE = [sys.executable, "-m", "tunegate"]


def prepare(folder: Path, workload: workloads.Workload, gsm8k: Path) -> Path:
    """`intents` answers with labels, and `prose`, which has had a few steps on sums, with free text."""
    folder.mkdir(exist_ok=True)
    rows = {"intents": workload.rows, "prose": workloads.math(gsm8k).rows[:60]}
    sources = {name: {"source": workloads.write_pairs(folder / f"{name}.csv", own)} for name, own in rows.items()}
    settings = {
        "intents": {"data": sources["intents"] | {"system_prompt": workload.system_prompt}},
        "prose": {"data": sources["prose"], "train": {"max_steps": 4, "batch_size": 4}, "gate": {"confidence": None}},
    }
    config = workloads.write_pipelines(folder, settings)
    for name in settings:
        tunegate.run(name, config)
    return config


@contextmanager
def server(command: list[Any], folder: Path) -> Iterator[tuple[str, psutil.Process]]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    arguments = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    process = psutil.Popen(arguments, cwd=folder, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        while True:
            assert process.poll() is None, f"{command[0]} has ended"
            with suppress(httpx.TransportError):
                if httpx.get(f"http://127.0.0.1:{port}/health", timeout=120).is_success:
                    break
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}", process
    finally:
        for each in [*process.children(recursive=True), process]:
            each.kill()
        process.wait()


def chat(text: str, model: str = "intents", **more: Any) -> dict[str, Any]:
    return {"model": model, "messages": [{"role": "user", "content": text}], "temperature": 0} | more


async def load(url: str, bodies: Iterator[dict[str, Any]], replies: list[httpx.Response]) -> None:
    async with httpx.AsyncClient(timeout=300) as http:

        async def client() -> None:
            for body in bodies:
                replies.append(await http.post(url, json=body))

        await asyncio.gather(*(client() for _ in range(CLIENTS)))


def rate(name: str, url: str, rows: list[workloads.Pair]) -> float:
    """Requests a second, after one for each client to warm up. No message is sent twice."""
    for some in (rows[:CLIENTS], rows[CLIENTS:]):
        bodies, replies, started = (chat(row["prompt"]) for row in some), list[httpx.Response](), time.perf_counter()
        asyncio.run(load(url, bodies, replies))
    found = len(replies) / (time.perf_counter() - started)
    labels = {row["completion"] for row in rows}
    for reply in replies:
        reply.raise_for_status()
    assert sum(any(label in reply.text for label in labels) for reply in replies) > 0.8 * len(replies)
    print(f"{name}: {found:.2f} requests a second", flush=True)
    return found


def requests(config: Path, rows: list[workloads.Pair]) -> None:
    folder, route = config.parent, "/v1/chat/completions"
    with server([*TUNEGATE, "endpoint", "intents"], folder) as (url, _):
        ours = rate("tunegate endpoint", url + route, rows)
    version = Registry.of(Config(config).pipeline("intents")).champion()
    [model] = folder.glob(f".tunegate/mlflow/artifacts/intents/{version and version.run_id}/artifacts/model")
    with server([sys.executable, "-m", "mlflow", "models", "serve", "-m", model, "--env-manager", "local"], folder) as (
        url,
        _,
    ):
        print(f"  {ours / rate('mlflow models serve', f'{url}/invocations', rows[:40]):.1f}×")
    if not (folder / "f16.gguf").exists():
        workloads.call(folder, "export", "intents", "--format", "gguf", "--quant", "f16", "--out", "f16.gguf")
    rates = []
    for settings in LLAMA_SETTINGS:
        command = [shutil.which("llama-server"), "-m", "f16.gguf", "-c", 4096, "--cache-ram", 0, *settings.split()]
        with server([*command, "-t", os.cpu_count()], folder) as (url, _):
            rates.append(rate(f"llama-server {settings}", url + route, rows[:96]))
    print(f"  {ours / max(rates):.1f}× its best")


def generate(name: str, config: Path, texts: list[str], limit: int, system: str | None = None) -> tuple[float, int]:
    """The seconds and the tokens of a loop over transformers' `generate`, after one call to warm up."""
    (model, tokenizer), seconds, tokens = tunegate.load(name, config), [], 0
    for text in [texts[0], *texts]:
        messages = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": text}]
        started = time.perf_counter()
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        written = (
            model.generate(**inputs, max_new_tokens=limit if seconds else 2).shape[1] - inputs["input_ids"].shape[1]
        )
        tokens += written * bool(seconds)
        seconds.append(time.perf_counter() - started)
    return sum(seconds[1:]), tokens


def one_client(config: Path, rows: list[workloads.Pair]) -> None:
    with server([*TUNEGATE, "endpoint", "prose"], config.parent) as (url, _), httpx.Client(timeout=300) as http:
        started = time.perf_counter()
        replies = [
            http.post(f"{url}/v1/chat/completions", json=chat(STORY, "prose", max_tokens=NEW_TOKENS)) for _ in "ab"
        ]
        written = sum(reply.json()["usage"]["completion_tokens"] for reply in replies)
        ours = written / (time.perf_counter() - started)
    seconds, tokens = generate("prose", config, [STORY] * 2, NEW_TOKENS)
    assert written == tokens == 2 * NEW_TOKENS
    print(f"One client: {ours:.1f} tokens a second, {tokens / seconds:.1f} by generate: {ours * seconds / tokens:.1f}×")


def predict(config: Path, rows: list[workloads.Pair]) -> None:
    started = time.perf_counter()
    found = tunegate.predict("intents", pd.DataFrame(rows), config)
    ours, right = len(rows) / (time.perf_counter() - started), found["answer"] == found["completion"]
    theirs = 20 / generate("intents", config, [row["prompt"] for row in rows[:20]], 32, workloads.SYSTEM_PROMPT)[0]
    print(f"predict, with loading: {ours:.1f} rows a second, and {theirs:.2f} by generate: {ours / theirs:.1f}×")
    print(f"  {right.mean():.1%} of {len(rows)} are right, at a mean confidence of {found['confidence'].mean():.1%}.")


def soak(config: Path, rows: list[workloads.Pair], count: int = 10_000, changes: int = 20) -> None:
    pipeline, replies = Config(config).pipeline("intents"), list[httpx.Response]()
    if len(Registry.of(pipeline).snapshot().versions) < 2:
        tunegate.run("intents", config, {"train.max_steps": 5})
    with server([*TUNEGATE, "endpoint", "intents"], config.parent) as (url, process):
        bodies = (chat(row["prompt"]) for row in itertools.islice(itertools.cycle(rows), count))
        clients = threading.Thread(target=asyncio.run, args=[load(f"{url}/v1/chat/completions", bodies, replies)])
        clients.start()
        delays, memory = [], []
        for change in range(changes):
            while len(replies) < (change + 0.5) * count / changes:
                assert clients.is_alive()
                time.sleep(0.1)
            memory.append(process.memory_info().rss >> 20)
            with Registry.of(pipeline).writing() as promoter:
                decision = promoter.roll_back("benchmark") if change % 2 else promoter.promote(2, "benchmark")
            started = time.perf_counter()
            while f"intents@{decision.version}" not in httpx.get(f"{url}/v1/models").text:
                time.sleep(0.1)
            delays.append(time.perf_counter() - started)
        clients.join()
    print(f"Statuses: {dict(Counter(reply.status_code for reply in replies))}. Slowest change: {max(delays):.1f} s.")
    print(f"MiB before each change: {memory}")


def bystander(config: Path, rows: list[workloads.Pair]) -> None:
    words = " ".join(row["prompt"] for row in rows).split()

    def text(number: int, count: int) -> str:
        return " ".join([str(number), *itertools.islice(itertools.cycle(words), count)])

    def sent(body: dict[str, Any], missing: int = 0) -> bytes:
        content = json.dumps(body).encode()
        head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content) + missing}"
        return f"{head}\r\n\r\n".encode() + content

    def with_system_prompt(number: int) -> dict[str, Any]:
        messages = [{"role": "system", "content": text(number, 6750)}, {"role": "user", "content": "Hello"}]
        return chat("", "prose", max_tokens=1) | {"messages": messages}

    turns = [{"role": ("user", "assistant")[n % 2], "content": text(n, 85)} for n in range(2047)]
    others = {
        "Nothing": [],
        "20 messages of 1 MiB": [sent(chat(text(n, 200_000)[:1_000_000])) for n in range(20)],
        "20 conversations of 2,047 turns": [sent(chat("") | {"messages": turns})] * 20,
        "A system prompt of 7,800 tokens": [sent(with_system_prompt(0))],
        "20 such system prompts": [sent(with_system_prompt(n)) for n in range(20)],
        "500 uploads that stall at 1 MiB": [sent(chat("a" * 1_000_000), missing=10)] * 500,
    }
    for name, requests in others.items():
        with server([*TUNEGATE, "endpoint"], config.parent) as (url, process), ExitStack() as stack:
            http = stack.enter_context(httpx.Client(base_url=url, timeout=600))
            http.post("/v1/chat/completions", json=chat(rows[-1]["prompt"])).raise_for_status()
            before, seconds = process.memory_info().rss, []
            for request in requests:
                stack.enter_context(socket.create_connection(("127.0.0.1", http.base_url.port))).sendall(request)
            for row in rows[:10]:
                started = time.perf_counter()
                http.post("/v1/chat/completions", json=chat(row["prompt"])).raise_for_status()
                seconds.append(time.perf_counter() - started)
            more = (process.memory_info().rss - before) >> 20
        print(f"{name}: median {statistics.median(seconds):.2f} s, slowest {max(seconds):.2f} s, {more} MiB more")


def main() -> None:
    measures = {each.__name__: each for each in (requests, one_client, predict, soak, bystander)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The folder with banking77.csv and gsm8k.jsonl.")
    parser.add_argument("folder", type=Path, help="Where the models are kept.")
    parser.add_argument("--only", nargs="+", choices=measures, default=list(measures))
    options = parser.parse_args()
    workload = workloads.intents(options.data / "banking77.csv", spare=200)
    config = prepare(options.folder.absolute(), workload, options.data / "gsm8k.jsonl")
    rows = pd.DataFrame(workload.unseen).sample(frac=1, random_state=0).to_dict("records")
    for name in options.only:
        measures[name](config, rows)


if __name__ == "__main__":
    main()
