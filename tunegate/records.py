"""Records: rows in the one form that every source and shape is converted to."""

import hashlib
import json
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal, NotRequired, TypedDict, TypeVar, final

import numpy as np
import pyarrow as pa

from tunegate.personal_data import Kind, Masks
from tunegate.store import tables

RECORDS = tables.schema(
    id=pa.int64(),
    group=pa.int64(),
    record=pa.string(),
    source=pa.string(),
    line=pa.int64(),
    labels=pa.list_(pa.string()),  # no class labels: the row's value in each column that a check slices by
)

_NOT_WORDS = re.compile(r"[\W_]+")
UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, Japanese and Chinese: a character is a word
_WORD = re.compile(rf"[{UNSPACED}]|[^\s{UNSPACED}]+")
_PUNCTUATION = re.compile(r"[^\w\s](?!(?<=\d[.,])\d)(?!(?<=-)(?<!\w-)\d)|_")
_OPENING_CHARACTERS = 16
OPENING = 256
"""Every block of a long document has at least this many characters or ids, which appending to it never changes."""
_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))


class Message(TypedDict):
    role: str
    content: str
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[dict[str, Any]]]
    tool_call_id: NotRequired[str]
    name: NotRequired[str]
    weight: NotRequired[Literal[0]]
    """Marks an assistant's message as context that is not trained."""


@final
class Chat(TypedDict):
    messages: list[Message]
    tools: NotRequired[list[dict[str, Any]]]
    rejected: NotRequired[list[Message]]
    """The same conversation with a worse ending, which makes the record a preference pair."""
    is_good: NotRequired[bool]
    """The mark on the last answer, for a method that learns from bad answers too."""


@final
class Text(TypedDict):
    text: str
    rejected: NotRequired[str]
    continues: NotRequired[bool]
    """Marks a block of a long file. All but the first continue the row before them."""


@final
class TokenIds(TypedDict):
    attachment: int
    tokens: int
    opening: int
    continues: bool


@final
class Picture(TypedDict):
    caption: str
    attachment: int
    width: int
    height: int
    latents: NotRequired[list[int]]
    """The shape of the latents, if the attachment holds latents and not an image file."""


Record = Chat | Text | TokenIds | Picture
_Record = TypeVar("_Record", bound=Record)


