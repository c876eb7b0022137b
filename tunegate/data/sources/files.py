"""Files, folders and globs, on this machine or behind an fsspec URL."""

import glob
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlsplit

import fsspec
from fsspec.implementations.local import LocalFileSystem

from tunegate.data.formats.readers import Readers
from tunegate.data.formats.sheet import is_hidden
from tunegate.data.shapes.dialects import SPLITS
from tunegate.errors import InputError, TransientError, TunegateError, brief, explained
from tunegate.store.files import scratch
from tunegate.wording import did_you_mean, first_few, redacted

_ABOUT_THE_DATA = re.compile(
    r"(?i:readme|licen[cs]e|changelog|dataset_infos?)(\..*)?"
    r"|(README|LICEN[CS]E|COPYING|NOTICE|CITATION|CONTRIBUTING)([-_].*)?\.(txt|md|markdown)"
)
_PROSE = (".txt", ".md", ".markdown")
_OTHER_SPREADSHEETS = (".xls", ".xlsb", ".ods", ".numbers")


def is_data_file(name: str, readers: Readers) -> bool:
    """Whether to read a file that was found in a folder or by a pattern, and not named outright."""
    return bool(readers.of(name)) and not is_hidden(name) and not _ABOUT_THE_DATA.fullmatch(name)


def split_in_name(path: str) -> tuple[str | None, tuple[str, ...]]:
    """`train` or `test`, if a word of this path says so, and its other words."""
    words = [
        word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", re.sub(r"(\.[a-z]+)?(\.gz)?$", "", path))
    ]
    splits = [SPLITS(re.sub("(?<=.)(set|data)$", "", word)) for word in words]
    return next(filter(None, splits), None), tuple(word for word, split in zip(words, splits, strict=True) if not split)


def fetch(
    source: str, root: Path, readers: Readers, temporary: Path, note: Callable[[str], None], *, is_training: bool
) -> Iterator[tuple[str, Path]]:
    """The name and a local copy of each file."""
    if "://" in source:
        yield from _fetch_remote(source, readers, temporary, note, is_training)
        return

    def shown(path: str) -> str:
        return os.path.relpath(path, root) if Path(path).is_relative_to(root) else path

    path = root / Path(source).expanduser()
    matches = _matches(source, root)
    found = _data_files(LocalFileSystem(), matches, named=path.exists(), readers=readers, note=note, shown=shown)
    if not found:
        problem = "holds no data file" if matches else "matches no file" if glob.has_magic(source) else "does not exist"
        beside = [] if matches else glob.glob(os.path.join(glob.escape(str(path.parent)), "*"))
        hint = did_you_mean(path.name, map(os.path.basename, beside))
        raise InputError(f'data.source: "{source}" {problem}.{hint} Relative paths start at {root}.')
    for file in _without_test_files(found, note, shown) if is_training else found:
        yield shown(file), Path(file)


def missed_by_suffix(pattern: str, sources: list[str], root: Path, readers: Readers) -> list[str]:
    """The files that a pattern such as exports/*.csv misses for their suffix alone, and that no source has.

    Next week's export may be saved as .CSV or .xlsx. Notes, and the many files in the project's own folder, count only
    if their suffix differs in nothing but its case.
    """
    stem, suffix = os.path.splitext(pattern)
    if "://" in pattern or not glob.has_magic(stem) or not readers.of(pattern):
        return []
    taken = {path for source in sources for path in map(Path, _matches(source, root))}
    stems = {path.with_suffix("") for path in taken}
    return [
        os.path.relpath(path, root)
        for path in map(Path, _matches(f"{stem}.*", root))
        if is_data_file(path.name, readers) and path.with_suffix("") not in stems and taken.isdisjoint(path.parents)
        if path.suffix.lower() == suffix.lower() or (path.parent != root and path.suffix.lower() not in _PROSE)
    ]


def _matches(source: str, root: Path) -> list[str]:
    if (path := root / Path(source).expanduser()).exists():
        return [str(path)]
    return sorted(glob.glob(os.path.join(glob.escape(str(root)), os.path.expanduser(source)), recursive=True))


def _without_test_files(files: list[str], note: Callable[[str], None], shown: Callable[[str], str]) -> list[str]:
    """Drop test files. A file such as x_test.csv counts as one only if a matching x_train.csv is there too."""
    shared = os.path.commonpath(files)
    splits = {file: split_in_name(os.path.relpath(file, shared)) for file in files}
    kinds = set(splits.values())
    tests = [file for file in files if splits[file][0] == "test" and ("train", splits[file][1]) in kinds]
    if tests:
        names = first_few([*map(shown, tests)], 10)
        note(f"Test data is not trained on: {names}. To judge on it, name it in data.validation_source.")
    return [file for file in files if file not in tests]


