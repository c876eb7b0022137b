"""Builds a conversation, or a plain text, from the parts of a row."""

import re
from typing import Any

from tunegate.config.data import FIELD
from tunegate.data.accounting import MARKED_BAD, RowError, unsure
from tunegate.data.shapes.content import Remark, has_parts, is_typed_parts, said_as_json, text_of_content
from tunegate.data.shapes.dialects import (
    COLUMNS,
    RARER_COLUMNS,
    ROLES,
    SEQUENCE_TOKEN,
    STANDS_FOR_MEDIA,
    TEMPLATED,
    TURN_KEYS,
)
from tunegate.data.shapes.messages import convert_tools, convert_turns
from tunegate.data.shapes.options import OPTION_PART, listed_options
from tunegate.data.shapes.turns import (
    ANSWERING,
    Turn,
    fields,
    listed_turns,
    parsed,
    request_around,
    role_of,
    structure,
    sure_turns_in,
    turns_in,
    turns_in_markup,
    unnested,
)
from tunegate.data.shapes.values import as_flag, as_json_object, as_text
from tunegate.records import Chat, Message, Record, Text
from tunegate.wording import quoted

Parts = dict[str, Any]
_PLAIN_PARTS = {"prompt", "completion"}
_MARKUP = re.compile(r"[<\[#\r]")
_SEPARATOR = re.compile(r"\s+(?:#{3,}|-{3,}|={3,}|[-=]>)\s*\Z")
_STOP_WORD = re.compile(r"\s+(?:END|STOP|#{3,})\s*\Z")
_ENDS_IN_A_TOKEN = re.compile(rf"(?:{SEQUENCE_TOKEN})\Z")


def chat_or_text(parts: Parts, remark: Remark) -> Record:
    if "text" not in parts:
        return chat_of(parts, remark)
    cell = parts["text"]
    if turns := turns_in(cell) or (isinstance(cell, str) and turns_in_markup(cell)):
        remark("the text holds a conversation, so only its answers are trained")
        return with_turns(parts, turns, remark)
    if TEMPLATED.search(text := said_as_json(cell, "the text", remark)):
        remark("the text is already templated, and is trained from end to end. To train on the answers, give messages")
    return text_of(parts | {"text": text})


def text_of(parts: Parts) -> Text:
    text = as_text(parts["text"])
    if not text.strip():
        raise RowError("empty", "the text is empty")
    return Text(text=text, continues=parts["continues"]) if "continues" in parts else Text(text=text)


def chat_of(parts: Parts, remark: Remark) -> Chat:
    if "messages" in parts:
        parts = with_request(parts, "messages")
        return with_turns(parts, _flagged(listed_turns(parts["messages"], "the messages"), parts.get("flags")), remark)
    if (
        parts.keys() == _PLAIN_PARTS
        and _is_plain(prompt := parts["prompt"])
        and _is_plain(answer := parts["completion"])
    ):
        return Chat(messages=[Message(role="user", content=prompt), Message(role="assistant", content=answer)])
    parts = without_separators(with_request(parts, "prompt"), remark)
    columns = {part.removeprefix(FIELD): cell for part, cell in parts.items() if part.startswith(FIELD)}
    if columns and not any(as_text(cell).strip() for cell in columns.values()):
        remark("all the cells of the answer are empty, which is trained as an object of nulls")
    asked = prompt_turns(parts, remark)
    said = answer_turns(
        as_json_object(columns) if columns else parts["completion"], asked, remark, parts.get("reasoning")
    )
    return with_turns(parts, _flagged(asked + said, parts.get("flags")), remark)


def _is_plain(cell: Any) -> bool:
    """Whether a cell is text in which no rule here can find anything. Most are, and take a fast path."""
    return type(cell) is str and cell[:1].isalnum() and not _MARKUP.search(cell)


