"""Trains a LoRA adapter and saves it with its tokenizer."""

import logging
from collections.abc import Callable
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import GenerationConfig, PrinterCallback, set_seed
from trl.trainer.sft_config import SFTConfig

from tunegate.fastpath.choice import choose_losses
from tunegate.fastpath.losses import Losses, Model, Plain
from tunegate.methods.jobs import Step, Training, TrainJob
from tunegate.methods.sft.trainer import AdapterTrainer
from tunegate.models.hardware import Device, choose_device
from tunegate.models.loading import load_base, plan_memory
from tunegate.models.memory import Plan
from tunegate.store import tables
from tunegate.templates.chat import ChatFormat
from tunegate.training.checkpoints import last_whole
from tunegate.training.pacing import Pacer
from tunegate.training.schedule import Schedule

logger = logging.getLogger(__name__)


def train_adapter(job: TrainJob, report: Callable[[Step], None]) -> Training:
    device = choose_device()
    plan = plan_memory(job.base, device, longest=job.longest, rank=job.settings.lora.rank)
    base = load_base(job.base, device)
    losses = _choose_losses(base, job, plan)
    chat = ChatFormat.load(job.rendering)
    # Sorted, so that the order of rows in the user's files has no effect on the weights.
    rows = Dataset.from_file(str(job.examples)).select(tables.keys(tables.read(job.examples), "id").argsort())

    schedule = Schedule.of(job.settings, rows=len(rows), width=base.config.get_text_config().hidden_size)
    checkpoint, tally = last_whole(job.checkpoints)
    resumed_from = tally.steps if checkpoint else None
    if checkpoint:
        logger.warning("Resuming from the checkpoint at step %d.", tally.steps)

    model = _add_adapter(base, job)
    trainer = AdapterTrainer(
        model,
        args=_arguments(job, schedule, device, plan),
        train_dataset=rows,
        processing_class=chat.template.tokenizer,
        losses=losses,
        pacer=Pacer(schedule, tally, job.settings.checkpoint_steps, device, report),
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)

    _save(model, chat, job.output)
    return Training(
        steps=tally.steps,
        seconds=tally.seconds,
        resumed_from=resumed_from,
        tokens=tally.tokens,
        learning_rate=schedule.peak,
        out_of_time=tally.steps < schedule.steps,
        device=device.kind,
        precision=device.precision,
        quantization=device.quantization(job.base.quantization),
        computation=str(losses),
        peak_memory_bytes=device.peak_bytes(),
    )


def _choose_losses(base: Model, job: TrainJob, plan: Plan) -> Losses:
    if job.settings.lora.dropout:
        plain = Plain("examples that share a prefix would share its dropout")
        logger.warning("Taking the slower plain path, because %s.", plain.reason)
        return plain
    return choose_losses(base, longest=job.longest, row_tokens=plan.row_tokens)


def _add_adapter(base: Model, job: TrainJob) -> Model:
    lora = job.settings.lora
    set_seed(job.settings.seed)
    config = LoraConfig(
        task_type="CAUSAL_LM",
        target_modules="all-linear",
        r=lora.rank,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
    )
    return get_peft_model(base, config, revision=job.base.loading_options()["revision"])


def _save(model: Model, chat: ChatFormat, folder: Path) -> None:
    model.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # peft's model card is a form of blanks
    chat.template.tokenizer.save_pretrained(folder)
    stops = chat.template.tokenizer.convert_tokens_to_ids(chat.stop_tokens)
    GenerationConfig(eos_token_id=stops, pad_token_id=stops[0]).save_pretrained(folder)


def _arguments(job: TrainJob, schedule: Schedule, device: Device, plan: Plan) -> SFTConfig:
    return SFTConfig(
        output_dir=str(job.checkpoints),
        max_steps=schedule.steps,
        per_device_train_batch_size=job.settings.batch_size,
        learning_rate=schedule.peak,
        lr_scheduler_type="constant",  # the pacer sets each step's rate
        max_grad_norm=1.0,
        seed=job.settings.seed,
        use_cpu=device.kind == "cpu",
        bf16=device.dtype == torch.bfloat16,
        fp16=device.dtype == torch.float16,
        activation_checkpointing=plan.recompute,
        activation_checkpointing_kwargs={"use_reentrant": False},
        # TRL's preparation would truncate examples and silently drop those left without labels.
        dataset_kwargs={"skip_prepare_dataset": True},
        remove_unused_columns=False,
        dataloader_pin_memory=False,
        save_strategy="no",  # the pacer asks for checkpoints
        save_total_limit=2,
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