def folder_at(source: str, root: Path) -> Path | None:
    path = None if "://" in source else root / Path(source).expanduser()
    return path.resolve() if path and path.is_dir() else None


def _fetch_remote(
    url: str, readers: Readers, temporary: Path, note: Callable[[str], None], is_training: bool
) -> Iterator[tuple[str, Path]]:
    scheme = urlsplit(url).scheme
    try:
        system, path = fsspec.core.url_to_fs(url, skip_instance_cache=True)
    except (ImportError, ValueError) as error:
        raise InputError(f"data.source: cannot open {scheme}:// URLs: {brief(error)}") from None

    def shown(file: str) -> str:
        return redacted(file).partition("?")[0] if "://" in file else f"{scheme}://{file}"

    try:
        if scheme in ("http", "https"):  # a web page's links are not a folder's files
            found = [url]
        else:
            is_pattern = glob.has_magic(path)
            if is_pattern:
                matches = sorted(system.glob(path))
            elif system.exists(path):
                matches = [path]
            else:
                matches = []
            found = _data_files(system, matches, named=not is_pattern, readers=readers, note=note, shown=shown)
        if not found:
            raise FileNotFoundError
        for file in _without_test_files(found, note, shown) if is_training else found:
            with scratch(temporary) as copy:
                system.get_file(file, str(copy))
                yield shown(file), copy
    except TunegateError:
        raise
    # No error is chained: it may quote the URL with its secrets, and Prefect logs whole tracebacks.
    except FileNotFoundError:
        raise InputError(f"data.source: there is no data file at {redacted(url)}.") from None
    except Exception as error:
        # Each file system has its own exceptions. All but access errors count as transient, and are retried.
        refused = isinstance(error, PermissionError) or getattr(error, "status", None) in (401, 403)
        if refused or "Credentials" in type(error).__name__:
            raise InputError(
                f"data.source: no access to {redacted(url)}: {brief(error)}\nCheck the credentials."
            ) from None
        raise TransientError(f"data.source: {redacted(url)} could not be fetched: {explained(error)}") from None


def _data_files(
    system: Any,
    matches: list[str],
    *,
    named: bool,
    readers: Readers,
    note: Callable[[str], None],
    shown: Callable[[str], str],
) -> list[str]:
    """The files to read. A file that is named outright is read whatever it is called."""
    found = []
    for match in matches:
        if not system.isdir(match):
            if named:
                return [match]
            if is_data_file(PurePosixPath(match).name, readers):
                found.append(match)
            elif match.lower().endswith(_OTHER_SPREADSHEETS):
                _require_converted(match, matches, readers, shown)
            else:
                note(f"{shown(match)} was skipped: it is not a data file.")
        elif saved := _saved_dataset(system, match):
            found += saved
        else:
            inside = (PurePosixPath(entry) for entry in sorted(system.ls(match, detail=False)))
            visible = [str(entry) for entry in inside if entry != PurePosixPath(match) and not is_hidden(entry.name)]
            found += _data_files(system, visible, named=False, readers=readers, note=note, shown=shown)
    return list(dict.fromkeys(found))


def _require_converted(spreadsheet: str, beside: list[str], readers: Readers, shown: Callable[[str], str]) -> None:
    """Refuse a spreadsheet in an unsupported format, unless a readable file of the same name is next to it."""
    stem = os.path.splitext(spreadsheet)[0]
    is_converted = any(os.path.splitext(other)[0] == stem and readers.of(other) for other in beside)
    if not (is_converted or is_hidden(PurePosixPath(spreadsheet).name)):
        raise InputError(
            f"{shown(spreadsheet)}: this kind of spreadsheet is not read.\n"
            "Save it as .xlsx under the same name, or move it out of the data."
        )


def _saved_dataset(system: Any, folder: str) -> list[str]:
    """The Arrow files of a folder that `datasets` saved. Of several splits, only `train` is training data."""
    if system.exists(f"{folder}/dataset_dict.json"):
        if not system.isdir(f"{folder}/train"):
            raise InputError(f"data.source: {folder} has no split called train. Name the folder of one of its splits.")
        folder = f"{folder}/train"
    if not system.exists(f"{folder}/state.json"):
        return []
    return sorted(file for file in system.ls(folder, detail=False) if re.search(r"/data-\d+-of-\d+\.arrow$", file))
