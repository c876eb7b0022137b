"""Writes a merged model as a GGUF file, reads its weights back, and says which models it can write."""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import MODEL_ARCH, GGUFWriter, RopeScalingType
from gguf import GGMLQuantizationType as Stored
from safetensors import safe_open
from transformers import AutoConfig, AutoTokenizer

from tunegate.config.publishing import Exports
from tunegate.data.templates.chat import ChatFormat
from tunegate.errors import InputError, TunegateError
from tunegate.export.gguf import vocabulary
from tunegate.export.gguf.programs import CONVERTER_TYPES, OWN_TYPES, require_quantizer
from tunegate.fastpath.losses import Model

_BLOCK = 32
ABOUT_THE_CONVERTER = "Give the path of llama.cpp's convert_hf_to_gguf.py, in publish.converter or with --converter."
FAMILIES = {
    "llama": MODEL_ARCH.LLAMA,
    "mistral": MODEL_ARCH.LLAMA,
    "qwen2": MODEL_ARCH.QWEN2,
    "qwen3": MODEL_ARCH.QWEN3,
}
_ORIGINAL = "original_max_position_embeddings"
_ROPE_KEYS = {
    "default": set[str](),
    "linear": {"factor"},
    "yarn": {"factor", _ORIGINAL},
    "llama3": {"factor", _ORIGINAL, "low_freq_factor", "high_freq_factor"},
}


def write(target: Path, merged: Path, kind: str, *, name: str, chat: ChatFormat) -> None:
    config = AutoConfig.from_pretrained(merged)
    writer = begin(target, config, kind, name)
    vocabulary.describe(writer, chat, config.vocab_size)
    templates: Any = AutoTokenizer.from_pretrained(merged).chat_template
    writer.add_chat_template(
        templates if isinstance(templates, str) else [{"name": n, "template": t} for n, t in templates.items()]
    )
    for shard in sorted(merged.glob("*.safetensors")):
        with safe_open(shard, "np") as file:
            add_weights(writer, config, ((own, file.get_tensor(own)) for own in list(file.keys())), kind)
    finish(writer)


def begin(target: Path, config: Any, kind: str, name: str) -> GGUFWriter:
    writer = GGUFWriter(target, gguf.MODEL_ARCH_NAMES[FAMILIES[config.model_type]])
    writer.add_name(name)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _describe_architecture(writer, config)
    return writer


def add_weights(writer: GGUFWriter, config: Any, weights: Iterable[tuple[str, Any]], kind: str) -> None:
    layout = Layout(config)
    for own, values in weights:
        stored = _stored_as(theirs := layout.name(own), values.shape, Stored[kind.upper()])
        writer.add_tensor(theirs, gguf.quantize(values[layout.rows(own, len(values))], stored), raw_dtype=stored)


def finish(writer: GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@torch.no_grad()
def read_into(model: Model, path: Path) -> Model:
    """Load the file's dequantized weights into the model, so that the quantization error can be measured."""
    layout = Layout(model.config)
    found = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    for own, weight in model.named_parameters():
        tensor = found[layout.name(own)]
        values = np.array(gguf.dequantize(tensor.data, tensor.tensor_type), np.float32)
        weight[torch.from_numpy(layout.rows(own, len(weight)))] = torch.from_numpy(values).reshape(weight.shape)
    return model


class Layout:
    def __init__(self, config: Any) -> None:
        self.family = FAMILIES[config.model_type]
        self._names = gguf.get_tensor_name_map(self.family, config.num_hidden_layers)
        self._heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}

    def name(self, own: str) -> str:
        name = self._names.get_name(own, try_suffixes=(".weight", ".bias"))
        if name is None:
            raise TunegateError(f"GGUF has no place for the weight {own}.")
        return name

    def rows(self, own: str, count: int) -> Any:
        """The order of a weight's rows in the file.

        Llama's query and key rows are permuted: RoPE pairs the two halves of a head in transformers, and adjacent
        features in llama.cpp.
        """
        heads = self._heads.get(own.split(".")[-2]) if self.family == gguf.MODEL_ARCH.LLAMA else None
        return np.arange(count).reshape(heads, 2, -1).swapaxes(1, 2).ravel() if heads else np.arange(count)


