"""Retrain on a schedule. Ship only what is provably better."""

from tunegate import quiet as _quiet
from tunegate.api import load, predict, resolve, run
from tunegate.errors import AlreadyRunningError, InputError, TunegateError
from tunegate.outcome import Outcome, TrainingSummary

__all__ = [
    "AlreadyRunningError",
    "InputError",
    "Outcome",
    "TrainingSummary",
    "TunegateError",
    "load",
    "predict",
    "resolve",
    "run",
]

_quiet.switch_off_telemetry()