def tool_call(number: int, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """A tool call with a numbered id. Mistral's templates need an id of nine letters and digits."""
    return {"id": f"call{number:05}", "type": "function", "function": {"name": name, "arguments": arguments}}


def with_system_prompt(messages: list[Message], system_prompt: str | None) -> list[Message]:
    has_own = not system_prompt or messages[0]["role"] == "system"
    return messages if has_own else [Message(role="system", content=str(system_prompt)), *messages]


def masked(record: _Record, kinds: Collection[Kind], system_prompt: str | None = None) -> tuple[_Record, Masks]:
    """The record without personal data, and its placeholders. The tools and `data.system_prompt` are nobody's text."""
    parts: Any = record
    masks = Masks.of(kinds, messages_of(record), system_prompt)
    return parts | {name: masks.mask(parts[name]) for name in ("messages", "rejected", "text") if name in parts}, masks


def with_masks(row: "Row", kinds: Collection[Kind], system_prompt: str | None = None) -> "Row":
    """A row of a table that may have been stored before `data.redact` was set."""
    text = serialize(masked(record_of(row), kinds, system_prompt)[0]) if kinds else row["record"]
    return row if text == row["record"] else row | {"id": key(text), "record": text}


def serialize(record: Record) -> str:
    return _ENCODER.encode(record)


def record_at(table: pa.Table, at: int) -> Any:
    return json.loads(table["record"][at].as_py())


def by_id(table: pa.Table, rows: tables.Mask) -> list[int]:
    """The indexes of these rows, sorted by id, so that the order of the user's rows and files has no effect."""
    places = np.flatnonzero(rows)
    return list(map(int, places[tables.keys(table, "id")[places].argsort()]))


def records_of(table: pa.Table, rows: tables.Mask | None = None) -> Iterator[Any]:
    return (json.loads(row["record"]) for row in tables.rows(table.select(["record"]), rows))


def sample_of(ids: tables.Keys, rows: tables.Mask, size: int) -> tables.Mask:
    """At most `size` of these rows: those with the lowest ids, which are hashes, so the rows' order has no effect."""
    return rows & (ids <= np.partition(ids[rows], size - 1)[size - 1]) if rows.sum() > size else rows


def key(text: str) -> int:
    """A 63-bit hash. A row's split follows from it, so it must never change."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) >> 1


def normalise(text: str) -> str:
    """Text without its case, spacing and punctuation."""
    return _NOT_WORDS.sub("", unicodedata.normalize("NFKC", text).casefold()) or text


def words(text: str) -> list[str]:
    """The text's words without case and punctuation, except for the sign and the point of a number."""
    text = unicodedata.normalize("NFKC", text).casefold()

    def space(mark: re.Match[str]) -> str:
        return " " if unicodedata.category(mark[0]).startswith("P") else mark[0]

    return _WORD.findall(_PUNCTUATION.sub(space, text))


def opening(record: Record) -> str:
    """The normalised prompt: what the user says first, and also next while that is as short as a greeting.

    Later turns are left out, so that a conversation shares its group with a longer export of itself.
    So does a block of a file that has grown. A picture's group is the picture, whatever its caption.
    """
    if "caption" in record:
        return f"picture {record['attachment']}"
    if "tokens" in record:
        return f"tokens {record['opening']}"
    if "text" in record:
        text = record["text"][: OPENING if "continues" in record else None]
        return normalise(text[: shared_length(text, record["rejected"])] if "rejected" in record else text)
    return "".join(map(normalise, opening_turns(record)))


def opening_turns(chat: Chat) -> list[str]:
    said = [message["content"] for message in chat["messages"] if message["role"] == "user"]
    count = 1
    while count < len(said) and len("".join(map(normalise, said[:count]))) < _OPENING_CHARACTERS:
        count += 1
    return said[:count]


def strings(value: Any) -> Iterator[str]:
    """Every piece of the user's text in a record, the keys of tool schemas and arguments included."""
    if "messages" not in value:
        yield from (part for part in value.values() if isinstance(part, str))
        return
    yield from _leaves(value.get("tools", []))
    for message in value["messages"] + value.get("rejected", []):
        yield from (message[part] for part in ("content", "reasoning_content", "name") if part in message)
        for call in message.get("tool_calls", ()):
            yield from _leaves(list(call["function"].values()))


def gist(record: Record) -> tuple[str, str]:
    """A record's last prompt and answer, or a description of them, for the report."""
    if "caption" in record:
        return record["caption"], f"a picture of {record['width']} × {record['height']}"
    if "tokens" in record:
        return f"{record['tokens']:,} token ids", ""
    if "text" in record:
        return record["text"], ""
    return record["messages"][-2]["content"], record["messages"][-1]["content"]


def _leaves(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _leaves(item)


def messages_of(record: Record) -> list[Message]:
    if "messages" not in record:
        return []
    return record["messages"]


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


def source_of(messages: Sequence[Message]) -> str:
    """The text of a prompt that an answer may copy from: what the user and the tools have said."""
    return "\n".join(message["content"] for message in messages if message["role"] in ("user", "tool"))


def trained_turns(record: Record) -> list[list[Message]]:
    """For each answer that is trained, the conversation up to and including it."""
    if "messages" not in record:
        return []
    messages = record["messages"]
    return [
        messages[: at + 1] for at, each in enumerate(messages) if each["role"] == "assistant" and "weight" not in each
    ]


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    differences = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def is_pair(record: Record) -> bool:
    """Whether it is a preference pair, with a chosen and a rejected answer."""
    return "rejected" in record


def has_one_right_answer(record: Record) -> bool:
    """False for a preference pair and for an answer that is marked good or bad, which allow other good answers."""
    return not (is_pair(record) or "is_good" in record)


Row = dict[str, Any]
"""A row of a table of records."""


def record_of(row: Row) -> Any:
    return json.loads(row["record"])
