"""Every chat template that TRL ships, on a tiny tokenizer that knows the template's own control tokens."""

import json
import re
from copy import copy
from pathlib import Path

import pytest
import tiny

from tunegate.answers.base import FreeText
from tunegate.answers.schemas import normal_form
from tunegate.data.accounting import RowError
from tunegate.data.examples import Rendering
from tunegate.data.shapes.messages import convert_tools, convert_turns
from tunegate.data.templates.chat import ChatFormat
from tunegate.data.templates.template import STOPPED_CLOCK, Template
from tunegate.engine.completion import Completion, Request, Token
from tunegate.export.prompting import served_templates
from tunegate.gate.metrics import calls_match
from tunegate.methods.chat.constraints import Constraints
from tunegate.methods.chat.examples import AnswerRenderer
from tunegate.registry.tunegate_chat import prompt_text

NAMES = sorted(path.stem for path in tiny.TEMPLATES.glob("*.jinja"))
CONTROL = (
    r"""<[|｜][^<>\s'"]{1,40}>|<[a-z_]+\|>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>|</?(?:assistant|user|system)>"""
)
# A template does not say which token ends generation. These are the ones that are not the first after an answer.
STOPS = {"cohere2": "<|END_OF_TURN_TOKEN|>"}
PAGE = (Path(__file__).parents[2] / "docs" / "data.md").read_text()


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}, "required": ["city"]}
CONVERSATIONS = {
    "chat": [
        {"role": "system", "content": "GIVEN0"},
        user("GIVEN1"),
        assistant("SAID1"),
        user("GIVEN2"),
        assistant("SAID2"),
    ],
    "reasoning": [
        user("GIVEN1"),
        assistant("SAID1", reasoning="WHY1"),
        user("GIVEN2"),
        assistant("SAID2", reasoning="WHY2"),
    ],
    "tools": [
        user("GIVEN1"),
        assistant("", tool_calls=[{"name": "weather", "arguments": {"city": "SAID1"}}]),
        {"role": "tool", "content": "GIVEN2"},
        assistant("SAID2"),
    ],
}


def documented_refusals(kind):
    """The templates that the docs list as refusing this kind of conversation, and the count said to work."""
    works, refused = re.search(rf"(?m)^\| {kind}.*? \| (\d+) \| (.*) \|$", PAGE, re.IGNORECASE).groups()
    return int(works), re.findall(r"`([\w*]+)`", refused)


def is_listed(name, kind):
    return name.removesuffix("_training") in documented_refusals(kind)[1] or name in documented_refusals(kind)[1]


@pytest.fixture(scope="module", params=NAMES)
def subject(request):
    name = request.param
    source = (tiny.TEMPLATES / f"{name}.jinja").read_text()
    eos = STOPS.get(name.removesuffix("_training"), "</s>")
    template = Template(tiny.tokenizer(source, sorted(set(re.findall(CONTROL, source))), eos=eos, adds_bos=True))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Template, "load", lambda rendering: template)
        return name, AnswerRenderer(Rendering(tokenizer=Path(), max_length=10**6)), ChatFormat(template)


