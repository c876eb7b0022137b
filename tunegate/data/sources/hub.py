"""Datasets on the Hugging Face Hub.

The `datasets` library only finds a split's files. It does not read them, since it guesses types and merges schemas.
"""

import glob
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import unquote

from huggingface_hub import DatasetInfo, HfApi
from huggingface_hub.errors import HfHubHTTPError, HFValidationError

from tunegate.config.data import HubSource
from tunegate.data.formats.readers import ROWS
from tunegate.data.sources.files import is_data_file
from tunegate.errors import InputError
from tunegate.store.files import digest

_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_URL = re.compile(
    r"https?://(?:www\.)?(?:huggingface\.co|hf\.co)/datasets/(?P<hub>[^/?#]+/[^/?#]+)"
    r"(?:/viewer(?:/(?P<subset>[^/?#]+)(?:/(?P<split>[^/?#]+))?)?"
    r"|/(?:tree|blob|resolve|raw)/(?P<revision>refs/(?:convert|pr)/[^/?#]+|[^/?#]+)(?:/(?P<path>[^?#]+))?)?"
)
_CONVERTED = "refs/convert/parquet"
_CONVERTED_FILE = re.compile(r"(?P<folder>(?P<subset>[^/]+)/(?:partial-)?(?P<split>[^/]+?)(?:-part\d+)?)/\d+\.parquet")
_PROSE = re.compile(r"(?i)\.(txt|md|markdown)(\.gz)?$")
_SHARD = re.compile(r"(?<!\d)0\d{3}")
# A sample from a few shards is less representative, so the download stops early only if that saves a lot.
_FEWEST_SHARDS, _ENOUGH_BYTES = 8, 2**30


def is_dataset(source: str, root: Path) -> bool:
    """A URL on the Hub, or an owner/name that cannot be a path here."""
    if _URL.match(source):
        return True
    return bool(_ID.fullmatch(source)) and not ROWS.of(source) and not (root / source).parent.exists()


def download(
    given: HubSource, note: Callable[[str], None], has_enough: Callable[[], bool] | None = None
) -> Iterator[tuple[str, Path]]:
    """`has_enough` says whether the files so far have given the rows that a sample takes."""
    url = _URL.match(given.hub)
    pasted = {part: unquote(value) for part, value in url.groupdict().items() if value} if url else {"hub": given.hub}
    path = pasted.pop("path", "").rstrip("/")
    source = HubSource(**pasted | given.model_dump(exclude={"hub"}, exclude_none=True))
    api = HfApi()
    try:
        info = api.dataset_info(source.hub, revision=source.revision)
        held = api.list_repo_files(info.id, revision=info.sha, repo_type="dataset")
        if not (files := _data_files(info, source, held, path, note)):
            raise InputError(f"data.source: found no data file in {given.hub}.")
        may_stop = has_enough is not None and all(_SHARD.search(PurePosixPath(file).name) for file in files)
        size = 0
        for count, file in enumerate(sorted(files, key=digest if may_stop else None), 1):
            # All from one commit, even if the branch moves meanwhile.
            copy = Path(api.hf_hub_download(info.id, file, repo_type="dataset", revision=info.sha))
            yield f"{info.id}/{file}", copy
            size += copy.stat().st_size
            is_worth_stopping = (count >= _FEWEST_SHARDS or size >= _ENOUGH_BYTES) and count < len(files) / 2
            if may_stop and is_worth_stopping and has_enough and has_enough():
                note(
                    f"data.max_examples is drawn from {count} of the {len(files):,} shards of {info.id}, picked at "
                    "random. If its rows are sorted, the sample lacks some kinds of them."
                )
                return
    except (HfHubHTTPError, HFValidationError) as error:
        if isinstance(error, HfHubHTTPError) and error.response.status_code not in (401, 403, 404):
            raise
        raise InputError(
            f'data.source: "{given.hub}" is neither a path nor a dataset and revision on the Hub that you can read.\n'
            "Check the spelling. For a private or gated dataset, accept its terms and set HF_TOKEN."
        ) from error


