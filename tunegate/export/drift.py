"""Holds an export's losses against those of the adapter that was judged."""

import json
from contextlib import nullcontext
from itertools import islice
from pathlib import Path

import torch

from tunegate.data.examples import Rendered
from tunegate.errors import TunegateError
from tunegate.fastpath.losses import Model, Plain
from tunegate.methods.adapter.examples import AnswerRenderer
from tunegate.store import tables

_EXAMPLES = 16


class Yardstick:
    def __init__(self, tuned: Model, renderer: AnswerRenderer, records: Path, tolerance: float) -> None:
        rows = islice(tables.rows(tables.read(records)), _EXAMPLES)
        rendered = renderer.render([json.loads(row["record"]) for row in rows])
        self._examples = [each.examples[0] for each in rendered if isinstance(each, Rendered)]
        self._expected, self.tolerance = self._losses(tuned), tolerance
        with getattr(tuned, "disable_adapter", nullcontext)():
            self.effect = self.drift(tuned)
            """The drift of the base model alone."""

    def drift(self, model: Model) -> float:
        """Token by token, so that errors in both directions do not cancel."""
        return (self._losses(model) - self._expected).abs().mean().item()

    def insist(self, drift: float, what: str) -> float:
        if not drift <= self.tolerance:
            raise TunegateError(
                f"{what} is refused: its loss differs from the adapter's by {drift:.3g} a token, on "
                f"{len(self._examples)} held-out rows.\nThe tolerance is {self.tolerance:g} (publish.tolerance)."
            )
        return drift

    @torch.no_grad()
    def _losses(self, model: Model) -> torch.Tensor:
        return torch.cat(Plain("it is the reference")(model.eval(), self._examples))
