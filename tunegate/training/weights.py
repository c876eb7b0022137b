"""Which weights learn: a LoRA adapter, or all of them. Either way they are float32."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from safetensors.torch import load_file, load_model, save_file, save_model
from transformers import set_seed

from tunegate.config.training import Train
from tunegate.errors import InputError, TunegateError, brief
from tunegate.models.base import Base
from tunegate.models.hardware import Device
from tunegate.models.loading import load_base

_ADAPTER, _FULL_MODEL = "adapter_model.safetensors", "weights.safetensors"


def trainable(model: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


@dataclass(frozen=True)
class Weights(ABC):
    settings: Train
    is_adapter: ClassVar[bool]
    betas: ClassVar[tuple[float, float]]
    """AdamW's."""

    @abstractmethod
    def load_language_model(self, base: Base, start: Path | None, device: Device, shards: int) -> Any:
        """The model with these weights trainable. `start` is the folder of a version to continue."""

    @abstractmethod
    def save(self, model: Any, folder: Path) -> None:
        """The trained weights, as `from_pretrained` reads them."""

    @abstractmethod
    def save_checkpoint(self, model: Any, checkpoint: Path) -> None: ...

    @abstractmethod
    def load_checkpoint(self, model: Any, checkpoint: Path) -> None: ...


class LoraWeights(Weights):
    """An adapter on every linear layer of a frozen base, which may be quantized or sharded."""

    is_adapter, betas = True, (0.9, 0.999)

    def load_language_model(self, base: Base, start: Path | None, device: Device, shards: int) -> Any:
        from peft import LoraConfig, get_peft_model

        frozen = load_base(base, device, shards=shards)
        lora = self.settings.adapter
        assert lora
        config = LoraConfig(
            task_type="CAUSAL_LM",
            target_modules="all-linear",
            exclude_modules=_outside_the_text_model(frozen),
            r=lora.rank,
            lora_alpha=lora.alpha,
            lora_dropout=lora.dropout,
        )
        set_seed(self.settings.seed)
        try:
            model = get_peft_model(frozen, config, revision=base.loading_options()["revision"])
        except ValueError as error:  # as for dropout on the experts of a mixture
            raise InputError(f"train.lora does not fit {base.id}: {brief(error)}") from error
        if start:
            self.load_checkpoint(model, start)
        return model

    def save(self, model: Any, folder: Path) -> None:
        model.save_pretrained(folder, save_embedding_layers=False)
        (folder / "README.md").unlink(missing_ok=True)  # peft's model card is a form of blanks

    def save_checkpoint(self, model: Any, checkpoint: Path) -> None:
        from peft import get_peft_model_state_dict

        save_file(get_peft_model_state_dict(model, save_embedding_layers=False), checkpoint / _ADAPTER)

    def load_checkpoint(self, model: Any, checkpoint: Path) -> None:
        from peft import set_peft_model_state_dict

        loaded: Any = set_peft_model_state_dict(model, load_file(checkpoint / _ADAPTER))
        if loaded.unexpected_keys or any("lora_" in name for name in loaded.missing_keys):
            raise TunegateError(f"The adapter in {checkpoint} does not fit the model's layers. Set start_from: base.")


def _outside_the_text_model(model: Any) -> str | None:
    """A pattern for the layers of a multimodal model that text never passes through."""
    inner = [name for name, module in model.named_modules() if name.endswith(".language_model")]
    return rf"(?!{re.escape(inner[0])}\.).*" if inner else None


class AllWeights(Weights):
    """Full fine-tuning. The weights stay in float32, and the passes run under autocast in the device's precision."""

    is_adapter, betas = False, (0.9, 0.95)

    def load_language_model(self, base: Base, start: Path | None, device: Device, shards: int) -> Any:
        source = base.model_copy(update={"quantization": "none"} | ({"id": str(start)} if start else {}))
        return load_base(source, Device(device.kind, torch.float32))

    def save(self, model: Any, folder: Path) -> None:
        precision = torch.bfloat16 if self.settings.saved_precision == "bf16" else torch.float32
        model.to(precision).save_pretrained(folder)

    def save_checkpoint(self, model: Any, checkpoint: Path) -> None:
        save_model(model, str(checkpoint / _FULL_MODEL))

    def load_checkpoint(self, model: Any, checkpoint: Path) -> None:
        load_model(model, checkpoint / _FULL_MODEL)
