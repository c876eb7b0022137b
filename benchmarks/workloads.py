"""Samples of public data sets. The files are not part of this repository: benchmarks/README.md says where they are."""

import csv
import json
import random
from dataclasses import dataclass
from pathlib import Path

SYSTEM_PROMPT = (Path(__file__).parent / "intents-system-prompt.txt").read_text().strip()
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Pair = dict[str, str]


@dataclass(frozen=True)
class Workload:
    rows: list[Pair]
    unseen: list[Pair]
    system_prompt: str | None = None


def read_banking77(path: Path) -> list[Pair]:
    with path.open(newline="", encoding="utf-8") as file:
        return [{"prompt": row["text"], "completion": row["category"]} for row in csv.DictReader(file)]


def intents(banking77: Path, *, spare: int = 25) -> Workload:
    """Eight of Banking77's intents, drawn at random: 50 rows of each, and up to `spare` more that are set aside."""
    pairs, draw = read_banking77(banking77), random.Random(0)
    rows, unseen = [], []
    for intent in draw.sample(sorted({pair["completion"] for pair in pairs}), 8):
        own = [pair for pair in pairs if pair["completion"] == intent]
        draw.shuffle(own)
        rows += own[:50]
        unseen += own[50 : 50 + spare]
    return Workload(rows, unseen, SYSTEM_PROMPT)


def math(gsm8k: Path) -> Workload:
    """160 of GSM8K's training problems, and 60 more that are set aside."""
    with gsm8k.open(encoding="utf-8") as file:
        pairs = [{"prompt": row["question"], "completion": row["answer"]} for row in map(json.loads, file)]
    drawn = random.Random(0).sample(pairs[:2000], 220)
    return Workload(drawn[:160], drawn[160:])


def write_pairs(path: Path, pairs: list[Pair]) -> str:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, ["prompt", "completion"])
        writer.writeheader()
        writer.writerows(pairs)
    return path.name


def write_config(folder: Path, name: str, **settings: object) -> Path:
    """A pipelines.yaml with one pipeline on the small model. JSON is YAML too."""
    config = folder / "pipelines.yaml"
    config.write_text(json.dumps({"pipelines": {name: {"model": SMALL_MODEL} | settings}}))
    return config
