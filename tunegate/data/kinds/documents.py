"""The kinds of record to pretrain on: documents, and blocks of token ids as in nanoGPT's train.bin and val.bin."""

from collections.abc import Collection, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunegate.config.data import Columns, Data
from tunegate.data import blocks
from tunegate.data.columns.detection import text_column
from tunegate.data.columns.profiles import Sample
from tunegate.data.formats.readers import ROWS, Readers
from tunegate.data.formats.sheet import File, Row, Sheet, cut_short
from tunegate.data.formats.text import Decoded
from tunegate.data.kinds.kind import Kind
from tunegate.data.shapes.chats import text_of
from tunegate.data.shapes.content import said_as_json
from tunegate.errors import InputError
from tunegate.records import OPENING, TokenIds
from tunegate.store.attachments import Collector, key_of

_LONGEST_DOCUMENT = 100_000
_CONTINUES = "(continues)"
_CHUNK = 2**18
_OTHERS_HEADER = (20240520).to_bytes(4, "little")  # llm.c's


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


def _detect(sample: Sample, columns: Columns | None, ignore: Collection[str]) -> dict[str, str]:
    found = {"text": text_column(sample.names, columns, ("text", "content", "document"))}
    return found | ({"continues": _CONTINUES} if _CONTINUES in sample.names else {})


DOCUMENTS = Kind(
    "documents",
    ROWS.adding(dict.fromkeys([".txt", ".md", ".markdown"], _read_document) | {".bin": _refuse_token_ids}),
    _detect,
    lambda parts, attachments, remark: text_of(parts | {"text": said_as_json(parts["text"], "the text", remark)}),
    unit="Bytes",
    codes=lambda record, attachments: blocks.codes_of(record["text"]),
    about_rows=f"A text file is one row, unless it has more than {_LONGEST_DOCUMENT:,} characters.",
)


def token_type(vocabulary: int) -> np.dtype[Any]:
    return np.dtype("<u2" if vocabulary <= 2**16 else "<u4")


def ids_of(record: TokenIds, content: bytes) -> NDArray[np.int64]:
    return np.frombuffer(content, f"<u{len(content) // record['tokens']}").astype(np.int64)


def _read_ids(file: File) -> Iterator[Sheet]:
    def rows() -> Iterator[Row]:
        for number, block in enumerate(blocks.cut(_chunks(file)), 1):
            yield number, {"ids": block, "continues": number > 1}

    yield Sheet(file.name, rows(), is_prose=True)


def _chunks(file: File) -> Iterator[blocks.Codes]:
    size, named = file.data.vocab_size, file.data.token_type
    assert size
    kind = np.dtype(named).newbyteorder("<") if named else token_type(size)
    if file.path.stat().st_size % kind.itemsize:
        raise cut_short(file.name, f"its size is no multiple of the {kind.itemsize} bytes of an id")
    with file.path.open("rb") as stream:
        while content := stream.read(_CHUNK * kind.itemsize):
            ids = np.frombuffer(content, kind)
            start = (stream.tell() - len(content)) // kind.itemsize
            if not start and content.startswith((_OTHERS_HEADER, b"\x93NUMPY")):
                raise InputError(f"{file.name}: it starts with a header. Save the ids alone, as numpy's tofile does.")
            if not start and not named and kind.itemsize == 2 and len(ids) > 64 and not ids[1::2].any():
                raise InputError(f"{file.name}: every second id is 0, as if each had 4 bytes. Set data.token_type.")
            if len(beyond := np.flatnonzero(ids >= size)):
                raise InputError(
                    f"{file.name}: token {start + beyond[0] + 1:,} has the id {ids[beyond[0]]}, and the vocabulary "
                    f"ends at {size - 1}.\nCorrect data.vocab_size, or data.token_type if the file is not {kind.name}."
                )
            yield ids.astype(np.uint32)


def _build_ids(parts: dict[str, Any], attachments: Collector, remark: object) -> TokenIds:
    ids = parts["ids"]
    return TokenIds(
        attachment=attachments.add(ids.astype(token_type(int(ids.max()) + 1)).tobytes(), key_of(ids.tobytes())),
        tokens=len(ids),
        opening=key_of(ids[:OPENING].tobytes()),
        continues=parts["continues"],
    )


def _arrange(data: Data, root: Path) -> Data:
    """In a folder with train.bin and val.bin, the second file is the held-out data."""
    folders = [root / Path(source).expanduser() for source in data.source if isinstance(source, str)]
    is_split = all({path.name for path in folder.glob("*.bin")} == {"train.bin", "val.bin"} for folder in folders)
    if data.validation_source or not is_split or len(folders) < len(data.source):
        return data
    files = {"source": "train.bin", "validation_source": "val.bin"}
    return data.model_copy(update={key: [str(each / name) for each in folders] for key, name in files.items()})


TOKEN_IDS = Kind(
    "token ids",
    Readers({".bin": _read_ids}),
    lambda sample, *_: {name: name for name in sample.names},
    _build_ids,
    about_rows="A row is a block of about 4,000 ids.",
    arrange=_arrange,
    codes=lambda record, attachments: ids_of(record, attachments[record["attachment"]]).astype(np.uint32),
)
