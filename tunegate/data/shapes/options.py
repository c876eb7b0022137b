"""The options of a multiple-choice question, from a column for each or from one for all."""

import re
from collections.abc import Mapping, Sequence
from string import ascii_uppercase
from typing import Any

from tunegate.data.accounting import RowError, malformed, unsure
from tunegate.data.shapes.dialects import OPTION, squashed
from tunegate.data.shapes.turns import structure
from tunegate.data.shapes.values import as_text
from tunegate.wording import quoted

OPTION_PART = "option."


def option_columns(names: Sequence[str]) -> dict[str, str]:
    """The columns that each hold an option, by its letter or number. A column "A" alone is an answer."""
    matches = {match[1] or match[2]: name for name in names if (match := OPTION.fullmatch(squashed(name)))}
    is_series = {"a", "b"} <= matches.keys() or {"1", "2"} <= matches.keys()
    return {key.upper(): matches[key] for key in sorted(matches)} if is_series else {}


def options_in(cell: Any) -> dict[str, Any] | None:
    """A cell's options by their letters. Text that lists them itself is one option without a letter."""
    try:
        listed = structure(cell, "the options")
    except RowError:
        listed = None
    if not isinstance(listed, list | dict):
        return {"": cell} if isinstance(cell, str) else None
    if isinstance(listed, dict) and isinstance(listed.get("text"), list) and isinstance(listed.get("label"), list):
        pairs = list(zip(listed["label"], listed["text"], strict=False))
    elif isinstance(listed, dict):
        pairs = list(listed.items())
    elif all(isinstance(each, dict) and {"label", "text"} <= each.keys() for each in listed):
        pairs = [(each["label"], each["text"]) for each in listed]
    else:
        pairs = list(zip(ascii_uppercase, listed, strict=False)) if len(listed) <= len(ascii_uppercase) else [("", [])]
    are_options = all(len(as_text(letter)) <= 2 and not isinstance(text, list | dict) for letter, text in pairs)
    return {as_text(letter): text for letter, text in pairs} if are_options else None


def listed_options(parts: Mapping[str, Any], prompt: str) -> str:
    """A row's options, one on each line. Empty if it has none, or if the prompt gives all that the answer needs."""
    from_columns = {part.removeprefix(OPTION_PART): parts[part] for part in parts if part.startswith(OPTION_PART)}
    found = options_in(parts["options"]) if parts.get("options") else from_columns
    if found is None:
        raise malformed("its options are not a list of at most 26 texts")
    options = {letter: text for letter, cell in found.items() if (text := as_text(cell).strip())}
    answer = as_text(parts.get("completion")).strip() if options else ""
    is_number = answer.isdecimal() and answer not in (*options, *options.values()) and "" not in options
    needs_letters = not is_number and (answer in options or answer not in options.values())
    before = r"\b{}\W{{1,4}}" if needs_letters else ""
    if all(re.search(before.format(re.escape(letter)) + re.escape(text), prompt) for letter, text in options.items()):
        return ""
    if is_number:
        raise unsure(
            f"the answer {quoted(answer, 20)} is the number of an option, and that may count from 0 or from 1.\n"
            "Give the option's letter or its text instead."
        )
    return "\n".join(f"{letter}. {text}" if letter else text for letter, text in options.items())
