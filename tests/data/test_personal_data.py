"""What `data.redact` finds, and that masking can be undone."""

import json
from itertools import chain

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunegate import InputError
from tunegate.personal_data import NAMES, Masks

FOUND = {
    "EMAIL_1": ["ana.o'neil+shop@mail.example.co.uk", "josé@example.pt", "a@b.co"],
    "PHONE_1": [
        *("+44 20 7946 0958", "+1 (415) 555-0132", "(555) 123-4567", "415.555.2671", "4155552671", "020 7946 0958"),
        *("07700 900123", "030/12345678", "06.12.34.56.78", "0049 30 123456", "+351912345678", "612 345 678"),
        *("+44\xa020\xa07946\xa00958", "1-800-555-0199", "(020) 7946 0958"),
    ],
    "CARD_1": ["4111 1111 1111 1111", "4111111111111111", "5500-0000-0000-0004", "3782 822463 10005"],
    "IBAN_1": ["DE89 3704 0044 0532 0130 00", "GB82WEST12345698765432", "fr14 2004 1010 0505 0001 3m02 606"],
}
HARMLESS = [
    *(
        "order 12345678",
        "2026-01-05 10:30",
        "01.02.2026 10",
        "1,234,567.89",
        "#4155552672",
        "ORD-4155552672",
        "45000-9000",
        "0.75-0.25-0.10",
    ),
    *("4111 1111 1111 1112", "@shop", "v10.2.3", "192.168.100.200", "1 2 3 4 5 6 7"),
]


def masks_of(prompt, kinds=NAMES):
    return Masks.of(kinds, [{"role": "user", "content": prompt}])


@pytest.mark.parametrize(
    "around",
    ["{}", "Mine is {}.", "Use {}, 12 times", "try {} 12 times", "请联系{}谢谢", "17,{},x", "see __{}__", "a\n{}\n2"],
)
def test_each_value_is_masked_whatever_stands_beside_it(around):
    for placeholder, values in FOUND.items():
        for value in values:
            masks = masks_of(text := around.format(value))
            masked = masks.mask(text)
            if placeholder == "EMAIL_1" and "__" in around:  # an address may begin with them
                continue
            is_open_ended = value == "0049 30 123456" and "{} 12" in around  # as German numbers are
            assert masked == (around.replace(" 12", "") if is_open_ended else around).format(placeholder), value
            assert (masks.restore(masked), masks_of(masked).mask(masked)) == (text, masked)


@pytest.mark.parametrize("text", HARMLESS)
def test_other_numbers_stay(text):
    assert masks_of(text).mask(text) == text


def test_only_the_named_kinds_are_masked():
    text = "a@b.co or +44 20 7946 0958"
    assert masks_of(text, ["phone"]).mask(text) == "a@b.co or PHONE_1"


def test_an_answer_shares_the_prompts_placeholders_and_stays_json():
    prompt = "Not EMAIL_1: write to a@b.co, not c@d.co.\nCard 4111111111111111"
    answer = '{"to":"x\\nc@d.co", "card": 4111111111111111, "cc": "boss@shop.com", "n": 1.50}'
    masks = masks_of(prompt)
    assert masks.mask(prompt) == "Not EMAIL_1: write to EMAIL_2, not EMAIL_3.\nCard CARD_1"
    assert masks.mask(answer) == '{"to":"x\\nEMAIL_3", "card": "CARD_1", "cc": "EMAIL_REDACTED", "n": 1.50}'
    restored = {"to": "x\nc@d.co", "card": "4111111111111111", "cc": "EMAIL_REDACTED", "n": 1.5}
    assert json.loads(masks.restore(masks.mask(answer))) == restored


def test_a_value_that_the_answer_gives_away_is_masked_in_the_prompt_too():
    turns = [{"role": "user", "content": "tel-4155552671"}, {"role": "assistant", "content": "4155552671"}]
    assert [each["content"] for each in Masks.of(NAMES, turns).mask(turns)] == ["tel-PHONE_1", "PHONE_1"]


def test_the_pipelines_own_system_prompt_stays():
    turns = [{"role": "system", "content": "We are help@shop.com"}, {"role": "user", "content": "I am a@b.co"}]
    masked = Masks.of(NAMES, turns, kept="We are help@shop.com").mask(turns)
    assert [each["content"] for each in masked] == ["We are help@shop.com", "I am EMAIL_1"]


def test_a_correction_gets_the_placeholder_only_if_that_is_unambiguous():
    assert Masks.of_correction(NAMES, "I am EMAIL_1", "to a@b.co").mask("to a@b.co") == "to EMAIL_1"
    assert Masks.of_correction(NAMES, "hello", "to a@b.co").mask("to a@b.co") == "to EMAIL_REDACTED"
    with pytest.raises(InputError, match="write EMAIL_1 or EMAIL_2"):
        Masks.of_correction(NAMES, "EMAIL_1 and EMAIL_2", "a@b.co")


def test_a_value_is_found_behind_any_number_of_near_misses():
    text = "1234 5678 9012, " * 5000 + "+44 20 7946 0958"
    assert "7946" not in masks_of(text).mask(text)


@given(st.lists(st.sampled_from([*chain(*FOUND.values()), *HARMLESS, "PHONE_1", "and"]), max_size=6))
def test_restoring_undoes_masking(parts):
    masks = masks_of(text := "; ".join(parts))
    masked = masks.mask(text)
    assert masks.restore(masked) == text
    assert not any(value in masked for values in FOUND.values() for value in values)
