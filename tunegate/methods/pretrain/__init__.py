"""Trains all of a language model on plain text: a Llama from scratch, or any decoder from a checkpoint."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunegate.config.training import Train
from tunegate.data.accounting import RowError
from tunegate.data.examples import Example, Rendered, Rendering, Shown
from tunegate.gate.metrics import Loss
from tunegate.gate.scores import BITS_PER_BYTE, LOSS, LOSS_PER_BYTE
from tunegate.methods import Script
from tunegate.methods.pretrain.design import describe, pin
from tunegate.methods.scoring import AnswerPair, ModelSpec, RowScore, ScoreJob
from tunegate.records import Record, gist
from tunegate.training.job import TrainJob

if TYPE_CHECKING:
    from tunegate.models.hardware import Device
    from tunegate.training.distributed import ProcessGroup
    from tunegate.training.recipe import Recipe

__all__ = ["SCRIPT", "answer_pair", "describe", "load", "make_recipe", "pin", "renderer", "row_scores", "score"]
SCRIPT = Script(
    Path(__file__).with_name("tunegate_text.py"),
    (),
    "text-generation",
    lambda repo, *_: f'from transformers import pipeline\n\nprint(pipeline("text-generation", {repo!r})("Your words"))',
)
_SHOWN_CHARACTERS = 400


class DocumentRenderer:
    """Only measures documents. Their tokenizer may not exist until the split has said what to train it on."""

    def render(self, records: list[Any]) -> list[Rendered | RowError]:
        return [Rendered([], length=record.get("tokens") or len(record["text"].encode())) for record in records]

    def show(self, record: Record, examples: list[Example]) -> list[Shown]:
        text = gist(record)[0]
        text = f"{text[:_SHOWN_CHARACTERS]}…" if len(text) > _SHOWN_CHARACTERS else text
        return [(text, [(0, len(text))])]


def renderer(rendering: Rendering) -> DocumentRenderer:
    return DocumentRenderer()


def make_recipe(job: TrainJob, device: "Device", group: "ProcessGroup") -> "Recipe":
    from tunegate.methods.pretrain.recipe import pretraining_recipe

    return pretraining_recipe(job, device, group)


def score(job: ScoreJob) -> None:
    from tunegate.methods.pretrain.scoring import score_models

    score_models(job)


def row_scores(loss: Loss, base: Loss | None, settings: Train) -> dict[str, RowScore]:
    total, size = loss["total"], loss["bytes"]
    return {BITS_PER_BYTE: (total / math.log(2), size), LOSS: (total, loss["tokens"]), LOSS_PER_BYTE: (total, size)}


def answer_pair(record: Any, baseline: dict[str, str], candidate: dict[str, str]) -> AnswerPair:
    if not candidate:
        return AnswerPair(prompt=gist(record)[0])
    return AnswerPair(
        prompt=candidate["prompt"],
        expected=candidate["expected"],
        baseline=baseline["text"],
        candidate=candidate["text"],
    )


def load(served: ModelSpec) -> tuple[Any, Any]:
    from tunegate.methods.pretrain.tunegate_text import TextGenerator

    assert served.weights
    writer = TextGenerator.open(served.weights)
    return writer.model, writer.tokenizer
