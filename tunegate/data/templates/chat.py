"""Cuts a conversation into turns: the prompt that the model would be given, and the answer that it should write."""

import re
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

from tunegate.data.examples import Rendering
from tunegate.data.templates.dialect import (
    TOOL_CALL,
    Dialect,
    MessageOutline,
    Outline,
    dialects,
    marker,
    outline_of,
    stand_in,
)
from tunegate.data.templates.template import RejectedError, Template, any_of
from tunegate.errors import InputError
from tunegate.records import Chat, Message

_OTHER_TEMPLATE = "Choose another model, or name a template in model.chat_template."
_NO_REASONING = "the template leaves out reasoning, so that is not trained"
_SKIPPED = r"(?:<think>\s*)?</think>\s*|<\|channel>thought\s*<channel\|>"
_PROMPT_END = re.compile(rf"(?:{_SKIPPED}|(?P<open><think>\s*))\Z")
_TURN_START = re.compile(rf"\A\s*(?:{_SKIPPED})")
# What ends the reasoning, or opens the part of a turn that is meant for the user, in one family or another.
_ANSWER_STARTS = (
    "</think>",
    "</seed:think>",
    "[/THINK]",
    "<channel|>",
    "<|END_THINKING|>",
    "<|channel|>final<|message|>",
    "<|end|><|start|>assistant",
    " to=user<|message|>",
    "<|content_text|>",
    "<|turn>model",
)
_INLINE = re.compile(r"\s*<think>(.*?)</think>\s*(.*)", re.DOTALL)


@dataclass(frozen=True)
class RenderedTurn:
    prompt: str
    answer: str
    """Up to and including the end-of-turn token."""
    position: int
    """The index of the assistant's message in the conversation."""


@dataclass(frozen=True)
class Fit:
    """The dialect in which conversations of one outline go to the template, and what the template drops of them."""

    dialect: Dialect
    lost: tuple[str, ...] = ()
    remarks: tuple[str, ...] = ()


