"""Which model is trained: the transformer of a pipeline that exists, or a PRX of the dimensions in the settings."""

import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from pydantic import BaseModel

from tunegate.config.models import Model
from tunegate.config.schema import Pipeline
from tunegate.data.examples import Rendering
from tunegate.errors import InputError, brief
from tunegate.methods import scratch
from tunegate.methods.diffusion.families import FAMILIES
from tunegate.methods.diffusion.layout import ImageLayout
from tunegate.models import base
from tunegate.store.files import digest, digest_file

_KEYS = ("width", "layers", "heads", "context", "patch")
PRESETS = {
    "tiny": dict(zip(_KEYS, (128, 4, 4, 32, 2), strict=True)),
    "small": dict(zip(_KEYS, (384, 12, 6, 64, 2), strict=True)),
    "medium": dict(zip(_KEYS, (512, 12, 8, 128, 2), strict=True)),
    "base": dict(zip(_KEYS, (768, 12, 12, 128, 2), strict=True)),
}
_TEXT_ENCODER, _RESOLUTION = "sentence-transformers/all-MiniLM-L6-v2", 256
_VAE_BLOCKS = {"AutoencoderKL": "block_out_channels", "AutoencoderDC": "encoder_block_out_channels"}
LIBRARIES = {"diffusers": "diffusers", "transformers": "transformers", "prx": "diffusers.pipelines.prx"}
"""The libraries that a pipeline's index may name for a part, and the module of each."""
_VAE_WEIGHTS = "diffusion_pytorch_model.safetensors"


class Design(BaseModel):
    """The config.json of a pipeline that is built from scratch."""

    width: int
    layers: int
    heads: int
    context: int
    patch: int
    text_encoder: base.Base
    vae: base.Base | None

    @classmethod
    def read(cls, folder: Path) -> "Design":
        return cls.model_validate_json((folder / "config.json").read_bytes())


def describe(pipeline: Pipeline) -> Rendering:
    if not (find_spec("diffusers") and find_spec("ftfy")):
        raise InputError("method: diffusion is not installed. Install tunegate with its extra [diffusion].")
    folder, vae, patch, resolution = _existing(pipeline) if pipeline.model.id else _scratch_description(pipeline)
    if vae and vae.get("_class_name") not in _VAE_BLOCKS:
        raise InputError(f"model: its VAE is a {vae.get('_class_name')}, and tunegate knows {', '.join(_VAE_BLOCKS)}.")
    factor = 2 ** (len(vae[_VAE_BLOCKS[vae["_class_name"]]]) - 1) if vae else 1
    data = pipeline.data
    layout = ImageLayout(
        factor=factor,
        channels=vae["latent_channels"] if vae else 3,
        has_vae=bool(vae),
        patch=patch,
        resolution=data.resolution or resolution.get("pixels") or factor * resolution["latents"],
        min_size=data.min_size,
        max_size=data.max_size,
    )
    if layout.resolution < layout.grain:
        raise InputError(f"data.resolution is {layout.resolution}, and one token is {layout.grain} pixels a side.")
    return Rendering(tokenizer=folder, max_length=layout.resolution, own=layout.model_dump())


def pin(pipeline: Pipeline, rendering: Rendering) -> base.Base:
    pinned = scratch.pin(pipeline, rendering, "")
    layout = ImageLayout.of(rendering)
    source = pinned
    inner = f"vae/{_VAE_WEIGHTS}"
    revision = pinned.revision
    if pinned.id == base.SCRATCH:
        design = Design.read(rendering.tokenizer)
        source = design.vae or pinned
        inner = _VAE_WEIGHTS
        # Without the ids, since local folders may be moved.
        revision = digest(design.model_dump(exclude={"text_encoder": {"id"}, "vae": {"id"}}))
    space = "pixels"
    if layout.has_vae:
        if not (weights := fetched(source, [inner]) / inner).is_file():
            raise InputError(f"model: {source.id} has no {inner}.")
        config = _json(weights.with_name("config.json"))
        scaling = [config.get("scaling_factor"), config.get("shift_factor") or 0.0]
        space = f"the latents of the VAE {digest([digest_file(weights), scaling])[:8]}"
    scale = f"{space}, at the resolution {layout.resolution} in steps of {layout.grain}"
    return pinned.model_copy(update={"revision": revision, "scale": scale})


