"""Losses that a TRL trainer computes inside tunegate's loop, so they are resumed and gated like any other."""

from abc import abstractmethod
from collections.abc import Iterator
from functools import cached_property
from tempfile import TemporaryDirectory
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tunegate.config.training import DpoTrain
from tunegate.data.examples import Example
from tunegate.methods.chat.objectives import ChatBatch, ChatObjective, Preference, TokenizedRecord
from tunegate.training.job import OwnTrain


class TrlObjective(ChatObjective[OwnTrain]):
    """A TRL trainer's loss, averaged over records. The trainer collates and computes, but its loop never runs."""

    trainer_name: ClassVar[str]
    """The trainer's prefix: `SFT` for TRL's `SFTTrainer` and `SFTConfig`."""

    def options(self) -> dict[str, Any]:
        """The arguments of the trainer's config."""
        return {}

    @abstractmethod
    def rows(self, record: TokenizedRecord) -> list[dict[str, Any]]:
        """The record as tokenized rows of the trainer's dataset."""

    def sample_rows(self) -> list[dict[str, Any]]:
        """A trainer cannot be made without a dataset. These rows are never trained on."""
        return self.rows(TokenizedRecord(0, [Example([0, 0], [False, True])]))

    def inputs(self, record: TokenizedRecord) -> dict[str, Tensor]:
        return dict(self._trainer.data_collator(self.rows(record)))

    def losses(self, batch: ChatBatch) -> Iterator[Tensor]:
        trainer = self._trainer
        for record, weight in self.group.share(batch):
            inputs = {name: each.to(self.model.device) for name, each in self.inputs(record).items()}
            with self.autocast():
                loss = trainer.compute_loss(self.model, inputs)
            yield loss * weight / len(batch)

    @cached_property
    def _trainer(self) -> Any:
        import trl
        from datasets import Dataset

        plain = {"use_cpu": self.model.device.type == "cpu", "bf16": False, "activation_checkpointing": False}
        precise = {weight: weight.data for weight in self.model.parameters() if weight.requires_grad}
        was_training = self.model.training
        with TemporaryDirectory() as unused:
            trainer = getattr(trl, f"{self.trainer_name}Trainer")(
                self.model,
                args=getattr(trl, f"{self.trainer_name}Config")(unused, report_to="none", **plain | self.options()),
                train_dataset=Dataset.from_list(self.sample_rows()),
                processing_class=self.tokenizer,
            )
        if "ref" in getattr(self.model, "peft_config", {}):  # TRL's copy of the adapter, which would be saved too
            self.model.delete_adapter("ref")
        for weight, data in precise.items():  # TRL casts a quantized model's adapter to bf16
            weight.data = data
        self.model.train(was_training)
        return trainer


class TrlPreference(TrlObjective[DpoTrain]):
    """The loss that `train.loss` names, against tunegate's own reference."""

    trainer_name, rate_factor = "DPO", Preference.rate_factor

    def options(self) -> dict[str, Any]:
        own = {"loss_type": self.settings.loss, "label_smoothing": self.settings.label_smoothing}
        return own | {"precompute_ref_log_probs": True, "max_length": None, "disable_dropout": False}

    def rows(self, record: TokenizedRecord) -> list[dict[str, Any]]:
        chosen, rejected = (example.tokens for example in record.examples)
        return [{"prompt_ids": chosen[:1], "chosen_ids": chosen[1:], "rejected_ids": rejected[1:]}]

    def sample_rows(self) -> list[dict[str, Any]]:
        return [{"prompt": "a", "chosen": " b", "rejected": " c"}]

    def inputs(self, record: TokenizedRecord) -> dict[str, Tensor]:
        """TRL's collated inputs for a pair, with the reference's log-probabilities and the loss mask.

        The mask is tunegate's own, since an answer's trained tokens need not be all that follow the prompt.
        """
        assert self.reference
        with self.reference.active():
            chosen, rejected = (-each.sum()[None] for each in self.token_losses([record]))
        masks = [torch.tensor(example.trained, dtype=torch.long) for example in record.examples]
        own = {"ref_chosen_logps": chosen, "ref_rejected_logps": rejected}
        self._trainer.beta = self.beta
        return super().inputs(record) | own | {"completion_mask": pad_sequence(masks, batch_first=True)}
