import numpy as np
import pytest
import tiny
from projects import support_rows

from tunegate.answers.screening import AnsweredRows, TextRows, diagnose_labels, diagnose_preferences, diagnose_texts

PROMPTS, TRUTH = (np.array([row[part] for row in support_rows()], object) for part in ("prompt", "completion"))
LABELS = sorted(set(TRUTH))
OLD = np.flatnonzero(TRUTH[:260] != LABELS[-1])
NEW = 260 + np.flatnonzero(TRUTH[260:] != LABELS[-1])


def diagnosis(prompts, expected, answers):
    """By a champion that is right on its held-out rows, and gives these answers to the new ones."""
    held_out = AnsweredRows(PROMPTS[OLD[:30]], TRUTH[OLD[:30]], np.zeros(30), TRUTH[OLD[:30]])
    prompts, expected, answers = (np.array(each, object) for each in (prompts, expected, answers))
    return diagnose_labels(
        TextRows(PROMPTS[OLD], TRUTH[OLD]), held_out, AnsweredRows(prompts, expected, np.ones(len(prompts)), answers)
    )


@pytest.mark.parametrize(
    ("expected", "problem"),
    [
        ([LABELS[0]] * len(NEW), f"all of them have the answer “{LABELS[0]}”"),
        (["TODO"] * len(NEW), "the answer “TODO”, which is new"),
        (np.roll(TRUTH[NEW], 1), "shifted by a row"),
        (
            [{LABELS[0]: LABELS[1], LABELS[1]: LABELS[0]}.get(label, label) for label in TRUTH[NEW]],
            "seem to be swapped",
        ),
    ],
)
def test_each_usual_accident_is_named(expected, problem):
    assert problem in diagnosis(PROMPTS[NEW], expected, TRUTH[NEW])


def test_sound_rows_pass_with_some_noise_or_all_of_one_label():
    noisy = np.where(np.arange(len(NEW)) % 8, TRUTH[NEW], np.roll(TRUTH[NEW], 1))
    assert diagnosis(PROMPTS[NEW], noisy, TRUTH[NEW]) is None
    alike = NEW[np.isin(TRUTH[NEW], LABELS[0])].repeat(3)
    assert diagnosis(PROMPTS[alike], TRUTH[alike], TRUTH[alike]) is None


def test_a_really_new_label_passes_although_the_champion_is_always_wrong():
    rows = np.isin(TRUTH, LABELS[-1])
    assert diagnosis(PROMPTS[rows], TRUTH[rows], np.resize(LABELS[:2], rows.sum())) is None


def test_rows_in_words_that_the_champion_does_not_know_pass_although_it_guesses():
    assert diagnosis([prompt[::-1] for prompt in PROMPTS[NEW]], TRUTH[NEW], np.roll(TRUTH[NEW], 1)) is None


def test_labels_that_words_do_not_give_away_are_judged_by_the_champion_alone():
    prompts = np.array([row["prompt"] for row in tiny.pairs(240)], object)
    labels = np.random.default_rng(0).choice(list("abcd"), 240).astype(object)
    old, held_out = (
        TextRows(prompts[:200], labels[:200]),
        AnsweredRows(prompts[:30], labels[:30], np.ones(30), labels[:30]),
    )
    sound, shifted = (
        AnsweredRows(prompts[200:], np.roll(labels[200:], by), np.ones(40), labels[200:]) for by in (0, 1)
    )
    assert diagnose_labels(old, held_out, sound) is None
    assert "shifted" in diagnose_labels(old, held_out, shifted)


@pytest.mark.parametrize(
    ("is_alike", "loss", "answer", "problem"),
    [(True, 1, None, None), (True, 2, None, "do not fit"), (False, 2, None, None), (True, 1, "N/A", "“N/A”")],
)
def test_free_text_is_judged_by_the_champions_loss(is_alike, loss, answer, problem):
    texts, noise = np.array([f"Answer {n}" for n in range(320)], object), np.random.default_rng(0).normal(0, 0.2, 60)
    held_out = AnsweredRows(PROMPTS[:30], texts[:30], 1 + noise[:30], None)
    prompts = PROMPTS[290:] if is_alike else np.array([row["prompt"] for row in tiny.pairs(30)], object)
    new = AnsweredRows(prompts, np.full(30, answer, object) if answer else texts[290:], loss + noise[30:], None)
    found = diagnose_texts(TextRows(PROMPTS[:290], texts[:290]), held_out, new)
    assert problem in found if problem else found is None


@pytest.mark.parametrize(("agreed", "is_broken"), [(27, False), (13, False), (3, True)])
def test_pairs_are_broken_if_the_champion_does_clearly_worse_than_guessing(agreed, is_broken):
    held_out, new = (AnsweredRows(PROMPTS[:30], TRUTH[:30], np.ones(30), None, np.arange(30) < n) for n in (27, agreed))
    assert (diagnose_preferences(held_out, new) is not None) is is_broken
