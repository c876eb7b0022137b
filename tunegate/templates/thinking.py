"""Reasoning models whose generation prompt opens, or skips, a thinking block that their finished turns do not show.

The prompt is what the model will really be given, so the answer is made to follow on from it.
"""

import re

from tunegate.data.records import Message
from tunegate.templates.template import RejectedError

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


def take_reasoning(message: Message) -> tuple[Message, str]:
    """The message without its reasoning, and the reasoning, whether that had a field of its own or tags."""
    bare = message.copy()
    reasoning = bare.pop("reasoning_content", "")
    if inline := _INLINE.fullmatch(bare["content"]):
        reasoning, bare["content"] = reasoning or inline[1].strip(), inline[2]
    return bare, reasoning


def bridge(prompt: str, whole: str, reasoning: str) -> str:
    """What should follow `prompt`, given the conversation as rendered without the last turn's reasoning."""
    end = _PROMPT_END.search(prompt)
    if end is None or not whole.startswith(prompt[: end.start()]):
        raise RejectedError("its generation prompt is not how it starts a finished answer")
    answer = _TURN_START.sub("", whole[end.start() :])
    if not end["open"]:
        return answer
    newline = "\n" * end["open"].endswith("\n")
    return f"{reasoning}{newline}</think>{newline * 2}{answer}"


def after_thought(answer: str) -> str:
    return min((answer.rpartition(start)[2] for start in _ANSWER_STARTS), key=len)


def has_all_of(answer: str, message: Message) -> bool:
    """Whether the rendered answer still has the message's text, thinking in tags included."""
    inline = _INLINE.fullmatch(message["content"])
    parts = inline.groups() if inline else [message["content"]]
    return "tool_calls" in message or all(part.strip() in answer for part in parts)
