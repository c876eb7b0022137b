"""Kahneman-Tversky optimisation, which learns from single answers that are marked as good or as bad."""

from collections import Counter
from typing import TYPE_CHECKING

import numpy as np
from scipy.special import expit

from tunegate.config.training import Train
from tunegate.gate.metrics import Loss
from tunegate.gate.scores import CHOSEN_LOSS, LOSS, PREFERENCE_ACCURACY
from tunegate.methods.chat import SCRIPT, answer_pair, describe, load, pin
from tunegate.methods.dpo import share_of_a_win
from tunegate.methods.scoring import RowScore
from tunegate.methods.sft import renderer, score
from tunegate.records import records_of
from tunegate.store import tables
from tunegate.training.job import TrainJob

if TYPE_CHECKING:
    from tunegate.models.hardware import Device
    from tunegate.training.distributed import ProcessGroup
    from tunegate.training.recipe import Recipe

__all__ = ["SCRIPT", "answer_pair", "describe", "load", "make_recipe", "pin", "renderer", "row_scores", "score"]


def make_recipe(job: TrainJob, device: "Device", group: "ProcessGroup") -> "Recipe":
    """The KTO recipe. Good and bad answers are class-balanced, so the rarer mark gets the greater weight."""
    from tunegate.methods.chat.objectives import Kto
    from tunegate.methods.chat.recipe import chat_recipe
    from tunegate.training.recipe import Reference

    table, is_trained = job.rows_of(job.examples)
    marks = np.fromiter((record["is_good"] for record in records_of(table)), bool)
    counts = Counter(marks[is_trained].tolist())
    weights = {mark: counts.total() / (2 * max(1, counts[mark])) for mark in (True, False)}
    is_good = dict(zip(tables.keys(table, "id").tolist(), marks.tolist(), strict=True))
    return chat_recipe(job, device, group, objective=Kto, reference=Reference, is_good=is_good, weights=weights)


def row_scores(loss: Loss, base: Loss | None, settings: Train) -> dict[str, RowScore]:
    """One record's KTO loss, preference accuracy and, for a good answer, its loss. `base` is the reference.

    The loss leaves out KTO's KL term, which would make a row's score depend on the other rows.
    """
    assert base
    assert settings.kl_weight
    is_good = loss.get("is_expected", True)
    margin = (base["total"] - loss["total"]) * (1 if is_good else -1)
    return {
        LOSS: (float(expit(-settings.kl_weight * margin)), 1),
        PREFERENCE_ACCURACY: (share_of_a_win(margin), 1),
        CHOSEN_LOSS: (loss["total"], loss["tokens"]) if is_good else (0.0, 0),
    }
