"""Finds what `data.source` names, wherever it is kept."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from tunegate.config.data import Data, HubSource, SqlSource
from tunegate.data.formats.class_folders import class_files, read_class_folders
from tunegate.data.formats.readers import Readers, read_file
from tunegate.data.formats.sheet import File, Sheet
from tunegate.data.sources import files, hub, sql
from tunegate.wording import first_few


def open_sheets(
    source: str | HubSource | SqlSource,
    data: Data,
    readers: Readers,
    *,
    root: Path,
    temporary: Path,
    note: Callable[[str], None],
    is_training: bool = False,
    has_enough: Callable[[], bool] | None = None,
) -> Iterator[Sheet]:
    """Each sheet must be read to its end before the next is asked for, since its file may be a temporary copy."""
    if isinstance(source, SqlSource):
        yield from sql.query(source)
        return
    if isinstance(source, HubSource) or hub.is_dataset(source, root):
        found = hub.download(source if isinstance(source, HubSource) else HubSource(hub=source), note, has_enough)
    elif (folder := files.folder_at(source, root)) and (
        sheet := readers.folder(File(source.rstrip("/"), folder, data, note))
    ):
        yield sheet
        return
    else:
        found = files.fetch(source, root, readers, temporary, note, is_training=is_training)
        named = [each for each in (*data.source, *(data.validation_source or ())) if isinstance(each, str)]
        if source in named and (missed := files.missed_by_suffix(source, named, root, readers)):
            names = first_few(missed, 10)
            note(f'"{source}" does not match {names}. To read every data file in a folder, name the folder.')
        if readers.reads_class_folders and "://" not in source:
            local = [File(name, path, data, note) for name, path in found]
            if rows := class_files(local):
                yield read_class_folders(rows)
            taken = {file.path for file in rows}
            found = ((file.name, file.path) for file in local if file.path not in taken)
    for name, path in found:
        yield from (replace(sheet, file=path) for sheet in read_file(File(name, path, data, note), readers, temporary))
