"""Examples are records as tokens, and a rendering is all that decides which tokens."""

from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import BaseModel

from tunegate.store.files import digest, digest_files

Shown = tuple[str, list[tuple[int, int]]]
"""An example as text, and the character spans that get a loss."""
# Everything but the weights: configuration, tokenizer, template and the model's own code.
DESCRIPTION_FILES = ("*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab.txt", "*.py")
SHORT_TOKENS = 1024
"""Examples of up to this length are never cut to fit the memory."""


@dataclass(frozen=True)
class Example:
    tokens: list[int]
    trained: list[bool]
    """Which tokens get a loss. Never the first, which nothing predicts."""

    def spans(self) -> list[tuple[bool, int, int]]:
        """The runs of trained and of untrained tokens, as (trained, start, end)."""
        found, start = [], 0
        for trained, run in groupby(self.trained):
            end = start + len(list(run))
            found.append((trained, start, end))
            start = end
        return found


@dataclass(frozen=True)
class Rendered:
    """The examples that one record became."""

    examples: list[Example]
    cut_at: int | None = None
    """How many messages were kept, if trailing turns had to go."""
    remarks: tuple[str, ...] = ()
    """Changes to the record that the user should hear of."""
    length: int = 0
    """The record's length, for a method that makes its examples only when it trains."""

    @property
    def longest(self) -> int:
        return max((len(example.tokens) for example in self.examples), default=self.length)


def examples_of(row: dict[str, Any]) -> list[Example]:
    """The examples in one row of a rendered table."""
    return [Example(tokens, trained) for tokens, trained in zip(row["tokens"], row["trained"], strict=True)]


def record_tokens(table: pa.Table) -> NDArray[np.int64]:
    """For each row of a rendered table, the tokens of all its examples."""
    counts = [
        np.bincount(each.value_parent_indices(), each.flatten().value_lengths(), len(each))
        for each in table["tokens"].chunks
    ]
    return np.concatenate(counts).astype(np.int64)


def longest_answer(table: pa.Table) -> int:
    """The most trained tokens that one example of a rendered table has."""
    examples = (chunk.flatten() for chunk in table["trained"].chunks)
    counts = (np.bincount(each.value_parent_indices().filter(each.flatten()), minlength=1) for each in examples)
    return max((int(each.max()) for each in counts), default=0)


class Rendering(BaseModel, frozen=True):
    tokenizer: Path
    """The folder that describes the model."""
    template: str | None = None
    """Replaces the tokenizer's own."""
    system_prompt: str | None = None
    max_length: int
    trust_remote_code: bool = False
    own: dict[str, Any] = {}
    """Further settings of the model and the data, which only the method reads."""

    def __hash__(self) -> int:
        return hash(self.model_dump_json())

    def digest(self) -> str:
        return digest([digest_files(self.tokenizer, DESCRIPTION_FILES), self.model_dump(exclude={"tokenizer"})])
