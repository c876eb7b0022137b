"""Models of real size in nf4 on the CPU, through the commands that a user types, with the memory of each.

`smol` takes SmolLM2-1.7B-Instruct from the example's file to a promoted, served and exported version. `llama` trains
Llama-3.1-8B's shape with random weights for two steps, scores it and serves one answer. It writes 15 GiB of weights.
"""

import argparse
import json
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event
from typing import Any

import httpx
import psutil
import torch
import yaml
from safetensors.torch import save_file
from serving import TUNEGATE, chat, server
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from tunegate.wording import duration, gibibytes

SMOL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128_256}
MESSAGE = "Where is my parcel?"


@contextmanager
def measured(name: str) -> Iterator[None]:
    """Prints the time of the block, and the most memory that its processes held together, mapped files aside."""
    is_over, started = Event(), time.perf_counter()

    def watch() -> int:
        peak = 0
        while not is_over.wait(0.1):
            with suppress(psutil.NoSuchProcess):
                each = [child.memory_info() for child in psutil.Process().children(recursive=True)]
                peak = max(peak, sum(memory.rss - memory.shared for memory in each))
        return peak

    with ThreadPoolExecutor(1) as pool:
        peak = pool.submit(watch)
        try:
            yield
        finally:
            is_over.set()
    print(f"| {name} | {duration(time.perf_counter() - started)} | {gibibytes(peak.result())} |", flush=True)


def tunegate(folder: Path, *arguments: str) -> str:
    with measured(" ".join(arguments)):
        done = subprocess.run([*TUNEGATE, *arguments], cwd=folder, stdout=subprocess.PIPE, text=True)
    assert done.returncode in (0, 3), done.stdout  # 3 is a rejection
    return done.stdout


def start(folder: Path, model: str, **settings: Any) -> None:
    """The example's project, with another model."""
    folder.mkdir(parents=True)
    subprocess.run([*TUNEGATE, "init"], cwd=folder, check=True, capture_output=True)
    config = yaml.safe_load((folder / "pipelines.yaml").read_text())
    own = config["pipelines"]["support"]
    own["model"] = {"id": model, "quantization": "nf4"}
    for section, keys in settings.items():
        own[section] = own.get(section, {}) | keys
    (folder / "pipelines.yaml").write_text(yaml.safe_dump(config))


def show_estimate(training: dict[str, Any]) -> None:
    estimate, peak = training["estimated_memory_bytes"], training["peak_memory_bytes"]
    print(f"Training in {training['precision']}: {gibibytes(peak)} at the peak, estimated {estimate / peak - 1:+.0%}")


def run_and_serve(folder: Path) -> None:
    outcome = json.loads(tunegate(folder, "run", "support", "--json"))
    print(outcome["reasons"][0])
    show_estimate(json.loads((Path(outcome["path"]) / "training_report.json").read_text())["training"])
    if not outcome["champion"]:
        tunegate(folder, "promote", "support", "1", "--reason", "Random weights are served only to measure them.")
    with measured("endpoint, and one answer"), server([*TUNEGATE, "endpoint", "support"], folder) as (url, _):
        reply = httpx.post(f"{url}/v1/chat/completions", json=chat(MESSAGE, "support"), timeout=None)
        print(MESSAGE, reply.raise_for_status().json()["choices"][0]["message"]["content"])


def smol(folder: Path) -> None:
    start(folder, SMOL)
    run_and_serve(folder)
    tunegate(folder, "export", "support", "--format", "gguf", "--quant", "q8_0", "--out", "support.gguf")


def llama(folder: Path) -> None:
    weights = folder.with_name("llama-weights")
    if not weights.exists():
        write_random_llama(weights)
    start(folder, str(weights), data={"max_examples": 80}, train={"max_steps": 2})
    run_and_serve(folder)


def write_random_llama(folder: Path) -> None:
    """One file for each tensor, so that the model is never in memory. The tokenizer is SmolLM2's."""
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    config = LlamaConfig(**LLAMA_8B, max_position_embeddings=131_072, eos_token_id=tokenizer.eos_token_id)
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    with torch.device("meta"):
        shapes = {name: weight.shape for name, weight in AutoModelForCausalLM.from_config(config).named_parameters()}
    for name, shape in shapes.items():
        weight = torch.rand(shape).sub_(0.5).mul_(0.06) if len(shape) > 1 else torch.ones(shape)
        save_file({name: weight.bfloat16()}, folder / f"{name}.safetensors", {"format": "pt"})
    index = {"metadata": {}, "weight_map": {name: f"{name}.safetensors" for name in shapes}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def main() -> None:
    runs = {"smol": smol, "llama": llama}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", choices=runs)
    parser.add_argument("folder", type=Path, help="which gets a new folder with the run's name")
    arguments = parser.parse_args()
    runs[arguments.run](arguments.folder.resolve() / arguments.run)


if __name__ == "__main__":
    main()
