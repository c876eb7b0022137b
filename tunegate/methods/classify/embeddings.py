"""Embeds texts through a cache, so that a run pays only for the rows that are new."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from tunegate.errors import InputError, brief
from tunegate.methods.classify.tunegate_classifier import Encoder, Floats
from tunegate.models.base import Base
from tunegate.records import key
from tunegate.store import tables
from tunegate.store.cache import cache_key
from tunegate.store.files import digest_files

_EMBEDDINGS = tables.schema(id=pa.int64(), vector=pa.list_(pa.float32()))
_TEXTS_IN_A_PART = 16_384  # an interrupted run keeps the parts that it has finished


@dataclass(frozen=True)
class CachedEncoder:
    """The model is loaded only if a text is missing from the cache."""

    base: Base
    prefix: str
    cache: Path
    device: str
    adapter: Path | None = None
    """A version's folder, which has an adapter if its encoder was tuned."""

    @property
    def description(self) -> dict[str, Any]:
        return self.base.model_dump(include={"id", "revision", "trust_remote_code"}) | {"prefix": self.prefix}

    @cached_property
    def encoder(self) -> Encoder:
        try:
            return Encoder(self.description, self.adapter, self.device)
        except (ValueError, KeyError, OSError) as error:
            if isinstance(error, OSError) and "model.safetensors" not in str(error):  # a download has failed
                raise
            raise InputError(f"model: {self.base.id} does not load as a text encoder: {brief(error)}") from error

    def __call__(self, texts: Sequence[str]) -> Floats:
        is_tuned = self.adapter and any(self.adapter.glob("adapter_*.safetensors"))
        tuned = digest_files(self.adapter, ["adapter_*.safetensors"]) if self.adapter and is_tuned else None
        folder = self.cache / cache_key("embeddings", self.base.revision, self.prefix, tuned, self.device)
        ids, parts = np.fromiter(map(key, texts), np.int64), tables.parts(folder)
        is_new = ~np.isin(ids, tables.keys(tables.read(*parts), "id") if parts else [])
        missing = np.flatnonzero(is_new)[np.unique(ids[is_new], return_index=True)[1]]
        for some in tables.chunks(missing.tolist(), _TEXTS_IN_A_PART):
            vectors = self.encoder.embed([texts[at] for at in some])
            lists = pa.ListArray.from_arrays(np.arange(0, vectors.size + 1, vectors.shape[1]), vectors.ravel())
            parts.append(tables.store(folder, _EMBEDDINGS, [pa.record_batch([ids[some], lists], schema=_EMBEDDINGS)]))
        table = tables.read(*parts)
        known, places = np.unique(tables.keys(table, "id"), return_index=True)
        chosen = table["vector"].take(places[np.searchsorted(known, ids)]).combine_chunks()
        return np.array(chosen.flatten()).reshape(len(ids), -1)
