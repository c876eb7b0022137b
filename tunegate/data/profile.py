"""The system prompts that a version was trained under, by which it treats a request's own."""

from collections.abc import Iterable
from typing import Any, Self

from pydantic import BaseModel

from tunegate.answers.base import Answers
from tunegate.config.endpoint import SystemPrompt
from tunegate.records import Chat, Message, Record, key, with_system_prompt

_MOST_SYSTEM_PROMPTS = 1000


class Profile(BaseModel):
    system_prompt: str | None
    """For a request that has none: the one that all the rows had, or else `data.system_prompt`."""
    system_prompts: list[int] | None
    """The hash of each system prompt in the rows, and of "" if some had none. None if they are too many to list."""
    has_fixed_prompt: bool
    """Whether the answers are labels or JSON, and all the rows had the same system prompt or none."""

    @classmethod
    def of(cls, records: Iterable[Record], answers: Answers, default: str | None) -> Self:
        """`default` is `data.system_prompt`."""
        hashes = set[int]()
        prompt = ""
        is_one_turn = True
        for messages in (with_system_prompt(each["messages"], default) for each in records if "messages" in each):
            hashes.add(key(prompt := system_prompt_of(messages)))
            is_one_turn &= all(message["role"] != "system" for message in messages[1:])
        is_shared = len(hashes) == 1 and is_one_turn
        return cls(
            system_prompt=(prompt or None) if is_shared else default,
            system_prompts=sorted(hashes) if len(hashes) <= _MOST_SYSTEM_PROMPTS else None,
            has_fixed_prompt=is_shared and answers.is_structured,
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


def without_system_prompt(chat: Any) -> Any:
    """A record without its system messages, on both sides if it is a pair."""
    sides = (side for side in ("messages", "rejected") if "messages" in chat and side in chat)
    return chat | {side: [message for message in chat[side] if message["role"] != "system"] for side in sides}
