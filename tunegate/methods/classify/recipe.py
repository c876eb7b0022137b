"""Trains a classifier: a head on the frozen encoder, or first an adapter on the encoder in the training loop.

The adapter learns under the head that was fitted on the frozen encoder. Afterwards the head is fitted anew. Its blend
stays that of the frozen encoder, since cross-validation would flatter an encoder that has trained on every fold.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tunegate.errors import InputError
from tunegate.methods.classify.embeddings import CachedEncoder
from tunegate.methods.classify.fitting import (
    Blend,
    Embed,
    TrainingSet,
    choose_blend,
    fit_head,
    fit_scope,
    without_encoder,
)
from tunegate.methods.classify.tunegate_classifier import ENCODER, HEAD, PROBE, SCOPE, Encoder, Head
from tunegate.models.hardware import Device
from tunegate.store import tables
from tunegate.training.distributed import ProcessGroup
from tunegate.training.job import CURVES, Curves, Training, TrainJob
from tunegate.training.recipe import Objective, Passes, Recipe
from tunegate.training.weights import AllWeights, LoraWeights

_TUNED_CHARACTERS = 4000  # of a text. The head that is fitted afterwards reads all of it.
_PASS_CHARACTERS, _CHARACTERS_A_TOKEN = 16_000, 4
_RATE_FACTOR = 0.3


def classifier_recipe(job: TrainJob, device: Device, group: ProcessGroup) -> Recipe | Training:
    frozen = CachedEncoder(job.base, job.rendering.own["prefix"], job.cache, device.kind)
    if len(job.answers.labels) < (1 if job.answers.are_sets else 2):
        raise InputError("A classifier needs two labels or more, each with several training rows. Add rows.")
    if job.settings.adapter:
        return _tuning_recipe(job, frozen, device, group)
    return group.on_main(lambda: _fit_on_frozen(job, frozen, device))


def _training_set(job: TrainJob, examples: Path, embed: Embed) -> TrainingSet:
    return TrainingSet.of(list(tables.rows(*job.rows_of(examples))), job.answers, embed)


def _save(folder: Path, rows: TrainingSet, blend: Blend, encoder: CachedEncoder) -> list[float]:
    """Fit the scope and the head, and write them. Returns the solver's curve."""
    scope = fit_scope(rows)
    head, losses = fit_head(rows, scope, blend)
    folder.mkdir(parents=True, exist_ok=True)
    scope.write(folder / SCOPE)
    replace(head, probe=encoder([PROBE])[0]).write(folder / HEAD)
    (folder / ENCODER).write_text(json.dumps(encoder.description, indent=2) + "\n")
    return losses


def _fit_on_frozen(job: TrainJob, encoder: CachedEncoder, device: Device) -> Training:
    started = perf_counter()
    rows = _training_set(job, job.examples, encoder)
    losses = _save(job.output, rows, choose_blend(rows), encoder)
    Curves(losses=losses).write(job.output / CURVES)
    tokens = sum(map(len, rows.texts)) // _CHARACTERS_A_TOKEN
    return Training(
        steps=len(losses),
        seconds=perf_counter() - started,
        resumed_from=None,
        tokens=tokens,
        epoch_steps=1,
        epoch_tokens=tokens,
        longest=job.longest // _CHARACTERS_A_TOKEN,
        learning_rate=0,
        out_of_time=False,
        device=device.kind,
        precision="float32",
        quantization="none",
        computation="L-BFGS on a frozen encoder",
        pass_tokens=tokens,
        activation_checkpointing=False,
        workers=1,
        peak_memory_bytes=device.peak_bytes(),
    )


@dataclass(frozen=True)
class _Batch:
    texts: list[str]
    targets: Tensor

    def __len__(self) -> int:
        return len(self.texts)


