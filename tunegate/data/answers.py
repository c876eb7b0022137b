"""What kind of answers a data set has: labels from a small set, JSON objects, or free text."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from tunegate.data.records import Record, key, normalise, words

_LONGEST_LABEL = 200
_REPEATED_SHARE, _OPEN_SHARE = 0.8, 0.02
_DEEPEST = 16
_DECODER = json.JSONDecoder(parse_constant=int)  # which refuses NaN and Infinity
_MOST_WORDS = 3  # in an answer that is no sentence
_FEWEST_PROMPTS, _FEWEST_PROMPTS_OF_A_SENTENCE = 2, 3


def answer_of(record: Record) -> str:
    """A conversation's last answer. Empty for any other record, and for an answer that only calls tools."""
    return record["messages"][-1]["content"] if "messages" in record else ""


def is_unanswered(record: Record) -> bool:
    return "messages" in record and not (answer_of(record) or "tool_calls" in record["messages"][-1])


def has_expected_answer(record: Record) -> bool:
    """False if the last answer is missing, or marked as bad."""
    return record.get("is_good") is not False and not is_unanswered(record)


def prompt_of(record: Record) -> str:
    """All that the user says in a conversation."""
    if "messages" not in record:
        return ""
    return "\n".join(message["content"] for message in record["messages"] if message["role"] == "user")


def as_label(answer: str) -> str:
    """An answer in one spelling: without spaces at its ends and, if it is a JSON object, with sorted keys."""
    value = json_object(answer)
    return answer.strip() if value is None else json.dumps(value, ensure_ascii=False, sort_keys=True)


def without_case_and_spaces(answer: str) -> str:
    return "".join(answer.casefold().split())


def label_of(record: Record) -> str:
    """A record's label. Empty if it is too long, follows reasoning or other answers, or is marked or one of a pair."""
    if (
        "messages" not in record
        or record.keys() & {"rejected", "is_good"}
        or "reasoning_content" in record["messages"][-1]
    ):
        return ""
    *before, last = record["messages"]
    is_alone = not any(message["role"] == "assistant" and "weight" not in message for message in before)
    return as_label(last["content"]) if is_alone and len(last["content"]) <= _LONGEST_LABEL else ""


def are_labels(records: Iterable[Record]) -> bool:
    """Whether most of the records have a short answer that another record has too."""
    counts = Counter(map(label_of, records))
    repeated = sum(count for label, count in counts.items() if label and count > 1)
    return repeated >= _REPEATED_SHARE * counts.total()


def is_sentence(answer: str) -> bool:
    return len(words(answer)) > _MOST_WORDS


def repeated_labels(records: Iterable[Record]) -> set[str]:
    """The answers that several different prompts have. Any other may be a reply to one person, and is never a label.

    A sentence takes more prompts than a word does, since one person may write twice.
    """
    prompts: dict[str, set[int]] = defaultdict(set)
    for record in records:
        if (label := label_of(record)) and len(prompts[label]) < _FEWEST_PROMPTS_OF_A_SENTENCE:
            prompts[label].add(key(normalise(prompt_of(record))))
    return {
        label
        for label, own in prompts.items()
        if len(own) >= (_FEWEST_PROMPTS_OF_A_SENTENCE if is_sentence(label) else _FEWEST_PROMPTS)
    }


def are_closed(labelled: int, rows: int) -> bool:
    """Whether a right answer is practically always a label, if this many of the rows have one.

    The share of the other rows estimates how often it is something new.
    """
    return rows - labelled <= _OPEN_SHARE * rows


def closed_labels(records: Iterable[Record]) -> list[str]:
    """The labels as they are written, if they are practically all that a right answer can be. Otherwise none."""
    counts = Counter[str]()

    def counting() -> Iterator[Record]:
        for record in records:
            counts[answer_of(record).strip() if label_of(record) else ""] += 1
            yield record

    repeated = repeated_labels(counting())
    labels = sorted(answer for answer in counts if as_label(answer) in repeated)
    return labels if are_closed(sum(map(counts.__getitem__, labels)), counts.total()) else []


def are_json(records: Iterable[Record]) -> bool:
    """Whether most of the answers are meant as JSON objects, and some of them are valid."""
    answers = [answer_of(record).lstrip() for record in records]
    braced = [answer for answer in answers if answer.startswith("{")]
    return 2 * len(braced) > len(answers) and any(json_object(answer) is not None for answer in braced)


def parse_answer(text: str) -> Any:
    """The value of a JSON answer, in which 1.0 is 1. Raises ValueError for anything else, NaN and Infinity included."""
    try:
        return json.loads(text, parse_float=json_number, parse_constant=int)
    except RecursionError:
        raise ValueError("nested too deeply") from None


def json_number(text: str) -> float:
    return int(float(text)) if float(text).is_integer() else float(text)


def json_object(text: str) -> dict[str, Any] | None:
    if not text.lstrip().startswith("{"):
        return None
    try:
        value: dict[str, Any] = parse_answer(text)
    except ValueError:
        return None
    return value


def fields_of(answer: str) -> dict[str, str] | None:
    """A JSON object's values as JSON text, by their dotted paths. A list is one value. None if it is no object."""
    value = json_object(answer)
    return None if value is None else dict(_fields(value, []))


def _fields(value: dict[str, Any], above: list[str]) -> Iterator[tuple[str, str]]:
    for name, inner in value.items():
        path = [*above, json.dumps(name, ensure_ascii=False) if "." in name else name]
        if inner and isinstance(inner, dict) and len(path) < _DEEPEST:
            yield from _fields(inner, path)
        else:
            yield ".".join(path), json.dumps(inner, ensure_ascii=False, sort_keys=True)


def is_broken_json(text: str) -> bool:
    """Whether a text opens like JSON, and is neither one value nor several, as in JSON Lines."""
    if not re.match(r'\s*(\{|\[\s*[{"])', text):
        return False
    try:
        while text := text.lstrip():
            text = text[_DECODER.raw_decode(text)[1] :]
    except (ValueError, RecursionError):
        return True
    return False


def are_all_json(answers: Collection[str]) -> bool:
    """Whether practically no answer is plain text, such as a question back."""
    return are_closed(sum(answer.lstrip().startswith(("{", "[")) for answer in answers), len(answers))
