"""What a version remembers of its training rows, so that a request or a correction is read as those rows were."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Self

from pydantic import BaseModel

from tunegate.config.endpoint import SystemPrompt
from tunegate.data.answers import (
    answer_of,
    are_all_json,
    are_json,
    are_labels,
    fields_of,
    has_expected_answer,
    json_object,
)
from tunegate.data.records import Chat, Message, Record, key, with_system_prompt

_MOST_SYSTEM_PROMPTS = 1000
_FEWEST_WITH_A_KEY = 3  # a rarer key may be a person's name


class JsonShape(BaseModel):
    keys: list[str]
    """The keys at the top of the answers, in their order."""
    required: list[str]
    """Those that every answer has."""
    paths: list[str]
    """The dotted paths of the fields, nested ones too."""
    takes_text: bool
    """Whether some answers are plain text."""
    is_compact: bool
    """Whether the answers have no spaces after their commas and colons."""

    @classmethod
    def of(cls, answers: list[str]) -> Self:
        objects = {text: value for text in answers if (value := json_object(text)) is not None}
        counts = Counter(name for value in objects.values() for name in value)
        keys = [name for name, count in counts.items() if count >= min(_FEWEST_WITH_A_KEY, len(objects))]
        paths = Counter(path for text in objects for path in fields_of(text) or {})
        return cls(
            keys=keys,
            paths=[path for path, count in paths.items() if count >= min(_FEWEST_WITH_A_KEY, len(objects))],
            takes_text=not are_all_json(answers),
            required=[name for name in keys if counts[name] == len(objects)],
            is_compact=2 * sum('": ' in text for text in objects) < len(objects),
        )

    def written(self, value: dict[str, object]) -> str:
        """An object as the rows would spell it."""
        ordered = {name: value[name] for name in self.keys if name in value} | value
        return json.dumps(ordered, ensure_ascii=False, separators=(",", ":") if self.is_compact else None)


class Profile(BaseModel):
    system_prompt: str | None
    """For a request that has none: the one that all the rows had, or else `data.system_prompt`."""
    system_prompts: list[int] | None
    """The hash of each system prompt in the rows, and of "" if some had none. None if they are too many to list."""
    has_fixed_prompt: bool
    """Whether the answers are labels or JSON, and all the rows had the same system prompt or none."""
    json_shape: JsonShape | None

    @classmethod
    def of(cls, records: Iterable[Record], sample: Sequence[Record], default: str | None) -> Self:
        """`sample` has enough of the records to tell what their answers are. `default` is `data.system_prompt`."""
        hashes, prompt, is_one_turn = set[int](), "", True
        for messages in (with_system_prompt(each["messages"], default) for each in records if "messages" in each):
            hashes.add(key(prompt := system_prompt_of(messages)))
            is_one_turn &= all(message["role"] != "system" for message in messages[1:])
        is_shared, is_json = len(hashes) == 1 and is_one_turn, are_json(sample)
        return cls(
            system_prompt=(prompt or None) if is_shared else default,
            system_prompts=sorted(hashes) if len(hashes) <= _MOST_SYSTEM_PROMPTS else None,
            has_fixed_prompt=is_shared and (is_json or are_labels(sample)),
            json_shape=JsonShape.of([answer_of(each) for each in sample if has_expected_answer(each)])
            if is_json
            else None,
        )

    def sets_aside(self, setting: SystemPrompt) -> bool:
        """Whether a request's own system prompt gives way to the one of training."""
        return self.has_fixed_prompt if setting == "auto" else setting == "trained"

    def has_seen(self, chat: Chat) -> bool:
        """Whether a training row had this conversation's system prompt."""
        prompt = system_prompt_of(with_system_prompt(chat["messages"], self.system_prompt))
        return not self.system_prompts or key(prompt) in self.system_prompts


def system_prompt_of(messages: list[Message]) -> str:
    return "\n\n".join(message["content"] for message in messages if message["role"] == "system")


def without_system_prompt(chat: Chat) -> Chat:
    return {**chat, "messages": [message for message in chat["messages"] if message["role"] != "system"]}