class ChatFormat:
    def __init__(self, template: Template, system_prompt: str | None = None) -> None:
        self.template = template
        self._system_prompt = system_prompt
        self._fit = lru_cache(maxsize=4096)(self._find_fit)
        sample = self._sample()
        # Some tokenizers do not flag their role markers as special. Reasoning tags are an answer's own text.
        structural = {token for token in template.added_tokens if token.strip() and token in sample}
        self.control_token = any_of({t for t in template.special_tokens | structural if "think" not in t.lower()})
        closing = self.control_token.findall(sample.rpartition(marker("content", 3))[2])
        self._open_ended = not closing
        self.end_of_turn = next(iter([t for t in closing if t in template.declared_stops] + closing), template.eos)
        self.stop_tokens = list(dict.fromkeys([self.end_of_turn, *template.declared_stops]))
        self.stop_ids: list[int] = template.tokenizer.convert_tokens_to_ids(self.stop_tokens)

    @classmethod
    def load(cls, rendering: Rendering) -> Self:
        return cls(Template.load(rendering), rendering.system_prompt)

    def turns(self, chat: Chat) -> tuple[list[RenderedTurn], tuple[str, ...]]:
        """The turns to train on, and remarks on what had to be changed. Raises `RejectedError`."""
        chat, added = self._with_system_prompt(self._with_reasoning_apart(chat))
        fit = self._checked_fit(chat)
        turns = [RenderedTurn(t.prompt, t.answer, t.position - added) for t in self._turns(chat, fit.dialect)]
        # The stand-in cannot show what a template does to particular words, such as cutting at </think>.
        messages = chat["messages"][added:]
        is_altered = any(not has_all_of(turn.answer, messages[turn.position]) for turn in turns)
        if is_altered:
            return turns, (*fit.remarks, "the template leaves out part of an answer, so that is not trained")
        return turns, fit.remarks

    def prompt(self, chat: Chat) -> str:
        """The text that the model reads before it answers, exactly as in training."""
        chat, _ = self._with_system_prompt(self._with_reasoning_apart(chat))
        fit = self._checked_fit({**chat, "messages": [*chat["messages"], Message(role="assistant", content="a")]})
        return self.template(fit.dialect.translate(chat["messages"]), chat.get("tools"), prompt=True)

    def visible(self, answer: str) -> str:
        """An answer without its reasoning and control tokens."""
        return self.control_token.sub("", after_thought(answer)).strip()

    def takes_tools(self) -> bool:
        fit = self._fit(Outline(tuple(map(MessageOutline, ("user", "assistant"))), has_tools=True))
        return isinstance(fit, Fit) and not fit.lost

    def dialect(self) -> Dialect:
        """How the template takes a conversation that has a system prompt, and tools if it can take those."""
        system, user, result, answer = map(MessageOutline, ("system", "user", "tool", "assistant"))
        outlines = Outline((system, user, answer)), Outline((system, user, TOOL_CALL, result, answer), has_tools=True)
        fits = map(self._fit, outlines)
        plain, tools = (fit.dialect if isinstance(fit, Fit) and not fit.lost else None for fit in fits)
        return replace(plain or next(dialects()), text_arguments=bool(tools and tools.text_arguments))

    def _with_reasoning_apart(self, chat: Chat) -> Chat:
        """Move reasoning out of think tags, if the template has a place for it. Otherwise the tags are trained."""

        def is_tagged(message: Message) -> bool:
            return message["role"] == "assistant" and "</think>" in message["content"]

        def apart(message: Message) -> Message:
            bare, reasoning = take_reasoning(message)
            return {**bare, "reasoning_content": reasoning} if reasoning else bare

        if not (any(map(is_tagged, chat["messages"])) and self._keeps_reasoning()):
            return chat
        return {**chat, "messages": [apart(each) if is_tagged(each) else each for each in chat["messages"]]}

    def _keeps_reasoning(self) -> bool:
        fit = self._fit(Outline((MessageOutline("user"), MessageOutline("assistant", has_reasoning=True))))
        return isinstance(fit, Fit) and _NO_REASONING not in fit.remarks

    def _with_system_prompt(self, chat: Chat) -> tuple[Chat, int]:
        if self._system_prompt is None or chat["messages"][0]["role"] == "system":
            return chat, 0
        return {**chat, "messages": [Message(role="system", content=self._system_prompt), *chat["messages"]]}, 1

    def _sample(self) -> str:
        """Two plain exchanges, as the template writes them."""
        outline = Outline(tuple(map(MessageOutline, ("user", "assistant", "user", "assistant"))))
        problem = "it leaves out the assistant's words"
        for dialect in dialects():
            try:
                text = self.template(dialect.translate(stand_in(outline)["messages"]))
            except RejectedError as error:
                problem = str(error)
                continue
            if marker("content", 3) in text:
                return text
        raise InputError(f"The chat template cannot render a plain conversation: {problem}\n{_OTHER_TEMPLATE}")

    def _checked_fit(self, chat: Chat) -> Fit:
        fit = self._fit(outline_of(chat))
        if isinstance(fit, str):
            raise RejectedError(fit)
        if fit.lost:
            raise InputError(f"the chat template silently leaves out {' and '.join(fit.lost)}.\n{_OTHER_TEMPLATE}")
        return fit

    def _find_fit(self, outline: Outline) -> Fit | str:
        """The dialect that loses least, or why the template rejects them all."""
        chat = stand_in(outline)
        fits, rejections = [], []
        for dialect in dialects():
            try:
                fit = _inspect(chat, self._turns(chat, dialect), dialect)
            except RejectedError as error:
                rejections.append(str(error))
                continue
            if not fit.lost:
                return fit
            fits.append(fit)
        return min(fits, key=lambda fit: len(fit.lost)) if fits else rejections[0]

    def _turns(self, chat: Chat, dialect: Dialect) -> list[RenderedTurn]:
        messages, tools = chat["messages"], chat.get("tools")
        turns = []
        for position, message in enumerate(messages):
            if message["role"] == "assistant" and "weight" not in message:
                before = messages[:position]
                prompt = self.template(dialect.translate(before), tools, prompt=True)
                whole = self.template(dialect.translate([*before, message]), tools)
                if whole.startswith(prompt):
                    answer = whole[len(prompt) :]
                else:
                    bare, reasoning = take_reasoning(message)
                    answer = bridge(prompt, self.template(dialect.translate([*before, bare]), tools), reasoning)
                turns.append(RenderedTurn(prompt, self._closed(answer), position))
        return turns

    def _closed(self, answer: str) -> str:
        """The answer up to the token that stops it."""
        for stop in self.stop_tokens:
            if stop in answer:
                return answer[: answer.rindex(stop) + len(stop)]
        answer = answer.rstrip()
        closers = self.control_token.findall(answer)
        # A tool call may have a closing token of its own.
        return (
            answer if not self._open_ended and closers and answer.endswith(closers[-1]) else answer + self.end_of_turn
        )


