"""Conversations and plain text to fine-tune on, and pairs of them."""

from functools import partial
from typing import Any

from tunegate.data.formats.read import ROWS
from tunegate.data.kinds.documents import text_of
from tunegate.data.kinds.kind import Kind
from tunegate.data.records import Record
from tunegate.data.shapes.chats import chat_of
from tunegate.data.shapes.detect import detect
from tunegate.data.shapes.pairs import pair_of


def _chat_or_text(parts: dict[str, Any], attachments: object) -> Record:
    return text_of(parts) if "text" in parts else chat_of(parts)


CHATS = Kind(ROWS, detect, _chat_or_text)
PAIRS = Kind(ROWS, partial(detect, pairs=True), lambda parts, attachments: pair_of(parts))
