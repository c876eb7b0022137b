"""Datasets on the Hugging Face Hub.

The `datasets` library only finds a split's files. It does not read them, since it guesses types and merges schemas.
"""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import unquote

from huggingface_hub import DatasetInfo, HfApi
from huggingface_hub.errors import HfHubHTTPError, HFValidationError

from tunegate.config.data import HubSource
from tunegate.data.formats.read import ROWS
from tunegate.errors import InputError

_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_URL = re.compile(
    r"https?://(?:www\.)?(?:huggingface\.co|hf\.co)/datasets/(?P<hub>[^/?#]+/[^/?#]+)"
    r"(?:/viewer(?:/(?P<subset>[^/?#]+)(?:/(?P<split>[^/?#]+))?)?"
    r"|/(?:tree|blob|resolve|raw)/(?P<revision>[^/?#]+)(?:/(?P<path>[^?#]+))?)?"
)


def is_dataset(source: str, root: Path) -> bool:
    """A URL on the Hub, or an owner/name that cannot be a path here."""
    if _URL.match(source):
        return True
    return bool(_ID.fullmatch(source)) and not ROWS.of(source) and not (root / source).parent.exists()


def download(given: HubSource, note: Callable[[str], None]) -> Iterator[tuple[str, Path]]:
    url = _URL.match(given.hub)
    pasted = {part: unquote(value) for part, value in url.groupdict().items() if value} if url else {"hub": given.hub}
    path = pasted.pop("path", "").rstrip("/")
    source, api = HubSource(**pasted | given.model_dump(exclude={"hub"}, exclude_none=True)), HfApi()
    try:
        info = api.dataset_info(source.hub, revision=source.revision)
        held = api.list_repo_files(info.id, revision=info.sha, repo_type="dataset")
        named = {file for file in held if f"{file}/".startswith(f"{path}/")} if path else _split(info, source, held)
        files = {file for file in named if file == path or ROWS.of(file)}
        for file in sorted(named - files):
            note(f"{info.id}/{file} was skipped: it is not a data file.")
        if not files:
            raise InputError(f"data.source: found no data file in {given.hub}.")
        for file in sorted(files):  # all from one commit, even if the branch moves meanwhile
            copy = api.hf_hub_download(info.id, file, repo_type="dataset", revision=info.sha)
            yield f"{info.id}/{file}", Path(copy)
    except (HfHubHTTPError, HFValidationError) as error:
        if isinstance(error, HfHubHTTPError) and error.response.status_code not in (401, 403, 404):
            raise
        raise InputError(
            f'data.source: "{given.hub}" is neither a path nor a dataset and revision on the Hub that you can read.\n'
            "Check the spelling. For a private or gated dataset, accept its terms and set HF_TOKEN."
        ) from error


def _split(info: DatasetInfo, source: HubSource, held: list[str]) -> set[str]:
    """Looked up among empty stand-ins for the files, since on the Hub the library takes an outage for "no match"."""
    from datasets import data_files

    subset, split, found = _subset(info, source.subset), source.split or "train", set[str]()
    with TemporaryDirectory() as top:
        for stand_in in (Path(top, file) for file in held if _is_inside(file)):
            stand_in.parent.mkdir(parents=True, exist_ok=True)
            stand_in.touch()
        inner, listed = subset.get("data_dir") or "", subset.get("data_files")
        if not _is_inside(inner):
            return found
        folder = os.path.join(top, inner).rstrip("/")
        try:
            patterns = data_files.sanitize_patterns(listed or data_files.get_data_patterns(folder))
        except data_files.EmptyDatasetError:
            return found
        if split not in patterns:
            raise InputError(f'data.source: {info.id} has no split "{split}". It has: {", ".join(patterns)}.')
        for pattern in patterns[split]:
            matches: list[str] = []
            with suppress(FileNotFoundError):
                matches = data_files.resolve_pattern(pattern, folder) if _is_inside(pattern) else []
            if listed and not matches:  # the default patterns are alternatives
                raise InputError(f'data.source: the card of {info.id} lists "{pattern}", and it has no such file.')
            found.update(os.path.relpath(match, top) for match in matches)
    return found


def _is_inside(name: str) -> bool:
    return not re.search(r"^/|://|::|(^|/)\.\.(/|$)", name)


def _subset(info: DatasetInfo, wanted: str | None) -> dict[str, Any]:
    """The entry of the dataset's card that says where the subset's files are."""
    listed = (info.card_data.get("configs") if info.card_data else None) or [{"config_name": "default"}]
    subsets: dict[str, dict[str, Any]] = {entry["config_name"]: entry for entry in listed}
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
