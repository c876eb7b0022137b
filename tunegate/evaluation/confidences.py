"""A version's constrained answers as the endpoint would judge them: with their confidence and their scope."""

import math
from collections.abc import Sequence
from pathlib import Path

from tunegate.answers.base import Answers, Evidenced
from tunegate.gate.metrics import Answer
from tunegate.gate.takeover import PASSED_ON
from tunegate.records import Chat


def evidenced(folder: Path, answered: Sequence[tuple[Chat, Answer]]) -> list[Evidenced]:
    """A classifier says how familiar a message is. For a language model, the n-grams in its folder do."""
    from tunegate.methods.classify.lexical_scopes import lexical_scope  # slow to import
    from tunegate.methods.classify.tunegate_classifier import text_of

    familiarities = [answer.get("familiarity", 0.0) for _, answer in answered]
    if answered and (scope := lexical_scope(folder)):
        familiarities = scope.lexical_familiarity([text_of(chat["messages"][:-1]) for chat, _ in answered]).tolist()
    return [
        Evidenced(
            own["text"], own["expected"], own.get("log_probability", -math.inf), familiarity, own.get("fields", {})
        )
        for (_, own), familiarity in zip(answered, familiarities, strict=True)
    ]


def usable_confidence(answers: Answers, given: Evidenced) -> float:
    """The confidence that a threshold is held against. No threshold lets through a message that is out of scope."""
    assert answers.calibration
    if answers.calibration.is_out_of_scope(given.familiarity):
        return PASSED_ON
    return answers.calibration.confidence(given.log_probability, given.familiarity)
