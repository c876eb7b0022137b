"""From an image file to what the transformer works on: the VAE's latents, or pixels from -1 to 1."""

import io
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from tunegate.data.kinds.pictures import FORMATS
from tunegate.methods.diffusion.canvas import Size


@torch.no_grad()
def encoded(content: bytes, size: Size, vae: Any) -> bytes:
    """In the form that a row's own latents are kept in."""
    pixels_HWC = np.asarray(ImageOps.fit(_as_seen(content), size, Image.Resampling.LANCZOS), np.float32) / 127.5 - 1
    latents_CHW = torch.from_numpy(pixels_HWC).permute(2, 0, 1)
    if vae:
        found = vae.encode(latents_CHW[None].to(vae.device))
        raw_CHW = (found.latent_dist.mode() if "latent_dist" in found else found.latent)[0]
        latents_CHW = (raw_CHW - (vae.config.get("shift_factor") or 0)) * vae.config.scaling_factor
    np.save(saved := io.BytesIO(), latents_CHW.half().contiguous().cpu().numpy())
    return saved.getvalue()


def as_tensor(latents: bytes) -> torch.Tensor:
    return torch.from_numpy(np.load(io.BytesIO(latents), allow_pickle=False)).float()


def _as_seen(content: bytes) -> Image.Image:
    """Upright, in 8 bits a colour, and on white where it is transparent."""
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(content), formats=FORMATS))
    if image.mode.startswith("I"):  # `convert` would clip 16 bits, not scale them
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
