"""The metrics of a model's answers: the built-in ones, which run from 0 to 1, and a user's own scorers."""

import copy
import inspect
import json
import re
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from types import ModuleType
from typing import Any, NotRequired, TypedDict

import numpy as np
from rapidfuzz.distance import LCSseq

from tunegate.answers.base import FieldEvidence
from tunegate.answers.spelling import canonical, fields_of, json_number, parse_answer
from tunegate.config.metrics import OF_THE_ANSWER_ALONE, needs_expected_answer
from tunegate.errors import InputError, brief
from tunegate.gate.scores import F1_OF_LABELS
from tunegate.records import Chat, has_expected_answer, trained_turns, words
from tunegate.store.files import digest
from tunegate.wording import quoted

_CONTRACT = "A scorer takes (answer, expected) or (answer, expected, messages), and returns a number."
_DECODER = json.JSONDecoder(parse_float=json_number)


class Loss(TypedDict):
    total: float
    tokens: int
    bytes: int
    """The size of the record's own text among the trained tokens, without what the template adds."""
    rejected: NotRequired[float]
    """A pair's total loss on its rejected answer. The other keys are about the chosen answer."""
    is_expected: NotRequired[bool]
    """False if the loss is on an answer that is marked as bad, or on none at all."""


class Answer(TypedDict):
    """What a model wrote for one turn, and what it should have, both without reasoning and control tokens."""

    text: str
    expected: str
    stopped: bool
    log_probability: NotRequired[float]
    """Of the model's own choices, if its answer was constrained."""
    fields: NotRequired[dict[str, FieldEvidence]]
    """The same for each field of a JSON answer."""
    familiarity: NotRequired[float]
    """Of the prompt, to a classifier."""


@dataclass(frozen=True)
class Turn:
    """A generated answer (`text`) beside the expected one. `stopped` is false if it ran into the token limit."""

    text: str
    expected: str
    stopped: bool
    chat: Chat
    """The conversation up to and including the expected message."""
    normalise: Callable[[str], str] = canonical


Metric = Callable[[Turn], float]


def turns_of(chat: Chat, answers: list[Answer], normalise: Callable[[str], str] = canonical) -> list[Turn]:
    return [
        Turn(answer["text"], answer["expected"], answer["stopped"], {**chat, "messages": messages}, normalise)
        for answer, messages in zip(answers, trained_turns(chat), strict=True)
    ]


def exact_match(turn: Turn) -> float:
    return turn.text == turn.expected


def accuracy(turn: Turn) -> float:
    return turn.normalise(turn.text) == turn.normalise(turn.expected)


def token_f1(turn: Turn) -> float:
    return _f1(turn, lambda said, wanted: (Counter(said) & Counter(wanted)).total())


def rouge_l(turn: Turn) -> float:
    return _f1(turn, LCSseq.similarity)


def json_valid(turn: Turn) -> float:
    try:
        parse_answer(turn.text)
    except ValueError:
        return False
    return True


def json_fields(turn: Turn) -> float:
    """The share of the fields that are right, of those that either object has."""
    given, wanted = fields_of(turn.text), fields_of(turn.expected)
    if not (given and wanted):
        return accuracy(turn)
    return len(given.items() & wanted.items()) / len(given.keys() | wanted.keys())


def tool_call_match(turn: Turn) -> float:
    return calls_match(turn.text, turn.expected, turn.chat)


def stop_rate(turn: Turn) -> float:
    return turn.stopped


BUILT_IN: dict[str, Metric] = {
    metric.__name__: metric
    for metric in (exact_match, accuracy, token_f1, rouge_l, json_valid, json_fields, tool_call_match, stop_rate)
} | dict.fromkeys(F1_OF_LABELS, accuracy)  # no single answer has these: ScoredSet.scores computes them from all


def _f1(turn: Turn, overlap: Callable[[list[str], list[str]], int]) -> float:
    said, wanted = words(turn.text), words(turn.expected)
    return 2 * overlap(said, wanted) / (len(said) + len(wanted)) if wanted else exact_match(turn)