def _inspect(chat: Chat, turns: list[RenderedTurn], dialect: Dialect) -> Fit:
    """Look for each marker of a stand-in conversation where it belongs."""
    lost, remarks = [], []
    if dialect.fold_system:
        remarks.append("the template has no place for the system prompt, so it opens the user's turn")
    for turn in turns:
        if "tools" in chat and marker("tool", 0) not in turn.prompt:
            lost.append("tool definitions")
        for at, message in enumerate(chat["messages"][: turn.position + 1]):
            text = turn.answer if at == turn.position else turn.prompt
            content = message["content"]
            calls = range(len(message.get("tool_calls", ())))
            if any(marker(part, at, n) not in text for n in calls for part in ("name", "argument")):
                lost.append("tool calls")
            if any(f"{{'key': '{marker('argument', at, n)}'}}" in text for n in calls):
                lost.append("the JSON form of tool calls")
            if content and (content not in text or f"'text': '{content}'" in text or f'"text": "{content}"' in text):
                if calls:
                    remarks.append("the template leaves out text that accompanies a tool call")
                else:
                    lost.append("tool results" if message["role"] == "tool" else f"{message['role']} messages")
            if at == turn.position and message.get("reasoning_content", "") not in text:
                remarks.append(_NO_REASONING)
    return Fit(dialect, tuple(dict.fromkeys(lost)), tuple(dict.fromkeys(remarks)))


def take_reasoning(message: Message) -> tuple[Message, str]:
    """The message without its reasoning, and the reasoning, whether that had a field of its own or tags."""
    bare = message.copy()
    reasoning = bare.pop("reasoning_content", "")
    if inline := _INLINE.fullmatch(bare["content"]):
        reasoning, bare["content"] = reasoning or inline[1].strip(), inline[2]
    return bare, reasoning


def bridge(prompt: str, whole: str, reasoning: str) -> str:
    """The answer that follows on from `prompt`, given the conversation as rendered without the last turn's reasoning.

    A reasoning model's generation prompt may open or skip a thinking block that its finished turns do not show.
    """
    end = _PROMPT_END.search(prompt)
    if end is None or not whole.startswith(prompt[: end.start()]):
        raise RejectedError("its generation prompt is not how it starts a finished answer")
    answer = _TURN_START.sub("", whole[end.start() :])
    if not end["open"]:
        return answer
    newline = "\n" if end["open"].endswith("\n") else ""
    return f"{reasoning}{newline}</think>{newline * 2}{answer}"


def after_thought(answer: str) -> str:
    """The answer without any reasoning that precedes it."""
    return min((answer.rpartition(start)[2] for start in _ANSWER_STARTS), key=len)


def has_all_of(answer: str, message: Message) -> bool:
    """Whether the rendered answer still has the message's text, thinking in tags included."""
    inline = _INLINE.fullmatch(message["content"])
    parts = inline.groups() if inline else [message["content"]]
    return "tool_calls" in message or all(part.strip() in answer for part in parts)
