"""The recipe for pretraining: next-token prediction with all weights, on windows of a token file."""

import json
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import GenerationConfig

from tunegate.data.kinds.documents import token_type
from tunegate.errors import InputError
from tunegate.methods.pretrain.corpus import Corpus, token_files
from tunegate.methods.pretrain.design import Options, has_tokenizer
from tunegate.methods.pretrain.model import add_dropout, open_model, open_tokenizer, token_losses, train_bpe
from tunegate.methods.pretrain.tunegate_text import added_bos
from tunegate.models.base import SCRATCH
from tunegate.models.hardware import Device
from tunegate.store.files import atomic
from tunegate.training.distributed import ProcessGroup
from tunegate.training.job import TrainJob
from tunegate.training.micro_batches import MeanLoss, TensorBatch
from tunegate.training.recipe import Recipe
from tunegate.training.weights import AllWeights

_TOKENIZER_BYTES = 6 * 2**20


def pretraining_recipe(job: TrainJob, device: Device, group: ProcessGroup) -> Recipe:
    options = Options.model_validate(job.rendering.own)
    tokenizer_folder = group.on_main(lambda: _tokenizer_folder(job, options))
    tokenizer = open_tokenizer(tokenizer_folder) if tokenizer_folder else None
    model = _model(job, options, tokenizer, device)
    bos = added_bos(tokenizer)
    vocabulary = model.get_input_embeddings().num_embeddings
    weights = AllWeights(job.settings)
    files = group.on_main(lambda: token_files(job, tokenizer, vocabulary))
    windows = Windows(job, device, *(np.memmap(file, token_type(vocabulary), "r") for file in files))
    objective = MeanLoss(
        model, lambda own, batch: token_losses(own, batch.tensors["windows"], bos).mean(1), job, device, group
    )

    def save(folder: Path) -> None:
        if tokenizer:
            tokenizer.save_pretrained(folder)
        if tokenizer and job.base.id == SCRATCH:
            end = tokenizer.eos_token_id
            model.generation_config = GenerationConfig(bos_token_id=end, eos_token_id=end, pad_token_id=end)
        weights.save(model, folder)

    return Recipe(
        model=model,
        objective=objective,
        weights=weights,
        batches=windows,
        passes=objective.fit(
            windows.heaviest(), lambda: model.activation_checkpointing_enable({"use_reentrant": False})
        ),
        width=model.config.get_text_config().hidden_size,
        rate_factor=0.4 if job.base.id == SCRATCH and not job.start else 0.05,
        save=save,
        other_bytes=_TOKENIZER_BYTES,
    )


class Windows:
    """Batches of windows of the model's context length. Each epoch cuts the text at other places."""

    def __init__(
        self, job: TrainJob, device: Device, tokens: NDArray[Any], watched: NDArray[Any] | None = None
    ) -> None:
        self._tokens, self._watched, self._device = tokens, watched, device
        self._context, self._size, self._seed = job.rendering.max_length, job.settings.batch_size, job.settings.seed
        self._count = len(tokens) // self._context
        if not self._count:
            raise InputError(
                f"The training side has {len(tokens):,} tokens, which is less than one window of "
                f"{self._context:,}.\nAdd text, or lower model.context."
            )
        self.epoch_steps, self.epoch_tokens = -(-self._count // self._size), self._count * self._context
        self._starts = lru_cache(maxsize=1)(self._shuffled_starts)

    def at(self, step: int) -> TensorBatch:
        epoch, at = divmod(step, self.epoch_steps)
        starts = self._starts(epoch)[at * self._size : (at + 1) * self._size]
        return self._batch(self._tokens.take(starts[:, None] + np.arange(self._context + 1), mode="wrap"))

    def heaviest(self) -> TensorBatch:
        return self.at(0)

    def watched(self) -> Iterator[TensorBatch]:
        assert self._watched is not None
        length = min(self._context, len(self._watched) - 1)
        starts = np.arange(0, len(self._watched) - length, length)
        for at in range(0, len(starts), self._size):
            yield self._batch(self._watched[starts[at : at + self._size, None] + np.arange(length + 1)])

    def tokens(self, batch: TensorBatch) -> int:
        return len(batch) * batch.tokens_each

    def _shuffled_starts(self, epoch: int) -> Any:
        draw = np.random.default_rng([self._seed, epoch])
        return draw.permutation(self._count) * self._context + draw.integers(self._context)

    def _batch(self, windows: NDArray[Any]) -> TensorBatch:
        tensor = torch.from_numpy(windows.astype(np.int64)).to(self._device.kind)
        return TensorBatch({"windows": tensor}, windows.shape[1] - 1)


def _model(job: TrainJob, options: Options, tokenizer: Any, device: Device) -> Any:
    needed = max(options.ids_below or 0, len(tokenizer or []))
    end = tokenizer.eos_token_id if tokenizer else None
    design = {"vocab_size": needed, "bos_token_id": end, "eos_token_id": end}
    model = open_model(job.base, job.start, job.rendering.tokenizer, device, seed=job.settings.seed, **design)
    if (size := options.ids_below or needed) > (vocabulary := model.get_input_embeddings().num_embeddings):
        key = "data.vocab_size" if options.ids_below else "The tokenizer's size"
        raise InputError(f"{key} is {size:,}, and the model has {vocabulary:,} tokens.")
    if options.dropout:
        add_dropout(model, options.dropout)
    return model


def _tokenizer_folder(job: TrainJob, options: Options) -> Path | None:
    """The folder of the tokenizer, which is trained first for a model from scratch. None for bare token ids.

    A new BPE is kept with the checkpoints, since their weights mean nothing under another tokenizer.
    """
    if has_tokenizer(described := job.start or job.rendering.tokenizer):
        return described
    if options.ids_below:
        return None
    if job.base.id != SCRATCH:
        raise InputError(f"model: {job.base.id} has no tokenizer. Save the model's own beside it.")
    if not (folder := job.checkpoints / "tokenizer").exists():
        size = json.loads((described / "config.json").read_bytes())["vocab_size"]
        with atomic(folder) as partial:
            train_bpe(Corpus(*job.rows_of(job.examples)).sample(size), size).save_pretrained(partial)
    return folder
