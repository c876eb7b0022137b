"""TRL's trainer, with each step's gradient computed by a method's objective."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from trl.trainer.sft_trainer import SFTTrainer

from tunegate.fastpath.losses import Model
from tunegate.methods.adapter.objective import Objective, Tokenized
from tunegate.training.pacing import Pacer


@dataclass
class Pacing(TrainerCallback):
    pacer: Pacer

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kw: Any) -> None:
        self.pacer.begin(kw["optimizer"])

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kw: Any) -> None:
        self.pacer.end()
        control.should_training_stop, control.should_save = self.pacer.is_done, self.pacer.should_save


class AdapterTrainer(SFTTrainer):
    """It takes itself for the only one. The objective shares the work among a crew."""

    def __init__(self, objective: Objective, pacer: Pacer, **arguments: Any) -> None:
        # TRL casts a quantized model's adapter to bf16, which rounds its weights, and small updates away.
        precise = {weight: weight.data for weight in objective.weights}
        super().__init__(objective.model, data_collator=_collate, callbacks=[Pacing(pacer)], **arguments)
        for weight, data in precise.items():
            weight.data = data
        if self.accelerator.scaler:  # fp16's starts at its first use, and a member of a crew may have no pass
            self.accelerator.scaler.scale(torch.zeros((), device=self.args.device))
        self._objective, self._pacer = objective, pacer

    def training_step(self, model: Model, inputs: dict[str, Any], num_items_in_batch: object = None) -> Tensor:
        model.train()
        self._objective.crew.fall_in(model)
        # Dropout then differs between the members of a crew, and a resumed run repeats it for each.
        torch.manual_seed(hash((self.args.seed, self.state.global_step, self._objective.crew.rank)))
        step = inputs["step"]
        loss = self._objective.accumulate_gradient(step, self.accelerator.backward)
        self._pacer.observe(loss, tokens=sum(len(each.tokens) for record in step for each in record.examples))
        return torch.tensor(loss, device=self.args.device)

    def _save_checkpoint(self, model: Model, trial: Any) -> None:
        with self._pacer.checkpointing() as checkpoint:
            super()._save_checkpoint(model, trial)  # type: ignore[no-untyped-call]
            self._objective.save(checkpoint)

    def _sync_replicated_trainable_parameters(self, model: Model) -> None:
        """Under FSDP it would average the gradients after every pass. The crew adds them up once a step."""


def _collate(rows: list[dict[str, Any]]) -> dict[str, list[Tokenized]]:
    return {"step": list(map(Tokenized.of, rows))}
