"""Draws a picture, for `tunegate sample`, `mlflow.pyfunc.load_model` and `mlflow models serve`.

A copy is stored with each version and runs where tunegate is not installed, so it imports nothing from tunegate.
"""

import base64
import inspect
import io
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import diffusers
import torch
from PIL import Image

DRAWING = "drawing.json"
_OPTIONS = ("width", "height", "steps", "guidance", "seed")


def _load_pyfunc(path: str) -> "ImageGenerator":
    return ImageGenerator.open(Path(path))


@dataclass(frozen=True)
class ImageGenerator:
    pipe: Any
    drawing: dict[str, Any]
    """The usual width, height, steps and guidance."""
    dtype: torch.dtype = torch.float32

    @classmethod
    def open(cls, folder: Path) -> Self:
        device = "cuda" if torch.cuda.is_available() else "cpu"
        dtype = torch.bfloat16 if device == "cuda" and torch.cuda.is_bf16_supported(False) else torch.float32
        return cls(read_pipeline(folder, dtype=dtype).to(device), json.loads((folder / DRAWING).read_bytes()), dtype)

    def predict(self, request: Any, params: dict[str, Any] | None = None) -> Any:
        """{"prompt": …} gives {"png": …}, in base64. Several may come as a list, or as the rows of a data frame."""
        request = request.to_dict("records") if hasattr(request, "to_dict") else request
        if isinstance(request, list):
            return [self.predict(each, params) for each in request]
        if not isinstance(request, dict) or not isinstance(request.get("prompt"), str):
            raise ValueError('Send a request as in {"prompt": "a red bicycle"}')
        options = request | (params or {})
        if unknown := sorted(options.keys() - {"prompt", *_OPTIONS}):
            raise ValueError(f"{unknown[0]} does not apply to a picture. The options are: {', '.join(_OPTIONS)}.")
        return {"png": as_png(self.generate(**options))}

    @torch.no_grad()
    def generate(self, prompt: str, seed: int = 0, **options: Any) -> Image.Image:
        """Draw one picture. PRX's pipeline cannot guide several at once."""
        pipe = self.pipe
        wanted = self.drawing | options
        blocks = pipe.vae and (pipe.vae.config.get("encoder_block_out_channels") or pipe.vae.config.block_out_channels)
        factor = 2 ** (len(blocks) - 1) if blocks else 1
        grain = factor * pipe.transformer.config.patch_size
        if any(wanted[side] < grain or wanted[side] % grain for side in ("width", "height")):
            raise ValueError(f"The width and the height must be multiples of {grain}.")
        # A pipeline may assume another factor than its VAE has, as one without a VAE does.
        size = {side: wanted[side] // factor * pipe.vae_scale_factor for side in ("width", "height")}
        bins = {name: False for name in inspect.signature(pipe.__call__).parameters if name == "use_resolution_binning"}
        is_mixed = self.dtype != torch.float32
        with torch.autocast(pipe.transformer.device.type, self.dtype if is_mixed else None, enabled=is_mixed):
            [latents_CHW] = pipe(
                prompt,
                num_inference_steps=wanted["steps"],
                guidance_scale=wanted["guidance"],
                generator=torch.Generator().manual_seed(seed),
                output_type="latent",
                **size | bins,
            ).images
        return self.decode(latents_CHW)

    @torch.no_grad()
    def decode(self, latents_CHW: torch.Tensor) -> Image.Image:
        pixels_CHW = latents_CHW
        if vae := self.pipe.vae:
            raw_CHW = latents_CHW / vae.config.scaling_factor + (vae.config.get("shift_factor") or 0)
            pixels_CHW = vae.decode(raw_CHW[None].to(vae.device, vae.dtype)).sample[0]
        bytes_HWC = ((pixels_CHW.float().nan_to_num().clamp(-1, 1) + 1) * 127.5).round().byte().permute(1, 2, 0)
        return Image.fromarray(bytes_HWC.cpu().numpy())


def read_pipeline(folder: Path, **options: Any) -> Any:
    """diffusers wants to be told of a part that was left out, as SD3's third text encoder may be."""
    index = json.loads((folder / "model_index.json").read_bytes())
    absent = {name: None for name, part in index.items() if part == [None, None]}
    diffusers.utils.logging.disable_progress_bar()
    pipe = diffusers.DiffusionPipeline.from_pretrained(folder, use_safetensors=True, **absent | options)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def as_png(picture: Image.Image) -> str:
    picture.save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()
