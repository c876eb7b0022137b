"""Runs a pipeline with default settings on eight Banking77 intents, and has plain peft answer rows it never saw."""

import argparse
import tempfile
import time
from pathlib import Path

import workloads
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import tunegate


def count_right(adapter: Path, workload: workloads.Workload) -> int:
    model = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(workloads.SMALL_MODEL, dtype="float32"), adapter
    )
    tokenizer = AutoTokenizer.from_pretrained(adapter, padding_side="left")
    right = 0
    for start in range(0, len(workload.unseen), 16):
        rows = workload.unseen[start : start + 16]
        system = {"role": "system", "content": workload.system_prompt}
        chats = [[system, {"role": "user", "content": row["prompt"]}] for row in rows]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        output = model.generate(**prompts, max_new_tokens=24, do_sample=False)
        answers = tokenizer.batch_decode(output[:, prompts["input_ids"].shape[1] :], skip_special_tokens=True)
        right += sum(answer == row["completion"] for answer, row in zip(answers, rows, strict=True))
    return right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("banking77", type=Path)
    workload = workloads.intents(parser.parse_args().banking77)
    with tempfile.TemporaryDirectory() as folder:
        source = workloads.write_pairs(Path(folder) / "rows.csv", workload.rows)
        data = {"source": source, "system_prompt": workload.system_prompt}
        config = workloads.write_config(Path(folder), "intents", data=data, train={"epochs": 2})
        started = time.perf_counter()
        outcome = tunegate.run("intents", config=config)
        print(f"{outcome.sentence()} The run took {time.perf_counter() - started:.0f} s. {outcome.training}")
        right = count_right(tunegate.resolve("intents", config=config), workload)
    print(f"{right} of {len(workload.unseen)} unseen rows are answered exactly ({right / len(workload.unseen):.1%}).")


if __name__ == "__main__":
    main()
