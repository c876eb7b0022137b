"""One trainer's part in speed.py: `python trainers.py NAME FOLDER`, where the folder holds the job.

A peer's name ends with its micro-batch, as in "trl 1".
It takes a step for each line that it reads, and answers with a line of JSON. Imports are late, because LLaMA-Factory
runs in an environment of its own.
"""

import json
import os
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

RANK = 16
ANSWERS = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)


def answer(**figures: float) -> None:
    print(json.dumps(figures), file=ANSWERS, flush=True)
    if not sys.stdin.readline():
        os._exit(0)


def peak_bytes() -> int:
    import torch

    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def tunegate(job: dict[str, Any], folder: Path) -> None:
    from tunegate.methods import method
    from tunegate.training.job import Step, TrainJob
    from tunegate.training.loop import train

    def report(step: Step) -> None:
        answer(seconds=job["tokens"][step.step - 1] / step.tokens_per_second, loss=step.loss, peak=peak_bytes())

    def recipe(*arguments: Any) -> Any:
        made = method(job["method"]).make_recipe(*arguments)
        answer()
        return made

    own = TrainJob.model_validate(job["own"] | {"checkpoints": folder / "checkpoints", "output": folder / "adapter"})
    train(own, recipe, report)


def unshared(job: dict[str, Any], folder: Path) -> None:
    from tunegate.fastpath import packing

    packing.shared_length = lambda first, second: 0
    tunegate(job, folder)


def profiled(job: dict[str, Any], folder: Path) -> None:
    """tunegate, which also answers with the share of each step that each kind of kernel took."""
    global answer
    from torch.profiler import profile

    plain, profiler = answer, profile(record_shapes=True)

    def with_shares(**figures: float) -> None:
        shares = Counter[str]()
        if figures:
            profiler.stop()
            for event in profiler.key_averages(group_by_input_shape=True):
                shares[f"share {kind_of_kernel(event)}"] += event.self_cpu_time_total / 1e6 / figures["seconds"]
        plain(**figures, **shares)
        profiler.start()

    answer = with_shares
    tunegate(job, folder)


def kind_of_kernel(event: Any) -> str:
    if event.key in ("aten::mm", "aten::addmm_"):
        is_thin = min(size for shape in event.input_shapes for size in shape) <= 3 * RANK
        return "adapter" if is_thin else "frozen products"
    return "attention" if "attention" in event.key else "element-wise and copies"


def step_timer(job: dict[str, Any]) -> Any:
    """Gives a peer tunegate's learning rates, and times what tunegate times."""
    import torch
    from transformers import TrainerCallback

    class StepTimer(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            answer()

        def on_step_begin(self, args: Any, state: Any, control: Any, optimizer: Any, **_: Any) -> None:
            for group in optimizer.param_groups:
                group["lr"] = job["rates"][state.global_step]
            self.started = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            self.seconds = time.perf_counter() - self.started

        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            answer(seconds=self.seconds, loss=float(logs["loss"]), peak=peak_bytes())

    return StepTimer()


def shared_arguments(job: dict[str, Any], folder: Path) -> dict[str, Any]:
    return {
        "output_dir": str(folder),
        "num_train_epochs": 1,
        "per_device_train_batch_size": job["micro_batch"],
        "gradient_accumulation_steps": job["batch_size"] // job["micro_batch"],
        "use_cpu": job["device"] == "cpu",
        "bf16": job["precision"] == "bfloat16",
        "fp16": job["precision"] == "float16",
        "optim": "adamw_torch_fused",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }


def trl(job: dict[str, Any], folder: Path) -> None:
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM
    from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

    own = {"activation_checkpointing": False, "train_sampling_strategy": "sequential"}
    arguments = shared_arguments(job, folder) | own
    trainer, config = (DPOTrainer, DPOConfig) if job["method"] == "dpo" else (SFTTrainer, SFTConfig)
    trainer(
        # Loaded before TRL seeds, since loading may draw numbers, and the adapter would start from others than ours.
        AutoModelForCausalLM.from_pretrained(job["model"], dtype=job["precision"], device_map={"": job["device"]}),
        args=config(**arguments),
        train_dataset=Dataset.from_list(job["rows"]),
        peft_config=LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", r=RANK, lora_alpha=32),
        callbacks=[step_timer(job)],
    ).train()


def llama_factory(job: dict[str, Any], folder: Path) -> None:
    from llamafactory.train.tuner import run_exp

    is_dpo = job["method"] == "dpo"
    answers = {"chosen": "chosen", "rejected": "rejected"} if is_dpo else {"response": "completion"}
    data = {"file_name": "rows.json", "ranking": is_dpo, "columns": {"prompt": "prompt", "query": None} | answers}
    (folder / "dataset_info.json").write_text(json.dumps({"rows": data}))
    (folder / "rows.json").write_text(json.dumps(job["rows"]))
    arguments = shared_arguments(job, folder / "adapter") | {
        "stage": job["method"],
        "do_train": True,
        "model_name_or_path": job["model"],
        "dataset": "rows",
        "dataset_dir": str(folder),
        "template": "empty",  # the rows are rendered already
        "disable_shuffling": True,
        "disable_gradient_checkpointing": True,
        "lora_rank": RANK,
        "lora_alpha": 32,
    }
    run_exp(arguments, [step_timer(job)])


if __name__ == "__main__":
    (name, _, rows), place = sys.argv[1].partition(" "), Path(sys.argv[2])
    train = {each.__name__.replace("_", "-"): each for each in (tunegate, unshared, profiled, trl, llama_factory)}[name]
    (place / sys.argv[1]).mkdir()
    train(json.loads((place / "job.json").read_text()) | {"micro_batch": int(rows or 0)}, place / sys.argv[1])
