"""Seconds a step of GRPO on a long prompt, beside TRL's trainer. The two take one step each in turn."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import workloads
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from tunegate.config.loading import Config
from tunegate.methods import grpo
from tunegate.models.hardware import CPU
from tunegate.pipeline.prepare import prepare
from tunegate.training.distributed import SINGLE_PROCESS
from tunegate.training.job import TrainJob
from tunegate.training.optimizer import Optimizer
from tunegate.training.weights import trainable

ROLLOUTS, RATE = 8, 1e-6  # a rate at which both go on sampling from nearly the same model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the public data")
    parser.add_argument("--prompts", type=int, default=2, help="in a step")
    parser.add_argument("--tokens", type=int, default=24, help="the longest rollout")
    parser.add_argument("--steps", type=int, default=5, help="timed steps")
    options = parser.parse_args()
    rows, seconds = workloads.intents(options.data / "banking77.csv").rows, {"TRL": [], "tunegate": []}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        data = {"source": workloads.write_pairs(folder / "rows.csv", rows), "system_prompt": workloads.SYSTEM_PROMPT}
        train = {"reward": "token_f1", "batch_size": options.prompts, "max_new_tokens": options.tokens}
        pipeline = Config(workloads.write_config(folder, "own", method="grpo", data=data, train=train)).pipeline("own")
        prepared = prepare(pipeline)
        base = grpo.pin(pipeline, prepared.rendering)
        job = TrainJob.of(pipeline, base, prepared.rendering, prepared.splits, folder, folder)
        recipe = grpo.make_recipe(job, CPU, SINGLE_PROCESS)
        optimizer = Optimizer([*trainable(recipe.model).values()], (0.9, 0.999), pipeline.train, CPU, SINGLE_PROCESS)

        class InTurn(TrainerCallback):
            def on_step_begin(self, *arguments: Any, **more: Any) -> None:
                self.started = time.perf_counter()

            def on_step_end(self, *arguments: Any, **more: Any) -> None:
                seconds["TRL"].append((started := time.perf_counter()) - self.started)
                for loss in recipe.objective.losses(recipe.batches.at(len(seconds["tunegate"]))):
                    optimizer.backward(loss)
                optimizer.step(RATE)
                seconds["tunegate"].append(time.perf_counter() - started)
                print("tunegate", recipe.objective.measures())

        system = {"role": "system", "content": workloads.SYSTEM_PROMPT}
        GRPOTrainer(
            AutoModelForCausalLM.from_pretrained(workloads.SMALL_MODEL, dtype=CPU.dtype),
            lambda completions, **_: [float(len(each[0]["content"])) for each in completions],
            GRPOConfig(
                scratch,
                per_device_train_batch_size=options.prompts * ROLLOUTS,
                num_generations=ROLLOUTS,
                max_completion_length=options.tokens,
                max_steps=options.steps + 1,
                learning_rate=RATE,
                beta=0.04,
                logging_steps=1,
                use_cpu=True,
                bf16=False,
                activation_checkpointing=False,
                report_to="none",
            ),
            train_dataset=Dataset.from_list(
                [{"prompt": [system, {"role": "user", "content": r["prompt"]}]} for r in rows]
            ),
            peft_config=LoraConfig(target_modules="all-linear", r=16, lora_alpha=32),
            callbacks=[InTurn()],
        ).train()
    for name, (_, *timed) in seconds.items():
        print(f"{name}: {statistics.median(timed):.2f} s a step ({min(timed):.2f} to {max(timed):.2f})")
    print(f"{statistics.median(seconds['TRL'][1:]) / statistics.median(seconds['tunegate'][1:]):.1f}× as fast")


if __name__ == "__main__":
    main()