class _Batches:
    def __init__(self, job: TrainJob, rows: TrainingSet) -> None:
        self._rows, self._size = rows, job.settings.batch_size
        self._watched = _training_set(job, job.watched, without_encoder) if job.watched else None
        self._order = lru_cache(maxsize=1)(
            lambda epoch: np.random.default_rng([job.settings.seed, epoch]).permutation(len(rows.texts))
        )
        self.epoch_steps = -(-len(rows.texts) // self._size)
        self.epoch_tokens = self.tokens(_batch(rows, np.arange(len(rows.texts))))

    def at(self, step: int) -> _Batch:
        epoch, at = divmod(step, self.epoch_steps)
        return _batch(self._rows, self._order(epoch)[at * self._size : (at + 1) * self._size])

    def heaviest(self) -> _Batch:
        return _batch(self._rows, np.argsort(list(map(len, self._rows.texts)))[-self._size :])

    def watched(self) -> Iterator[_Batch]:
        assert self._watched
        for some in tables.chunks(np.flatnonzero(self._watched.folds >= 0), self._size):
            yield _batch(self._watched, some)

    def tokens(self, batch: _Batch) -> int:
        """An estimate, which serves only the rate that is shown."""
        return max(1, sum(map(len, batch.texts)) // _CHARACTERS_A_TOKEN)


def _batch(rows: TrainingSet, places: Any) -> _Batch:
    return _Batch([rows.texts[at][:_TUNED_CHARACTERS] for at in places], torch.from_numpy(rows.targets[places]).float())


class _EncoderWithHead(torch.nn.Module):
    def __init__(self, encoder: Encoder, head: Head) -> None:
        super().__init__()
        self._embed, self.encoder = encoder, encoder.model
        self.mean = torch.nn.Buffer(torch.tensor(head.mean))
        self.weights = torch.nn.Parameter(torch.tensor(head.embedding_weights))
        self.bias = torch.nn.Parameter(torch.tensor(head.bias))

    def forward(self, texts: list[str]) -> Tensor:
        return functional.normalize(self._embed(texts) - self.mean) @ self.weights + self.bias


@dataclass(frozen=True)
class _CrossEntropy(Objective[_Batch]):
    model: _EncoderWithHead
    are_sets: bool
    pass_characters: int
    device: Device
    group: ProcessGroup

    def losses(self, batch: _Batch) -> Iterator[Tensor]:
        size = max(1, min(self.pass_characters // max(map(len, batch.texts)), -(-len(batch) // self.group.size)))
        loss = functional.binary_cross_entropy_with_logits if self.are_sets else functional.cross_entropy
        for start, _ in self.group.share(range(0, len(batch), size)):
            with self.device.autocast():
                logits = self.model(batch.texts[start : start + size]).float()
            targets = batch.targets[start : start + size].to(logits.device)
            yield loss(logits, targets, reduction="sum") / len(batch)


def _tuning_recipe(job: TrainJob, frozen: CachedEncoder, device: Device, group: ProcessGroup) -> Recipe:
    from peft import LoraConfig, get_peft_model

    lora, encoder = job.settings.adapter, frozen.encoder
    assert lora
    if encoder.model.transformers_model is None:
        raise InputError(f"train.lora: {job.base.id} has static embeddings, and no layers to tune. Leave it out.")
    rows = _training_set(job, job.examples, frozen)
    blend = group.on_main(lambda: choose_blend(rows))
    head, _ = fit_head(rows, fit_scope(rows), Blend(np.array([1.0, 0, 0])))  # the first regression alone
    config = LoraConfig(
        target_modules="all-linear",
        exclude_modules=r"pooler\..*",
        r=lora.rank,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
    )
    torch.manual_seed(job.settings.seed)
    encoder.model.requires_grad_(False)
    adapted = get_peft_model(encoder.model.transformers_model, config)
    model = _EncoderWithHead(encoder, head).to(device.kind)

    def save(folder: Path) -> None:
        adapted.active_peft_config.base_model_name_or_path = job.base.id
        LoraWeights(job.settings).save(adapted, folder)
        tuned = replace(frozen, adapter=folder)
        _save(folder, replace(rows, embeddings=tuned(rows.texts)), blend, tuned)

    pass_characters = _PASS_CHARACTERS >> 2 * job.oom_retries
    longest = min(job.longest, _TUNED_CHARACTERS)
    return Recipe(
        model=model,
        objective=_CrossEntropy(model, rows.are_sets, pass_characters, device, group),
        weights=AllWeights(job.settings),  # an encoder is small, so a checkpoint has all of it
        batches=_Batches(job, rows),
        passes=Passes(longest // _CHARACTERS_A_TOKEN, "plain", pass_characters // _CHARACTERS_A_TOKEN, False),
        width=len(head.mean),
        rate_factor=_RATE_FACTOR,
        save=save,
        other_bytes=2 * head.ngram_weights.nbytes,
    )