@pytest.mark.parametrize("kind", CONVERSATIONS)
def test_only_answers_are_trained_and_each_follows_the_prompt_used_at_inference(subject, kind):
    name, renderer, chat = subject
    record = {"messages": convert_turns(CONVERSATIONS[kind], pytest.fail)}
    if kind == "tools":
        record["tools"] = convert_tools([{"name": "weather", "description": "Looks it up.", "parameters": SCHEMA}])
    [rendered] = renderer.render([record])
    assert isinstance(rendered, RowError) == is_listed(name, kind), rendered
    if isinstance(rendered, RowError):
        return

    tokenizer = chat.template.tokenizer
    spans = [(e.tokens[:start], e.tokens[start:end]) for e in rendered.examples for on, start, end in e.spans() if on]
    positions = [at for at, message in enumerate(record["messages"]) if message["role"] == "assistant"]
    for number, (position, (before, trained)) in enumerate(zip(positions, spans, strict=True), 1):
        so_far = record | {"messages": record["messages"][:position]}
        prompt, answer = renderer.decode(before), renderer.decode(trained)
        assert [before] == chat.template.encode([chat.prompt(so_far)])
        if is_handed_over_unchanged(name, rendered, tokenizer):
            assert (
                before
                == tokenizer.apply_chat_template(so_far["messages"], record.get("tools"), add_generation_prompt=True)[
                    "input_ids"
                ]
            )
        assert re.findall(r"(?:SAID|GIVEN)\d", answer) == [f"SAID{number}"]
        assert all(m["content"] in prompt for m in so_far["messages"])
        assert (before + trained).count(tokenizer.bos_token_id) == prompt.startswith("<s>")
        assert trained[-1] in tokenizer.added_tokens_decoder
        assert not set(trained[:-1]) & {tokenizer.eos_token_id}
        assert served_prompt(chat, so_far) == prompt
        expected, message = chat.visible(answer), record["messages"][position]
        if "tool_calls" in message:
            turn = record | {"messages": record["messages"][: position + 1]}
            assert calls_match(expected, expected, turn)
            for wrong in (expected.replace("SAID1", "other"), expected.replace("weather", "other"), "No."):
                assert not calls_match(wrong, expected, turn)
        else:
            assert expected == message["content"]
        if kind == "reasoning":
            assert (f"WHY{number}" in answer) != any("leaves out reasoning" in remark for remark in rendered.remarks)


def served_prompt(chat, record):
    spec = {"dialect": vars(chat.dialect()), "control_token": chat.control_token.pattern}
    spec |= {"system_prompt": None, "stopped_clock": STOPPED_CLOCK}
    return prompt_text(chat.template.tokenizer, spec, record["messages"], record.get("tools"))


def is_handed_over_unchanged(name, rendered, tokenizer):
    """Whether transformers alone can give the prompt: no folded system prompt, clock or list-only content."""
    is_folded = any("system prompt" in remark for remark in rendered.remarks)
    return not (is_folded or "strftime_now" in tokenizer.chat_template or re.match("idefics|llava|smolvlm", name))


@pytest.mark.parametrize("kind", CONVERSATIONS)
def test_the_docs_count_the_templates_that_work(kind):
    assert f"{len(NAMES)} templates" in PAGE
    assert documented_refusals(kind)[0] == sum(not is_listed(name, kind) for name in NAMES)


@pytest.mark.parametrize("is_fixed", [False, True])
def test_a_shipped_template_gives_the_prompts_of_training_by_itself(subject, is_fixed):
    template = copy(subject[1].chat.template)
    trained, asked = ChatFormat(template, 'Be "brief".'), CONVERSATIONS["chat"][:-1]
    expected = [trained.prompt({"messages": each}) for each in (asked[1:], asked[1:] if is_fixed else asked)]
    template.tokenizer, source = copy(template.tokenizer), served_templates(trained, 'Be "brief".', is_fixed=is_fixed)
    template.tokenizer.chat_template = source
    assert [template(each, prompt=True) for each in (asked[1:], asked)] == expected


def test_json_is_constrained_inside_what_the_template_writes_around_it(subject):
    name, renderer, _ = subject
    constraints, answer = Constraints(renderer, FreeText()), '{"a": [1, "é"]}'
    [tokens] = renderer.answer_tokens([assistant(answer)])
    grammar = constraints.to_schema(normal_form({"type": "object"}), [])
    done = Completion(Request([1], 999, renderer.stops, constraint=grammar, alternatives=0))
    for token in tokens:
        assert (done.is_done, done.allows(token)) == (False, True)
        done.add(Token(token))
    assert (done.is_done, grammar.text(done.tokens)) == (True, answer)

    call = constraints.to_call({"book": normal_form({"properties": {"n": {"const": "two"}}, "required": ["n"]})}, [])
    forced = Completion(Request([1], 999, renderer.stops, constraint=call))
    assert forced.is_done
    assert list(json.loads(call.text(forced.tokens)).values()) == ["book", {"n": "two"}]
    assert "<tool_call>" in renderer.decode(forced.ids) or name not in ("qwen2_5", "qwen3")