def applies(metric: str, record: Chat) -> bool:
    """Whether the metric can be computed on this record.

    Most metrics need an expected answer. A scorer gets an empty one where there is none, but never a bad one.
    """
    if needs_expected_answer(metric):
        return has_expected_answer(record)
    return metric in OF_THE_ANSWER_ALONE or record.get("is_good", True)


def scorer_file(name: str, root: Path) -> Path | None:
    return root / Path(name.rpartition(":")[0]).expanduser() if ":" in name else None


def load_metric(name: str, root: Path) -> Metric:
    path = scorer_file(name, root)
    if path is None:
        return BUILT_IN[name]
    function = getattr(_run(path), name.rpartition(":")[2], None)
    if not callable(function):
        raise InputError(f"{name}: {path} has no such function.")
    count = next((count for count in (3, 2) if _takes(function, count)), None)
    if count is None:
        raise InputError(f"{name} takes other arguments.\n{_CONTRACT}")

    def score(turn: Turn) -> float:
        arguments = (turn.text, turn.expected, copy.deepcopy(turn.chat["messages"][:-1]))
        try:
            value = function(*arguments[:count])
        except (Exception, SystemExit) as error:
            problem = f"{type(error).__name__}: {quoted(brief(error), 300)}"
            raise InputError(f"{name} failed on the answer {quoted(turn.text)} with {problem}") from error
        if not isinstance(value, Real | np.bool_):
            raise InputError(f"{name} returned {quoted(repr(value))}.\n{_CONTRACT}")
        return float(value)

    return score


def _run(path: Path) -> ModuleType:
    """Load a scorer's file as a module, bypassing the bytecode cache, which misses an edit made within a second."""
    module = ModuleType(f"tunegate_scorer_{digest(str(path))}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # last, so that it finds its neighbours and they shadow no library
    try:
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        raise InputError(f"Cannot load the scorer in {path}: {type(error).__name__}: {brief(error)}") from error
    return module


def _takes(function: Any, count: int) -> bool:
    """Whether the scorer should be called with `count` positional arguments.

    A third parameter that has a default is passed only if it is named `messages`.
    """
    try:
        given = inspect.signature(function).bind(*range(count))
    except (TypeError, ValueError):
        return False
    last = given.signature.parameters[list(given.arguments)[-1]]
    return count == 2 or last.default is last.empty or last.name == "messages"


def calls_match(text: str, expected: str, chat: Chat) -> bool:
    """The same calls with the same arguments, in any order. If none is expected, none may be made."""
    calls = [call["function"] for call in chat["messages"][-1].get("tool_calls", [])]
    wanted = calls_in(expected)
    if calls and wanted != calls_in(json.dumps(calls)):  # this template has a notation of its own
        return text.split() == expected.split()
    names = (tool["function"].get("name") for tool in chat.get("tools", []) if isinstance(tool["function"], dict))
    strays = not wanted and any(name and _is_called(name, text) and not _is_called(name, expected) for name in names)
    return calls_in(text) == wanted and not strays


def calls_in(text: str) -> Counter[str]:
    """The calls that are written as JSON objects, each in one spelling."""
    found, end = Counter[str](), 0
    for opening in re.finditer(r'\{\s*"', text):
        if opening.start() < end:
            continue
        try:
            value, stop = _DECODER.raw_decode(text, opening.start())
        except (ValueError, RecursionError):
            continue
        if call := _call(value):
            found[call], end = found[call] + 1, stop
    return found


def _call(value: dict[str, Any]) -> str | None:
    name = value.get("name", value.get("tool_name"))
    arguments = [value[key] for key in ("arguments", "parameters") if key in value]
    return json.dumps([name, arguments[0]], sort_keys=True) if isinstance(name, str) and arguments else None


def _is_called(name: str, text: str) -> bool:
    """Whether a tool's name stands in `text` as in a call, whatever the notation, and not as a word in a sentence."""
    word = re.escape(str(name))
    return bool(re.search(rf"""[=:.>"\[]{word}\b|\b{word}\s*[({{<]""", text))
