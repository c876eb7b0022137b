"""Finds the turns of a conversation in a cell, however they are wrapped or spelt."""

import ast
import re
import warnings
from contextlib import suppress
from typing import Any

from tunegate.data.accounting import RowError, malformed
from tunegate.data.shapes.dialects import (
    COLUMNS,
    MARKUPS,
    RARER_COLUMNS,
    ROLES,
    SEQUENCE_TOKEN,
    TURN_KEYS,
    WRAPPERS,
    Names,
)
from tunegate.data.shapes.values import as_structure, as_text

Turn = dict[str, Any]
ANSWERING = ("assistant", "call", "reasoning")
"""The roles of the turns that make up an answer."""
_KEYS_OF_A_REQUEST = {"model", "instructions", "input", "temperature", "top_p", "max_output_tokens", "store", "stream"}
_NESTS = ("data", "kwargs", "message")
_DEEPEST_WRAPPER = 6
_LONGEST_REPR = 200_000
_HAS_A_TURNS_KEY = re.compile(
    r"""(?i)["'](?:role|from|speaker|author|sender|participant|type|text|parts|input)["']\s*:"""
)
_MARKUPS = [re.compile(markup, re.DOTALL) for markup in MARKUPS]
_AROUND_TURNS = re.compile(rf"(?:\s|{SEQUENCE_TOKEN})*")
_SPEAKER = re.compile(rf"(?im)^(?:### ?)?({'|'.join(ROLES.meanings)}|function response): ?")
_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_NUMPY = re.compile(rf"({_STRING}|\}})(\s+(?=['\"{{]))?|array\(|,\s*dtype=[\w<'\"]+\)")


def fields(value: dict[str, Any], names: Names) -> dict[str, Any]:
    """An object's values by their meaning. Null stands for a missing key, as in Parquet."""
    found = {}
    for meaning, keys in names.among(tuple(value)).items():
        for key in keys:
            if value[key] is not None:
                found[meaning] = value[key]
                break
    return found


def unnested(turn: Turn) -> Turn:
    """Flatten a turn whose content is nested under "data", "kwargs" or "message", as some libraries store it."""
    inner = next((turn[key] for key in _NESTS if isinstance(turn.get(key), dict)), None)
    inner = inner and unnested(inner)
    if inner is None or "content" not in inner or turn.get("content") is not None:
        return turn
    of_class = {"speaker": turn["id"][-1]} if isinstance(turn.get("id"), list) and turn["id"] else {}
    return {**of_class, **{key: value for key, value in turn.items() if key not in _NESTS}, **inner}


def spelt_roles(turn: Turn) -> list[Any]:
    values = (turn[key] for key in TURN_KEYS.among(tuple(turn)).get("role", ()))
    return [value.get("role") if isinstance(value, dict) else value for value in values if value is not None]


def role_of(turn: Any) -> str | None:
    return next(filter(None, map(ROLES, spelt_roles(unnested(turn)))), None) if isinstance(turn, dict) else None


def is_turn(value: Any) -> bool:
    """Whether an object has a known role and something to say. An answer in JSON may have a key "role" too."""
    if not (role := role_of(value)):
        return False
    has = fields(unnested(value), TURN_KEYS).keys()
    return bool(has & {"content", "calls", "refusal"}) or role in ("call", "reasoning")


def turns_in(cell: Any, depth: int = 0) -> list[Turn] | None:
    """The turns that a cell holds, if any: as a list, alone, or inside a request or a response's first choice."""
    value = parsed(cell) if depth == 0 else cell
    if depth and isinstance(value, list) and len(value) == 1 and isinstance(value[0], list):  # a batch of one
        value = value[0]
    if isinstance(value, list) and value and all(isinstance(turn, dict) for turn in value):
        are_choices = "finish_reason" in value[0] or {"index", "message"} <= value[0].keys()
        if any(map(is_turn, value[:2])) and not are_choices:
            return value
        value = value[0] if depth or are_choices else None
    if not isinstance(value, dict) or depth > _DEEPEST_WRAPPER:
        return None
    if is_turn(value):
        return [unnested(value)]
    if isinstance(value.get("input"), str) and value.keys() & {"model", "instructions"} and not depth:
        system = [{"role": "system", "content": value["instructions"]}] if value.get("instructions") else []
        return [*system, {"role": "user", "content": value["input"]}] if value.keys() <= _KEYS_OF_A_REQUEST else None
    if "finish_reason" in value and isinstance(value.get("text"), str):
        return [{"role": "assistant", "content": value["text"]}]
    inner = (turns_in(value[key], depth + 1) for key in WRAPPERS.among(tuple(value)).get("inner", ()))
    return next(filter(None, inner), None)


def request_around(cell: Any, turns: list[Turn]) -> dict[str, Any]:
    """The object that has these turns under a key, and so has any system prompt and tools beside them."""
    level = [cell]
    for _ in range(_DEEPEST_WRAPPER):
        objects = [value for value in level if isinstance(value, dict)]
        if found := [each for each in objects if any(value is turns for value in each.values())]:
            return found[0]
        level = [value for each in objects for value in each.values()]
    return {}


