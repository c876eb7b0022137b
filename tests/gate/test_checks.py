import numpy as np
import pytest
from scores import around, judge, scored

from tunegate.gate.scores import RowScores, ScoredSet


def winning(candidate, champion=None, teams=None):
    """A candidate whose loss is clearly the best, with these right and wrong answers."""
    count = len(candidate)
    answers = scored("exact_match", teams=teams, candidate=candidate, champion=champion or candidate, base=[0] * count)
    losses = scored(candidate=[1] * count, champion=[2] * count, base=[4] * count)
    return ScoredSet(answers.title, answers.groups, answers.row_scores | losses.row_scores, answers.slice_values)


@pytest.mark.parametrize(
    ("limits", "reason"),
    [
        ({"min": 0.8, "max": 0.8, "max_regression": 0.1}, None),
        ({"min": 0.85}, "exact match is 0.8 on 10 held-out rows, below the minimum of 0.85"),
        ({"max": 0.5}, "exact match is 0.8 on 10 held-out rows, above the maximum of 0.5"),
        (
            {"max_regression": 0.05},
            "exact match fell from 0.9 (version 6) to 0.8 on 10 held-out rows, more than max_regression allows (0.05)",
        ),
    ],
)
def test_a_check_holds_the_measured_value_against_each_limit(limits, reason):
    verdict = judge(winning([1] * 8 + [0] * 2, [1] * 9 + [0]), checks=[{"metric": "exact_match", **limits}])
    assert verdict.passed if reason is None else verdict.reasons == [reason]


def test_small_losses_against_each_champion_cannot_add_up():
    check = {"metric": "loss", "data": "general.jsonl", "max_regression": 0.1}

    def week(candidate, champion):
        return judge(
            around(1, 2), check_sets=around(candidate, champion, 2.0, title="rows of general.jsonl"), checks=[check]
        )

    assert week(2.08, 2.0).passed
    [reason] = week(2.16, 2.08).reasons
    assert "(the base model)" in reason
    assert "on 40 rows of general.jsonl" in reason


def test_a_check_with_no_row_to_measure_fails():
    check = {"metric": "loss", "data": "general.jsonl", "max": 9}
    verdict = judge(
        around(1, 2), check_sets=scored(candidate=[], champion=[], base=[], title="rows of it"), checks=[check]
    )
    assert verdict.reasons == ["loss can be measured on none of the rows of it"]


@pytest.mark.parametrize("limit", [{"min": 0.8}, {"max_regression": 0.2}])
def test_one_broken_slice_fails_a_check_that_the_whole_passes(limit):
    labels = [f"team {n}" for n in range(10) for _ in range(12)]
    today, check = winning([0] * 12 + [1] * 108, [1] * 120, labels), {"metric": "exact_match", **limit}
    assert judge(today, checks=[check]).passed
    [reason] = judge(today, checks=[check | {"by": "team"}]).reasons
    assert "on 12 held-out rows where team is “team 0”" in reason
    assert reason.endswith("(failed: 1 of 10 slices)")


def test_slices_too_small_to_fail_do_not_hide_a_failure_of_the_whole():
    today = winning([1, 0] * 20, teams=[str(n // 2) for n in range(40)])
    whole, sliced = judge(today, checks=[{"metric": "exact_match", "min": 0.8, "by": "team"}]).findings[-2:]
    assert (whole.passed, sliced.passed) == (False, True)
    assert sliced.reason.endswith("(20 of them may, on too few rows to tell)")


def test_a_slice_that_misses_the_limit_on_too_few_rows_is_unclear():
    today = winning([0] * 10 + [0] + [1] * 29, teams=["broken"] * 10 + ["small"] + ["sound"] * 29)
    sliced = judge(today, checks=[{"metric": "exact_match", "min": 0.8, "by": "team"}]).findings[-1]
    assert {part.name: part.result for part in sliced.slices} == {
        "broken": "failed",
        "small": "unclear",
        "sound": "passed",
    }


def test_a_slice_whose_losses_cannot_be_compared_after_a_change_of_tokenizer_fails_by_name():
    today = around(1, 2, teams=["reasons"] + ["plain"] * 39)
    for model in ("candidate", "champion", "base"):
        totals, is_new = today.row_scores["loss", model].totals, model != "champion"
        today.row_scores["loss", model] = RowScores(totals, np.full(40, 2.0 if is_new else 3.0))
        today.row_scores["loss_per_byte", model] = RowScores(totals, np.array([9 if is_new else 10] + [10] * 39))
    verdict = judge(today, checks=[{"metric": "loss", "max_regression": 0.1, "by": "team"}])
    [reason] = verdict.reasons
    assert (verdict.passed, "cannot be compared on the held-out rows where team is “reasons”" in reason) == (
        False,
        True,
    )


def test_many_small_slices_raise_few_false_alarms():
    draw, labels = np.random.default_rng(0), [str(n // 5) for n in range(200)]
    check = {"metric": "exact_match", "min": 0.8, "by": "team"}
    todays = [winning(list(draw.random(200) < 0.8), teams=labels) for _ in range(100)]
    assert sum(not judge(today, checks=[check]).findings[-1].passed for today in todays) <= 5
    assert sum(not judge(today, checks=[check], confidence=None).findings[-1].passed for today in todays[:10]) == 10
