"""The rows that a version answers otherwise than the champion, for the person who decides on it."""

from typing import NamedTuple, Self

import numpy as np

from tunegate.evaluation.comparison import Comparison
from tunegate.gate.scores import CANDIDATE, CHAMPION
from tunegate.records import gist, record_of
from tunegate.store import tables
from tunegate.store.files import Stored
from tunegate.wording import excerpt

CHANGED_ANSWERS = "changed_answers.json"
"""In the MLflow run that has the report."""
_LISTED_ROWS, _CHARACTERS = 40, 600


class ChangedAnswer(NamedTuple):
    prompt: str
    expected: str
    before: str
    now: str


class ChangedAnswers(Stored):
    baseline: str
    rows: int | None = None
    changed: int | None = None
    """None if only some of the rows were answered."""
    answers: list[ChangedAnswer]
    """Those that have become wrong come first."""

    @classmethod
    def of(cls, comparison: Comparison) -> Self:
        baseline = f"version {comparison.champion.number}" if comparison.champion else comparison.base_name
        found, highlights = comparison.today.scored().predictions, comparison.highlights
        if not (found and CHAMPION in found.answers):
            cases = (
                [each for each in highlights.worse + highlights.better if not each.are_pictures] if highlights else []
            )
            answers = [ChangedAnswer(each.prompt, each.expected, each.baseline, each.candidate) for each in cases]
            return cls(baseline=baseline, answers=[each for each in answers if each.before != each.now])
        rows = list(tables.rows(tables.read(comparison.today.rows)))
        before, now = found.answers[CHAMPION], found.answers[CANDIDATE]
        changed = sorted(
            np.flatnonzero(before != now),
            key=lambda at: (before[at] != found.expected[at], now[at] != found.expected[at]),
        )
        texts = (
            (gist(record_of(rows[at]))[0], found.expected[at], before[at], now[at]) for at in changed[:_LISTED_ROWS]
        )
        answers = [ChangedAnswer(*(excerpt(text, _CHARACTERS) for text in each)) for each in texts]
        return cls(baseline=baseline, rows=len(rows), changed=len(changed), answers=answers)