def without_separators(parts: Parts, remark: Remark) -> Parts:
    """Take off the separator and the stop word of a file that was made for a completion model, as for GPT-3.

    Such an answer starts with a space. A chat template has tokens of its own for both.
    """
    prompt, answer = parts["prompt"], parts.get("completion")
    if not isinstance(prompt, str):
        return parts
    is_spaced = isinstance(answer, str) and answer.startswith(" ")
    if not (is_spaced or "###" in prompt[-12:]):
        return parts
    separator = _SEPARATOR.search(prompt[-20:])
    if not (separator and (is_spaced or "\n" in separator[0])):
        return parts
    remark("the prompt's separator and any stop word are taken off, since the chat template has its own")
    bare = {"prompt": prompt.removesuffix(separator[0])}
    if isinstance(answer, str):
        stop = _STOP_WORD.search(answer[-20:])
        bare["completion"] = answer.removesuffix(stop[0] if stop else "").strip()
    return parts | bare


def last_answer_alone(parts: Parts, remark: Remark) -> Chat:
    """A conversation whose earlier answers are only context."""
    chat = chat_or_text(parts, remark)
    if "messages" not in chat:
        raise RowError("malformed", "is plain text, which has no prompt")
    for message in chat["messages"][:-1]:
        if message["role"] == "assistant":
            message["weight"] = 0
    return chat


def with_turns(parts: Parts, turns: list[Any], remark: Remark) -> Chat:
    """A conversation of these turns, with the row's system prompt and tools."""
    chat = Chat(messages=convert_turns(turns, remark))
    if (
        "system" in parts
        and chat["messages"][0]["role"] != "system"
        and (system := _system_text(parts["system"], remark)).strip()
    ):
        chat["messages"].insert(0, {"role": "system", "content": system})
    if "tools" in parts and (tools := convert_tools(parts["tools"])):
        chat["tools"] = tools
    for message in chat["messages"]:
        if (
            "<" in message["content"]
            and message["role"] == "user"
            and STANDS_FOR_MEDIA.search(message["content"].strip())
        ):
            raise RowError(
                "not_text", "its prompt has the placeholder of a picture or a sound, and only text is trained"
            )
    answer = chat["messages"][-1]["content"].rstrip()
    if answer.endswith(">") and (token := _ENDS_IN_A_TOKEN.search(answer[-20:])):
        remark(f"the answer ends in {token[0]}, which is trained as text unless it is this model's own. Remove it")
    return chat


def prompt_turns(parts: Parts, remark: Remark) -> list[Any]:
    """A prompt as text or as turns, after any history. Its input, passage and options follow the user's last words."""
    turns = listed_turns(parts["history"], "the history", may_name_speakers=False) if "history" in parts else []
    if said := sure_turns_in(parts["prompt"]):  # the assistant's earlier turns are context here, as they are in TRL
        return turns + untrained(with_context(parts, said, remark))
    text = cell_text(parts["prompt"], "the prompt", remark)
    if TEMPLATED.search(text):
        remark("the prompt is already templated, and is put into the model's template once more. Give the bare text")
    if parts.keys() - {"prompt", "completion"}:
        text = _joined([text, cell_text(parts.get("input"), "the input", remark)])
        text = text and _joined([text, *_missing_from(text, parts, remark)])
    return [*turns, {"role": "user", "content": text}]


def with_context(parts: Parts, turns: list[Turn], remark: Remark) -> list[Turn]:
    """The turns, with the row's input, passage and options after the user's last words, unless a turn has them."""
    asked = [at for at, turn in enumerate(turns) if role_of(turn) == "user"]
    if not asked or not any(
        parts[part] for part in parts if part in ("input", "passage", "options") or part.startswith(OPTION_PART)
    ):
        return turns
    texts = [text_of_content(fields(unnested(turn), TURN_KEYS).get("content"), "the prompt", remark) for turn in turns]
    said = "\n".join(texts)
    given = cell_text(parts.get("input"), "the input", remark)
    more = [] if given.strip() in said else [given]
    more += _missing_from(said, parts, remark)
    return [
        *turns[: asked[-1]],
        {"role": "user", "content": _joined([texts[asked[-1]], *more])},
        *turns[asked[-1] + 1 :],
    ]


def _missing_from(prompt: str, parts: Parts, remark: Remark) -> list[str]:
    """The row's passage and options, unless the prompt has them already."""
    passage = parts.get("passage")
    paragraphs = (
        cell_text(each, "the passage", remark) for each in (passage if isinstance(passage, list) else [passage])
    )
    return [each for each in (*paragraphs, listed_options(parts, prompt)) if each not in prompt]


