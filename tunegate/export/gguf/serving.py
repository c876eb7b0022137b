"""The two files that the endpoint gives llama.cpp: the base model, made once, and a version's adapter."""

from pathlib import Path
from typing import Any

import gguf
import torch

from tunegate.engine.shared_base import Adapter
from tunegate.errors import InputError
from tunegate.export.gguf import writer
from tunegate.fastpath.losses import Model
from tunegate.methods.scoring import ModelSpec
from tunegate.models.base import Base
from tunegate.models.hardware import CPU
from tunegate.models.loading import load_base, load_config, require_room
from tunegate.store.files import make_once


def write_base(target: Path, base: Base) -> int:
    """Write the model in f16, unless the file is there. Returns the length of its context in llama.cpp."""
    config = load_config(base)
    is_known = config.model_type in writer.FAMILIES
    if problem := writer.architecture_obstacle(config) if is_known else f"its architecture is {config.model_type}":
        raise InputError(f"endpoint.engine: llama.cpp cannot be given this model, since {problem}. Choose builtin.")

    def convert(partial: Path) -> None:
        remedy = "Serve on a larger machine, or choose another endpoint.engine."
        require_room(base, target, "Converting the model for llama.cpp", remedy, in_memory=4 + 2, on_disk=2)
        model: Model = load_base(base, CPU)
        if getattr(model, "is_quantized", False):  # the adapter was trained on the quantized weights
            model = model.dequantize(torch.float32)
        file = writer.begin(partial, config, "f16", base.name)
        _describe_numbered_tokens(file, config.vocab_size)
        weights = ((name, weight.detach().numpy()) for name, weight in model.named_parameters())
        writer.add_weights(file, config, weights, "f16")
        writer.finish(file)

    make_once(target, convert)
    return writer.context(config)


def _describe_numbered_tokens(file: gguf.GGUFWriter, size: int) -> None:
    """Write a dummy vocabulary without an EOS token, since the endpoint exchanges only token ids with llama.cpp.

    With the real vocabulary, llama-server would omit tokens that are partial UTF-8 characters from its stream.
    """
    file.add_tokenizer_model("llama")
    file.add_token_list([f"t{number}" for number in range(size)])
    file.add_token_types([gguf.TokenType.NORMAL] * size)
    file.add_add_bos_token(False)


def write_adapter(target: Path, spec: ModelSpec) -> None:
    assert spec.weights
    layout = writer.Layout(load_config(spec.base))
    file: Any = gguf.GGUFWriter(target, gguf.MODEL_ARCH_NAMES[layout.family])
    file.add_type(gguf.GGUFType.ADAPTER)
    file.add_string(gguf.Keys.Adapter.TYPE, "lora")
    file.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 0)  # which llama.cpp takes for a scale of 1
    for layer, (down, up) in Adapter.read(spec.weights).layers.items():
        name = f"{layer}.weight"
        file.add_tensor(f"{layout.name(name)}.lora_a", down.numpy())
        file.add_tensor(f"{layout.name(name)}.lora_b", up.numpy()[layout.rows(name, len(up))])
    writer.finish(file)
