"""Chooses a label, or a set of them, with a linear head on a text encoder and on n-grams."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunegate.data.examples import Rendering
from tunegate.methods import Script
from tunegate.methods.chat import answer_pair
from tunegate.methods.classify.encoders import describe, pin
from tunegate.methods.classify.texts import TextRenderer
from tunegate.methods.scoring import ModelSpec, ScoreJob
from tunegate.methods.sft import row_scores
from tunegate.training.job import Training, TrainJob

if TYPE_CHECKING:
    from tunegate.models.hardware import Device
    from tunegate.training.distributed import ProcessGroup
    from tunegate.training.recipe import Recipe

__all__ = ["SCRIPT", "answer_pair", "describe", "load", "make_recipe", "pin", "renderer", "row_scores", "score"]
_USAGE = """import sys
from pathlib import Path
from huggingface_hub import snapshot_download

folder = snapshot_download({repo!r})
sys.path.append(folder)
from tunegate_classifier import Model

print(Model(Path(folder)).predict("Your message"))"""
SCRIPT = Script(
    Path(__file__).with_name("tunegate_classifier.py"),
    ("sentence-transformers", "scikit-learn", "peft"),
    "text-classification",
    lambda repo, _: _USAGE.format(repo=repo),
    own_files=("encoder.json", "head.safetensors", "scope.safetensors", "labels.json", "label_sets.json"),
)


def renderer(rendering: Rendering) -> TextRenderer:
    return TextRenderer()


def make_recipe(job: TrainJob, device: "Device", group: "ProcessGroup") -> "Recipe | Training":
    from tunegate.methods.classify.recipe import classifier_recipe

    return classifier_recipe(job, device, group)


def score(job: ScoreJob) -> None:
    from tunegate.methods.classify.scoring import score_models

    score_models(job)


def load(served: ModelSpec) -> tuple[Any, Any]:
    from tunegate.methods.classify.tunegate_classifier import Model

    assert served.weights
    model = Model(served.weights, served.base.id)
    return model, model.encoder.model.tokenizer