def _data_files(
    info: DatasetInfo, source: HubSource, held: list[str], path: str, note: Callable[[str], None]
) -> set[str]:
    """The files of the split, or those below `path`."""
    on_card = info.card_data.get("configs") if info.card_data else None
    subsets = _converted_subsets(info, source, held) or on_card
    if source.revision == _CONVERTED and path and "/" not in path:  # a subset's folder has all its splits
        source = source.model_copy(update={"subset": path})
        path = ""
    if path:
        found = {file for file in held if f"{file}/".startswith(f"{path}/")}
        patterns = [path]
    else:
        found, patterns = _split(info, _subset(info, subsets, source.subset), source.split or "train", held)
    files = {file for file in found if is_data_file(PurePosixPath(file).name, ROWS)}
    # Next to data tables, text files are taken for documentation.
    files = {file for file in files if not _PROSE.search(file)} or files
    files |= {file for file in found if file == path or (file in patterns and ROWS.of(file))}
    files |= {file for file in found if _PROSE.search(file) and _is_asked_for(file, patterns)}
    for file in sorted(found - files):
        note(f"{info.id}/{file} was skipped: it is not a data file.")
    if any("/partial-" in file for file in files) and source.revision == _CONVERTED:
        note(f"{_CONVERTED} of {info.id} has only the start of this split.")
    return files


def _is_asked_for(file: str, patterns: list[str]) -> bool:
    """Whether the card lists text of this kind, as with `texts/*.txt`."""
    name = PurePosixPath(file)
    return is_data_file(name.name, ROWS) and any(pattern.endswith(name.suffix) for pattern in patterns)


def _converted_subsets(info: DatasetInfo, source: HubSource, held: list[str]) -> list[dict[str, Any]]:
    """The subsets of the Hub's own conversion to Parquet, in the form of a dataset card, which the conversion lacks."""
    matches = [_CONVERTED_FILE.fullmatch(file) for file in held if is_data_file(PurePosixPath(file).name, ROWS)]
    looks_converted = all(matches) and not info.card_data and any(each and each["split"] == "train" for each in matches)
    found: dict[str, dict[str, set[str]]] = {}
    for match in filter(None, matches) if source.revision == _CONVERTED or looks_converted else []:
        found.setdefault(match["subset"], {}).setdefault(match["split"], set()).add(f"{glob.escape(match['folder'])}/*")
    return [
        {"config_name": name, "data_files": {split: sorted(own) for split, own in splits.items()}}
        for name, splits in found.items()
    ]


def _split(info: DatasetInfo, subset: dict[str, Any], split: str, held: list[str]) -> tuple[set[str], list[str]]:
    """The split's files, and the patterns that the card lists for it.

    The patterns are resolved against empty local placeholder files, because against the Hub `datasets` reports an
    outage as "no match".
    """
    from datasets import data_files

    inner = subset.get("data_dir") or ""
    listed = subset.get("data_files")
    found = set[str]()
    if not _is_inside(inner):
        return found, []
    with TemporaryDirectory() as top:
        for stand_in in (Path(top, file) for file in held if _is_inside(file)):
            stand_in.parent.mkdir(parents=True, exist_ok=True)
            stand_in.touch()
        folder = os.path.join(top, inner).rstrip("/")
        try:
            patterns = data_files.sanitize_patterns(listed or data_files.get_data_patterns(folder))
        except data_files.EmptyDatasetError:
            return found, []
        if split not in patterns:
            raise InputError(f'data.source: {info.id} has no split "{split}". It has: {", ".join(patterns)}.')
        for pattern in patterns[split]:
            matches: list[str] = []
            with suppress(FileNotFoundError):
                matches = data_files.resolve_pattern(pattern, folder) if _is_inside(pattern) else []
            if listed and not matches:  # the default patterns are alternatives
                raise InputError(f'data.source: the card of {info.id} lists "{pattern}", and it has no such file.')
            found.update(os.path.relpath(match, top) for match in matches)
    return found, [os.path.join(inner, pattern) for pattern in patterns[split]] if listed else []


def _is_inside(name: str) -> bool:
    return not re.search(r"^/|://|::|(^|/)\.\.(/|$)", name)


def _subset(info: DatasetInfo, listed: list[dict[str, Any]] | None, wanted: str | None) -> dict[str, Any]:
    """The entry of the dataset's card that says where the subset's files are."""
    subsets: dict[str, dict[str, Any]] = {each["config_name"]: each for each in listed or [{"config_name": "default"}]}
    defaults = (
        name for name, entry in subsets.items() if len(subsets) == 1 or name == "default" or entry.get("default")
    )
    name = wanted or next(defaults, "")
    if name not in subsets:
        raise InputError(
            f"data.source: the subsets of {info.id} are: {', '.join(subsets)}.\n"
            f"Name one in pipelines.yaml: data.source: {{hub: {info.id}, subset: {next(iter(subsets))}}}"
        )
    return subsets[name]
