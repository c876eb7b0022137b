"""A chat template that gives the prompts of training by itself, for servers that know nothing of the pipeline."""

import json
import logging
from contextlib import suppress
from copy import copy

from tunegate.data.templates.chat import ChatFormat
from tunegate.data.templates.template import STOPPED_CLOCK, RejectedError
from tunegate.records import Message

logger = logging.getLogger(__name__)
_ADD_SYSTEM = (
    "{% if messages[0]['role'] != 'system' %}"
    "{% set messages = [{'role': 'system', 'content': PROMPT}] + messages %}{% endif %}"
)
_DROP_SYSTEM = "{% set messages = messages | rejectattr('role', 'in', ['system', 'developer']) | list %}"
_FOLD_SYSTEM = (
    "{% if messages[0]['role'] == 'system' and messages | length > 1 %}{% set messages = "
    "[{'role': messages[1]['role'], 'content': messages[0]['content'] + '\\n\\n' + messages[1]['content']}]"
    " + messages[2:] %}{% endif %}"
)
_AS_PARTS = (
    "{% set converted = namespace(messages=[]) %}{% for each in messages %}"
    "{% set parts = [{'type': 'text', 'text': each['content']}] if each['content'] is string else each['content'] %}"
    "{% set converted.messages = converted.messages + [dict(each, content=parts)] %}"
    "{% endfor %}{% set messages = converted.messages %}"
)
QUESTION = [Message(role="user", content="A question")]


def served_templates(chat: ChatFormat, system_prompt: str | None, *, is_fixed: bool = False) -> str | dict[str, str]:
    """The training template, after lines that supply the system prompt and the date as they were in training.

    With `is_fixed`, a request's own system prompt is set aside.
    """
    opening = _DROP_SYSTEM if is_fixed else ""
    opening += _ADD_SYSTEM.replace("PROMPT", json.dumps(system_prompt, ensure_ascii=False)) if system_prompt else ""
    dialect = chat.dialect()
    opening += _FOLD_SYSTEM if dialect.fold_system else ""
    opening += _AS_PARTS if dialect.content_parts else ""

    def served(source: str) -> str:
        clock = STOPPED_CLOCK if "strftime_now" in source else ""
        return clock + opening + source

    own = chat.template.tokenizer.chat_template
    changed = {name: served(source) for name, source in own.items()} if isinstance(own, dict) else served(own)
    trial = copy(chat.template)
    trial.tokenizer = copy(trial.tokenizer)
    trial.tokenizer.chat_template = changed
    with suppress(RejectedError):
        if trial(QUESTION, prompt=True) == chat.prompt({"messages": QUESTION}):
            return changed
    logger.warning("The chat template cannot be given the system prompt, so each request has to bring it.")
    return own  # type: ignore[no-any-return]
