"""Adds to a saved model the settings that transformers 4 and the converters read.

transformers 5 saves some settings under new names. An older reader silently falls back to its defaults for them, and so
runs a different model. transformers 5 reads the old names too, so one file serves both.
"""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tunegate.store.files import atomic

Json = dict[str, Any]
_NEOX = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}
_OLD_NAMES = {"gpt_neox": _NEOX, "gpt_neox_japanese": _NEOX, "qwen3_moe": {"num_local_experts": "num_experts"}}
_OLD_WITH_ROPE_BY_LAYER = ("gemma3_text", "gemma3n_text", "olmo3")
_PHI3_FACTORS = ("short_factor", "long_factor")
_OLD_LAYERS = {"linear_attention": "mamba", "full_attention": "attention"}


def make_portable(folder: Path) -> None:
    for name, content in portable_files(folder).items():
        with atomic(folder / name) as partial:
            partial.write_bytes(content)


def portable_files(folder: Path) -> dict[str, bytes]:
    """The rewritten config.json and tokenizer_config.json. The rewrite is idempotent."""
    found = {}
    if (path := folder / "config.json").exists():
        found[path.name] = _config(json.loads(path.read_bytes()))
    if (path := folder / "tokenizer_config.json").exists() and (core := folder / "tokenizer.json").exists():
        found[path.name] = _tokenizer_config(json.loads(path.read_bytes()), json.loads(core.read_bytes()))
    return {name: (json.dumps(each, indent=2, ensure_ascii=False) + "\n").encode() for name, each in found.items()}


def _config(saved: Json) -> Json:
    family = saved.get("model_type", "")
    config = saved | _rope(saved.get("rope_parameters") or {}, family)
    config |= {old: config[new] for new, old in _OLD_NAMES.get(family, {}).items() if new in config}
    if family == "phi3" and (scaling := config.get("rope_scaling")):  # which takes exactly these three keys
        config["rope_scaling"] = {"type": scaling["rope_type"]} | {key: scaling[key] for key in _PHI3_FACTORS}
    if family == "granitemoehybrid":
        config["layer_types"] = [_OLD_LAYERS.get(kind, kind) for kind in saved["layer_types"]]
    if "dtype" in saved:
        config["torch_dtype"] = saved["dtype"]
    if saved.get("text_config"):
        config["text_config"] = _config(saved["text_config"])
    return config


def _rope(parameters: Json, family: str) -> Json:
    """The RoPE settings under their old names.

    Families that are new in version 5 and have settings per layer type get none, since they would misread them.
    """
    if any(isinstance(value, dict) for value in parameters.values()) and family not in _OLD_WITH_ROPE_BY_LAYER:
        return {}
    scaling = dict(parameters.get("full_attention") or parameters)
    found = {key: scaling.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in scaling}
    if scaling.get("rope_type", "default") != "default":
        found["rope_scaling"] = scaling
    if local := parameters.get("sliding_attention"):
        found["rope_local_base_freq"] = local["rope_theta"]
    return found


def _tokenizer_config(saved: Json, core: Json) -> Json:
    """`core` is tokenizer.json, which has the whole tokenizer.

    Version 4 takes the first and last token from these settings instead. Its Llama class rebuilds everything from a
    SentencePiece file if it is given `add_prefix_space`.
    """
    config = dict(saved)
    kind = config.get("tokenizer_class")
    if kind == "TokenizersBackend" or (kind == "LlamaTokenizer" and config.get("add_prefix_space") is not None):
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    config.setdefault("model_input_names", ["input_ids", "attention_mask"])
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    pieces = list(_template([core.get("post_processor") or {}])) or [{}]
    return config | {"add_bos_token": "SpecialToken" in pieces[0], "add_eos_token": "SpecialToken" in pieces[-1]}


def _template(processors: Iterable[Json]) -> Iterator[Json]:
    """The text, between the special tokens that the tokenizer adds to it."""
    for processor in processors:
        yield from processor.get("single", [])
        yield from _template(processor.get("processors", []))
