"""The proof of a threshold, the watch on it, and the verdict that goes by the share taken over."""

import numpy as np
import pytest
from scipy.stats import binom

from tunegate.config.servers import Fallback
from tunegate.gate.takeover import PASSED_ON, Proof, Sample, fewest_messages, prove, watch

TERMS = Proof(fallback="big", max_disagreement=0.05, confidence=0.95)


def calibrated(draw, count):
    """Confidences that are even from 0 to 1, and true. At a threshold t, (1 - t)² / 2 of all requests differ."""
    confidences = draw.random(count)
    return confidences, draw.random(count) > confidences


def watching(proof, confidences, differs):
    return watch(
        proof,
        np.arange(1.0, len(differs) + 1),
        Sample.of_distinct(confidences, differs),
        np.full(len(differs), proof.threshold),
    )


def test_the_threshold_is_the_lowest_that_the_binomial_bound_allows():
    confidences, differs = calibrated(np.random.default_rng(0), 1000)
    proof = prove(Sample.of_distinct(confidences, differs), TERMS)
    errors = (differs & (confidences >= proof.threshold)).sum()
    assert binom.cdf(errors, 1000, 0.05) <= 0.025 < binom.cdf(errors + 1, 1000, 0.05)
    assert differs[confidences < proof.threshold][confidences[confidences < proof.threshold].argmax()]
    assert (proof.share, proof.disagreement) == ((confidences >= proof.threshold).mean(), errors / 1000)


@pytest.mark.parametrize("count", [100, 1000])
def test_a_proven_threshold_seldom_breaks_its_bound(count):
    draw = np.random.default_rng(1)
    thresholds = np.array(
        [prove(Sample.of_distinct(*calibrated(draw, count)), TERMS).threshold or 1 for _ in range(600)]
    )
    assert 0 < ((1 - thresholds) ** 2 / 2 > 0.05).mean() < 0.04


def test_too_few_messages_prove_nothing_and_the_proof_says_how_many_would():
    needed = fewest_messages(0.05, 0.95)
    few, enough = (prove(Sample.of_distinct(np.ones(n), np.zeros(n, bool)), TERMS) for n in (needed - 1, needed))
    assert (few.threshold, enough.share) == (None, 1)
    assert f"needs {needed} messages" in str(few)


def test_repeats_and_trained_messages_count_against_a_version_and_never_for_it():
    def proven(messages, differs, is_new=True):
        sample = Sample(np.ones(len(messages)), differs, messages, np.full(len(messages), is_new))
        return prove(sample, TERMS).threshold is not None

    distinct, repeated = np.arange(3000), np.minimum(np.arange(3000), 40)
    right = np.zeros(3000, bool)
    assert (proven(distinct, right), proven(repeated, right), proven(distinct, right, False)) == (True, False, False)
    one_common = np.minimum(distinct, 500)
    assert proven(one_common, distinct < 5)
    assert not proven(one_common, distinct < 50), "a common right answer must not dilute the wrong ones"
    assert not proven(one_common, one_common == 500), "a common wrong answer is more than one mistake"


def test_no_threshold_parts_equal_confidences_or_admits_what_is_passed_on():
    confidences = np.repeat([0.99, 0.9, PASSED_ON], 200)
    proof = prove(Sample.of_distinct(confidences, np.arange(600) >= 350), TERMS)
    assert (proof.threshold, proof.share) == (pytest.approx(0.99, abs=1e-5), pytest.approx(1 / 3))
    assert prove(Sample.of_distinct(confidences, np.arange(600) >= 400), TERMS).share == pytest.approx(2 / 3)


def test_a_proof_holds_only_for_its_own_model_and_bound():
    proof = prove(Sample.of_distinct(*calibrated(np.random.default_rng(0), 1000)), TERMS)
    settings = [{}, {"max_disagreement": 0.1}, {"max_disagreement": 0.02}, {"model": "bigger"}]
    holds = [proof.holds_for(Fallback(**{"url": "http://127.0.0.1/v1", "model": "big"} | each)) for each in settings]
    assert holds == [True, True, False, False]


def test_the_watch_seldom_raises_an_alarm_at_the_bound_itself_however_long_it_runs():
    draw, proof = np.random.default_rng(2), TERMS.model_copy(update={"threshold": 0.5, "share": 1, "requests": 1000})
    alarms = [watching(proof, np.ones(5000), draw.random(5000) < 0.05).breach is not None for _ in range(200)]
    assert np.mean(alarms) <= 0.05


def test_a_long_good_past_does_not_hide_a_change():
    draw, proof = np.random.default_rng(3), TERMS.model_copy(update={"threshold": 0.5, "share": 1, "requests": 1000})
    differs = draw.random(20_100) < np.repeat([0.02, 0.4], [20_000, 100])
    found = watching(proof, np.ones(len(differs)), differs)
    assert (found.threshold, found.breach.since) == (None, pytest.approx(20_000, abs=20))
    later = np.append(differs, np.zeros(5000, bool))
    assert watching(proof, np.ones(len(later)), later).breach == found.breach


@pytest.mark.parametrize(("every", "share_before"), [(14, 1.0), (20, 1.0), (20, 0.8)])
def test_a_small_excess_or_new_topics_raise_the_threshold_before_the_test_is_sure_and_only_for_now(every, share_before):
    proof, at = TERMS.model_copy(update={"threshold": 0.5, "share": share_before, "requests": 1000}), np.arange(900)
    differs = (at % every == 0) & (at < 300)
    is_unsure = (at % 5 == 1) & (at < 300) & (every == 20)
    confidences = np.where(differs, np.linspace(0.6, 0.8, 900), np.where(is_unsure, 0.1, 0.9))
    during, after = watching(proof, confidences[:300], differs[:300]), watching(proof, confidences, differs)
    assert (during.breach, after.threshold, during.threshold > 0.5) == (None, 0.5, share_before == 1)
    assert (differs & (confidences >= during.threshold))[:300].mean() <= (0.03 if share_before == 1 else 0.05)
