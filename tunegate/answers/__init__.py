"""What an answer is: one label, a JSON object or free text. Code outside this package never asks which.

A kind is a subclass of `Answers` in a module here, an entry in `AnyAnswers`, and a value of `data.answers`.
"""

from collections.abc import Sequence
from typing import get_args

from tunegate.answers.base import FreeText
from tunegate.answers.json_objects import JsonObjects
from tunegate.answers.labels import Labels
from tunegate.records import Record

AnyAnswers = Labels | JsonObjects | FreeText
"""In the order in which `data.answers: auto` tries them."""
KINDS: dict[str, type[AnyAnswers]] = {kind().kind: kind for kind in get_args(AnyAnswers)}


def resolve_answers(setting: str, sample: Sequence[Record]) -> AnyAnswers:
    """The kind that `data.answers` names, or else the first that fits a sample of the records that have an answer."""
    if setting != "auto":
        return KINDS[setting]()
    return next(kind() for kind in KINDS.values() if kind.fits(sample)) if sample else FreeText()