def _stored_as(name: str, shape: tuple[int, ...], wanted: Stored) -> Stored:
    if len(shape) == 1:
        return Stored.F32
    if wanted == Stored.F16 or shape[-1] % _BLOCK:
        return Stored.F16
    return Stored.Q8_0 if name in ("token_embd.weight", "output.weight") else wanted  # these suffer most from 4 bits


def obstacle(description: Path, chat: ChatFormat) -> str | None:
    """Why tunegate cannot write this model by itself."""
    if (family := family_of(description)) not in FAMILIES:
        return f"its architecture is {family}, and tunegate writes {', '.join(FAMILIES)}"
    config = AutoConfig.from_pretrained(description, trust_remote_code=False)
    return architecture_obstacle(config) or vocabulary.obstacle(chat.template.tokenizer)


def require_gguf_possible(description: Path, chat: ChatFormat, settings: Exports) -> None:
    problem = obstacle(description, chat)
    converter = settings.converter
    if problem and not converter:
        raise InputError(f"This model cannot be exported as GGUF: {problem}.\n{ABOUT_THE_CONVERTER}")
    if problem and converter and not converter.is_file():
        raise InputError(f"The converter {converter} is not a file.\n{ABOUT_THE_CONVERTER}")
    require_quantizer(settings, CONVERTER_TYPES if problem else OWN_TYPES)


def family_of(description: Path) -> str:
    config = json.loads((description / "config.json").read_bytes())
    custom_code = " with code of its own" if "auto_map" in config else ""
    return f"{config.get('model_type')}{custom_code}"


def architecture_obstacle(config: Any) -> str | None:
    """The setting that this writer cannot express, if any. The file would still load, but as a different model."""
    rope = config.rope_parameters
    family = FAMILIES[config.model_type]
    kind = rope["rope_type"]
    if kind not in _ROPE_KEYS or (kind == "llama3" and family != MODEL_ARCH.LLAMA):
        return f"its position encoding is of the type {kind}"
    known = {"rope_type", "type", "rope_theta", *_ROPE_KEYS[kind]}
    if unknown := {key for key in rope if rope[key] is not None} - known:
        return f"its position encoding sets {', '.join(sorted(unknown))}"
    if config.hidden_act != "silu":
        return f"its activation is {config.hidden_act}"
    if family == MODEL_ARCH.QWEN3 and config.attention_bias:
        return "its attention has biases"
    return None


def _describe_architecture(writer: GGUFWriter, config: Any) -> None:
    rope = config.rope_parameters
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(context(config))
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(_head_width(config))
    writer.add_value_length(_head_width(config))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(_head_width(config))
    writer.add_rope_freq_base(float(rope["rope_theta"]))
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(float(rope["factor"]))
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope[_ORIGINAL])
    if rope["rope_type"] == "llama3":
        writer.add_tensor("rope_freqs.weight", _llama3_divisors(rope, _head_width(config)))


def _head_width(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def context(config: Any) -> int:
    """The context length, capped at any sliding window, which llama.cpp does not implement for these families."""
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    window = getattr(config, "sliding_window", None) if slides else None
    return int(min(config.max_position_embeddings, window or math.inf))


def _llama3_divisors(rope: dict[str, Any], width: int) -> Any:
    """Llama 3's RoPE scaling: low frequencies are divided by the factor, high ones stay, and the rest are blended."""
    turns = rope[_ORIGINAL] / (2 * math.pi * rope["rope_theta"] ** (np.arange(0, width, 2) / width))
    kept = np.clip((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"]), 0, 1)
    return (1 / (kept + (1 - kept) / rope["factor"])).astype(np.float32)
