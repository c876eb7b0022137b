"""A training that has finished is never done again."""

import pytest

from tunegate import InputError
from tunegate.pipeline import train
from tunegate.worker.trainer import Trainer


def test_a_candidate_whose_calibration_is_refused_is_finished_by_the_next_run(promoted, monkeypatch):
    def refuse(*arguments):
        raise InputError("The model does not fit for scoring.")

    with monkeypatch.context() as patched:
        patched.setattr(train, "calibrate", refuse)
        with pytest.raises(InputError, match="does not fit"):
            promoted.run(train__max_steps=3)
    [weights] = promoted.home.work.glob("*/trained/adapter_model.safetensors")
    trained = weights.read_bytes()
    monkeypatch.delattr(Trainer, "train")
    assert promoted.run(train__max_steps=3).trained == 2
    version = promoted.home.version(2)
    assert ((version / weights.name).read_bytes() == trained, (version / "labels.json").exists()) == (True, True)
