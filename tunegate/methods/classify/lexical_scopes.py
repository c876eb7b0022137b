"""How familiar a message is to a language model, which has no encoder to tell that by.

With labels, that is the classifier's `Scope` on n-grams alone. JSON answers have no labels to take centroids of, and
their prompts are often a bare name or number. There, a message is unfamiliar if it has many unknown words.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tunegate.methods.classify.tunegate_classifier import BUCKETS, Floats, Scope, Sparse, Tensors, count_ngrams

_FEWEST_ROWS = 2  # with a known word, so that none is one person's name
_SHRINKAGE = 50  # in n-grams, so that a short message is never far from the usual


@dataclass(frozen=True)
class Vocabulary(Tensors):
    buckets: NDArray[np.int32]
    """The known words and pairs of words, hashed."""
    unknown_share: Floats
    """Of those in a message like the training rows."""
    usual: Floats
    """The familiarity of the training rows, each to the vocabulary of the others."""

    @classmethod
    def fit(cls, texts: Sequence[str]) -> Self:
        words = _words(texts)
        frequencies = np.bincount(words.indices, minlength=words.shape[1])
        known_without_it = np.flatnonzero(frequencies > _FEWEST_ROWS).astype(np.int32)
        share = np.isin(words.indices, known_without_it, invert=True).sum(keepdims=True) / max(1, words.nnz)
        left_out = cls(known_without_it, share.astype(np.float32), np.empty(0, np.float32))
        known = np.flatnonzero(frequencies >= _FEWEST_ROWS).astype(np.int32)
        return replace(left_out, buckets=known, usual=np.sort(left_out.lexical_familiarity(texts)))

    def lexical_familiarity(self, texts: Sequence[str]) -> Floats:
        """1 for a message with the usual share of unknown words, and less with more."""
        words = _words(texts)
        sizes = np.diff(words.indptr)
        unknown = np.bincount(
            np.repeat(np.arange(len(texts)), sizes), ~np.isin(words.indices, self.buckets), len(texts)
        )
        return np.asarray(1 - (unknown - self.unknown_share * sizes) / (sizes + _SHRINKAGE), np.float32)


_FILES: dict[type[Scope | Vocabulary], str] = {Scope: "scope.ngrams", Vocabulary: "scope.words"}
"""Safetensors, under names that no server takes for a shard of the weights."""


def scope_file(folder: Path, scope: Scope | Vocabulary) -> Path:
    return folder / _FILES[type(scope)]


def lexical_scope(folder: Path) -> Scope | Vocabulary | None:
    return next((kind.read(folder / name) for kind, name in _FILES.items() if (folder / name).exists()), None)


def _words(texts: Sequence[str]) -> Sparse:
    return count_ngrams(texts)[:, BUCKETS // 2 :]
