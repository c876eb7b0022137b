"""A folder of image files, with their captions in text files beside them or in a metadata file."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from tunegate.data.accounting import RowError, malformed
from tunegate.data.columns.paths import find
from tunegate.data.formats.delimited import read_delimited
from tunegate.data.formats.json_rows import read_json
from tunegate.data.formats.sheet import MAX_RECORD_CHARACTERS, File, Row, Sheet, is_hidden
from tunegate.data.formats.text import Decoded
from tunegate.data.shapes.values import as_text
from tunegate.errors import InputError
from tunegate.wording import quoted

_IMAGES = (".png", ".jpg", ".jpeg", ".webp", ".bmp")
_NOT_READ = (".gif", ".tif", ".tiff", ".heic", ".avif")
_METADATA = {"metadata.csv": read_delimited, "metadata.jsonl": read_json}


def read_image_folder(folder: File) -> Sheet | None:
    """The folder's pictures as rows, or None if the folder has no images."""
    paths = list(_visible(folder.path))
    images = {path for path in paths if path.suffix.lower() in _IMAGES + _NOT_READ}
    return Sheet(folder.name, _rows(folder, paths, images)) if images else None


def _rows(folder: File, paths: list[Path], images: set[Path]) -> Iterator[Row]:
    def inner(path: Path) -> str:
        return os.path.relpath(path, folder.path)

    def file(path: Path) -> File:
        return replace(folder, name=f"{folder.name}/{inner(path)}", path=path)

    listed = set()
    for listing in (path for path in paths if path.name.lower() in _METADATA):
        for line, cells in (row for sheet in _METADATA[listing.name.lower()](file(listing)) for row in sheet.rows):
            if isinstance(cells, RowError):
                yield f"{inner(listing)}:{line}", cells
                continue
            if not (column := find("file_name", list(cells))):
                raise InputError(f'{file(listing).name}:{line}: no column "file_name", which names the image. Add it.')
            name = as_text(cells.pop(column)).strip().replace("\\", "/")
            listed.add(image := Path(os.path.normpath(listing.parent / name)))
            if image in images:
                yield inner(image), cells | {"image": image}
            else:
                yield f"{inner(listing)}:{line}", malformed(f"there is no image {quoted(name, 200)} in the folder")
    captions = {path.with_suffix(".txt"): path for path in paths if path.suffix.lower() == ".txt"}
    for image in sorted(images - listed):
        usual = image.with_suffix(".txt")
        if (caption := captions.get(usual, usual)).is_file():
            text = Decoded(file(caption)).start(MAX_RECORD_CHARACTERS)
            columns = folder.data.columns
            yield inner(image), {(columns and columns.text) or "text": text, "image": image}
        else:
            yield inner(image), RowError("empty", f"it has no caption, in {caption.name} or in a metadata.csv")


def _visible(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if not is_hidden(path.name):
            yield from _visible(path) if path.is_dir() else [path]
