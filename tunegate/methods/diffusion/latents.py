"""Pictures as the transformer sees them: latents or pixels, in buckets of one size."""

import io
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from tunegate.data.kinds.pictures import FORMATS
from tunegate.methods.diffusion.layout import ImageLayout, Size
from tunegate.records import by_id, record_at
from tunegate.store import tables
from tunegate.store.attachments import Attachments, collecting
from tunegate.store.cache import cache_key
from tunegate.training.job import TrainJob


@torch.no_grad()
def encoded(content: bytes, size: Size, vae: Any) -> bytes:
    """An image file as the bytes of its latents, in the form that a row's own latents are stored in."""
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
    """The image upright, in 8 bits a colour, and on white where it is transparent."""
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(content), formats=FORMATS))
    if image.mode.startswith("I"):  # `convert` would clip 16 bits, not scale them
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


class Buckets:
    def __init__(self, job: TrainJob, examples: Path) -> None:
        self._table, rows = job.rows_of(examples)
        self._given = Attachments(job.attachments)
        self._layout = ImageLayout.of(job.rendering)
        self._cache = job.cache / f"latents-{cache_key(job.base.scale)}"
        self._encoded: Attachments | None = None
        self.places = by_id(self._table, rows)
        self.by_size: dict[Size, list[int]] = defaultdict(list)
        for at in self.places:
            self.by_size[self._layout.size(self.record(at))].append(at)

    def record(self, at: int) -> Any:
        return record_at(self._table, at)

    def encode(self, vae: Any) -> None:
        """Encode the images that are not cached yet. The cache of latents is shared between runs."""
        for places in tables.chunks(self.places, max(1024, len(self.places) // 20)):  # a crash loses one chunk
            with collecting(self._cache) as cache:
                for record in map(self.record, places):
                    if "latents" not in record and (key := record["attachment"]) not in cache:
                        cache.add(encoded(self._given[key], self._layout.size(record), vae), key)

    def latents(self, record: Any) -> torch.Tensor:
        self._encoded = self._encoded or Attachments(tables.parts(self._cache))
        return as_tensor((self._given if "latents" in record else self._encoded)[record["attachment"]])

    def epoch(self, batch_size: int, draw: np.random.Generator) -> list[list[int]]:
        """Every picture once, so each bucket has batches in proportion to its rows."""
        batches = list(self._batches(batch_size, draw))
        return [batches[at] for at in draw.permutation(len(batches))]

    def _batches(self, batch_size: int, draw: np.random.Generator) -> Iterator[list[int]]:
        for places in self.by_size.values():
            parts = np.array_split(draw.permutation(places), -(-len(places) // batch_size))
            yield from (part.tolist() for part in parts)
