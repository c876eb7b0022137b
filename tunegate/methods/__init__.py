"""Training methods. Each says how a record becomes examples, what to train, and how to score a record.

A method is a module here and a line in `config/methods.py`. Methods import torch late, since most steps of a run need
none.
"""

from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from tunegate.config.schema import Pipeline
from tunegate.config.training import Train
from tunegate.data.examples import Rendering
from tunegate.data.render import Renderer
from tunegate.gate.metrics import Loss
from tunegate.methods.scoring import AnswerPair, ModelSpec, RowScore, ScoreJob
from tunegate.models.base import Base
from tunegate.training.job import Training, TrainJob

if TYPE_CHECKING:
    from tunegate.models.hardware import Device
    from tunegate.training.distributed import ProcessGroup
    from tunegate.training.recipe import Recipe


class Script(NamedTuple):
    """How a version is used where tunegate is not installed."""

    path: Path
    """The module that serves a version under MLflow."""
    libraries: tuple[str, ...]
    """The libraries that serving needs besides torch and transformers. The first of them loads the version."""
    task: Literal["text-generation", "text-classification", "text-to-image"]
    usage: Callable[[str, Base | None], str]
    """Makes the example for the model card, from the repository and an adapter's base model."""
    own_files: tuple[str, ...] = ()
    """The files of a model that only this module can load. They are shipped with it, its labels included."""

    def open(self, folder: Path) -> Any:
        """The version, as MLflow would load it."""
        inner = self.path.relative_to(Path(__file__).parents[2]).with_suffix("")
        return import_module(".".join(inner.parts))._load_pyfunc(str(folder))


class Method(Protocol):
    """The interface of the module `tunegate.methods.NAME`."""

    SCRIPT: Script

    def describe(self, pipeline: Pipeline) -> Rendering:
        """How the model reads a record. No weights are downloaded."""

    def pin(self, pipeline: Pipeline, rendering: Rendering) -> Base:
        """The exact model that training starts from."""

    def renderer(self, rendering: Rendering) -> Renderer: ...

    def make_recipe(self, job: TrainJob, device: "Device", group: "ProcessGroup") -> "Recipe | Training":
        """The model, its data, the objective and the weights that learn, for the training loop.

        A model that a solver fits needs no loop: it is saved at once, and the result says how that went.
        """

    def score(self, job: ScoreJob) -> None:
        """Score each request of the job, and store its results."""

    def row_scores(self, loss: Loss, base: Loss | None, settings: Train) -> dict[str, RowScore]:
        """The metrics in the method's `Traits.row_scores`, from a model's loss on one record."""

    def answer_pair(self, record: Any, baseline: Any, candidate: Any) -> AnswerPair:
        """A record beside two models' answers to it, for the report."""

    def load(self, served: ModelSpec) -> tuple[Any, Any]:
        """A version's model, ready for use, and its tokenizer."""


def method(name: str) -> Method:
    return import_module(f"{__name__}.{name}")
