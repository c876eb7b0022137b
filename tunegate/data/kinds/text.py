"""The kinds of record that hold text: conversations, preference pairs, and documents to pretrain on."""

from collections.abc import Collection, Iterator
from functools import partial
from itertools import chain

from tunegate.config.data import Columns
from tunegate.data import blocks
from tunegate.data.formats.readers import ROWS
from tunegate.data.formats.sheet import File, Row, Sheet
from tunegate.data.formats.text import Decoded
from tunegate.data.kinds.kind import Kind
from tunegate.data.shapes.chats import chat_or_text, text_of
from tunegate.data.shapes.columns import Cells, detect, text_column
from tunegate.data.shapes.content import said_as_json
from tunegate.data.shapes.pairs import pair_of
from tunegate.errors import InputError

_LONGEST_DOCUMENT = 100_000
_CONTINUES = "(continues)"
CHATS = Kind("chats", ROWS, detect, lambda parts, attachments, remark: chat_or_text(parts, remark), has_answers=True)
PAIRS = Kind(
    "pairs",
    ROWS,
    partial(detect, pairs=True),
    lambda parts, attachments, remark: pair_of(parts, remark),
    has_answers=True,
)


def _read_document(file: File) -> Iterator[Sheet]:
    def rows() -> Iterator[Row]:
        pieces = Decoded(file).pieces(_LONGEST_DOCUMENT)
        first, second = next(pieces, ""), next(pieces, "")
        if not second:
            yield 1, {"text": first}
            return
        codes = map(blocks.codes_of, chain([first, second], pieces))
        line = 1
        for number, block in enumerate(blocks.cut(codes, breaks=b"\n ")):
            text = block.astype("<u4").tobytes().decode("utf-32-le", "surrogatepass")
            yield line, {"text": text, _CONTINUES: number > 0}
            line += text.count("\n")

    yield Sheet(file.name, rows(), is_prose=True)


def _refuse_token_ids(file: File) -> Iterator[Sheet]:
    raise InputError(f"{file.name}: a file of token ids does not say how many there are. Set data.vocab_size.")


def _detect(cells: Cells, columns: Columns | None, ignore: Collection[str]) -> dict[str, str]:
    found = {"text": text_column(list(cells), columns, ("text", "content", "document"))}
    return found | ({"continues": _CONTINUES} if _CONTINUES in cells else {})


DOCUMENTS = Kind(
    "documents",
    ROWS.adding(dict.fromkeys([".txt", ".md", ".markdown"], _read_document) | {".bin": _refuse_token_ids}),
    _detect,
    lambda parts, attachments, remark: text_of(parts | {"text": said_as_json(parts["text"], "the text", remark)}),
    unit="Bytes",
    codes=lambda record, attachments: blocks.codes_of(record["text"]),
    about_rows=f"A text file is one row, unless it has more than {_LONGEST_DOCUMENT:,} characters.",
)
