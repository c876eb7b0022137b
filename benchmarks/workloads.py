"""Samples of public data sets. The files are not part of this repository: benchmarks/README.md says where they are."""

import csv
import json
import random
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

SYSTEM_PROMPT = (Path(__file__).parent / "intents-system-prompt.txt").read_text().strip()
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Pair = dict[str, str]


def _shape(kind: str, width: int, inner: int, layers: int, heads: int, groups: int, vocabulary: int) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": vocabulary}
    return sizes | {"model_type": kind, "num_attention_heads": heads, "num_key_value_heads": groups}


SHAPES = {
    "lfm2-350m": _shape("lfm2", 1024, 6656, 16, 16, 8, 65_536) | {"full_attn_idxs": [2, 5, 8, 10, 12, 14]},
    "gemma3-270m": _shape("gemma3_text", 640, 2048, 18, 4, 1, 262_144) | {"sliding_window": 512},
    "qwen3.5-0.8b": _shape("qwen3_5_text", 1024, 3584, 24, 8, 2, 248_320) | {"linear_num_value_heads": 16},
}


@dataclass(frozen=True)
class Workload:
    rows: list[Pair]
    unseen: list[Pair]
    system_prompt: str | None = None


def read_banking77(path: Path) -> list[Pair]:
    with path.open(newline="", encoding="utf-8-sig") as file:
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


def timed(name: str, data: Path | None, folder: Path) -> dict[str, Any]:
    """The settings of a workload of speed.py, each with 16 examples in a step."""
    if data is None:
        rows = _made_up(name)
    elif name == "intents":
        rows = random.Random(0).sample(read_banking77(data / "banking77.csv"), 2000)
    elif name == "math":
        rows = math(data / "gsm8k.jsonl").rows
    else:
        rows = list(map(json.loads, (data / "gsm8k-preferences.jsonl").read_text(encoding="utf-8").splitlines()))
    source = {"source": write_pairs(folder / "rows.csv", rows)}
    if name == "preference":
        return {"method": "dpo", "data": source, "train": {"batch_size": 8}}
    system_prompt = SYSTEM_PROMPT if name == "intents" else None
    return {"data": source | {"system_prompt": system_prompt}, "train": {"batch_size": 16}}


def _made_up(name: str) -> list[Pair]:
    """Random words, about as many as the workload's rows have. They serve for speed, and for nothing else."""
    draw, words = random.Random(0), SYSTEM_PROMPT.split()
    sizes = {
        "intents": {"prompt": 12, "completion": 4},
        "math": {"prompt": 50, "completion": 90},
        "preference": {"prompt": 50, "chosen": 90, "rejected": 90},
    }[name]
    return [
        {part: " ".join(draw.choices(words, k=draw.randint(size // 2, size * 3 // 2))) for part, size in sizes.items()}
        for _ in range(2000)
    ]


def made_up_model(folder: Path) -> str:
    """Random weights in the shape of SmolLM2-135M, and a tokenizer for the made-up rows. It needs no network."""
    from transformers import GPT2Tokenizer, LlamaConfig, LlamaForCausalLM

    shape = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=49152, num_hidden_layers=30, tie_word_embeddings=True, **shape))
    model.save_pretrained(folder / "made-up")
    tokenizer = GPT2Tokenizer().train_new_from_iterator([SYSTEM_PROMPT, " " + " ".join(SYSTEM_PROMPT.split())], 2000)
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(folder / "made-up")
    return str(folder / "made-up")


def model_of_shape(name: str, folder: Path) -> str:
    """Random weights in the shape of a published model, with SmolLM2's tokenizer and template."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(SMALL_MODEL)
    ends = {f"{end}_token_id": getattr(tokenizer, f"{end}_token_id") for end in ("bos", "eos", "pad")}
    config = AutoConfig.for_model(**SHAPES[name] | ends, tie_word_embeddings=True)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder / name)
    tokenizer.save_pretrained(folder / name)
    return str(folder / name)


def write_pairs(path: Path, pairs: list[Pair]) -> str:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(pairs[0]))
        writer.writeheader()
        writer.writerows(pairs)
    return path.name


def write_config(folder: Path, name: str, **settings: object) -> Path:
    return write_pipelines(folder, {name: settings})


def write_pipelines(folder: Path, settings: dict[str, dict[str, Any]]) -> Path:
    """A pipelines.yaml whose pipelines are on the small model. JSON is YAML too."""
    config = folder / "pipelines.yaml"
    config.write_text(json.dumps({"pipelines": {name: {"model": SMALL_MODEL} | own for name, own in settings.items()}}))
    return config


def call(folder: Path, *arguments: str) -> Any:
    """What a command of tunegate prints as JSON, in this folder."""
    command = [sys.executable, "-m", "tunegate", *arguments, "--json"]
    return json.loads(subprocess.run(command, cwd=folder, capture_output=True).stdout)


def right_answers(pipeline: Any, version: int, source: str) -> Any:
    """1 or 0 for each row. `tunegate evaluate` would also have the base model answer, which takes minutes."""
    from tunegate.data.ingest import ingest_check_data
    from tunegate.evaluation.eval_set import EvalSet
    from tunegate.evaluation.evaluator import Evaluator
    from tunegate.gate.scores import ACCURACY, CANDIDATE
    from tunegate.registry.registry import Registry

    folder, rows = Registry.of(pipeline).resolve(version), ingest_check_data(pipeline, [source], None, []).table
    eval_set = EvalSet.of("rows", rows, {CANDIDATE: [ACCURACY]}, unseen_by=[folder.ledger()])
    with Evaluator.start(pipeline, {CANDIDATE: Registry.of(pipeline).spec(folder)}) as evaluator:
        return evaluator.score_sets([eval_set])[0].scored().row_scores[ACCURACY, CANDIDATE].totals
