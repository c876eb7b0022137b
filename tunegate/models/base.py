"""Finds and pins the base model that a pipeline names, without loading its weights."""

import json
import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from huggingface_hub import model_info, resolve_revision, snapshot_download
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, RevisionNotFoundError
from pydantic import BaseModel, Field

from tunegate.config.models import Model, Quantization
from tunegate.data.examples import DESCRIPTION_FILES
from tunegate.errors import InputError, brief
from tunegate.store.files import digest_files

REVISION_FILES = (*DESCRIPTION_FILES, "*.safetensors")
SCRATCH = "random weights"
PIPELINE_INDEX, SENTENCE_MODULES = "model_index.json", "modules.json"
_HUB_URL = re.compile(r"https?://(?:www\.)?(?:huggingface\.co|hf\.co)/([^/?#]+/[^/?#]+)(?:/tree/([^/?#]+))?")
DEQUANTIZED = ("mxfp4", "fp8")
"""The formats whose kernels have no backward pass. Their weights are dequantized as they are loaded."""
MERGEABLE = (*DEQUANTIZED, "bitsandbytes")
_LFS_POINTER = b"version https://git-lfs"
_IS_GGUF = (
    "is in the GGUF format, which is for serving.\nName the model that it was made from, with safetensors weights."
)


class Base(BaseModel, frozen=True):
    """One exact base model."""

    id: str
    """A Hub id, the absolute path of a folder, or SCRATCH."""
    revision: str
    """The Hub commit, or the digest of the folder's files."""
    quantization: Quantization
    trust_remote_code: bool
    scale: str | None = None
    """What a full model's loss is measured on. Models with different scales cannot be compared."""
    stored_quantization: str | None = Field(None, exclude_if=lambda kind: kind is None)
    """The format, if the checkpoint itself is quantized. Otherwise it stays out of dumps, and so of fingerprints."""
    avoids_fp16: bool = Field(False, exclude_if=lambda avoids: not avoids)
    """Whether a version was trained on it in fp32 by a GPU that has no bf16. Such a GPU also runs it in fp32."""

    @property
    def added_quantization(self) -> Quantization:
        return "none" if self.stored_quantization else self.quantization

    @property
    def needs_bitsandbytes(self) -> bool:
        return self.stored_quantization == "bitsandbytes" or self.quantization == "nf4"

    @property
    def is_local(self) -> bool:
        return Path(self.id).is_absolute()

    @property
    def name(self) -> str:
        """The name to publish, which leaves out the path of a folder."""
        return Path(self.id).name if self.is_local else self.id

    def loading_options(self) -> dict[str, Any]:
        return {"revision": None if self.is_local else self.revision, "trust_remote_code": self.trust_remote_code}


def locate(name: str, root: Path) -> tuple[str, str | None]:
    """The Hub id or absolute folder that `name` stands for, and the revision if it is a URL that has one."""
    if url := _HUB_URL.match(name):
        return url[1], url[2] and unquote(url[2])
    folder = root / Path(name).expanduser()
    if folder.is_dir() or name.startswith((".", "/", "~")):
        return str(folder.resolve()), None
    return name, None


def describe(model: Model, root: Path, *, key: str = "model", marker: str = "config.json") -> Path:
    """A folder with the model's configuration and tokenizer, and so with `marker`. No weights are downloaded."""
    assert model.id
    name, url_revision = locate(model.id, root)
    if model.id.lower().endswith(".gguf"):
        raise InputError(f"{key}: {model.id} {_IS_GGUF}")
    if Path(name).is_absolute():
        if model.revision:
            raise InputError(f"model.revision applies to models on the Hub, and {name} is a folder. Remove it.")
        folder = Path(name)
    else:
        folder = _download_description(name, model.revision or url_revision, root, key)
    for path in (path for pattern in REVISION_FILES for path in sorted(folder.glob(pattern))):
        if path.is_file() and path.stat().st_size < 200 and path.read_bytes().startswith(_LFS_POINTER):
            raise InputError(
                f"{key}: {path} is a Git LFS pointer, and not the file itself.\n"
                f"Run git lfs pull in {folder}, or name the model by its Hub id."
            )
    if (adapter := folder / "adapter_config.json").exists() and marker == "config.json":
        base = _read_json(adapter).get("base_model_name_or_path") or "the model that it was trained on"
        raise InputError(
            f"{key}: {name} is an adapter, and not a whole model.\n"
            f"Name its base, {base}. To build on the adapter, merge it into that first."
        )
    if not any(folder.glob(marker)):
        is_gguf = any(file.lower().endswith(".gguf") for file in files_of(name, folder) or ())
        problem = _IS_GGUF if is_gguf else f"has no {marker}. Name a whole one, by Hub id or folder."
        raise InputError(f"{key}: {name} {problem}")
    return folder


