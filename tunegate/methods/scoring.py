"""What a method is asked to score, and what it answers. These values cross the process boundary as JSON."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa
from pydantic import BaseModel

from tunegate.answers import AnyAnswers
from tunegate.answers.base import FreeText
from tunegate.data.examples import Rendering
from tunegate.models.base import Base
from tunegate.store import tables

RESULTS = tables.schema(id=pa.int64(), result=pa.string())
ScoreKind = Literal["loss", "answers", "confidences", "next_token"]
"""What is asked of a model. A `loss` is a `gate.metrics.Loss`, and `answers` are what `Method.answer_pair` takes.

For a chat model, the answers are a list of `gate.metrics.Answer`, and a `next_token` is the prompt's tokens with the
likeliest that may follow. `confidences` are answers too, and each that is constrained has its `log_probability`.
"""
RowScore = tuple[float, int]
"""A metric's total on one record, and the record's weight in the mean."""


class AnswerPair(BaseModel):
    prompt: str
    expected: str = ""
    baseline: str = ""
    candidate: str = ""
    are_pictures: bool = False
    """Whether `expected`, `baseline` and `candidate` are PNG files in base64."""


class ModelSpec(BaseModel):
    """A model as it is served and scored: with its own tokenizer, template, system prompt and kind of answer."""

    base: Base
    rendering: Rendering
    weights: Path | None
    """The folder of a version, which is an adapter or a full model. None for the base alone."""
    answers: AnyAnswers = FreeText()
    method: str | None = None
    """The method that made the version."""
    sets_aside_system_prompt: bool = False
    """Whether a conversation's own system prompt gives way to the one of training."""

    def as_loaded(self) -> "ModelSpec":
        """The same model as a base and at most an adapter. A full model is its own base."""
        if not (self.weights and (self.weights / "config.json").exists()):
            return self
        own = Base(
            id=str(self.weights),
            revision="",
            quantization="none",
            trust_remote_code=self.base.trust_remote_code,
            avoids_fp16=self.base.avoids_fp16,
        )
        return self.model_copy(update={"base": own, "weights": None})


class ScoreRequest(BaseModel):
    spec: ModelSpec
    kind: ScoreKind
    records: Path
    output: Path
    """The folder to store a table of RESULTS in. A record that the model cannot read has the result null."""

    def read(self) -> dict[int, Any]:
        return {row["id"]: json.loads(row["record"]) for row in tables.rows(tables.read(self.records))}

    def store_results(self, results: Mapping[int, Any]) -> None:
        ids = tables.keys(tables.read(self.records), "id").tolist()
        tables.store_rows(self.output, RESULTS, ({"id": id_, "result": json.dumps(results.get(id_))} for id_ in ids))


class ScoreJob(BaseModel):
    requests: list[ScoreRequest]
    attachments: list[Path] = []
    cache: Path | None = None
    """The folder for work that later jobs can use too. The worker fills it in."""
    max_new_tokens: int | None = None
    may_shard: bool = True
    """Whether several workers hold one model between them."""
    dry_run: bool = False
    """Score nothing, and only refuse what would not fit in memory."""
