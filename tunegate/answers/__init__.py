"""What an answer is: a label, a set of labels, a JSON object or free text. No code outside this package asks which.

A kind is a subclass of `Answers` in a module here, an entry in `AnyAnswers`, and a value of `data.answers`.
"""

from collections.abc import Sequence
from typing import get_args

from tunegate.answers.base import FreeText
from tunegate.answers.json_objects import JsonObjects
from tunegate.answers.label_sets import LabelSets
from tunegate.answers.labels import Labels
from tunegate.errors import InputError
from tunegate.records import Record
from tunegate.wording import quoted

AnyAnswers = Labels | LabelSets | JsonObjects | FreeText
"""In the order in which `data.answers: auto` tries them."""
KINDS: dict[str, type[AnyAnswers]] = {kind().kind: kind for kind in get_args(AnyAnswers)}


def resolve_answers(setting: str, sample: Sequence[Record]) -> AnyAnswers:
    """The kind that `data.answers` names, or else the first that fits a sample of the records that have an answer."""
    if setting != "auto":
        return KINDS[setting]()
    return next(kind() for kind in KINDS.values() if kind.fits(sample)) if sample else FreeText()


def resolve_labels(setting: str, sample: Sequence[Record], *, is_training: bool) -> AnyAnswers:
    """The same for a classifier, which gives only labels. Rows that are only scored may be too few to tell by."""
    if setting != "auto":
        return KINDS[setting]()
    if LabelSets.are_listed(sample):
        return LabelSets()
    if is_training and (example := LabelSets.delimited_example(sample)):
        raise InputError(
            f"The answer {quoted(example, 60)} may be one label or several.\n"
            "Set data.answers: label_sets if it is several, and otherwise data.answers: labels."
        )
    if is_training and sample and not Labels.fits(sample):
        raise InputError(
            "The method classify takes labels, and too many of these answers are long or occur only once.\n"
            "Check data.columns. For several labels in a row, set data.answers: label_sets. For free text, set "
            "method: sft. To learn only the answers that repeat, set data.answers: labels."
        )
    return Labels()
