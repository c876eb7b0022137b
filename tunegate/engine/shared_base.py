"""A frozen base model that serves many adapters. An adapter is only data, so loading one disturbs no request."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from tunegate.errors import TunegateError
from tunegate.fastpath.families import can_fuse
from tunegate.fastpath.losses import Model

_WEIGHT = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")
_SMALLEST_HALF = 2**-24


@dataclass(eq=False)
class Adapter:
    layers: dict[str, tuple[Tensor, Tensor]]
    """For each layer, the matrices that go down to the rank and up again. The second includes the scale."""

    @classmethod
    def read(cls, folder: Path) -> "Adapter":
        config, weights = _config(folder), load_file(folder / "adapter_model.safetensors")
        if strays := [name for name in weights if not _WEIGHT.fullmatch(name)]:
            raise TunegateError(f"The adapter in {folder} has the weight {strays[0]}, which is not one of LoRA's.")

        def matrices(layer: str) -> tuple[Tensor, Tensor]:
            down, up = (weights[f"base_model.model.{layer}.lora_{side}.weight"].float() for side in "AB")
            return down, up * (config["lora_alpha"] / config["r"])

        return cls({layer: matrices(layer) for layer in {_WEIGHT.sub(r"\1", name) for name in weights}})


def adapts_experts(folder: Path) -> bool:
    """Such an adapter changes weights that belong to no linear layer, so it needs a base of its own."""
    return bool(_config(folder).get("target_parameters"))


def _config(folder: Path) -> Any:
    return json.loads((folder / "adapter_config.json").read_bytes())


class SharedBase:
    def __init__(self, model: Model) -> None:
        self._like, self._current = model.get_input_embeddings().weight, None
        self._layers: dict[str, _AdaptedLayer] = {}
        may_pack = can_fuse(model.config)  # these families read a layer's weight only by calling the layer
        for name, layer in model.named_modules():
            if isinstance(layer, torch.nn.Linear | Conv1D):
                self._layers[name] = _AdaptedLayer((may_pack and _packed(layer)) or layer.forward)
                layer.forward = self._layers[name]  # type: ignore[method-assign]

    def fit(self, adapter: Adapter) -> Adapter:
        """The adapter in the form that `use` takes."""
        if strays := adapter.layers.keys() - self._layers.keys():
            raise TunegateError(f"The adapter has the layer {min(strays)}, and its base model does not.")
        moved = {name: (down.T.to(self._like), up.T.to(self._like)) for name, (down, up) in adapter.layers.items()}
        return Adapter({name: (down.contiguous(), up.contiguous()) for name, (down, up) in moved.items()})

    def use(self, adapter: Any) -> None:
        if adapter is not self._current:
            self._current = adapter
            for name, layer in self._layers.items():
                layer.low_rank = adapter.layers.get(name) if adapter else None


@dataclass
class _AdaptedLayer:
    frozen: Callable[[Tensor], Tensor]
    low_rank: tuple[Tensor, Tensor] | None = None

    def __call__(self, x: Tensor) -> Tensor:
        output = self.frozen(x)
        if self.low_rank:
            down, up = self.low_rank
            output.view(-1, output.shape[-1]).addmm_(x.reshape(-1, x.shape[-1]).mm(down), up)
        return output


def _packed(layer: Any) -> Callable[[Tensor], Tensor] | None:
    """The layer with its weights in half precision and its arithmetic in float32, if that loses nothing.

    That holds for a model that was published in half precision. Writing a token reads every weight once, so half the
    bytes take about half the time.
    """
    weight = layer.weight.data
    is_possible = type(layer) is torch.nn.Linear and weight.dtype == torch.float32 and weight.device.type == "cpu"
    if not is_possible or "fbgemm" not in torch.backends.quantized.supported_engines:
        return None
    if not (weight - weight.half()).abs().max() <= _SMALLEST_HALF:
        return None
    packed = torch.ops.quantized.linear_prepack_fp16(weight, layer.bias)
    multiply = torch.ops.quantized.linear_dynamic_fp16
    del layer.weight
    return lambda x: multiply.default(x, packed)
