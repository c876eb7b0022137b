"""The held-out rows that improved and worsened most, with both models' answers."""

import numpy as np
from pydantic import BaseModel

from tunegate.data.accounting import place
from tunegate.evaluation.evaluator import Evaluator, StoredScores
from tunegate.gate.findings import ROUNDING
from tunegate.gate.scores import CANDIDATE, CHAMPION, LOSS, ScoredSet, is_loss
from tunegate.gate.verdict import has_worsened
from tunegate.methods import Method
from tunegate.methods.scoring import AnswerPair
from tunegate.records import record_of
from tunegate.store import tables
from tunegate.store.tables import Values

_EACH_WAY = 4
_CHARACTERS = 1200


class Case(AnswerPair):
    place: str
    baseline_score: float
    candidate_score: float
    reason: str | None = None
    """The judge's reason, if the judge is the metric."""
    is_bad: bool = False
    """Whether `expected` is in fact an answer that is marked as bad."""


class Highlights(BaseModel):
    metric: str
    better: list[Case]
    worse: list[Case]


def pick_highlights(
    evaluator: Evaluator,
    method: Method,
    stored: StoredScores,
    metric: str,
    baseline: str,
    *,
    most_better: int = _EACH_WAY,
) -> Highlights:
    scored = stored.scored()
    rows = list(tables.rows(tables.read(stored.rows)))
    shown = scored.scores(metric, CANDIDATE, baseline).metric
    scores = {model: _by_row(scored, shown, model) for model in (CANDIDATE, baseline)}
    gains = (scores[CANDIDATE] - scores[baseline]) * (-1 if is_loss(shown) else 1)
    # Many rows tie on a metric that is 0 or 1, and the loss then says which moved most.
    order = np.lexsort((_by_row(scored, LOSS, baseline) - _by_row(scored, LOSS, CANDIDATE), gains)).tolist()
    worse = [at for at in order if gains[at] < -ROUNDING][:_EACH_WAY]
    better = [at for at in reversed(order) if gains[at] > ROUNDING][:most_better]
    answers = evaluator.results({(model, "answers"): [rows[at] for at in worse + better] for model in scores})
    reasons = (
        {each["id"]: each["reason"] for each in tables.rows(tables.read(stored.reasons))} if stored.reasons else {}
    )

    def case(at: int) -> Case:
        row = rows[at]
        found = method.answer_pair(
            record_of(row), *(answers[model, "answers"][row["id"]] for model in (baseline, CANDIDATE))
        )
        texts = found.model_dump(include={"prompt"} if found.are_pictures else None, exclude={"are_pictures"})
        cut = {name: f"{text[:_CHARACTERS]}…" for name, text in texts.items() if len(text) > _CHARACTERS}
        return Case(
            place=place(row["source"], row["line"]),
            baseline_score=scores[baseline][at],
            candidate_score=scores[CANDIDATE][at],
            reason=reasons.get(row["id"]),
            is_bad=record_of(row).get("is_good") is False,
            **found.model_dump() | cut,
        )

    return Highlights(metric=shown, better=list(map(case, better)), worse=list(map(case, worse)))


def pick_forgotten(evaluator: Evaluator, method: Method, retained: StoredScores, allowance: float) -> Highlights | None:
    """The worst of the rows that the champion was judged on, if the candidate loses more there than it may."""
    if has_worsened(retained.scored(), CHAMPION, allowance):
        return pick_highlights(evaluator, method, retained, LOSS, CHAMPION, most_better=0)
    return None


def _by_row(scored: ScoredSet, metric: str, model: str) -> Values:
    totals, weights = scored.row_scores[metric, model]
    means: Values = totals / np.where(weights > 0, weights, np.nan)
    return means
