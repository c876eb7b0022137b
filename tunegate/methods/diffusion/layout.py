"""Aspect-ratio bucketing: the size that each picture is trained at, worked out without loading any weights."""

import math
from typing import Any, Self

from pydantic import BaseModel

from tunegate.data.accounting import OTHER_SIZE, RowError
from tunegate.data.examples import Example, Rendered, Rendering, Shown
from tunegate.records import Picture

Size = tuple[int, int]
"""Width and height, in pixels."""
_MOST_ELONGATED = 4


class ImageLayout(BaseModel):
    factor: int
    """The VAE's spatial downsampling factor. 1 in pixel space."""
    channels: int
    has_vae: bool
    patch: int
    resolution: int
    min_size: int | None
    max_size: int | None

    @classmethod
    def of(cls, rendering: Rendering) -> Self:
        return cls.model_validate(rendering.own)

    @property
    def grain(self) -> int:
        """The side of a token, in pixels."""
        return self.factor * self.patch

    def size(self, record: Picture) -> Size:
        """An image is scaled down and never up, and then cropped, so that similar shapes share a bucket."""
        width, height = record["width"], record["height"]
        if "latents" in record:
            self._require_fitting(record["latents"], width, height)
            return width, height
        if min(width, height) < self.grain:
            raise RowError("too_small", f"it is {width} × {height}, and the model needs {self.grain} pixels a side")
        width, height = min(width, _MOST_ELONGATED * height), min(height, _MOST_ELONGATED * width)
        side = math.sqrt(width * height)
        shrink = min(1.0, self.resolution / side)
        rung = 2 ** int(math.log2(min(side, self.resolution))) // 8
        step = self.grain * max(1, rung // self.grain)
        across, down = (max(1, int(length * shrink / step + 1e-6)) * step for length in (width, height))
        return across, down

    def tokens(self, size: Size) -> int:
        return math.prod(size) // self.grain**2

    def render(self, records: list[Any]) -> list[Rendered | RowError]:
        return list(map(self._rendered, records))

    def show(self, record: Any, examples: list[Example]) -> list[Shown]:
        what = "latents" if "latents" in record else "image"
        width, height = self.size(record)
        return [(f"{record['caption']}\n({what} of {record['width']} × {record['height']}, as {width} × {height})", [])]

    def _rendered(self, record: Picture) -> Rendered | RowError:
        edges = record["width"], record["height"]
        if min(edges) < (self.min_size or 0) or max(edges) > (self.max_size or math.inf):
            return RowError(OTHER_SIZE, f"it is {edges[0]} × {edges[1]}, which data.min_size or max_size leaves out")
        try:
            return Rendered([], length=self.tokens(self.size(record)))
        except RowError as error:
            return error

    def _require_fitting(self, shape: list[int], width: int, height: int) -> None:
        if not self.has_vae:
            raise RowError("latents", "it holds latents, and the model has no VAE. Name it in model.vae", fatal=True)
        wanted = [self.channels, height // self.factor, width // self.factor]
        if shape != wanted:
            raise RowError("latents", f"its latents have the shape {shape}, and the model's VAE would give {wanted}")
        if width % self.grain or height % self.grain:
            raise RowError("latents", f"it is {width} × {height}, and the model needs multiples of {self.grain}")
