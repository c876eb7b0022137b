import numpy as np
import pytest
from scipy import stats

from tunegate.config.schema import Gate
from tunegate.gate.scores import Scores
from tunegate.gate.statistics import compare
from tunegate.gate.verdict import decide

NOISE = np.random.default_rng(0).normal(0, 0.05, (3, 40))


def scores(groups=None, weights=None, **losses):
    count = len(losses["candidate"])
    weights = np.ones(count) if weights is None else np.array(weights, float)
    groups = np.arange(count) if groups is None else np.array(groups)
    return Scores(groups, weights, {model: np.array(values, float) for model, values in losses.items()})


def around(candidate, champion, base=4.0):
    return scores(candidate=candidate + NOISE[0], champion=champion + NOISE[1], base=base + NOISE[2])


def test_the_bound_is_the_paired_t_bound_when_rows_weigh_the_same():
    found = around(1.0, 1.1)
    expected = stats.ttest_rel(found.losses["champion"], found.losses["candidate"], alternative="greater")
    assert compare(found, "champion", 0.95).at_least == pytest.approx(expected.confidence_interval(0.95).low)


def test_the_mean_is_weighted_by_tokens():
    assert scores(candidate=[1, 18], weights=[1, 9]).mean("candidate") == pytest.approx(1.9)


def test_rows_of_one_group_count_as_one_observation():
    losses = {"candidate": [1.0] * 40, "base": [1.5] * 20 + [0.9] * 20}
    assert decide(Gate(), scores(**losses)).passed
    assert not decide(Gate(), scores(groups=[0] * 20 + [1] * 20, **losses)).passed


def test_a_first_candidate_is_judged_against_the_base():
    verdict = decide(Gate(), scores(candidate=[1.0, 1.1, 0.9], base=[4.0, 4.2, 3.8]))
    assert verdict.passed
    assert verdict.reasons == ["loss fell from 4 (the base model) to 1 on 3 held-out rows"]
    assert verdict.metrics == {"candidate": {"loss": pytest.approx(1)}, "base": {"loss": pytest.approx(4)}}


def test_beating_the_base_is_not_enough():
    verdict = decide(Gate(), around(1.0, 0.5), champion=6)
    assert not verdict.passed
    assert verdict.reasons == ["loss rose from 0.515 (version 6) to 0.997 on 40 held-out rows"]


def test_beating_the_champion_is_not_enough():
    verdict = decide(Gate(), around(1.0, 2.0, base=0.5), champion=1)
    assert [check.passed for check in verdict.checks] == [True, False]


def test_a_gain_within_the_noise_is_rejected_and_says_how_many_rows_would_tell():
    found = around(1.0, 0.99)
    assert found.mean("candidate") < found.mean("champion")
    verdict = decide(Gate(), found, champion=1)
    assert not verdict.passed
    assert "too few to tell that from chance: about" in verdict.reasons[0]
    assert decide(Gate(confidence=None), found, champion=1).passed


def test_rounding_alone_is_no_improvement():
    found = scores(candidate=np.full(40, 1 - 1e-7), champion=np.ones(40), base=np.full(40, 4))
    assert decide(Gate(), found, champion=1).reasons == ["loss stayed at 1 (version 1) on 40 held-out rows"]


@pytest.mark.parametrize(("margin", "champion", "passes"), [(0.3, 1.2, False), (0.1, 1.2, True), (-0.2, 0.9, True)])
def test_the_margin_is_in_units_of_loss(margin, champion, passes):
    assert decide(Gate(min_improvement=margin), around(1.0, champion), champion=1).passed is passes


def test_a_negative_margin_does_not_excuse_losing_to_the_base():
    assert not decide(Gate(min_improvement=-1), scores(candidate=1.2 + NOISE[0], base=1 + NOISE[1])).passed


@pytest.mark.parametrize("model", ["candidate", "champion", "base"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_missing_or_infinite_score_never_promotes(model, value):
    found = around(1.0, 2.0)
    found.losses[model][3] = value
    verdict = decide(Gate(confidence=None), found, champion=1)
    assert not verdict.passed
    assert verdict.metrics[model] == {"loss": None}


def test_a_candidate_that_forgets_the_champions_rows_is_rejected():
    today, retained = around(0.3, 1.2), around(0.4, 0.2)
    assert decide(Gate(), today, champion=1, retained=around(0.22, 0.2)).passed
    assert decide(Gate(retention=None), today, champion=1, retained=retained).passed
    [reason] = decide(Gate(), today, champion=1, retained=retained).reasons
    assert "on 40 rows that it was judged on" in reason


@pytest.mark.parametrize("rows", [3, 10, 50])
def test_an_equal_candidate_is_promoted_no_more_often_than_the_confidence_allows(rows):
    draw, promoted = np.random.default_rng(rows), 0
    for _ in range(1000):
        weights = np.ceil(draw.lognormal(2, 1, rows))
        candidate, base = draw.lognormal(0, 1.5, (2, rows)) * weights
        promoted += decide(Gate(), scores(weights=weights, candidate=candidate, base=base)).passed
    assert promoted <= 60
