import json

import pytest

from tunegate import InputError
from tunegate.gate.metrics import BUILT_IN, Turn, load_metric
from tunegate.records import tool_call

CALLS = [{"name": "weather", "arguments": {"city": "Porto", "days": 2}}, {"name": "clock", "arguments": {}}]


def turn(text, expected="", calls=(), stopped=True):
    answer = {"role": "assistant", "content": expected}
    answer |= {"tool_calls": [tool_call(n, **call) for n, call in enumerate(calls)]} if calls else {}
    chat = {"messages": [{"role": "user", "content": "Well?"}, answer], "tools": [{"function": {"name": "weather"}}]}
    return Turn(text, expected, stopped, chat)


@pytest.mark.parametrize(
    ("metric", "text", "expected", "score"),
    [
        ("exact_match", "card_arrival", "card_arrival", 1),
        ("exact_match", "Card_arrival", "card_arrival", 0),
        ("token_f1", "The cat, the CAT sat!", "the cat sat down", 2 * 3 / 9),
        ("token_f1", "", "a", 0),
        ("token_f1", "?", "!", 0),
        ("token_f1", "-1.5", "1.5", 0),
        ("token_f1", "1.5", "5.1", 0),
        ("token_f1", "我喜欢猫", "我喜欢狗", 0.75),
        ("token_f1", "नमस्ते दुनिया", "नमस्ते दोस्त", 0.5),
        ("token_f1", "d c b a", "a b c d", 1),
        ("rouge_l", "d c b a", "a b c d", 0.25),
        ("rouge_l", "police kill the gunman", "police killed the gunman", 0.75),
        ("json_valid", '{"a": [1, null]}', "", 1),
        ("json_valid", '{"a": NaN}', "", 0),
        ("json_valid", '```json\n{"a": 1}\n```', "", 0),
        ("json_valid", "[" * 10**4, "", 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_metric_scores_an_answer(metric, text, expected, score):
    assert BUILT_IN[metric](turn(text, expected)) == pytest.approx(score)


def test_the_stop_rate_counts_answers_that_ended_by_themselves():
    assert [BUILT_IN["stop_rate"](turn("a", stopped=stopped)) for stopped in (True, False)] == [1, 0]


@pytest.mark.parametrize(
    ("text", "matches"),
    [
        (
            'Sure. {"name":"clock","arguments":{}} {"arguments": {"days": 2.0, "city": "Porto"}, "name": "weather"}',
            True,
        ),
        (json.dumps(CALLS[:1]), False),
        (json.dumps(CALLS + CALLS[:1]), False),
        (json.dumps(CALLS).replace("2", '"2"'), False),
        (json.dumps(CALLS)[:-3], False),
    ],
)
def test_tool_calls_match_by_name_and_arguments_in_any_order(text, matches):
    assert BUILT_IN["tool_call_match"](turn(text, json.dumps(CALLS), CALLS)) == matches


@pytest.mark.parametrize(
    ("text", "matches"),
    [
        ("The weather is fine.", True),
        (json.dumps(CALLS[1]), False),
        ("<function=weather>", False),
        ("[weather()]", False),
    ],
)
def test_a_call_where_none_is_expected_is_wrong(text, matches):
    assert BUILT_IN["tool_call_match"](turn(text, "It is sunny.")) == matches


@pytest.mark.parametrize(
    ("code", "score"),
    [
        ("def f(answer, expected): return len(answer) / len(expected)", 0.5),
        ("def f(answer, expected, messages): return messages[-1]['content'] == 'Well?'", 1),
        ("def f(answer, expected, scale=3): return scale", 3),
        ("import dataclasses\n@dataclasses.dataclass\nclass A:\n  x: 'int'\ndef f(a, b): return A(2).x", 2),
    ],
)
def test_a_scorer_gets_the_answer_the_expected_one_and_if_it_asks_the_messages(tmp_path, code, score):
    (tmp_path / "own.py").write_text(code)
    assert load_metric("own.py:f", tmp_path)(turn("ab", "abcd")) == score


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def g(a, b): pass", "has no such function"),
        ("def f(a): pass", "takes other arguments"),
        ("def f(a, b) pass", "Cannot load the scorer in .* SyntaxError"),
        ("def f(a, b): pass", "returned “None”"),
        ("def f(a, b): return '1'", "returned “'1'”"),
        ("def f(a, b): return float(a)", "failed on the answer “ab” with ValueError"),
    ],
)
def test_a_faulty_scorer_is_a_clear_error(tmp_path, code, message):
    (tmp_path / "own.py").write_text(code)
    with pytest.raises(InputError, match=message):
        load_metric("own.py:f", tmp_path)(turn("ab"))
