"""Which model is trained: one that exists, or a Llama of the dimensions in the settings."""

import json
from pathlib import Path

from pydantic import BaseModel

from tunegate.config.models import Model
from tunegate.config.schema import Pipeline
from tunegate.data.examples import DESCRIPTION_FILES, Rendering
from tunegate.errors import InputError
from tunegate.gate.scores import BITS_PER_BYTE
from tunegate.methods import scratch
from tunegate.models import base
from tunegate.models.trainable import require_trainable
from tunegate.store.files import digest_files

_KEYS = ("width", "layers", "heads", "kv_heads", "context", "vocab_size")
PRESETS = {
    "tiny": dict(zip(_KEYS, (128, 4, 4, 2, 128, 1024), strict=True)),
    "small": dict(zip(_KEYS, (384, 6, 6, 2, 512, 8192), strict=True)),
    "medium": dict(zip(_KEYS, (512, 8, 8, 4, 1024, 16384), strict=True)),
    "base": dict(zip(_KEYS, (768, 12, 12, 4, 2048, 32768), strict=True)),
}
_USUAL_CONTEXT = 2048


class Options(BaseModel):
    dropout: float
    ids_below: int | None
    """The vocabulary size if the data is token ids, and None if it is text."""


def has_tokenizer(folder: Path) -> bool:
    return any(folder.glob("tokenizer*"))


def describe(pipeline: Pipeline) -> Rendering:
    model = pipeline.model
    folder = base.describe(model, pipeline.root) if model.id else _scratch_description(pipeline)
    require_trainable(pipeline, folder)
    if model.id and has_tokenizer(folder):
        from tunegate.data.templates.template import require_embeddings
        from tunegate.methods.pretrain.model import open_tokenizer

        require_embeddings(open_tokenizer(folder), folder)
    if pipeline.data.vocab_size and not has_tokenizer(folder) and BITS_PER_BYTE in pipeline.gate.metrics():
        raise InputError("No tokenizer tells the text of these ids, so it has no bits per byte. Set gate.metric: loss")
    most = base.context_length(folder)
    if model.context and most and model.context > most:
        raise InputError(f"model.context is {model.context:,}, and {model.id} reads at most {most:,} tokens.")
    usual = min(most or _USUAL_CONTEXT, _USUAL_CONTEXT)
    own = Options(dropout=model.dropout, ids_below=pipeline.data.vocab_size)
    return Rendering(tokenizer=folder, max_length=model.context or usual, own=own.model_dump())


def pin(pipeline: Pipeline, rendering: Rendering) -> base.Base:
    scale = "text"
    if size := pipeline.data.vocab_size:
        named = has_tokenizer(rendering.tokenizer)
        scale = f"token ids below {size}"
        if named:
            scale += f" of the tokenizer {digest_files(rendering.tokenizer, ['tokenizer.json'])[:8]}"
    return scratch.pin(pipeline, rendering, scale)


def _scratch_description(pipeline: Pipeline) -> Path:
    model, given = pipeline.model, pipeline.data.vocab_size
    found = scratch.dimensions(model, PRESETS)
    heads, kv_heads = found["heads"], found["kv_heads"]
    if heads % kv_heads and model.kv_heads:
        raise InputError(f"model.kv_heads must divide the {heads} heads, and {kv_heads} does not.")
    if model.vocab_size and (given or model.tokenizer):
        other = "data.vocab_size" if given else "model.tokenizer"
        raise InputError(f"model.vocab_size is the size of a BPE to train, and with {other} none is. Remove it.")
    config = {
        "model_type": "llama",
        "hidden_size": found["width"],
        # 8/3 of the width, as is usual for SwiGLU, rounded up to a multiple of 64.
        "intermediate_size": -(-found["width"] * 8 // (3 * 64)) * 64,
        "num_hidden_layers": found["layers"],
        "num_attention_heads": heads,
        "num_key_value_heads": heads if heads % kv_heads else kv_heads,
        "max_position_embeddings": found["context"],
        "vocab_size": given or found["vocab_size"],  # until a tokenizer says otherwise
        "tie_word_embeddings": True,
    }
    if not model.tokenizer:
        return scratch.description_folder(pipeline, json.dumps(config))
    named = base.describe(Model(id=model.tokenizer), pipeline.root, key="model.tokenizer", marker="tokenizer*")

    def add_tokenizer(folder: Path) -> None:
        from tunegate.methods.pretrain.model import detached, open_tokenizer

        detached(open_tokenizer(named)).save_pretrained(folder)

    return scratch.description_folder(
        pipeline, json.dumps(config), digest_files(named, DESCRIPTION_FILES), add_tokenizer
    )
