"""How long to train, and at what learning rate."""

import math
from dataclasses import dataclass
from typing import Self

from tunegate.config.training import Train

_RATE_TIMES_WIDTH = 1.2  # docs/training.md has the trial behind this


def auto_learning_rate(width: int) -> float:
    # The trial covers no narrower model, and the rule would give a toy one an absurd rate.
    return _RATE_TIMES_WIDTH / max(width, 128)


def planned_steps(settings: Train, epoch_steps: int) -> int:
    steps = math.ceil(round(settings.passes(epoch_steps) * epoch_steps, 6))
    return max(1, min(steps, settings.max_steps or steps))


def watching_interval(steps: int, epoch_steps: int) -> int:
    """The steps between early stopping's evaluations, unless they are set."""
    return max(1, min(steps // 10, epoch_steps))


@dataclass(frozen=True)
class RateSchedule:
    """Warm-up and cosine decay over whichever runs out first: the steps or the seconds."""

    peak: float
    steps: int
    seconds: float | None
    epoch_steps: int = 1
    warm_up: float = 0.1
    floor: float = 0.0

    @classmethod
    def of(cls, settings: Train, *, epoch_steps: int, width: int, rate_factor: float = 1.0) -> Self:
        peak = rate_factor * auto_learning_rate(width) if settings.learning_rate == "auto" else settings.learning_rate
        steps = planned_steps(settings, epoch_steps)
        return cls(peak, steps, settings.max_seconds, epoch_steps, settings.warm_up, settings.final_rate)

    def rate(self, done: int, elapsed: float) -> float:
        """The rate for the next step, taken at its midpoint so that neither the first nor the last is wasted."""
        progress = (done + 0.5) / self.steps
        if self.seconds and done:
            progress = min(1.0, max(progress, (elapsed + 0.5 * elapsed / done) / self.seconds))
        if progress < self.warm_up:
            return self.peak * progress / self.warm_up
        left = (1 + math.cos(math.pi * (progress - self.warm_up) / (1 - self.warm_up))) / 2
        return self.peak * (self.floor + (1 - self.floor) * left)

    def progress(self, done: int, elapsed: float) -> float:
        return max(done / self.steps, elapsed / self.seconds if self.seconds else 0)

    def out_of_time(self, done: int, elapsed: float) -> bool:
        """Whether one more average step would overrun the budget."""
        return self.seconds is not None and elapsed + elapsed / done > self.seconds

    def seconds_left(self, done: int, elapsed: float, per_step: float) -> float:
        left = (self.steps - done) * per_step
        return left if self.seconds is None else max(0.0, min(left, self.seconds - elapsed))
