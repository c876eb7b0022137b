"""Which encoder a pipeline has, the prefix that it expects, and whether it fits the data. No weights are loaded."""

import json
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from tunegate.config.methods import DEFAULT_ENCODER
from tunegate.config.models import Model
from tunegate.config.schema import Pipeline
from tunegate.data.examples import Rendering
from tunegate.errors import InputError, brief
from tunegate.methods.classify.texts import MOST_CHARACTERS
from tunegate.models import base
from tunegate.models.base import Base
from tunegate.records import UNSPACED

logger = logging.getLogger(__name__)
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_PROMPT_NAMES = ("classification", "Classification", "query")
_PREFIXES = {r"(^|[-_])e5-(?!.*instruct)": "query: ", r"nomic-embed-text|modernbert-embed": "classification: "}
"""By the model's name, for those that state their prefix only on their card."""
_WORD = re.compile(rf"[{UNSPACED}]|(?:(?![{UNSPACED}])[^\W\d_]){{2,}}")
_MULTILINGUAL_VOCABULARY, _MOST_TOKENS_A_WORD, _MOST_UNKNOWN = 100_000, 1.6, 0.05


def describe(pipeline: Pipeline) -> Rendering:
    return _rendering(pipeline.model, pipeline.root)


def pin(pipeline: Pipeline, rendering: Rendering) -> Base:
    return _pinned(pipeline.model, pipeline.root, rendering)


def encoder_of(pipeline: Pipeline) -> tuple[Base, str] | None:
    """The frozen encoder that judges a pipeline's rows, with its prefix.

    That is a classifier's own, and otherwise the default one if it can be had. A pipeline whose model is a folder never
    asks the Hub, so it has none.
    """
    root = pipeline.root
    if pipeline.traits.is_classifier:
        rendering = describe(pipeline)
        return pin(pipeline, rendering), rendering.own["prefix"]
    if not pipeline.model.id or Path(base.locate(pipeline.model.id, root)[0]).is_absolute():
        return None
    model = Model(id=DEFAULT_ENCODER)
    try:
        rendering = _rendering(model, root)
        encoder = _pinned(model, root, rendering)
        hf_hub_download(encoder.id, "model.safetensors", revision=encoder.revision)
    except Exception as error:
        logger.info("The rows' words stand in for the encoder %s, which cannot be had: %s", model.id, brief(error))
        return None
    return encoder, rendering.own["prefix"]


def _pinned(model: Model, root: Path, rendering: Rendering) -> Base:
    return base.pin(model.model_copy(update={"quantization": "none"}), root, rendering.tokenizer)


def _rendering(model: Model, root: Path) -> Rendering:
    folder = base.describe(model, root, marker="config*.json")
    config = base.read_config(folder)
    is_generative = any(name.endswith(("CausalLM", "LMHeadModel")) for name in config.get("architectures") or [])
    if (is_generative or config.get("is_encoder_decoder")) and not (folder / base.SENTENCE_MODULES).exists():
        raise InputError(
            f"model: {model.id} writes text, and the method classify takes an encoder.\n"
            f"Leave model out for {DEFAULT_ENCODER}, or name another encoder."
        )
    return Rendering(
        tokenizer=folder,
        max_length=MOST_CHARACTERS,
        trust_remote_code=model.trust_remote_code,
        own={"prefix": _own_prefix(folder, Path(str(model.id)).name) if model.prefix is None else model.prefix},
    )


def _own_prefix(folder: Path, name: str) -> str:
    """The model's prompt for classification, else its default one, else that for queries."""
    settings = _settings(folder, "config_sentence_transformers.json")
    prompts = settings.get("prompts") or {}
    names = (*_PROMPT_NAMES[:-1], settings.get("default_prompt_name"), _PROMPT_NAMES[-1])
    by_name = (prefix for pattern, prefix in _PREFIXES.items() if re.search(pattern, name.lower()))
    return next(filter(None, map(prompts.get, names)), "") or next(by_name, "")


def _settings(folder: Path, name: str) -> dict[str, Any]:
    return dict(json.loads((folder / name).read_bytes())) if (folder / name).exists() else {}


def misfits(rendering: Rendering, texts: Sequence[str]) -> Iterator[str]:
    """Notes on a sample of texts: if the encoder does not know their language, or reads them in parts."""
    folder = rendering.tokenizer
    if not (folder / "tokenizer.json").exists():
        return
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    words = [word for text in texts for word in _WORD.findall(text[:500].lower())]
    if pieces := tokenizer.encode(" " + " ".join(words), add_special_tokens=False).tokens if words else []:
        unknown = sum(piece in ("[UNK]", "<unk>") for piece in pieces) / len(pieces)
        is_split = tokenizer.get_vocab_size() < _MULTILINGUAL_VOCABULARY and len(pieces) > _MOST_TOKENS_A_WORD * len(
            words
        )
        if is_split or unknown > _MOST_UNKNOWN:
            sign = (
                f"it splits a word into {len(pieces) / len(words):.1f} tokens on average"
                if is_split
                else f"{unknown:.0%} of the tokens are unknown to it"
            )
            yield (
                f"The encoder does not seem to know the data's language: {sign}. "
                f"Try a multilingual one, as in model: {MULTILINGUAL}"
            )
    window = _settings(folder, "sentence_bert_config.json").get("max_seq_length") or base.context_length(folder)
    if window and (longer := sum(len(each) > window for each in tokenizer.encode_batch(list(texts)))):
        yield (
            f"Of {len(texts):,} sampled texts, {longer:,} are longer than the {window:,} tokens that the encoder reads "
            "at once. Such a text is read in windows, whose embeddings are averaged."
        )
