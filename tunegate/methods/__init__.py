"""Training methods. Each says how a record becomes examples, how to train, and how to score a record.

A method is a package here and a line in `config/methods.py`. Its imports are late, since most steps need no torch.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any, Protocol

from tunegate.config.schema import Pipeline
from tunegate.config.training import Train
from tunegate.data.render import Renderer
from tunegate.gate.metrics import Loss
from tunegate.methods.assignments import Contender, Exhibit, Reading, ScoreJob
from tunegate.methods.script import Script
from tunegate.models.base import Base
from tunegate.templates.spec import Rendering
from tunegate.training.job import Step, Training, TrainJob


class Method(Protocol):
    """What the package `tunegate.methods.NAME` provides."""

    SCRIPT: Script

    def describe(self, pipeline: Pipeline) -> Rendering:
        """How the model reads a record. No weights are downloaded."""

    def pin(self, pipeline: Pipeline, rendering: Rendering) -> Base:
        """The exact model that training starts from."""

    def renderer(self, rendering: Rendering) -> Renderer: ...

    def train(self, job: TrainJob, report: Callable[[Step], None]) -> Training:
        """Train, resuming from `job.checkpoints` if it can, and save the model into `job.output`."""

    def score(self, job: ScoreJob) -> None:
        """Store the results of each assignment."""

    def readings(self, own: Loss, base: Loss | None, settings: Train) -> dict[str, Reading]:
        """The readings that its traits list, from a model's result on one record."""

    def exhibit(self, record: Any, rival: Any, candidate: Any) -> Exhibit:
        """A record beside two models' answers to it, for the report."""

    def load(self, served: Contender) -> tuple[Any, Any]:
        """A version's model, ready for use, and its tokenizer."""


def method(name: str) -> Method:
    return import_module(f"{__name__}.{name}")
