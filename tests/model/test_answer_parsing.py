import json
import re

import pytest
import tiny

from tunegate.data.templates.chat import ChatFormat
from tunegate.data.templates.template import Template
from tunegate.records import tool_call
from tunegate.serving.parsing import AnswerParser, Parts, ResponseFormat

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Weather.", "parameters": PARAMETERS}}]
ARGUMENTS = {"city": "São Paulo", "days": 2}
HOME_MADE = tiny.CHATML.replace("{% for m", "{{ tools | tojson }}{% for m").replace(
    "{{ m.content }}",
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}[CALL]{{ c.function | tojson }}{% endfor %}",
)
ENDINGS = {"llama3_1": "<|eot_id|>", "gptoss": "<|return|>"}


def form_of(name):
    source = HOME_MADE if name == "home-made" else (tiny.TEMPLATES / f"{name}.jinja").read_text()
    tokenizer = tiny.tokenizer(source, sorted(set(re.findall(r"<\|\w+\|>", source))), ENDINGS.get(name, "<|im_end|>"))
    return ResponseFormat.of(ChatFormat(Template(tokenizer)))


def parse(form, text, prompt="", tools=(), stops=()):
    """Fed as a model writes it: each control token whole, and the rest in pieces."""
    parser, parts = AnswerParser(form, prompt, list(tools), stops), Parts()
    for piece in re.findall(rf"(?s){form.chat.control_token.pattern}|[^<]{{1,2}}|.", text):
        parts += parser.feed(piece)
    parts += parser.finish()
    return parts


def round_trip(name, **answer):
    form, messages = (
        form_of(name),
        [{"role": "user", "content": "Rain?"}, {"role": "assistant", "content": ""} | answer],
    )
    [turn], _ = form.chat.turns({"messages": messages, "tools": TOOLS})
    return parse(form, turn.answer, turn.prompt, TOOLS)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_5_think", "llama3_1", "gptoss", "home-made"])
def test_a_trained_call_comes_back_as_a_call_and_text_as_text(name):
    called = round_trip(name, tool_calls=[tool_call(1, "weather", ARGUMENTS)])
    assert [(c["function"]["name"], json.loads(c["function"]["arguments"])) for c in called.calls] == [
        ("weather", ARGUMENTS)
    ]
    assert called.content == ""
    assert round_trip(name, content='No.\n\nSee {"a": [1]} <b>.') == Parts('No.\n\nSee {"a": [1]} <b>.')


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "home-made"])
def test_reasoning_has_its_own_field(name):
    assert round_trip(name, content="No.", reasoning_content="The sky is clear.") == Parts("No.", "The sky is clear.")


@pytest.mark.parametrize("text", ['<tool_call>\n{"name": "weather", "argu', '<tool_call>{"name": oops}</tool_call>'])
def test_a_broken_call_is_not_lost(text):
    parts = parse(form_of("qwen3"), text, "<|im_start|>assistant\n", TOOLS)
    assert not parts.calls
    assert '{"name": ' in parts.content


@pytest.mark.parametrize(
    ("stops", "expected"),
    [(["two t"], "one "), (["three!"], "one two three"), (["ree", "e t"], "on"), (["\n"], "one two three")],
)
def test_a_stop_string_ends_the_text_and_not_the_reasoning(stops, expected):
    assert parse(form_of("home-made"), "<think>two t\n</think>\none two three", stops=stops) == Parts(expected, "two t")
