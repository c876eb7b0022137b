"""Refuses a base model that could not be trained, before any of its weights are downloaded."""

import json
import re
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from tunegate.config.schema import Pipeline
from tunegate.errors import InputError, brief
from tunegate.models.base import (
    DEQUANTIZED,
    files_of,
    locate,
    quantization_settings,
    read_config,
    stored_quantization,
)

_ADVICE = "Name the model that it was made from. On a GPU, tunegate quantizes that to nf4 itself."
_CAUSAL = "Name a causal language model, such as HuggingFaceTB/SmolLM2-135M-Instruct. It can learn labels too."
_OTHER_HEAD = re.compile(r".*For(SequenceClassification|TokenClassification|QuestionAnswering|MultipleChoice)")
_COMMON = ("llama", "qwen2", "qwen3", "mistral")
_INDEX = "model.safetensors.index.json"


def require_trainable(pipeline: Pipeline, description: Path, *, needs_weights: bool = True) -> None:
    config = read_config(description)
    if pipeline.model.id:
        if problem := _not_causal(config, trusts_code=pipeline.model.trust_remote_code):
            raise InputError(f"model: {pipeline.model.id} {problem}")
        _require_trainable_format(pipeline, config)
        if needs_weights:
            _require_weights(locate(pipeline.model.id, pipeline.root)[0], description)


def experts_note(description: Path, trust_remote_code: bool) -> list[str]:
    """A note for `check` if the model is a mixture whose experts get no adapter."""
    config = read_config(description)
    if not any("experts" in key and value for key, value in (config.get("text_config") or config).items()):
        return []
    from transformers import AutoConfig

    from tunegate.models.size import Size

    size = Size.of(AutoConfig.from_pretrained(description, trust_remote_code=trust_remote_code), trust_remote_code)
    note = f"The experts, {size.expert_parameters / size.parameters:.0%} of the weights, get no adapter."
    return [note] if size.expert_parameters and not size.adapts_experts else []


def _not_causal(config: dict[str, Any], *, trusts_code: bool) -> str | None:
    """Why the model is no causal language model, or None. An encoder would load, but attend to the target tokens."""
    kind = str(config.get("model_type"))
    classes = config.get("architectures") or []
    is_encoder = f"is an encoder ({kind}), which sees the tokens that it should predict.\n{_CAUSAL}"
    if config.get("is_encoder_decoder"):
        return f"is an encoder-decoder model ({kind}), which tunegate cannot train.\n{_CAUSAL}"
    if config.get("use_bidirectional_attention") is True or config.get("is_causal") is False:
        return is_encoder
    if classes and all(map(_OTHER_HEAD.fullmatch, classes)):
        return f"is a {classes[0]}, an encoder or a classifier, which writes no text.\n{_CAUSAL}"
    if kind in _COMMON:  # so that a skipped run avoids the slow import of transformers
        return None
    from transformers import CONFIG_MAPPING
    from transformers.models.auto import modeling_auto

    if "AutoModelForCausalLM" in (config.get("auto_map") or {}) and trusts_code:
        return None
    if kind not in CONFIG_MAPPING:
        if config.get("auto_map"):
            return "needs code of its own to load.\nIf you trust that code, set model.trust_remote_code: true."
        return f"is of the type {kind}, which transformers does not know.\nUpgrade that, or choose another model."
    if getattr(CONFIG_MAPPING[kind], "is_encoder_decoder", False) is True and "is_encoder_decoder" not in config:
        return _not_causal(config | {"is_encoder_decoder": True}, trusts_code=trusts_code)
    is_decoder = config.get("is_decoder") or config.get("causal")
    if kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not is_decoder:
        return is_encoder
    if kind not in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return f"is a {kind} model, which does not write text from text.\n{_CAUSAL}"
    return None


def _require_weights(name: str, description: Path) -> None:
    index = description / _INDEX
    needed = (
        sorted(set(json.loads(index.read_bytes())["weight_map"].values())) if index.exists() else ["model.safetensors"]
    )
    here = [description / file for file in needed if (description / file).exists()]
    files = needed if len(here) == len(needed) else files_of(name, description)
    if files is not None and (missing := [file for file in needed if file not in files]):
        if pickles := [file for file in files if re.fullmatch(r"pytorch_model.*\.bin", file)]:
            raise InputError(
                f"model: {name} has no weights in safetensors format, only as {min(pickles)}, which can run code.\n"
                "If you trust it, load it with transformers, and call save_pretrained, which writes safetensors."
            )
        raise InputError(
            f"model: {name} has no weights in safetensors format: {missing[0]} is missing.\n"
            "Name the whole model that it was made from, and not a part of it or a GGUF file."
        )
    for path in here:
        try:
            with safe_open(path, "numpy"):
                pass
        except SafetensorError as error:
            raise InputError(f"model: {path} is damaged or cut short: {brief(error)}\nDownload it again.") from error


def _require_trainable_format(pipeline: Pipeline, config: dict[str, Any]) -> None:
    if not (kind := stored_quantization(config)):
        return
    stored = f"model: {pipeline.model.id} is stored quantized, as {kind}"
    settings = quantization_settings(config)
    if pipeline.model.quantization == "nf4" and not settings.get("load_in_4bit"):
        raise InputError(f"{stored}, and cannot be quantized again.\nRemove model.quantization: nf4.")
    if kind in DEQUANTIZED:
        return
    if pipeline.is_full_model or pipeline.train.is_sharded:
        use = "sharded by train.fsdp" if pipeline.train.is_sharded else "trained themselves"
        raise InputError(f"{stored}, and such weights cannot be {use}.\nName the model that it was made from.")
    if kind != "bitsandbytes" and (problem := _obstacle(settings)):
        raise InputError(f"{stored}, which cannot be trained on here: {problem}\n{_ADVICE}")


def _obstacle(settings: dict[str, Any]) -> str | None:
    """Why this format cannot be trained on. transformers would load an unknown format as if it were plain weights."""
    from transformers.quantizers.auto import AutoHfQuantizer

    try:
        quantizer = AutoHfQuantizer.from_config(settings, pre_quantized=True)
        quantizer.validate_environment(device_map=None, weights_only=True)
        return None if quantizer.is_trainable else "its kernels have no backward pass."
    except Exception as error:  # each format has its own libraries, and its own way to say that they are missing
        return brief(error)
