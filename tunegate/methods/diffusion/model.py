"""Loads a diffusers pipeline to train or score, or builds one around a transformer with random weights."""

import json
from importlib import import_module
from pathlib import Path
from typing import Any

import diffusers
import torch
from transformers import AutoConfig, AutoModel, AutoModelForTextEncoding, AutoTokenizer

from tunegate.data.examples import DESCRIPTION_FILES
from tunegate.errors import InputError, brief
from tunegate.methods.diffusion.design import LIBRARIES, Design, fetched, parts_of
from tunegate.methods.diffusion.layout import ImageLayout
from tunegate.methods.diffusion.tunegate_picture import read_pipeline
from tunegate.models.base import Base
from tunegate.models.hardware import Device
from tunegate.store.files import atomic

_library: Any = diffusers


def folder_of(base: Base) -> Path:
    described = fetched(base, list(DESCRIPTION_FILES))
    return fetched(base, [f"{part}/*.{kind}" for part in parts_of(described) for kind in ("safetensors", "txt")])


def open_pipeline(folder: Path, device: Device) -> Any:
    """Load a pipeline in float32. Text encoders use bf16 if the device has it, but never fp16, which overflows."""
    frozen = torch.bfloat16 if device.dtype == torch.bfloat16 else torch.float32
    modules = {}
    for name, (library, kind) in parts_of(folder).items():
        if issubclass(cls := getattr(import_module(LIBRARIES[library]), kind), torch.nn.Module):
            dtype = frozen if name.startswith("text_encoder") else torch.float32
            modules[name] = _loaded(cls, folder / name, dtype=dtype).requires_grad_(name == "transformer").eval()
    return read_pipeline(folder, **modules).to(device.kind)


def forget(pipe: Any) -> None:
    """Replace the pipeline's transformer with an untrained transformer of the same design."""
    torch.manual_seed(0)
    old = pipe.transformer
    pipe.transformer = type(old).from_config(old.config).to(old.device).eval()


def build(design: Design, layout: ImageLayout, seed: int, folder: Path) -> None:
    source = fetched(design.text_encoder, [*DESCRIPTION_FILES, "model*.safetensors"])
    config = AutoConfig.from_pretrained(source, trust_remote_code=False)
    if not hasattr(config, "hidden_size"):
        raise InputError(f"model.text_encoder: {design.text_encoder.id} is not a model of text alone.")
    encoder = _loaded(AutoModelForTextEncoding if config.is_encoder_decoder else AutoModel, source, dtype="auto")
    tokenizer: Any = AutoTokenizer.from_pretrained(source, model_max_length=design.context, trust_remote_code=False)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    vae = _vae(design.vae) if design.vae else None
    torch.manual_seed(seed)
    transformer = _library.PRXTransformer2DModel(
        in_channels=layout.channels,
        patch_size=design.patch,
        context_in_dim=config.hidden_size,
        hidden_size=design.width,
        num_heads=design.heads,
        depth=design.layers,
        axes_dim=[design.width // design.heads // 2] * 2,
    )
    scheduler = _library.FlowMatchEulerDiscreteScheduler()
    with atomic(folder) as partial:
        _library.PRXPipeline(transformer, scheduler, encoder, tokenizer, vae, layout.resolution).save_pretrained(
            partial
        )


def _vae(base: Base) -> Any:
    folder = fetched(base, ["*.json", "diffusion_*.safetensors"])
    vae = _loaded(getattr(diffusers, json.loads((folder / "config.json").read_bytes())["_class_name"]), folder)
    vae.register_to_config(shift_factor=vae.config.get("shift_factor") or 0.0)  # PRX's pipeline would add a None
    return vae


def _loaded(cls: Any, folder: Path, **options: Any) -> Any:
    try:
        model, found = cls.from_pretrained(str(folder), use_safetensors=True, output_loading_info=True, **options)
    except (OSError, ValueError) as error:
        raise InputError(f"model: cannot load the safetensors weights in {folder}: {brief(error)}") from error
    if missing := sorted(key for key in found["missing_keys"] if not key.startswith("pooler.")):
        raise InputError(f"model: {folder} lacks {len(missing)} of its weights, such as {missing[0]}.")
    return model