def files_of(name: str, description: Path) -> list[str] | None:
    """The names of all a model's files. None if the Hub cannot be asked."""
    if Path(name).is_absolute():
        return [path.name for path in description.glob("*") if path.exists()]
    try:
        return [file.rfilename for file in model_info(name, revision=description.name).siblings or ()] or None
    except Exception:  # offline, or an outage: the download will say so if it matters
        return None


def pin(model: Model, root: Path, description: Path) -> Base:
    assert model.id
    name, _ = locate(model.id, root)
    return Base(
        id=name,
        revision=folder_revision(description) if Path(name).is_absolute() else description.name,
        quantization=model.quantization,
        trust_remote_code=model.trust_remote_code,
        stored_quantization=stored_quantization(read_config(description)),
    )


def folder_revision(folder: Path) -> str:
    """A diffusers pipeline has each of its parts in a folder, as a sentence-transformers model has its pooling."""
    has_parts = any((folder / index).exists() for index in (PIPELINE_INDEX, SENTENCE_MODULES))
    depths = ["", "[!.]*/"] if has_parts else [""]
    return digest_files(folder, [depth + pattern for depth in depths for pattern in REVISION_FILES])


def read_config(description: Path) -> dict[str, Any]:
    """The model's config.json. A diffusers pipeline has none, and gives an empty dictionary."""
    return _read_json(description / "config.json")


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {brief(error)}") from error


def quantization_settings(config: dict[str, Any]) -> dict[str, Any]:
    """The `quantization_config` of a checkpoint that is stored quantized, and otherwise an empty one."""
    return config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config") or {}


def stored_quantization(config: dict[str, Any]) -> str | None:
    settings = quantization_settings(config)
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    return str(settings.get("quant_method", "an unnamed format")) if settings else None


def context_length(description: Path) -> int | None:
    config = read_config(description)
    config = config.get("text_config") or config
    length: int | None = config.get("max_position_embeddings") or config.get("n_positions")
    return length


def overlooked_template(description: Path) -> str | None:
    """The chat template in chat_template.json, if it is the only one. A tokenizer does not read that file."""
    template: str | None = _read_json(description / "chat_template.json").get("chat_template")
    if template is None or (description / "chat_template.jinja").exists():
        return None
    return None if _read_json(description / "tokenizer_config.json").get("chat_template") else template


def _download_description(name: str, revision: str | None, root: Path, key: str) -> Path:
    unknown = (
        f'{key}: "{name}" is neither a folder in {root} nor a model on the Hub that you can read.\n'
        "Check the spelling. For a private or gated model, accept its terms and set HF_TOKEN."
    )
    try:
        # If access is denied, the download alone would fall back to its cache.
        commit = resolve_revision(name, revision=revision)
        return Path(snapshot_download(name, revision=commit, allow_patterns=list(DESCRIPTION_FILES)))
    except RevisionNotFoundError as error:
        raise InputError(f'model.revision: {name} has no branch, tag or commit "{revision}".') from error
    except HFValidationError as error:
        raise InputError(unknown) from error
    except OSError as error:
        refusal = error if isinstance(error, HfHubHTTPError) else error.__cause__
        if isinstance(refusal, HfHubHTTPError) and refusal.response.status_code in (401, 403, 404):
            raise InputError(unknown) from error
        raise
