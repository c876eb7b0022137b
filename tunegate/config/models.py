"""The settings that name a model, or describe one to build."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from tunegate.config.values import Count, Section, Share, Text

Quantization = Literal["auto", "none", "nf4"]
Preset = Literal["tiny", "small", "medium", "base"]
DESIGN = ("preset", "width", "layers", "heads", "kv_heads", "patch", "vocab_size", "tokenizer", "text_encoder", "vae")
"""The keys that describe a model to build from scratch."""


class Model(Section):
    id: Text | None = Field(None, description="Hub id, Hub URL or folder of the base model, with safetensors weights.")
    revision: Text | None = Field(None, description="Branch, tag or commit on the Hub. Each run pins the commit.")
    quantization: Quantization = Field("auto", description="`auto` is nf4 on CUDA and none on CPU.")
    chat_template: Path | None = Field(None, description="A Jinja file to use instead of the model's template.")
    trust_remote_code: bool = Field(False, description="Run Python code that comes with the model.")
    prefix: str | None = Field(None, description="What an encoder gets before each text. Default: its own.")
    preset: Preset | None = Field(None, description="The size of a model to build from scratch, instead of `id`.")
    width: Count | None = Field(None, description="Instead of the preset's.")
    layers: Count | None = Field(None, description="Instead of the preset's.")
    heads: Count | None = Field(None, description="Instead of the preset's.")
    kv_heads: Count | None = Field(None, description="Key-value heads, instead of the preset's.")
    patch: Count | None = Field(None, description="The side of the square that becomes a token. Default: 2.")
    context: Count | None = Field(None, ge=8, description="Tokens that are read at once, of a text or a caption.")
    dropout: Share = Field(0.0, description="On what each attention and feed-forward block adds.")
    vocab_size: Count | None = Field(None, gt=256, description="Of the BPE that is trained, instead of the preset's.")
    tokenizer: Text | None = Field(None, description="Hub id or folder of a tokenizer. Default: train a BPE.")
    text_encoder: Text | None = Field(None, description="Hub id or folder of the frozen model that reads captions.")
    vae: Text | None = Field(None, description="Hub id or folder of a frozen VAE. Default: work on pixels.")

    @property
    def design(self) -> list[str]:
        return [key for key in DESIGN if getattr(self, key) is not None]
