"""What a method is asked to do, and what it answers. These values cross the process boundary as JSON."""

import json
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import pyarrow as pa
from pydantic import BaseModel, Field

from tunegate.config.models import Quantization
from tunegate.config.schema import Pipeline
from tunegate.config.training import Train
from tunegate.data.split import Sides
from tunegate.models.base import Base
from tunegate.outcome import TrainingSummary
from tunegate.store import tables
from tunegate.store.files import Stored
from tunegate.store.home import Home
from tunegate.templates.spec import Rendering

CURVES = "curves.json"
MOST_SQUEEZE = 3
RESULTS = tables.schema(id=pa.int64(), result=pa.string())
Kind = Literal["loss", "answers"]
"""The result for a record is the JSON of a `gate.metrics.Loss`, or of what the method's `exhibit` takes.

For a method whose answers are measured, that is a list of `gate.metrics.Answer`.
"""
Reading = tuple[float, int]
"""A metric's total on one record, and the record's weight in the mean."""


class Script(NamedTuple):
    """What serves a version under MLflow, where tunegate may not be installed."""

    path: Path
    libraries: tuple[str, ...]
    """Besides torch and transformers."""
    usage: str = ""
    """For a whole model's card: how to load it from `{repo}` without the script."""

    def open(self, folder: Path) -> Any:
        """The version, as MLflow would load it."""
        inner = self.path.relative_to(Path(__file__).parents[2]).with_suffix("")
        return import_module(".".join(inner.parts))._load_pyfunc(str(folder))


class Exhibit(BaseModel):
    prompt: str
    expected: str = ""
    rival: str = ""
    candidate: str = ""
    are_pictures: bool = False
    """Whether the last three are PNG files in base64."""


class TrainJob(BaseModel):
    base: Base
    rendering: Rendering
    settings: Train
    examples: Path
    watched: Path | None = None
    """Examples for early stopping."""
    records: Path
    """Those that the examples were made of, and others."""
    attachments: list[Path]
    cache: Path
    """For folders of work that later runs can use too."""
    start: Path | None = None
    """The folder of a version to continue."""
    longest: int
    squeeze: int = 0
    """How often this job has run out of memory, up to MOST_SQUEEZE. Each time asks for smaller passes."""
    heaviest: bool = False
    """Train only on what takes the most memory."""
    checkpoints: Path
    output: Path

    @classmethod
    def of(
        cls, pipeline: Pipeline, base: Base, rendering: Rendering, sides: Sides, checkpoints: Path, output: Path
    ) -> Self:
        return cls(
            base=base,
            rendering=rendering,
            settings=pipeline.train,
            examples=sides.train,
            watched=sides.watched,
            records=sides.records.table,
            attachments=sides.records.attachments,
            cache=Home.of(pipeline).renderings,
            longest=sides.longest,
            checkpoints=checkpoints,
            output=output,
        )

    def rows_of(self, examples: Path) -> tuple[pa.Table, tables.Mask]:
        """The table of records, and which of its rows these examples stand for."""
        table = tables.read(self.records)
        return table, np.isin(tables.keys(table, "id"), tables.keys(tables.read(examples), "id"))


class Step(BaseModel):
    step: int
    max_steps: int
    loss: float
    learning_rate: float
    tokens_per_second: float
    """Tokens of the step's examples, shared prefixes counted each time."""
    peak_memory_bytes: int
    seconds_left: float
    early_stopping_loss: float | None = None
    picture: Path | None = None


class Curves(Stored):
    """A method saves this beside the model, as CURVES."""

    losses: list[float] = Field(default_factory=list)
    """Of each step."""
    watched: dict[int, float] = Field(default_factory=dict)
    """The loss on early stopping's rows after some of the steps."""


class Training(TrainingSummary):
    """How a candidate was trained."""

    tokens: int
    epoch_steps: int
    epoch_tokens: int
    longest: int
    """Tokens in an example."""
    learning_rate: float
    out_of_time: bool
    best_step: int | None = None
    """The step whose weights early stopping kept."""
    device: str
    precision: str
    quantization: Quantization
    computation: str
    """`fused` and how, `packed`, or `plain` and why."""
    pass_tokens: int
    """The most tokens in one pass, unless one record has more."""
    activation_checkpointing: bool
    workers: int
    peak_memory_bytes: int


class Contender(BaseModel):
    """A model to score, which reads each record through its own tokenizer, template and system prompt."""

    base: Base
    rendering: Rendering
    weights: Path | None
    """The folder of a version, which is an adapter or a whole model. None for the base alone."""


class Assignment(BaseModel):
    contender: Contender
    kind: Kind
    records: Path
    output: Path
    """The folder to store a table of RESULTS in. A record that the model cannot read has the result null."""

    def read(self) -> dict[int, Any]:
        return {row["id"]: json.loads(row["record"]) for row in tables.rows(tables.read(self.records))}

    def hand_in(self, results: Mapping[int, Any]) -> None:
        ids = tables.keys(tables.read(self.records), "id").tolist()
        tables.store_rows(self.output, RESULTS, ({"id": id_, "result": json.dumps(results.get(id_))} for id_ in ids))


class ScoreJob(BaseModel):
    assignments: list[Assignment]
    attachments: list[Path] = []
    max_new_tokens: int | None = None
