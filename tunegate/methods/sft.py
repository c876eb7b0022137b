"""Supervised fine-tuning."""

from typing import TYPE_CHECKING

from tunegate.config.training import Train
from tunegate.data.examples import Rendering
from tunegate.gate.metrics import Loss
from tunegate.gate.scores import LOSS, LOSS_PER_BYTE
from tunegate.methods.chat import SCRIPT, answer_pair, describe, load, pin
from tunegate.methods.scoring import RowScore, ScoreJob
from tunegate.training.job import TrainJob

if TYPE_CHECKING:
    from tunegate.methods.chat.examples import AnswerRenderer
    from tunegate.models.hardware import Device
    from tunegate.training.distributed import ProcessGroup
    from tunegate.training.recipe import Recipe

__all__ = ["SCRIPT", "answer_pair", "describe", "load", "make_recipe", "pin", "renderer", "row_scores", "score"]


def renderer(rendering: Rendering) -> "AnswerRenderer":
    from tunegate.methods.chat.examples import AnswerRenderer

    return AnswerRenderer(rendering)


def make_recipe(job: TrainJob, device: "Device", group: "ProcessGroup") -> "Recipe":
    from tunegate.methods.chat.objectives import NextToken
    from tunegate.methods.chat.recipe import chat_recipe

    return chat_recipe(job, device, group, objective=NextToken)


def score(job: ScoreJob) -> None:
    from tunegate.methods.chat.scoring import score_models

    score_models(job, renderer)


def row_scores(loss: Loss, base: Loss | None, settings: Train) -> dict[str, RowScore]:
    return {LOSS: (loss["total"], loss["tokens"]), LOSS_PER_BYTE: (loss["total"], loss["bytes"])}
