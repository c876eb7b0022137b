"""The recipe for diffusion: flow matching with all weights of a pipeline's transformer. Its other parts are frozen."""

import json
import shutil
from collections.abc import Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tunegate.config.training import DiffusionTrain, Samples
from tunegate.methods.diffusion.design import Design, parts_of
from tunegate.methods.diffusion.flow_matching import FlowMatching, drop_words, noise_levels
from tunegate.methods.diffusion.latents import Buckets
from tunegate.methods.diffusion.layout import ImageLayout
from tunegate.methods.diffusion.model import build, folder_of, open_pipeline
from tunegate.methods.diffusion.samples import draw_samples
from tunegate.methods.diffusion.tunegate_picture import DRAWING, ImageGenerator
from tunegate.models.base import PIPELINE_INDEX, REVISION_FILES, SCRATCH
from tunegate.models.hardware import Device
from tunegate.training.distributed import ProcessGroup
from tunegate.training.job import TrainJob
from tunegate.training.micro_batches import MeanLoss, TensorBatch
from tunegate.training.recipe import Recipe
from tunegate.training.weights import AllWeights

_EPOCH_STREAM, _STEP_STREAM = 0, 1  # of random numbers


def diffusion_recipe(job: TrainJob, device: Device, group: ProcessGroup) -> Recipe:
    is_new = job.base.id == SCRATCH and not job.start
    source = group.on_main(partial(_built, job)) if is_new else job.start or folder_of(job.base)
    pipe = open_pipeline(source, device)
    weights = AllWeights(job.settings)
    model = pipe.transformer
    flow = FlowMatching(pipe)
    frozen = _frozen_files(source)
    batches = PictureBatches(job, flow)
    group.on_main(lambda: batches.encode(pipe.vae))
    objective = MeanLoss(model, flow.losses, job, device, group)
    drawing = _drawing_defaults(job, batches.training, source, is_new=is_new)

    def save(folder: Path) -> None:
        """The frozen parts are copied, so they are not rounded to the precision that they were loaded in."""
        for path in frozen:
            (copy := folder / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
        weights.save(model, folder / "transformer")
        (folder / DRAWING).write_text(json.dumps({"format": 1} | drawing, indent=2) + "\n")

    return Recipe(
        model=model,
        objective=objective,
        weights=weights,
        batches=batches,
        passes=objective.fit(batches.heaviest(), model.enable_gradient_checkpointing),
        width=model.config.get("hidden_size") or model.config.num_attention_heads * model.config.attention_head_dim,
        rate_factor=0.2 if is_new else 0.03,
        save=save,
        other_bytes=sum(path.stat().st_size for path in frozen),
        draw_samples=partial(draw_samples, job, ImageGenerator(pipe, drawing, device.dtype), batches.training),
    )


class PictureBatches:
    """Noised latents with their captions. A batch comes from one bucket, and so has one size."""

    def __init__(self, job: TrainJob, flow: FlowMatching) -> None:
        self._settings = job.settings_as(DiffusionTrain)
        self._flow = flow
        self._layout = ImageLayout.of(job.rendering)
        self.training, *self._watched = (Buckets(job, rows) for rows in (job.examples, job.watched) if rows)
        sizes = {size: len(places) for size, places in self.training.by_size.items()}
        self.epoch_steps = sum(-(-count // job.settings.batch_size) for count in sizes.values())
        self.epoch_tokens = sum(self._layout.tokens(size) * count for size, count in sizes.items())
        self._epoch = lru_cache(maxsize=1)(self._shuffled)

    def encode(self, vae: Any) -> None:
        for buckets in (self.training, *self._watched):
            buckets.encode(vae)

    def at(self, step: int) -> TensorBatch:
        epoch, at = divmod(step, self.epoch_steps)
        return self._batch(self._epoch(epoch)[at], step)

    def heaviest(self) -> TensorBatch:
        """A full batch of the largest size, even if that bucket has fewer pictures."""
        places = self.training.by_size[max(self.training.by_size, key=self._layout.tokens)]
        return self._batch([places[at % len(places)] for at in range(self._settings.batch_size)], 0)

    def watched(self) -> Iterator[TensorBatch]:
        [buckets] = self._watched
        for record in map(buckets.record, buckets.places):
            yield self._flow.fixed(buckets.latents(record), record["caption"], record["attachment"])

    def tokens(self, batch: TensorBatch) -> int:
        return len(batch) * batch.tokens_each

    def _batch(self, places: list[int], step: int) -> TensorBatch:
        settings = self._settings
        draw = np.random.default_rng([self._settings.seed, _STEP_STREAM, step])
        records = list(map(self.training.record, places))
        captions = [
            drop_words(each["caption"], settings.caption_dropout, settings.word_dropout, draw) for each in records
        ]
        latents = torch.stack(list(map(self.training.latents, records)))
        return self._flow.batch(latents, captions, noise_levels(settings.noise, len(records), draw), draw)

    def _shuffled(self, epoch: int) -> list[list[int]]:
        draw = np.random.default_rng([self._settings.seed, _EPOCH_STREAM, epoch])
        return self.training.epoch(self._settings.batch_size, draw)


def _built(job: TrainJob) -> Path:
    """Build a randomly initialised pipeline if there is none yet, and return its folder.

    A new pipeline is kept with the checkpoints.
    """
    if not (folder := job.checkpoints / "start").exists():
        build(Design.read(job.rendering.tokenizer), ImageLayout.of(job.rendering), job.settings.seed, folder)
    return folder


def _frozen_files(source: Path) -> list[Path]:
    parts = [source / part for part in parts_of(source) if part != "transformer"]
    files = {path for part in parts for pattern in REVISION_FILES for path in part.glob(pattern)}
    return [source / PIPELINE_INDEX, *(path for path in files if path.suffix != ".py")]


def _drawing_defaults(job: TrainJob, buckets: Buckets, source: Path, *, is_new: bool) -> dict[str, Any]:
    """The default image size, sampling steps and classifier-free guidance that are saved with the version.

    Guidance needs a model that has also been trained without captions.
    """
    samples = job.settings_as(DiffusionTrain).samples or Samples()
    earlier = source / DRAWING
    width, height = max(buckets.by_size, key=lambda size: len(buckets.by_size[size]))
    was_unguided = is_new or (earlier.exists() and json.loads(earlier.read_bytes())["guidance"] == 1)
    guidance = 1.0 if was_unguided and not job.settings_as(DiffusionTrain).caption_dropout else samples.guidance
    return {"width": width, "height": height, "steps": samples.steps, "guidance": guidance}
