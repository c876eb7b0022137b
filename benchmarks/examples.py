"""Runs the examples of `tunegate init` that learn without labels, search, or train all weights, on a real model."""

import argparse
import csv
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx
import workloads
from transformers import AutoModelForCausalLM, AutoTokenizer

from tunegate.data.examples import Rendering
from tunegate.data.templates.chat import ChatFormat
from tunegate.export.gguf import writer
from tunegate.registry.version import VersionFolder

JUDGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def run(folder: Path, name: str, *settings: str) -> tuple[Any, float]:
    """The outcome, and the seconds of the whole command."""
    started = time.perf_counter()
    outcome = workloads.call(folder, "run", name, *(part for each in settings for part in ("--set", each)))
    seconds = time.perf_counter() - started
    if "error" in outcome:
        sys.exit(outcome["error"])
    print(name, *settings, f"{outcome['outcome']} in {seconds:.0f} s:", *outcome["reasons"], sep="\n  ")
    print(" ", outcome["metrics"], outcome["training"], flush=True)
    return outcome, seconds


def banking77(folder: Path, data: Path, labelled_each: int) -> list[workloads.Pair]:
    """Eight intents, as messages with labels, messages without, and test.csv. Returns the second with their labels."""
    intents = workloads.intents(data / "banking77.csv", spare=90)
    test, asked = intents.unseen[::3], [row for at, row in enumerate(intents.unseen) if at % 3]
    rows = [row for at, row in enumerate(intents.rows) if at % 50 < labelled_each]
    labelled = [{"message": row["prompt"], "intent": row["completion"]} for row in rows]
    workloads.write_pairs(folder / "examples/labelled.csv", labelled)
    workloads.write_pairs(folder / "examples/unlabelled.csv", [{"message": row["prompt"]} for row in asked])
    workloads.write_pairs(folder / "test.csv", test)
    config = folder / "pipelines.yaml"
    config.write_text(config.read_text().replace("an online shop's support", "a bank's"))
    return asked


def answered(folder: Path, name: str, file: str) -> list[workloads.Pair]:
    with tempfile.TemporaryDirectory() as scratch:
        workloads.call(folder, "predict", name, file, "--out", str(out := Path(scratch, "out.csv")))
        with out.open(encoding="utf-8-sig", newline="") as rows:
            return list(csv.DictReader(rows))


def print_accuracy(folder: Path, *names: str) -> None:
    for name in names:
        right = [row["answer"] == row["completion"] for row in answered(folder, name, "test.csv")]
        print(f"{name}: {sum(right)} of {len(right)} unseen messages, {sum(right) / len(right):.1%}", flush=True)


def teacher(folder: Path, data: Path) -> None:
    banking77(folder, data, labelled_each=50)
    prompt = "data.system_prompt=Answer with the intent of the bank's customer."
    run(folder, "teacher", prompt, "train.epochs=2")
    port = _free_port()
    with _serving([sys.executable, "-m", "tunegate", "endpoint", "teacher", "--port", str(port)], folder, port):
        run(folder, "student", prompt, "train.epochs=2", f"data.teacher.url=http://127.0.0.1:{port}/v1")
    print_accuracy(folder, "teacher", "student")


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as free:
        return int(free.getsockname()[1])


@contextmanager
def _serving(command: list[str], folder: Path, port: int) -> Iterator[None]:
    with (
        (folder / "server.log").open("w") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as server,
    ):
        try:
            while server.poll() is None and not _is_up(port):
                time.sleep(1)
            yield
        finally:
            server.terminate()


def _is_up(port: int) -> bool:
    try:
        return httpx.get(f"http://127.0.0.1:{port}/health").is_success
    except httpx.TransportError:
        return False


def kto(folder: Path, data: Path) -> None:
    """The thumbs are on a weak model's own answers, and come from the messages' true labels."""
    asked = banking77(folder, data, labelled_each=7)
    run(folder, "first")
    print_accuracy(folder, "first")
    given = answered(folder, "first", "examples/unlabelled.csv")
    as_dpo = ["train.beta=0.1", "train.learning_rate=0.0002"]
    for right, wrong, settings in (("up", "down", as_dpo), ("up", "down", []), ("down", "up", [])):
        marked = [
            {
                "message": row["prompt"],
                "answer": own["answer"],
                "thumb": right if own["answer"] == row["completion"] else wrong,
            }
            for row, own in zip(asked, given, strict=True)
        ]
        workloads.write_pairs(folder / "examples/thumbs.csv", marked)
        outcome, _ = run(folder, "thumbs", "split.validation=0.4", "train.epochs=2", *settings)
        if right == "up":
            on_test = ["--version", str(outcome["trained"]), "--data", "test.csv", "--metric", "accuracy"]
            scores = workloads.call(folder, "evaluate", "thumbs", *on_test)
            print({model: own["accuracy"] for model, own in scores["metrics"].items()})


def judge(folder: Path, data: Path) -> None:
    """SmolLM2-1.7B-Instruct is the judge, in 4 bits. It needs llama-server."""
    exact, file, port = folder / "judge", folder / "judge.gguf", _free_port()
    AutoModelForCausalLM.from_pretrained(JUDGE, dtype="float16").save_pretrained(exact)
    AutoTokenizer.from_pretrained(JUDGE).save_pretrained(exact)
    writer.write(file, exact, "q4_0", name="judge", chat=ChatFormat.load(Rendering(tokenizer=exact, max_length=2048)))
    options = f"--host 127.0.0.1 --port {port} --offline --no-webui --ctx-size 2048 --parallel 1"
    with _serving(["llama-server", "--model", str(file), *options.split()], folder, port):
        run(folder, "replies", f"gate.judge.url=http://127.0.0.1:{port}/v1", "gate.judge.concurrency=1")
    print("The report, which --keep leaves, says how often the order changed the judge's mind.")


def grpo(folder: Path, data: Path) -> None:
    run(folder, "orders")


def all_weights(folder: Path, data: Path) -> None:
    run(folder, "support")


def search(folder: Path, data: Path) -> None:
    outcome, seconds = run(folder, "support")
    found = VersionFolder(Path(outcome["path"])).search()
    assert found
    for trial in found.trials:
        print(f"  {trial.name}: {found.outcome_of(trial)} after {trial.steps} steps, loss {trial.watched_loss}")
    single = folder / "single"
    subprocess.run([sys.executable, "-m", "tunegate", "init", single], check=True, stdout=subprocess.DEVNULL)
    alone, one_run = run(single, "support", "train.learning_rate=0.002")
    steps = sum(trial.steps for trial in found.trials) / alone["training"]["steps"]
    print(f"The search takes {seconds / one_run:.2f}× one run, and {steps:.2f}× its steps.")


def main() -> None:
    trials = {each.__name__.replace("_", "-"): each for each in (teacher, judge, kto, grpo, all_weights, search)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("example", choices=trials)
    parser.add_argument(
        "data", type=Path, nargs="?", default=Path(), help="the folder of the public data, for teacher and kto"
    )
    parser.add_argument("--keep", type=Path, help="a new folder to work in, which stays")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        command = [sys.executable, "-m", "tunegate", "init", folder, "--example", options.example]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        trials[options.example](folder, options.data)


if __name__ == "__main__":
    main()
