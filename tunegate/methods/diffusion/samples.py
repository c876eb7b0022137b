"""Draws a grid of samples during training: a row for each prompt, and a fixed seed for each column."""

import logging
from collections.abc import Iterable
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from tunegate.config.training import DiffusionTrain
from tunegate.errors import brief, is_out_of_memory
from tunegate.methods.diffusion.latents import Buckets
from tunegate.methods.diffusion.tunegate_picture import ImageGenerator
from tunegate.training.job import TrainJob
from tunegate.wording import excerpt, printable

logger = logging.getLogger(__name__)
_GRIDS = 5
_SMALL = 64
_GAP, _LABEL = 4, 200


def draw_samples(
    job: TrainJob, generator: ImageGenerator, buckets: Buckets, step: int, steps: int, is_last: bool
) -> Path | None:
    """The file with this step's grid, if one is due. A lack of memory or disk costs only the grid."""
    samples = job.settings_as(DiffusionTrain).samples
    if not samples or (step % (samples.every_steps or -(-steps // _GRIDS)) and not is_last):
        return None
    path = job.checkpoints / "samples" / f"step-{step:07}.png"
    captions = (buckets.record(at)["caption"] for at in buckets.places)
    generator.pipe.transformer.eval()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draw_grid(generator, samples.prompts or grid_prompts(generator, captions)).save(path)
    except (MemoryError, RuntimeError, OSError) as error:
        if not (is_out_of_memory(error) or isinstance(error, OSError)):
            raise
        logger.warning("The samples of step %d were skipped, and training goes on: %s", step, brief(error))
        return None
    return path


def grid_prompts(generator: ImageGenerator, captions: Iterable[str]) -> list[str]:
    found: set[str] = set()
    for caption in captions:
        found.add(caption)
        if len(found) == (10 if _is_small(generator) else 4):
            break
    return sorted(found)


def draw_grid(generator: ImageGenerator, prompts: list[str]) -> Image.Image:
    width = generator.drawing["width"]
    height = generator.drawing["height"]
    seeds = 6 if _is_small(generator) else 2
    zoom = max(1, 48 // height)
    across, down = width * zoom + _GAP, height * zoom + _GAP
    sheet = Image.new("RGB", (_LABEL + seeds * across, _GAP + len(prompts) * down), "white")
    pen = ImageDraw.Draw(sheet)
    font = ImageFont.load_default(13)
    for row, prompt in enumerate(prompts):
        pen.text((_GAP, row * down + down // 2 - _GAP), excerpt(printable(prompt), 26), "black", font)
        for seed in range(seeds):
            picture = generator.generate(prompt, seed=seed).resize(
                (width * zoom, height * zoom), Image.Resampling.NEAREST
            )
            sheet.paste(picture, (_LABEL + seed * across, _GAP + row * down))
    return sheet


def _is_small(generator: ImageGenerator) -> bool:
    return bool(max(generator.drawing["width"], generator.drawing["height"]) <= _SMALL)
