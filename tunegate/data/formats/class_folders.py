"""Labelled texts as scikit-learn and Keras keep them: a folder for each class, with a .txt file for each row."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from statistics import mean

from tunegate.data.accounting import FILTERED, RowError
from tunegate.data.formats.prose import table_reader
from tunegate.data.formats.sheet import MAX_RECORD_CHARACTERS, File, Row, Sheet, too_large
from tunegate.data.formats.text import Decoded
from tunegate.data.shapes.dialects import SPLITS
from tunegate.errors import InputError
from tunegate.wording import first_few

_BATCH = re.compile(r"(?i).*\d{4}.*|(week|w|day|month|part|batch|export|shard|chapter|vol|v|q)\W?_?\d+")
"""The name of a folder that is a period or a part of the data, and no class."""
_NO_CLASS = re.compile(r"(?i)unsup|unsupervised|unlabell?ed")
_INSPECTED = 50


def class_files(files: list[File]) -> list[File]:
    """Those of a source's files that are rows of a class. Nearly all of its .txt files must be, or none is."""
    texts = [file for file in files if file.path.suffix.lower() == ".txt"]
    if not texts or ((columns := texts[0].data.columns) and columns.text):
        return []
    [(depth, _)] = Counter(len(file.path.parts) for file in texts).most_common(1)
    rows = [file for file in texts if len(file.path.parts) == depth]
    sizes = Counter(file.path.parent.name for file in rows)
    are_classes = not all(SPLITS(name) or _BATCH.fullmatch(name) for name in sizes)
    is_usual = len(sizes) > 1 and len(rows) >= max(3 * len(sizes), 0.9 * len(texts))
    return rows if are_classes and is_usual and not table_reader(rows[0]) else []


def read_class_folders(files: list[File]) -> Sheet:
    folder = os.path.commonpath([file.name for file in files])
    classes = sorted({file.path.parent.name for file in files})
    texts = (Decoded(file).start(MAX_RECORD_CHARACTERS).strip() for file in files[:: 1 + len(files) // _INSPECTED])
    if files[0].data.answers != "labels" and mean("\n\n" in text for text in texts) > 0.5:
        raise InputError(
            f"{folder or '.'}: the folders {first_few(classes, 10)} may be classes, or may only sort documents.\n"
            "To train each folder's name as its files' label, set data.answers: labels.\n"
            "To train on their paragraphs as plain text, set data.columns.text: text."
        )
    files[0].note(
        f"Each .txt file in {folder or '.'} is a row, and its folder's name is its label: "
        f"{first_few(classes, 10)}. To train on them as plain text, set data.columns.text: text."
    )

    def row(text: str, label: str) -> dict[str, str] | RowError:
        if _NO_CLASS.fullmatch(label):
            return RowError(FILTERED, "its folder is for texts without a label")
        return {"prompt": text.strip(), "completion": label}

    def rows() -> Iterator[Row]:
        for file in files:
            if len(text := Decoded(file).start(MAX_RECORD_CHARACTERS + 1)) > MAX_RECORD_CHARACTERS:
                raise too_large(file.name, 0)
            yield (
                os.path.relpath(file.name, folder or "."),
                row(text, file.path.parent.name),
            )

    return Sheet(folder or ".", rows(), is_prose=True)
