"""How a version's answers are decoded, wherever that happens: freely, as one of its labels, or under a JSON schema."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property

from llguidance import LLTokenizer
from llguidance.hf import from_tokenizer

from tunegate.answers.base import Answers
from tunegate.answers.schemas import JsonForm, Schema, either
from tunegate.data.templates.dialect import TOOL_CALL, Outline, stand_in
from tunegate.engine.completion import Choices, Constraint
from tunegate.engine.grammar import Frame, Grammar
from tunegate.errors import InputError, brief
from tunegate.methods.chat.examples import AnswerRenderer
from tunegate.records import Message, source_of

_SAMPLE = '{"key": "value"}'
_ARGUMENTS = ("arguments", "parameters")


class Constraints:
    def __init__(self, renderer: AnswerRenderer, answers: Answers) -> None:
        self._renderer, self._form = renderer, answers.form
        labels = [Message(role="assistant", content=label) for label in answers.choices]
        self.choices = Choices(renderer.answer_tokens(labels)) if labels else None

    def own(self, prompt: Sequence[Message]) -> Constraint | None:
        """The version's own constraint, which is the one that the gate judges it under."""
        return Grammar(self._form, source_of(prompt), self._frame, self._vocabulary) if self._form else self.choices

    def to_schema(self, schema: Schema, prompt: Sequence[Message]) -> Grammar:
        return Grammar(JsonForm(schema), source_of(prompt), self._frame, self._vocabulary)

    def to_call(self, functions: Mapping[str, Schema], prompt: Sequence[Message]) -> Grammar:
        """An object with the name of one function and its arguments."""
        frame, key = self._call_frame
        fields = ({"name": {"type": "string", "enum": [name]}, key: own} for name, own in functions.items())
        shape = {"type": "object", "required": ["name", key], "additionalProperties": False}
        schema = either([shape | {"properties": own} for own in fields])
        return Grammar(JsonForm(schema), source_of(prompt), frame, self._vocabulary)

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        chat = self._renderer.chat
        try:
            return from_tokenizer(chat.template.tokenizer, eos_token=chat.stop_ids[0])
        except ValueError as error:
            problem = f"llguidance cannot read the model's tokenizer, so JSON cannot be enforced: {brief(error)}"
            raise InputError(f"{problem}\nChoose another model, or set data.answers: text.") from error

    @cached_property
    def _frame(self) -> Frame:
        for tokens in self._renderer.answer_tokens([Message(role="assistant", content=_SAMPLE)]):
            if frame := Frame.around(_SAMPLE, tokens, self._vocabulary):
                return frame
        raise InputError("The chat template changes an answer that is JSON.\nSet data.answers: text.")

    @cached_property
    def _call_frame(self) -> tuple[Frame, str]:
        """The template's own frame and key for the arguments, if it writes calls as JSON. Otherwise an answer's."""
        called = stand_in(Outline((TOOL_CALL,), has_tools=True))
        function = called["messages"][0]["tool_calls"][0]["function"]
        for tokens in self._renderer.answer_tokens(called["messages"], called["tools"]):
            for key in _ARGUMENTS:
                text = json.dumps({"name": function["name"], key: function["arguments"]}, ensure_ascii=False)
                if frame := Frame.around(text, tokens, self._vocabulary):
                    return frame, key
        return self._frame, _ARGUMENTS[0]
