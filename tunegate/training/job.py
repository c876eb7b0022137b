"""What a method is asked to train, and what it answers. These values cross the process boundary as JSON."""

from pathlib import Path
from typing import Any, Self, TypeVar, get_args

import numpy as np
import pyarrow as pa
from pydantic import BaseModel, Field, field_serializer, field_validator

from tunegate.answers import AnyAnswers
from tunegate.answers.base import FreeText
from tunegate.config.metrics import JUDGE
from tunegate.config.models import Quantization
from tunegate.config.schema import Pipeline
from tunegate.config.training import AnyTrain, Train
from tunegate.data.examples import Rendering
from tunegate.data.split import Splits
from tunegate.gate.judge import Judge
from tunegate.models.base import Base
from tunegate.outcome import TrainingSummary
from tunegate.store import tables
from tunegate.store.files import Stored
from tunegate.store.home import Home

CURVES = "curves.json"
MAX_OOM_RETRIES = 3
OwnTrain = TypeVar("OwnTrain", bound=Train)


class _JobWithSettings(BaseModel):
    base: Base
    settings: AnyTrain

    @field_serializer("settings")
    def _with_its_class(self, settings: AnyTrain) -> tuple[str, dict[str, Any]]:
        return type(settings).__name__, settings.model_dump(mode="json")

    @field_validator("settings", mode="before")
    @classmethod
    def _of_its_class(cls, given: Any) -> Any:
        if isinstance(given, Train):
            return given
        name, values = given
        return next(kind for kind in get_args(AnyTrain) if kind.__name__ == name).model_validate(values)


class SizingJob(_JobWithSettings):
    """Asks how long an example may be, so that it can be both trained on and scored."""

    context: int
    longest_answer: int
    max_new_tokens: int | None
    """The gate's."""


class TrainJob(_JobWithSettings):
    rendering: Rendering
    examples: Path
    answers: AnyAnswers = FreeText()
    """The labels, for a method that has an output for each."""
    replayed: list[Path] = []
    """Further examples, in tables of one length. Each epoch adds one of them, in turn."""
    rate_factor: float = 1.0
    """Scales the learning rate, also one that the settings give."""
    watched: Path | None = None
    """Examples for early stopping and the search."""
    watched_beta: float | None = None
    """The beta of the loss on those. Losses under different betas cannot be compared."""
    pause_at: float | None = None
    """Stop at this share of the run with a checkpoint, or at 1 with the result, and measure the watched loss."""
    root: Path = Path()
    """The folder that a scorer's path starts at."""
    judge: Judge | None = None
    """If the judge gives the reward."""
    records: Path
    """The table of all records, which the examples refer to by id."""
    attachments: list[Path]
    cache: Path
    """The folder for work that later runs can use too."""
    start: Path | None = None
    """The folder of a version to continue."""
    longest: int
    oom_retries: int = 0
    """How often this job has run out of memory. Each retry asks for smaller passes."""
    heaviest: bool = False
    """Train only on what takes the most memory."""
    checkpoints: Path
    output: Path

    @classmethod
    def of(
        cls, pipeline: Pipeline, base: Base, rendering: Rendering, splits: Splits, checkpoints: Path, output: Path
    ) -> Self:
        return cls(
            base=base,
            rendering=rendering,
            settings=pipeline.train,
            examples=splits.train,
            answers=splits.learnt_answers() if pipeline.traits.is_classifier else FreeText(),
            watched=splits.watched,
            root=pipeline.root,
            judge=Judge.of(pipeline) if pipeline.train.reward_metric == JUDGE else None,
            records=splits.records.table,
            attachments=splits.records.attachments,
            cache=Home.of(pipeline).renderings,
            longest=splits.longest,
            checkpoints=checkpoints,
            output=output,
        )

    def settings_as(self, kind: type[OwnTrain]) -> OwnTrain:
        """The settings, for the method whose class this is."""
        assert isinstance(self.settings, kind)
        return self.settings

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
    measures: dict[str, float] = {}
    """The objective's own, such as the reward."""
    picture: Path | None = None


class Curves(Stored):
    """The training loop saves this beside the model, as CURVES."""

    losses: list[float] = Field(default_factory=list)
    """The training loss of each step."""
    watched: dict[int, float] = Field(default_factory=dict)
    """The loss on early stopping's rows after some of the steps."""
    measures: dict[str, list[float]] = Field(default_factory=dict, exclude_if=lambda measures: not measures)
    """The objective's own figures of each step."""


class Training(TrainingSummary):
    """How a candidate was trained."""

    tokens: int
    epoch_steps: int
    epoch_tokens: int
    longest: int
    """Tokens in an example."""
    learning_rate: float
    """0 if the steps are a solver's."""
    out_of_time: bool
    best_step: int | None = None
    """The step whose weights early stopping kept."""
    watched_loss: float | None = Field(None, exclude_if=lambda loss: loss is None)
    is_paused: bool = Field(False, exclude_if=lambda is_paused: not is_paused)
    """These two answer `TrainJob.pause_at`."""
    device: str
    precision: str
    avoids_fp16: bool = Field(False, exclude_if=lambda avoids: not avoids)
    """Whether that is fp32 on a GPU that has no bf16."""
    quantization: Quantization
    computation: str
    """`fused` and how, `packed`, or `plain` and why."""
    pass_tokens: int
    """The most tokens in one pass, unless one record has more."""
    activation_checkpointing: bool
    workers: int
    peak_memory_bytes: int
    estimated_memory_bytes: int | None = Field(None, exclude_if=lambda estimate: estimate is None)
    """The peak that a chat model's plan allowed for."""
