"""Pictures with captions: image files, or the latents that a VAE has made of them."""

import io
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from tunegate.config.data import Columns
from tunegate.data.accounting import RowError, malformed
from tunegate.data.columns.detection import ShapeError, listed, text_column
from tunegate.data.columns.paths import find
from tunegate.data.columns.profiles import Sample
from tunegate.data.formats.columnar import read_arrow, read_parquet
from tunegate.data.formats.image_folder import read_image_folder
from tunegate.data.formats.readers import Readers
from tunegate.data.kinds.kind import Kind
from tunegate.data.shapes.content import Remark, said_as_json
from tunegate.errors import brief
from tunegate.records import Picture
from tunegate.store.attachments import Collector, key_of

FORMATS = ("PNG", "JPEG", "WEBP", "BMP")


def _detect(sample: Sample, columns: Columns | None, ignore: Collection[str]) -> dict[str, str]:
    names = sample.names
    caption = {"caption": text_column(names, columns, ("text", "caption", "prompt"))}
    for parts in (("vae", "width", "height"), ("image",)):
        found = {part: name for part in parts if (name := find(part, names))}
        if len(found) == len(parts):
            return caption | found
    raise ShapeError(f"no picture among the columns {listed(names)}.\nIt takes image, or vae, width and height.")


def _build(parts: dict[str, Any], attachments: Collector, remark: Remark) -> Picture:
    if not (caption := said_as_json(parts["caption"], "the caption", remark).strip()):
        raise RowError("empty", "the caption is empty")
    if "vae" in parts:
        return _of_latents(caption, parts, attachments)
    return _of_image(caption, parts, attachments)


def _of_image(caption: str, parts: dict[str, Any], attachments: Collector) -> Picture:
    cell = parts["image"]
    try:
        content = cell.read_bytes() if isinstance(cell, Path) else cell.get("bytes") if isinstance(cell, dict) else cell
        if not isinstance(content, bytes):
            raise malformed("the image column holds no image's bytes")
        key = key_of(content)
        image = Image.open(io.BytesIO(content), formats=FORMATS)
        if key not in attachments:  # so each is decoded once
            image.load()
        is_turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    except UnidentifiedImageError:
        raise malformed(f"it is not an image in one of the formats {', '.join(FORMATS)}") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise malformed(f"the image cannot be read: {brief(error)}") from None
    width, height = image.size
    if is_turned:  # EXIF says to rotate it by a quarter turn
        width, height = height, width
    return Picture(caption=caption, attachment=attachments.add(content, key), width=width, height=height)


def _of_latents(caption: str, parts: dict[str, Any], attachments: Collector) -> Picture:
    latents, width, height = parts["vae"], parts["width"], parts["height"]
    if not isinstance(latents, np.ndarray) or latents.dtype.kind != "f" or not latents.size:
        raise malformed("vae is not an array of floats")
    latents = latents[0] if latents.ndim == 4 and len(latents) == 1 else latents
    if latents.ndim != 3 or not np.isfinite(latents).all():
        raise malformed("vae is not a finite array of channels × height × width")
    if not all(isinstance(side, int) and side > 0 for side in (width, height)):
        raise malformed("width and height are not numbers of pixels")
    with np.errstate(over="ignore"):
        halves = latents.astype("<f2")
    np.save(saved := io.BytesIO(), halves if (halves == latents).all() else latents.astype("<f4"))
    key = attachments.add(saved.getvalue())
    return Picture(caption=caption, attachment=key, width=width, height=height, latents=list(latents.shape))


PICTURES = Kind(
    "pictures",
    Readers(
        {".arrow": lambda file: read_arrow(file, "vae"), ".parquet": lambda file: read_parquet(file, "vae")},
        folder=read_image_folder,
    ),
    _detect,
    _build,
    unit="Patches",
)
