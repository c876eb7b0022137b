"""What other steps ask of a frozen encoder in a worker: embeddings, and the answers of a simple classifier."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from pydantic import BaseModel

from tunegate.answers import AnyAnswers
from tunegate.models.base import Base
from tunegate.store import tables

if TYPE_CHECKING:
    from tunegate.methods.classify.fitting import Embed


class EncoderJob(BaseModel):
    encoder: tuple[Base, str] | None
    """The encoder and its prefix."""
    cache: Path
    texts: list[str]


class EmbeddingJob(EncoderJob):
    output: Path
    """The .npy file to write."""


class BaselineJob(EncoderJob):
    answers: AnyAnswers
    training_rows: Path


def embed(job: EmbeddingJob) -> None:
    with job.output.open("wb") as file:
        np.save(file, _encoder(job)(job.texts))


def baseline_answers(job: BaselineJob) -> list[str]:
    """What `method: classify` would answer to the texts."""
    from tunegate.methods.classify.fitting import TrainingSet, fit_classifier

    encoder = _encoder(job)
    rows = TrainingSet.of(list(tables.rows(tables.read(job.training_rows))), job.answers, encoder)
    return [each.answer for each in fit_classifier(rows).classify(job.texts, encoder(job.texts))]


def _encoder(job: EncoderJob) -> "Embed":
    from tunegate.methods.classify.embeddings import CachedEncoder
    from tunegate.methods.classify.fitting import without_encoder
    from tunegate.models.hardware import choose_device

    return CachedEncoder(*job.encoder, job.cache, choose_device().kind) if job.encoder else without_encoder
