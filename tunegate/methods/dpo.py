"""Direct preference optimisation."""

from typing import TYPE_CHECKING

import numpy as np

from tunegate.config.training import DpoTrain, Train
from tunegate.data.examples import Rendering
from tunegate.gate.metrics import Loss
from tunegate.gate.scores import CHOSEN_LOSS, LOSS, PREFERENCE_ACCURACY
from tunegate.methods.chat import SCRIPT, answer_pair, describe, load, pin
from tunegate.methods.scoring import RowScore, ScoreJob
from tunegate.training.job import TrainJob

if TYPE_CHECKING:
    from tunegate.methods.chat.examples import PairRenderer
    from tunegate.models.hardware import Device
    from tunegate.training.distributed import ProcessGroup
    from tunegate.training.recipe import Recipe

__all__ = ["SCRIPT", "answer_pair", "describe", "load", "make_recipe", "pin", "renderer", "row_scores", "score"]

_TIE = 1e-3  # in nats. Packing changes the order of sums, so two copies of one model differ a little.


def renderer(rendering: Rendering) -> "PairRenderer":
    from tunegate.methods.chat.examples import PairRenderer

    return PairRenderer(rendering)


def make_recipe(job: TrainJob, device: "Device", group: "ProcessGroup") -> "Recipe":
    from tunegate.methods.chat.objectives import Preference
    from tunegate.methods.chat.recipe import chat_recipe
    from tunegate.methods.chat.trl_losses import TrlPreference
    from tunegate.training.recipe import Reference

    objective = Preference if job.settings_as(DpoTrain).loss == "sigmoid" else TrlPreference
    return chat_recipe(job, device, group, objective=objective, reference=Reference)


def score(job: ScoreJob) -> None:
    from tunegate.methods.chat.scoring import score_models

    score_models(job, renderer)


def row_scores(loss: Loss, base: Loss | None, settings: Train) -> dict[str, RowScore]:
    """One record's DPO loss, preference accuracy and loss on the chosen answer.

    `base` is the reference. A check's own rows need not be pairs, and then have no weight in a pair's metrics.
    """
    assert base
    assert settings.kl_weight
    chosen = {CHOSEN_LOSS: (loss["total"], loss["tokens"])}
    if "rejected" not in loss:
        return chosen | {LOSS: (0.0, 0), PREFERENCE_ACCURACY: (0.0, 0)}
    margin = (loss["rejected"] - loss["total"]) - (base["rejected"] - base["total"])
    own = float(np.logaddexp(0, -settings.kl_weight * margin))
    return chosen | {LOSS: (own, 1), PREFERENCE_ACCURACY: (share_of_a_win(margin), 1)}


def share_of_a_win(margin: float) -> float:
    return 0.5 if abs(margin) <= _TIE else float(np.heaviside(margin, 0))  # NaN stays NaN
