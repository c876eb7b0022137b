"""Where a version's answers are wrong, if they are labels or JSON objects."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from tunegate.answers.base import Answers, Breakdown
from tunegate.data.accounting import place
from tunegate.evaluation.evaluator import StoredScores
from tunegate.gate.scores import CANDIDATE, CHAMPION
from tunegate.records import gist, record_of
from tunegate.store import tables
from tunegate.wording import excerpt

_LISTED_ROWS = 200


class WrongRow(NamedTuple):
    place: str
    prompt: str
    expected: str
    answer: str
    champion_answer: str | None


@dataclass(frozen=True)
class Mistakes:
    rows: int
    wrong: int
    wrong_rows: list[WrongRow]
    """The first of them. Those that the champion gets right come first."""
    breakdowns: list[Breakdown]

    @classmethod
    def of(cls, stored: StoredScores, answers: Answers, names: dict[str, str]) -> Self | None:
        """`names` has each model's name in the report."""
        found = stored.scored().predictions
        if found is None or not answers.is_structured:
            return None
        rows = list(tables.rows(tables.read(stored.rows)))
        champion = found.answers.get(CHAMPION)
        wrong = np.flatnonzero(found.answers[CANDIDATE] != found.expected).tolist()
        wrong.sort(key=lambda at: champion is not None and champion[at] != found.expected[at])

        def wrong_row(at: int) -> WrongRow:
            texts = gist(record_of(rows[at]))[0], found.expected[at], found.answers[CANDIDATE][at]
            prompt, expected, answer = (excerpt(text, 600) for text in texts)
            theirs = None if champion is None else excerpt(champion[at], 600)
            return WrongRow(place(rows[at]["source"], rows[at]["line"]), prompt, expected, answer, theirs)

        given = {names[model]: found.answers[model] for model in (CANDIDATE, CHAMPION) if model in found.answers}
        return cls(
            rows=len(rows),
            wrong=len(wrong),
            wrong_rows=list(map(wrong_row, wrong[:_LISTED_ROWS])),
            breakdowns=[each for each in answers.breakdowns(found.expected, given) if each.rows],
        )
