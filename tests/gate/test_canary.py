import numpy as np
import pytest

from tunegate.gate.canary import judge_canary


def trials(champion, canary, share, length, count=400, answered=(1, 1)):
    """`champion` and `canary` are the chances of a good score, and `answered` those of any score."""
    draw = np.random.default_rng(0)
    for _ in range(count):
        arms = draw.random(length) < share
        scores = draw.random(length) < np.where(arms, canary, champion)
        is_scored = draw.random(length) < np.where(arms, answered[1], answered[0])
        yield judge_canary(np.column_stack([arms, np.full(length, share), scores])[is_scored], 0.95)


@pytest.mark.parametrize("share", [0.1, 0.5])
@pytest.mark.parametrize("rate", [0.5, 0.95, np.linspace(0.3, 0.9, 4000)], ids=["even", "high", "drifting"])
def test_an_equal_canary_seldom_wins_however_long_it_is_watched(rate, share):
    assert np.mean([each.verdict == "better" for each in trials(rate, rate, share, 4000)]) <= 0.05


def test_an_equal_canary_seldom_wins_if_its_answers_are_scored_less_often():
    assert np.mean([each.verdict == "better" for each in trials(0.8, 0.8, 0.2, 4000, answered=(1, 0.5))]) <= 0.05


@pytest.mark.parametrize("share", [0.1, 0.5])
@pytest.mark.parametrize("rate", [0.6, 0.8, 0.95])
def test_a_canary_that_is_ten_points_worse_is_stopped_within_500_scores(rate, share):
    results = list(trials(rate, rate - 0.1, share, 3000))
    assert np.median([sum(each.counts) if each.verdict == "worse" else np.inf for each in results]) <= 500


def test_a_better_canary_wins():
    assert np.mean([each.verdict == "better" for each in trials(0.8, 0.9, 0.1, 4000)]) >= 0.9


@pytest.mark.parametrize("observed", [[], [(True, 0.5, 1.0)] * 500, [(True, 0.5, 1.0), (False, 0.5, 1.0)] * 500])
def test_scores_that_show_no_difference_decide_nothing(observed):
    assert judge_canary(observed, 0.95).verdict is None
