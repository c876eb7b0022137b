"""Supervised fine-tuning of a LoRA adapter. Imports are late, because rendering needs no trainer."""

from collections.abc import Callable

from tunegate.data.render import Renderer
from tunegate.methods.jobs import ScoreJob, Step, Training, TrainJob
from tunegate.templates.spec import Rendering


def renderer(rendering: Rendering) -> Renderer:
    from tunegate.methods.sft.examples import SftRenderer

    return SftRenderer(rendering)


def train(job: TrainJob, report: Callable[[Step], None]) -> Training:
    from tunegate.methods.sft.training import train_adapter

    return train_adapter(job, report)


def score(job: ScoreJob) -> None:
    from tunegate.methods.sft.scoring import score_contenders

    score_contenders(job)
