"""The gate on answers that are labels or JSON objects."""

from dataclasses import replace

import numpy as np
import pytest
from scores import scored
from sklearn.metrics import f1_score, precision_recall_fscore_support

from tunegate.answers.labels import Labels
from tunegate.config.gate import Gate
from tunegate.gate.improvement import Evidence
from tunegate.gate.metrics import BUILT_IN, Turn
from tunegate.gate.scores import Predictions, RowScores
from tunegate.gate.verdict import decide


def answered(expected, **answers):
    """Rows with these answers, on which the candidate's loss is clearly the lowest."""
    expected, answers = np.array(list(expected), object), {m: np.array(list(own), object) for m, own in answers.items()}
    count, losses = len(expected), {"candidate": 0.3, "champion": 1, "base": 9}
    found = scored(**{model: [losses[model]] * count for model in {*answers, "base"}})
    right = {model: RowScores((own == expected) * 1.0, np.ones(count)) for model, own in answers.items()}
    shares = {(metric, model): own for metric in ("accuracy", "macro_f1") for model, own in right.items()}
    return replace(found, row_scores=found.row_scores | shares, predictions=Predictions(expected, answers))


def judge(today, **policy):
    champion = 6 if "champion" in today.predictions.answers else None
    return decide(Gate(**policy), Evidence(today, champion, answers=Labels()))


def test_a_first_model_that_has_learnt_only_the_form_of_the_labels_seldom_passes():
    draw, expected = np.random.default_rng(0), "abcdef" * 5
    assert sum(judge(answered(expected, candidate=draw.choice(list(expected), 30))).passed for _ in range(100)) <= 3
    [reason] = judge(answered("aaabbc" * 5, candidate="a" * 30)).reasons
    assert reason.startswith("accuracy is 50% on 30 held-out rows, and 50% by always answering “a”")


@pytest.mark.parametrize(("expected", "answers"), [("abcdef" * 5, "abcdaa" * 5), ("ab", "ab"), ("aaa", "aaa")])
def test_a_first_model_that_has_learnt_the_labels_passes_even_on_few_rows(expected, answers):
    assert judge(answered(expected, candidate=answers)).passed


def test_the_verdict_opens_with_the_accuracy():
    today = answered("ab" * 20, candidate="ab" * 19 + "aa", champion="ab" * 10 + "aa" * 10, base="x" * 40)
    assert judge(today).reasons[0] == (
        "accuracy is 98% (87% to 99.94%) against version 6's 75%, with 9 rows newly right and 0 newly wrong; "
        "loss fell from 1 (version 6) to 0.3 on 40 held-out rows"
    )
    assert judge(today, metric="accuracy").reasons[0].endswith("newly right and 0 newly wrong on 40 held-out rows")


def test_the_figures_by_label_are_those_of_scikit_learn():
    draw = np.random.default_rng(0)
    today = answered(draw.choice(list("abcd"), 60), candidate=draw.choice(list("abcx"), 60))
    pair, labels = (today.predictions.expected, today.predictions.answers["candidate"]), list("abcd")
    assert today.means()["candidate"]["macro_f1"] == pytest.approx(f1_score(*pair, labels=labels, average="macro"))
    precision, recall, f1, rows = precision_recall_fscore_support(*pair, labels=labels, zero_division=0)
    confusions, by_label = Labels().breakdowns(pair[0], {"Version 7": pair[1]})
    assert sorted(by_label.rows) == [
        [label, str(count), f"{sure:.0%}" if label != "d" else "never answered", f"{found:.0%}", f"{both:.0%}"]
        for label, count, sure, found, both in zip(labels, rows, precision, recall, f1, strict=True)
    ]
    wanted, given, count = confusions.rows[0]
    assert int(count) == ((pair[0] == wanted) & (pair[1] == given)).sum() > 1


def test_macro_f1_prefers_the_model_that_learns_a_rare_label():
    expected = "a" * 180 + "b" * 20
    today = answered(expected, candidate="a" * 160 + "b" * 40, champion="a" * 200, base="x" * 200)
    assert judge(today, metric="macro_f1").passed
    assert not judge(today, metric="accuracy").passed


def test_an_equal_model_seldom_passes_on_macro_f1():
    draw, expected = np.random.default_rng(0), np.array(list("aaaabbc" * 6))

    def noisy():
        return np.where(draw.random(42) < 0.3, draw.choice(list("abc"), 42), expected)

    trials = (answered(expected, candidate=noisy(), champion=noisy(), base="x" * 42) for _ in range(100))
    assert sum(judge(today, metric="macro_f1", wait=0).passed for today in trials) <= 6


@pytest.mark.parametrize(
    ("text", "fields", "accuracy"),
    [
        ('{"b": {"d": [1, 2], "c": true}, "a": 1.0}', 1, 1),
        ('{"a": 1, "b": {"c": 1, "d": [1, 2]}}', 2 / 3, 0),
        ('{"a": 1, "b": {"c": true, "d": [2, 1]}, "e": null}', 2 / 4, 0),
        ('{"a": "1"}', 0, 0),
        ('{"a": 1, "b": {"c": True, "d": [1, 2]}}', 0, 0),
        ("[" * 10**4, 0, 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_json_is_scored_field_by_field_whatever_the_order_of_the_keys(text, fields, accuracy):
    turn = Turn(text, '{"a": 1, "b": {"c": true, "d": [1, 2]}}', True, {"messages": []})
    assert (BUILT_IN["json_fields"](turn), BUILT_IN["accuracy"](turn)) == (pytest.approx(fields), accuracy)