def fetched(model: base.Base, patterns: list[str]) -> Path:
    """The model's folder, with these files downloaded. Copies of weights in half precision are left on the Hub."""
    if model.is_local:
        return Path(model.id)
    halves = ["*fp16*", "*bf16*"]
    return Path(snapshot_download(model.id, revision=model.revision, allow_patterns=patterns, ignore_patterns=halves))


def parts_of(folder: Path) -> dict[str, tuple[str, str]]:
    """The library and the class of each part of a pipeline."""
    index = _json(folder / base.PIPELINE_INDEX)
    return {name: (part[0], part[1]) for name, part in index.items() if isinstance(part, list) and part[0]}


_Described = tuple[Path, dict[str, Any] | None, int, dict[str, int]]
"""The folder, the VAE's configuration, the patch size, and the default resolution in pixels or else in latents."""


def _existing(pipeline: Pipeline) -> _Described:
    name = pipeline.model.id
    if pipeline.model.context:
        raise InputError(f"model.context applies to a model that is built from scratch, and {name} has its own.")
    folder = base.describe(pipeline.model, pipeline.root, marker=base.PIPELINE_INDEX)
    index = _json(folder / base.PIPELINE_INDEX)
    parts = parts_of(folder)
    if str(index.get("_class_name")) not in FAMILIES:
        raise InputError(f"model: {name} is a {index.get('_class_name')}, and tunegate trains {', '.join(FAMILIES)}.")
    if own := [part for part, (library, _) in parts.items() if library not in LIBRARIES]:
        raise InputError(f"model: the {own[0]} of {name} comes with code of its own, which tunegate does not run.")
    scheduler = _json(folder / "scheduler/scheduler_config.json")
    if "FlowMatch" not in scheduler.get("_class_name", "") and scheduler.get("prediction_type") != "flow_prediction":
        raise InputError(f"model: by its scheduler, {name} was not trained by flow matching.")
    weighted = (part for part in ("transformer", "text_encoder", "vae") if part in parts)
    is_local = Path(base.locate(str(name), pipeline.root)[0]).is_absolute()
    if is_local and (bare := [part for part in weighted if not any((folder / part).glob("*.safetensors"))]):
        raise InputError(f"model: the {bare[0]} of {name} has no weights in safetensors format. Download it whole.")
    transformer = _json(folder / "transformer/config.json")
    vae = _json(folder / "vae/config.json") if "vae" in parts else None
    usual = {"pixels": index.get("default_sample_size"), "latents": transformer.get("sample_size", 64)}
    return folder, vae, transformer["patch_size"], usual


def _scratch_description(pipeline: Pipeline) -> _Described:
    def part(key: str, name: str) -> tuple[base.Base, Path]:
        folder = base.describe(Model(id=name), pipeline.root, key=f"model.{key}")
        return base.pin(Model(id=name), pipeline.root, folder), folder

    model = pipeline.model
    vae, vae_folder = part("vae", model.vae) if model.vae else (None, None)
    encoder, _ = part("text_encoder", model.text_encoder or _TEXT_ENCODER)
    design = Design(**scratch.dimensions(model, PRESETS), text_encoder=encoder, vae=vae)
    folder = scratch.description_folder(pipeline, design.model_dump_json())
    return folder, _json(vae_folder / "config.json") if vae_folder else None, design.patch, {"pixels": _RESOLUTION}


def _json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"model: cannot read {path}: {brief(error)}") from error
