import numpy as np
import pytest
from scipy.special import expit, log_expit

from tunegate.answers.calibration import Calibration


def test_an_overconfident_model_gets_confidences_that_come_true():
    draw = np.random.default_rng(0)
    odds = draw.normal(6, 4, 4000).clip(-12, 12)
    right = draw.random(4000) < (truth := expit(0.4 * odds - 0.5))
    found = Calibration.fit(log_expit(odds[:2000]), right[:2000])
    assert list(map(found.confidence, log_expit(odds[2000:]))) == pytest.approx(truth[2000:], abs=0.05)


def test_a_few_rows_that_are_all_right_do_not_make_a_guess_look_sure():
    found = Calibration.fit(np.log(np.full(30, 0.99)), np.ones(30, bool))
    assert found.confidence(np.log(0.1)) < 0.2
    assert found.coverage[1].share == 1
    assert found.coverage[1].proven_precision == pytest.approx(0.05 ** (1 / 30))


def test_coverage_is_the_largest_share_that_a_threshold_keeps_precise():
    right = np.ones(200, bool)
    right[[50, *range(150, 200)]] = False
    found = Calibration.fit(log_probabilities := np.log(np.linspace(0.999, 0.3, 200)), right)
    assert [each.share for each in found.coverage] == [156 / 200, 150 / 200]
    assert found.coverage[1].threshold == pytest.approx(found.confidence(log_probabilities[149]))


def test_equal_confidences_are_handled_together_or_not_at_all():
    assert Calibration.fit(np.zeros(100), np.arange(100) < 90).coverage[0].share == 0
