"""Group relative policy optimisation, which learns from a reward on the model's own answers."""

from typing import TYPE_CHECKING

from tunegate.config.training import Train
from tunegate.gate.metrics import Loss
from tunegate.methods import sft
from tunegate.methods.chat import SCRIPT, answer_pair, describe, load, pin
from tunegate.methods.scoring import RowScore
from tunegate.methods.sft import renderer, score
from tunegate.training.job import TrainJob

if TYPE_CHECKING:
    from tunegate.models.hardware import Device
    from tunegate.training.distributed import ProcessGroup
    from tunegate.training.recipe import Recipe

__all__ = ["SCRIPT", "answer_pair", "describe", "load", "make_recipe", "pin", "renderer", "row_scores", "score"]


def make_recipe(job: TrainJob, device: "Device", group: "ProcessGroup") -> "Recipe":
    from tunegate.methods.chat.recipe import chat_recipe
    from tunegate.methods.chat.rollouts import Grpo, Reward
    from tunegate.training.recipe import Reference

    return chat_recipe(job, device, group, objective=Grpo, reference=Reference, reward=Reward(job))


def row_scores(loss: Loss, base: Loss | None, settings: Train) -> dict[str, RowScore]:
    """The loss on the expected answer, which is only reported. A row that has none gets no weight."""
    found = sft.row_scores(loss, base, settings)
    return found if loss.get("is_expected", True) else dict.fromkeys(found, (0.0, 0))
