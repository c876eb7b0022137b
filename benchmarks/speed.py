"""Seconds a step and peak memory of tunegate and its peers, on the same tokens in the same order.

The trainers take one step each in turn, so that a machine whose speed drifts slows all of them alike.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any, get_args

import torch
import workloads
from transformers import AutoModelForCausalLM, AutoTokenizer

from tunegate.config.loading import Config
from tunegate.config.training import Precision
from tunegate.data.examples import Example, examples_of
from tunegate.fastpath.packing import pack
from tunegate.models.base import pin
from tunegate.models.hardware import Device, training_device
from tunegate.models.loading import load_config
from tunegate.models.size import Size
from tunegate.pipeline.prepare import prepare
from tunegate.store import tables
from tunegate.training.job import TrainJob
from tunegate.training.schedule import RateSchedule

PEERS = ("trl", "llama-factory")
Figures = list[dict[str, float]]


def make_job(name: str, model: str, options: argparse.Namespace, folder: Path, device: Device) -> dict[str, Any]:
    """tunegate's job, the same steps as text for the peers, and the arithmetic that each step needs."""
    settings = workloads.timed(name, options.data, folder)
    settings["train"] |= {
        "max_steps": options.steps + 1,
        "batch_size": int(options.scale * settings["train"]["batch_size"]),
    }
    settings["train"]["precision"] = options.precision
    settings["model"] = {"id": model, "quantization": "none"}
    pipeline = Config(workloads.write_config(folder, name, **settings)).pipeline(name)
    prepared, train = prepare(pipeline), pipeline.train
    splits, base = prepared.splits, pin(pipeline.model, folder, prepared.rendering.tokenizer)
    own = TrainJob.of(pipeline, base, prepared.rendering, splits, folder, folder)
    records = sorted(tables.rows(tables.read(splits.train)), key=lambda row: row["id"])
    order = torch.randperm(len(records), generator=torch.Generator().manual_seed(train.seed))  # as the trainer draws it
    steps = [[examples_of(records[at]) for at in step] for step in order.split(train.batch_size)[: train.max_steps]]
    tokenizer, size = AutoTokenizer.from_pretrained(model), Size.of(load_config(base))
    schedule = RateSchedule.of(
        train,
        epoch_steps=-(-len(records) // train.batch_size),
        width=size.width,
        rate_factor=0.1 if train.kl_weight else 1,
    )

    def as_text(examples: list[Example]) -> dict[str, str]:
        _, start, _ = examples[0].spans()[1]
        answers = [example.tokens[start : example.spans()[1][2]] for example in examples]
        names = ["prompt", "chosen", "rejected"] if train.kl_weight else ["prompt", "completion"]
        return dict(zip(names, map(tokenizer.decode, [examples[0].tokens[:start], *answers]), strict=True))

    def operations(examples: list[Example]) -> float:
        """Two for each frozen weight and token that cannot be spared: forward, backward, and for DPO's reference."""
        body = len(next(pack(examples, sys.maxsize)).tokens) * size.linear_parameters
        head = sum(sum(example.trained) for example in examples) * size.width * size.vocabulary
        return (6 if train.kl_weight else 4) * (body + head)

    copy = folder / "model"  # LLaMA-Factory computes in the checkpoint's precision
    AutoModelForCausalLM.from_pretrained(model, dtype=device.dtype).save_pretrained(copy)
    for file in prepared.rendering.tokenizer.glob("*token*"):
        (copy / file.name).write_bytes(file.read_bytes())
    flat = [[example for record in step for example in record] for step in steps]
    return {
        "method": pipeline.method,
        "own": own.model_dump(mode="json"),
        "model": str(copy),
        "device": device.kind,
        "precision": device.precision,
        "batch_size": train.batch_size,
        "rates": [schedule.rate(done, 0) for done in range(schedule.steps)],
        "rows": [as_text(record) for step in steps for record in step],
        "tokens": [sum(len(example.tokens) for example in step) for step in flat],
        "operations": list(map(operations, flat)),
    }


def product_rate(device: Device) -> float:
    """Operations a second in large matrix products, over about a second."""
    matrix = torch.randn([8192 if device.kind == "cuda" else 2048] * 2, device=device.kind, dtype=device.dtype)
    result, count, started = matrix @ matrix, 0, time.perf_counter()
    while (seconds := time.perf_counter() - started) < 1:
        torch.mm(matrix, matrix, out=result)[0, 0].item()
        count += 1
    return count * 2 * len(matrix) ** 3 / seconds


def race(pythons: dict[str, str], folder: Path, steps: int, device: Device) -> tuple[dict[str, Figures], float]:
    """Each trainer's steps after the first, which warms up, and the median product rate between them."""
    script, rates = Path(__file__).with_name("trainers.py"), []
    with ExitStack() as stack:
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        pipes["env"] = os.environ | {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
        logs = {name: stack.enter_context((folder / f"{name}.log").open("w")) for name in pythons}
        running = {
            name: stack.enter_context(subprocess.Popen([python, script, name, folder], stderr=logs[name], **pipes))
            for name, python in pythons.items()
        }

        def hear(name: str) -> dict[str, float]:
            return json.loads(running[name].stdout.readline() or sys.exit(Path(logs[name].name).read_text()[-3000:]))

        for name in running:
            hear(name)
        figures: dict[str, Figures] = {name: [] for name in running}
        for _ in range(steps + 1):
            for name, process in running.items():
                print(file=process.stdin, flush=True)
                figures[name].append(hear(name))
                rates.append(product_rate(device))
                print(name, figures[name][-1], f"{rates[-1] / 1e9:.0f} GFLOP/s", file=sys.stderr)
    return {name: found[1:] for name, found in figures.items()}, statistics.median(rates)


def print_rows(workload: str, figures: dict[str, Figures], operations: list[float], rate: float) -> None:
    medians = {name: statistics.median(step["seconds"] for step in steps) for name, steps in figures.items()}
    fastest = min((seconds for name, seconds in medians.items() if name.startswith(PEERS)), default=None)
    for name, steps in figures.items():
        share = statistics.median(done / step["seconds"] for done, step in zip(operations, steps, strict=True)) / rate
        gain = f"{fastest / medians[name]:.2f}×" if fastest else ""
        least, most = (end(step["seconds"] for step in steps) for end in (min, max))
        print(
            f"| {workload} | {name} | {medians[name]:.2f} ({least:.2f} to {most:.2f}) | {gain} "
            f"| {steps[-1]['peak'] / 2**20:,.0f} | {steps[-1]['loss']:.3f} "
            f"| {share:.0%} of {rate / 1e9:,.0f} GFLOP/s |",
            flush=True,
        )
        for kind in sorted(key for key in steps[-1] if key.startswith("share ")):
            print(f"| | {kind} | {statistics.median(step[kind] for step in steps):.0%} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", help="the folder of the public data. Default: made up")
    parser.add_argument("--llama-factory", metavar="PYTHON", help="the Python of an environment that has it")
    parser.add_argument("--workloads", nargs="+", default=["intents", "math", "preference"])
    parser.add_argument("--trainers", nargs="+", default=["tunegate", "trl"], help="also: unshared, profiled")
    parser.add_argument("--model", help="default: SmolLM2-135M-Instruct, or with made-up data a made-up one like it")
    parser.add_argument("--shape", choices=workloads.SHAPES, help="instead of a model: random weights in this shape")
    parser.add_argument("--steps", type=int, default=5, help="timed steps")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the 16 examples of a step")
    parser.add_argument("--micro-batch", type=int, nargs="+", default=[1], help="a peer runs with each of these")
    parser.add_argument("--precision", choices=get_args(Precision), default="auto", help="of all trainers")
    options = parser.parse_args()
    device = training_device(options.precision)
    pythons = {
        f"{name} {rows}" if name in PEERS else name: options.llama_factory if name == PEERS[1] else sys.executable
        for name in [*options.trainers, *PEERS[1:] * bool(options.llama_factory)]
        for rows in options.micro_batch
    }
    print("| Workload | Trainer | Seconds a step | Against the fastest peer | Peak MiB | Last loss | Product rate |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for name in options.workloads:
        with tempfile.TemporaryDirectory() as scratch:
            model = workloads.model_of_shape(options.shape, Path(scratch)) if options.shape else options.model
            model = model or (workloads.SMALL_MODEL if options.data else workloads.made_up_model(Path(scratch)))
            job = make_job(name, model, options, Path(scratch), device)
            Path(scratch, "job.json").write_text(json.dumps(job))
            figures, rate = race(pythons, Path(scratch), options.steps, device)
        print_rows(name, figures, job["operations"][1:], rate)


if __name__ == "__main__":
    main()
