"""How many of people's corrections a version has taken to heart. It has trained on them, so this decides nothing."""

from typing import NamedTuple

import numpy as np

from tunegate.data.ingest import Records
from tunegate.evaluation.evaluator import Evaluator
from tunegate.records import has_expected_answer, record_of
from tunegate.store import tables

_MOST_ROWS, _MOST_TEXTS = 500, 30  # free text is slow to write


class CorrectionScores(NamedTuple):
    corrections: int
    tried: int
    right: dict[str, int]
    """By the model."""


def score_corrections(evaluator: Evaluator, records: Records, models: list[str]) -> CorrectionScores | None:
    table = tables.read(records.table)
    ids = tables.keys(table, "id")
    is_correction = np.isin(ids, records.correction_ids())
    corrections = [row for row in tables.rows(table, is_correction) if has_expected_answer(record_of(row))]
    if not corrections:
        return None
    rows = sorted(corrections, key=lambda row: row["id"])[
        : _MOST_ROWS if records.answers.is_structured else _MOST_TEXTS
    ]
    results = evaluator.results({(model, "answers"): rows for model in models})
    right = {
        model: sum(records.answers.agree(own[-1]["text"], own[-1]["expected"]) for own in found.values() if own)
        for (model, _), found in results.items()
    }
    return CorrectionScores(len(corrections), len(rows), right)