def answer_turns(answer: Any, prompt: list[Any], remark: Remark, reasoning: Any = None) -> list[Any]:
    """An answer cell as turns.

    A JSON answer can look like turns, so it is read as turns only if it starts with the assistant or repeats the
    prompt.
    """
    if turns := sure_turns_in(answer):
        if role_of(turns[0]) in ANSWERING:
            return turns
        if shared := _shared_turns(prompt, turns):
            return turns[shared:]
    spans = parsed(answer)
    if isinstance(spans, dict) and spans.keys() == {"text", "answer_start"} and isinstance(spans["text"], list):
        answer = next(iter(spans["text"]), "")  # as in SQuAD
    turn = {"role": "assistant", "content": cell_text(answer, "the answer", remark)}
    return [turn | {"reasoning": reasoning} if reasoning else turn]


def untrained(turns: list[Any]) -> list[Any]:
    """The turns, with weight 0 on all but the user's, so that they are context and add nothing to the loss."""
    return [turn | {"weight": 0} if isinstance(turn, dict) and role_of(turn) != "user" else turn for turn in turns]


def _shared_turns(prompt: list[Any], turns: list[Turn]) -> int:
    """How many of these turns come before the answer, if they are the prompt once more."""
    asked = [at for at, turn in enumerate(turns) if role_of(turn) == "user"]
    last = fields(prompt[-1], TURN_KEYS).get("content")
    return next((at + 1 for at in reversed(asked) if fields(turns[at], TURN_KEYS).get("content") == last), 0)


def with_request(parts: Parts, part: str) -> Parts:
    """If `parts[part]` is a logged API request, unpack its turns, system prompt and tools into the parts."""
    request = parts[part] if isinstance(parts[part], list) else parsed(parts[part])
    if not isinstance(request, dict) or not (turns := sure_turns_in(request)):
        return parts
    around = request_around(request, turns)
    found = {"system": around.get("instructions")} | fields(around, RARER_COLUMNS) | fields(around, COLUMNS)
    return parts | {name: found[name] for name in ("system", "tools") if found.get(name)} | {part: {"messages": turns}}


def cell_text(cell: Any, what: str, remark: Remark) -> str:
    if cell is None or (isinstance(cell, str) and not cell.startswith(("[", "{"))):
        return as_text(cell)
    parts = parsed(cell)
    is_content = isinstance(parts, dict) and parts.keys() == {"parts"} and has_parts(parts)
    if is_content or is_typed_parts(parts):
        return text_of_content(parts, what, remark)
    return said_as_json(cell, what, remark)


def _system_text(cell: Any, remark: Remark) -> str:
    value = parsed(cell)
    if not has_parts(value):
        value = fields(turns[0], TURN_KEYS).get("content") if (turns := turns_in(cell)) else cell
    return text_of_content(value, "the system prompt", remark)


def _joined(pieces: list[str]) -> str:
    return "\n\n".join([piece for piece in pieces if piece.strip()])


def _flagged(turns: list[Any], cell: Any) -> list[Any]:
    """Apply a row's loss mask to its turns. The mask has a flag per turn, a flag per answer, or one flag for all."""
    if cell in (None, "") or ROLES(cell) == "user":
        return turns
    listed = structure(cell, "the loss mask") if as_flag(cell) is None and as_text(cell).startswith("[") else None
    flags = [as_flag(cell)] * len(turns) if listed is None else list(map(as_flag, listed))
    answers = [at for at, turn in enumerate(turns) if role_of(turn) in ("assistant", "call")]
    places = range(len(turns)) if len(flags) == len(turns) else answers
    is_inverted = len(flags) == len(turns) > len(answers) and flags[0] and not flags[-1]  # 1 may stand for masked
    if len(flags) != len(places) or None in flags or is_inverted:
        raise unsure(
            f"its mask {quoted(as_text(cell), 60)} is not 1 for each answer to train on, and 0 for the other turns.\n"
            "Give the answers that are only context weight: 0, or list the mask's column in data.ignore."
        )
    off = {at for at, flag in zip(places, flags, strict=True) if not flag}
    if off.issuperset(answers):
        raise RowError(MARKED_BAD, "its mask leaves no answer to train on")
    return [untrained([turn])[0] if at in off else turn for at, turn in enumerate(turns)]
