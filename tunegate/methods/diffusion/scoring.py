"""Scores diffusion models: the loss on held-out pictures, all with the same noise, and drawings of their captions."""

import json
import logging
from typing import Any

import torch

from tunegate.data.accounting import RowError
from tunegate.errors import brief, is_out_of_memory
from tunegate.gate.metrics import Loss
from tunegate.methods.diffusion import model
from tunegate.methods.diffusion.flow_matching import FlowMatching
from tunegate.methods.diffusion.latents import as_tensor, encoded
from tunegate.methods.diffusion.layout import ImageLayout
from tunegate.methods.diffusion.tunegate_picture import DRAWING, ImageGenerator, as_png
from tunegate.methods.scoring import ModelSpec, ScoreJob
from tunegate.models.base import SCRATCH
from tunegate.models.hardware import choose_device
from tunegate.store.attachments import Attachments

logger = logging.getLogger(__name__)
_THUMBNAIL = (256, 256)


def score_models(job: ScoreJob) -> None:
    attachments = Attachments(job.attachments)
    for request in job.requests:
        scorer = _PictureScorer(request.spec, attachments)
        work = scorer.loss if request.kind == "loss" else scorer.pictures
        request.store_results({id_: work(record) for id_, record in request.read().items()})
        del scorer, work  # before the next model is loaded


class _PictureScorer:
    def __init__(self, spec: ModelSpec, attachments: Attachments) -> None:
        self._device = choose_device()
        self._attachments = attachments
        self._layout = ImageLayout.of(spec.rendering)
        version = spec.rendering.tokenizer
        is_untrained = spec.base.id == SCRATCH and not spec.weights
        folder = version if is_untrained else spec.weights or model.folder_of(spec.base)
        self._pipe = model.open_pipeline(folder, self._device)
        if is_untrained:
            model.forget(self._pipe)
        self._flow = FlowMatching(self._pipe)
        self._generator = ImageGenerator(self._pipe, json.loads((version / DRAWING).read_bytes()), self._device.dtype)

    @torch.no_grad()
    def loss(self, record: Any) -> Loss | None:
        """Each picture counts as one, whatever its size."""
        try:
            batch = self._flow.fixed(self._latents(record), record["caption"], record["attachment"])
        except RowError:
            return None
        with self._device.autocast():
            return Loss(total=self._flow.losses(self._pipe.transformer, batch).mean().item(), tokens=1, bytes=0)

    def pictures(self, record: Any) -> dict[str, str]:
        width, height = self._layout.size(record)
        seed = record["attachment"] % 2**32
        try:
            drawn = self._generator.generate(record["caption"], width=width, height=height, seed=seed)
            found = {"expected": self._generator.decode(self._latents(record)), "drawn": drawn}
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            logger.warning("The report goes without some pictures: %s", brief(error))
            return {}
        for picture in found.values():
            picture.thumbnail(_THUMBNAIL)
        return {name: as_png(picture) for name, picture in found.items()}

    def _latents(self, record: Any) -> torch.Tensor:
        content = self._attachments[record["attachment"]]
        size = self._layout.size(record)
        return as_tensor(content if "latents" in record else encoded(content, size, self._pipe.vae))
