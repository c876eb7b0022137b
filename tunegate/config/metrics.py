"""The names of the metrics, and what each needs in order to be measured."""

import re
from collections.abc import Iterable
from typing import Annotated

from pydantic import AfterValidator

LIKELIHOODS = ("loss", "bits_per_byte", "preference_accuracy", "chosen_loss")
"""The metrics that come from reading a record. All others come from writing an answer."""
JUDGE = "judge"
OF_THE_ANSWER_ALONE = (JUDGE, "json_valid", "stop_rate")
ANSWER_METRICS = (
    *("exact_match", "accuracy", "micro_f1", "macro_f1", "field_f1", "token_f1", "rouge_l"),
    *("json_valid", "json_fields", "tool_call_match", "stop_rate"),
)
SHARES = (*ANSWER_METRICS, JUDGE, "preference_accuracy")
METRICS = tuple(dict.fromkeys(["loss", *ANSWER_METRICS, JUDGE, *LIKELIHOODS]))


def needs_generation(metrics: Iterable[str]) -> bool:
    """Whether a model must write answers to be scored on these metrics."""
    return any(metric not in LIKELIHOODS for metric in metrics)


def needs_expected_answer(metric: str) -> bool:
    """A scorer may do without one."""
    return ":" not in metric and metric not in OF_THE_ANSWER_ALONE


def known_metric(name: str) -> str:
    if name not in METRICS and not re.fullmatch(r".+\.py:\w+", name):
        raise ValueError(f"should be one of {', '.join(METRICS)}, or a scorer as in file.py:function")
    return name


MetricName = Annotated[str, AfterValidator(known_metric)]
