"""The held-out rows that improved and worsened most, with both models' answers."""

import numpy as np
from pydantic import BaseModel

from tunegate.evaluation.examiner import Examiner
from tunegate.evaluation.papers import Marked, Row, record_of
from tunegate.gate.findings import ROUNDING
from tunegate.gate.metrics import Answer, turns_of
from tunegate.gate.scores import CANDIDATE, LOSS, Exam, Values, is_loss
from tunegate.store import tables

_EACH_WAY = 4
_CHARACTERS = 1200


class Case(BaseModel):
    place: str
    prompt: str
    expected: str
    rival_answer: str
    candidate_answer: str
    rival_score: float
    candidate_score: float


class Showcase(BaseModel):
    metric: str
    better: list[Case]
    worse: list[Case]


def pick_showcase(examiner: Examiner, marked: Marked, metric: str, rival: str) -> Showcase:
    exam, rows = marked.exam(), list(tables.rows(tables.read(marked.rows)))
    shown = exam.scores(metric, CANDIDATE, rival).metric
    scores = {model: _by_row(exam, shown, model) for model in (CANDIDATE, rival)}
    gains = (scores[CANDIDATE] - scores[rival]) * (-1 if is_loss(shown) else 1)
    # Many rows tie on a metric that is 0 or 1, and the loss then says which moved most.
    order = np.lexsort((_by_row(exam, LOSS, rival) - _by_row(exam, LOSS, CANDIDATE), gains)).tolist()
    worse = [at for at in order if gains[at] < -ROUNDING][:_EACH_WAY]
    better = [at for at in reversed(order) if gains[at] > ROUNDING][:_EACH_WAY]
    answers = examiner.results({(model, "answers"): [rows[at] for at in worse + better] for model in scores})

    def case(at: int) -> Case:
        row = rows[at]
        texts = _side_by_side(row, answers[rival, "answers"][row["id"]], answers[CANDIDATE, "answers"][row["id"]])
        return Case(
            place=f"{row['source']}:{row['line']}",
            rival_score=scores[rival][at],
            candidate_score=scores[CANDIDATE][at],
            **{name: text if len(text) <= _CHARACTERS else f"{text[:_CHARACTERS]}…" for name, text in texts.items()},
        )

    return Showcase(metric=shown, better=list(map(case, better)), worse=list(map(case, worse)))


def _by_row(exam: Exam, metric: str, model: str) -> Values:
    totals, weights = exam.readings[metric, model]
    means: Values = totals / np.where(weights > 0, weights, np.nan)
    return means


def _side_by_side(row: Row, before: list[Answer], after: list[Answer]) -> dict[str, str]:
    """The first turn that the two models answer differently, or else the last."""
    record = record_of(row)
    if not after:
        return {"prompt": record["text"], "expected": "", "rival_answer": "", "candidate_answer": ""}
    pairs = list(zip(turns_of(record, before), turns_of(record, after), strict=True))
    old, new = next(((old, new) for old, new in pairs if old.text != new.text), pairs[-1])
    return {
        "prompt": new.chat["messages"][-2]["content"],
        "expected": new.expected,
        "rival_answer": old.text + "…" * (not old.stopped),
        "candidate_answer": new.text + "…" * (not new.stopped),
    }