def parsed(cell: Any) -> Any:
    """A cell's structure, if it is JSON or Python's notation that may hold turns or parts. Otherwise the cell."""
    if not (isinstance(cell, str) and cell.lstrip()[:1] in ("[", "{") and _HAS_A_TURNS_KEY.search(cell)):
        return cell
    with suppress(RowError):
        return structure(cell, "a cell")
    return cell


def structure(cell: Any, what: str) -> Any:
    """A cell as a list or an object. pandas saves those to CSV in Python's notation, and numpy without the commas."""
    try:
        return as_structure(cell, what)
    except RowError as error:
        if error.fatal or not isinstance(cell, str) or len(cell) > _LONGEST_REPR:
            raise
        with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            with warnings.catch_warnings(action="ignore"):  # about escapes in the user's text
                value = ast.literal_eval(
                    _NUMPY.sub(lambda found: (found[1] or "") + ("," if found[2] else ""), cell.strip())
                )
            if isinstance(value, list | dict):
                return as_structure(as_text(value), what)
        raise


def turns_in_markup(text: str) -> list[Turn] | None:
    """The turns of a text that a chat template has laid out, if it is nothing else."""
    for markup in _MARKUPS if "<" in text[:40] else ():
        pieces = markup.split(text)
        if len(pieces) > 1 and all(map(_AROUND_TURNS.fullmatch, pieces[::3])):
            return [{"role": role, "content": said} for role, said in zip(pieces[1::3], pieces[2::3], strict=True)]
    return None


def listed_turns(cell: Any, what: str, *, may_name_speakers: bool = True) -> list[Any]:
    """The turns of a cell known to be a conversation. Transcripts and [prompt, answer] pairs are accepted too."""
    if isinstance(cell, str) and cell.lstrip()[:1] not in ("[", "{", ""):
        before, *spoken = _SPEAKER.split(cell)
        said = [{"role": role, "content": text.strip()} for role, text in zip(spoken[::2], spoken[1::2], strict=True)]
        if turns := turns_in_markup(cell) or (None if before.strip() else said):
            return turns
        raise malformed(f"{what}: not valid JSON, and no transcript of lines such as USER: and ASSISTANT:")
    value = structure(cell, what)
    if value is None:
        return []
    if not isinstance(value, list):
        if turns := turns_in(value) or _zipped(value):
            return turns
        raise malformed(f"{what}: not a list")
    if all(isinstance(item, str) and item.lstrip()[:1] != "{" for item in value):
        if any(map(_SPEAKER.match, value)):
            return [
                dict(zip(("role", "content"), (part.strip() for part in text.split(":", 1)), strict=False))
                for text in value
            ]
        return [{"role": "assistant" if at % 2 else "user", "content": text} for at, text in enumerate(value)]
    if all(isinstance(item, list) and len(item) == 2 and isinstance(item[0], str) for item in value):
        are_names = (
            may_name_speakers and len(value) > 1 and all(item[0].isalpha() and item[0].istitle() for item in value)
        )
        if are_names or ROLES(value[0][0]):
            return [{"role": role, "content": content} for role, content in value]
    return [turn for item in value for turn in _exchange(item, what)]


def _zipped(value: Any) -> list[Turn] | None:
    """The turns of an object that has a list for each key, which is how `datasets` stores a sequence of objects."""
    lists = list(value.values()) if isinstance(value, dict) else []
    if not all(isinstance(each, list) and len(each) == len(lists[0]) for each in lists):
        return None
    return turns_in([dict(zip(value, each, strict=True)) for each in zip(*lists, strict=True)])


def sure_turns_in(cell: Any) -> list[Turn] | None:
    """A stricter `turns_in`, for a cell that may instead be a JSON prompt or answer, such as a support ticket.

    The turns must have the usual keys, or come inside a wrapper, or be an odd-length list that ends with the user.
    """
    value = parsed(cell)
    if not (turns := turns_in(value)):
        return None
    is_wrapped = turns[0] is not (value[0] if isinstance(value, list) else value) or unnested(turns[0]) is not turns[0]
    is_usual = bool({"role", "from", "call_id"} & turns[0].keys()) or role_of(turns[0]) == "reasoning"
    if is_wrapped or is_usual:
        return turns
    return turns if isinstance(value, list) and role_of(turns[-1]) == "user" and len(turns) % 2 else None


def _exchange(item: Any, what: str) -> list[Any]:
    """One turn, or the turns of a prompt and its answer that are stored together."""
    if isinstance(item, list):
        if len(item) != 2:
            raise malformed(f"{what}: not a list of turns, or of [prompt, answer] pairs")
        if all(map(is_turn, item)):
            return item
        return [{"role": "user", "content": item[0]}, {"role": "assistant", "content": item[1]}]
    if not isinstance(item, dict) or "role" in item or role_of(item):
        return [item]
    found = COLUMNS.among(tuple(item))
    said = [("system", key) for key in found.get("system", ())]
    said += [("user", key) for key in found.get("prompt") or found.get("input", [])]
    said += [("assistant", key) for key in found.get("completion", ())]
    if len(said) != len(dict(said)) or not said or {"prompt", "input"} <= found.keys() or any(map(RARER_COLUMNS, item)):
        return [item]
    flags = {
        key: value for key, value in item.items() if not COLUMNS(key) and TURN_KEYS(key) not in ("role", "content")
    }
    return [flags | {"role": role, "content": item[key]} for role, key in said if item[key] is not None]
