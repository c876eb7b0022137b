"""What a method is asked to do, and what it answers. These values cross the process boundary as JSON."""

from pathlib import Path

from pydantic import BaseModel

from tunegate.config.schema import Quantization, Train
from tunegate.models.base import Base
from tunegate.outcome import TrainingSummary
from tunegate.templates.spec import Rendering


class TrainJob(BaseModel):
    base: Base
    rendering: Rendering
    settings: Train
    examples: Path
    longest: int
    checkpoints: Path
    output: Path


class Step(BaseModel):
    step: int
    max_steps: int
    loss: float
    learning_rate: float
    tokens_per_second: float
    """Tokens of the step's examples, shared prefixes counted each time."""
    peak_memory_bytes: int
    seconds_left: float


class Training(TrainingSummary):
    """How a candidate was trained."""

    tokens: int
    learning_rate: float
    out_of_time: bool
    device: str
    precision: str
    quantization: Quantization
    computation: str
    """`packed`, or `plain` and why."""
    peak_memory_bytes: int


class Contender(BaseModel):
    """A model to score, which reads each record through its own tokenizer, template and system prompt."""

    base: Base
    rendering: Rendering
    adapter: Path | None


class ScoreJob(BaseModel):
    contenders: dict[str, Contender]
    records: Path
    output: Path
