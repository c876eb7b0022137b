"""The DPO loss, against the weights that training started from. P counts pairs.

A pair's margin is the log-probability of its chosen answer less that of its rejected one.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from tunegate.config.training import Train
from tunegate.fastpath.losses import Losses, Model
from tunegate.methods.adapter.objective import Objective, Records
from tunegate.training.crew import ALONE, Crew

_REFERENCE = "reference_margins.json"


class Preference(Objective):
    rate_factor = 0.1
    examples_at_once = 2

    def __init__(self, model: Model, losses: Losses, settings: Train, crew: Crew = ALONE) -> None:
        super().__init__(model, losses, settings, crew)
        self._start = {weight: weight.detach().clone() for weight in self.weights}
        self._reference: dict[int, float] = {}

    def parts(self, records: Records) -> Iterator[Tensor]:
        assert self.settings.beta
        self._consult_reference([pair for pair in records if pair.id not in self._reference])
        for pairs, weight in self.passes(records):
            margins_P = self._margins(pairs)
            reference_P = margins_P.new_tensor([self._reference[pair.id] for pair in pairs])
            yield -functional.logsigmoid(self.settings.beta * (margins_P - reference_P)).sum() * weight / len(records)

    def save(self, checkpoint: Path) -> None:
        (checkpoint / _REFERENCE).write_text(json.dumps(list(self._reference.items())))

    def load(self, checkpoint: Path) -> None:
        self._reference = dict(json.loads((checkpoint / _REFERENCE).read_bytes()))

    def _consult_reference(self, unseen: Records) -> None:
        """It reads a pair when that first comes up, so a run that is cut short pays for no more."""
        own: dict[int, float] = {}
        with self._as_reference():
            for pairs, _ in self.passes(unseen):
                own.update(zip([pair.id for pair in pairs], self._margins(pairs).tolist(), strict=True))
        for found in self.crew.gather(own):
            self._reference |= found

    def _margins(self, pairs: Records) -> Tensor:
        chosen_P, rejected_P = torch.stack([each.sum() for each in self.read(pairs)]).view(-1, 2).unbind(1)
        return rejected_P - chosen_P

    @contextmanager
    def _as_reference(self) -> Iterator[None]:
        now, was_training = {weight: weight.data for weight in self._start}, self.model.training
        try:
            for weight, start in self._start.items():
                weight.data = start
            self.model.eval()
            with torch.no_grad():
                yield
        finally:
            for weight, data in now.items():
                weight.data = data
            self.model.train(was_training)
