"""Repeated looks, rerolls, refreshes and undecided verdicts."""

import re

import numpy as np
import pytest
from scores import NOISE, around, judge, scored

from tunegate.answers.labels import Labels
from tunegate.config.gate import Gate
from tunegate.gate.improvement import Evidence
from tunegate.gate.sequential import Looks
from tunegate.gate.verdict import decide
from tunegate.registry.history import GATE, Decision, History


def looks_at(*windows):
    first, *later = (np.arange(*window) for window in windows)
    looks = Looks.begin(1, "loss", 0.95, first, [])
    for groups in later:
        looks = looks.again(groups)
    return looks


def error_rate(windows):
    """How often a version that is no better passes any of the looks at these windows of rows."""
    from scipy.stats import norm

    sums = np.random.default_rng(0).normal(size=(20_000, windows[-1][1] + 1)).cumsum(axis=1)
    scores = [(sums[:, end] - sums[:, start]) / (end - start) ** 0.5 for start, end in windows]
    bounds = [norm.isf(look.level) for look in looks_at(*windows).taken]
    return (np.transpose(scores) > bounds).any(axis=1).mean()


@pytest.mark.parametrize("step", [1, 5])
def test_a_year_of_looks_spends_the_error_rate_and_no_more(step):
    assert 0.042 < error_rate([(0, 20 + step * week) for week in range(52)]) < 0.054


def test_the_error_rate_also_holds_when_old_rows_leave_the_data():
    assert 0.02 < error_rate([(10 * week, 32 + 10 * week) for week in range(20)]) < 0.054


def test_a_look_without_a_new_group_is_no_new_look():
    assert looks_at((0, 50), (0, 50), (10, 50)) == looks_at((0, 50))


def test_rerolls_on_the_same_rows_share_one_error_rate_and_new_rows_or_a_new_champion_start_afresh():
    rerolls = []
    for _ in range(52):
        rerolls.append(Looks.begin(1, "loss", 0.95, np.arange(100), rerolls))
    assert sum(each.level for each in rerolls) < 0.05
    assert sum(each.again(np.arange(130)).level for each in rerolls[1:]) < 0.05
    fresh = [
        Looks.begin(1, "loss", 0.95, np.arange(150), rerolls),
        Looks.begin(2, "loss", 0.95, np.arange(100), rerolls),
    ]
    assert [each.level for each in fresh] == [rerolls[0].level] * 2


def test_a_gain_that_passes_at_the_first_try_does_not_at_the_thirtieth():
    today = around(1.0, 1.02)
    first = decide(Gate(), Evidence(today, 6))
    later = decide(Gate(), Evidence(today, 6, other_looks=[first.looks] * 29))
    assert (first.passed, later.passed, later.undecided) == (True, False, True)
    without_waiting = decide(Gate(wait=0), Evidence(today, 6, other_looks=[first.looks] * 29))
    assert (without_waiting.passed, without_waiting.undecided) == (False, False)


def test_only_an_unproven_gain_that_meets_all_else_is_undecided():
    unproven = around(1.0, 0.99)
    assert judge(unproven).undecided
    assert not judge(around(1.0, 0.5)).undecided
    assert not judge(unproven, retained=around(0.4, 0.2)).undecided
    assert not judge(unproven, checks=[{"metric": "loss", "max": 0.5}]).undecided
    once = judge(unproven, wait=0)
    assert (once.undecided, once.reasons[0].endswith("Add rows, or promote it yourself")) == (False, True)


@pytest.mark.parametrize(("champion", "stays"), [(0.975, True), (0.9, False)])
def test_an_undecided_version_stays_so_until_it_is_clearly_no_better(champion, stays):
    assert not judge(around(1.0, champion)).undecided
    assert decide(Gate(), Evidence(around(1.0, champion), 6, is_undecided=True)).undecided is stays


@pytest.mark.parametrize(
    ("champion", "growth", "refresh", "passes"),
    [
        (0.99, 0.1, True, True),
        (0.99, 0.09, True, False),
        (0.99, 0.5, None, False),
        (0.97, 0.5, True, False),
        (0.983, 0.5, True, False),
        (0.99, 0.5, {"margin": 0.001}, False),
        (0.99, 0.5, {"growth": 0.6}, False),
    ],
)
def test_a_refresh_takes_growth_the_better_mean_and_a_proven_margin(champion, growth, refresh, passes):
    verdict = decide(Gate(refresh=refresh), Evidence(around(1.0, champion), 6, growth=growth))
    assert (verdict.passed, verdict.refresh, "a refresh and no proven gain" in verdict.reasons[0]) == (passes,) * 3


def test_a_proven_gain_is_not_called_a_refresh_and_a_refresh_must_pass_retention():
    assert not decide(Gate(refresh=True), Evidence(around(1.0, 2.0), 6, growth=1)).refresh
    assert not decide(Gate(refresh=True), Evidence(around(1.0, 0.99), 6, around(0.4, 0.2), growth=1)).passed


def test_two_mislabelled_rows_do_not_hide_a_gain_on_all_the_others():
    today = scored(candidate=[*0.2 + NOISE[0], 14, 14], champion=[*0.5 + NOISE[1], 6, 6], base=[20] * 42)
    verdict = decide(Gate(), Evidence(today, 6, answers=Labels()))
    assert verdict.passed
    assert verdict.reasons[0].startswith("loss rose from 0.")
    assert verdict.reasons[0].endswith("but fell with each row's capped at 3")
    before, after = map(float, re.search(r"\((\S+) before, (\S+) now\)", verdict.findings[0].name).groups())
    assert before - after == pytest.approx(verdict.findings[0].estimate.value, abs=1e-3)
    assert not decide(Gate(), Evidence(today, 6)).passed


def test_the_cap_does_not_hide_a_gain_on_a_champion_that_is_mostly_wrong():
    assert decide(Gate(), Evidence(around(4.0, 8.0, 20.0), 6, answers=Labels())).passed


@pytest.mark.parametrize(
    ("steps", "undecided"),
    [
        ("promoted:1 undecided:2 undecided:3 rejected:4", [2, 3]),
        ("promoted:1 undecided:2 undecided:3 undecided:4 promoted:3", [4]),
        ("promoted:1 undecided:2 undecided:3 passed:3", []),
        ("promoted:1 undecided:2 undecided:3 rejected:2", [3]),
        ("promoted:1 promoted:2 undecided:3 restored:1", []),
        ("promoted:1 undecided:2 withdrawn:1", []),
    ],
)
def test_the_history_says_which_versions_are_undecided(steps, undecided):
    def decision(sequence, step):
        action, version = step.split(":")
        status = {"action": action.replace("undecided", "rejected"), "undecided": action == "undecided"}
        return Decision(
            sequence=sequence, version=version, fingerprint="", previous=None, who=GATE, reason="", **status
        )

    history = History(decision(*each) for each in enumerate(steps.split()))
    assert history.undecided == undecided
    assert ("declined" in history.statuses.values()) is ("restored" in steps or "withdrawn" in steps)
