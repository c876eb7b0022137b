"""Datasets on the Hugging Face Hub.

The `datasets` library only finds a split's files. It does not read them, since it guesses types and merges schemas.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

from tunegate.config.schema import HubSource
from tunegate.data.formats.read import reader_for
from tunegate.errors import InputError, brief

_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_URL = re.compile(
    r"https?://(?:www\.)?(?:huggingface\.co|hf\.co)/datasets/(?P<id>[^/?#]+/[^/?#]+)"
    r"(?:/viewer(?:/(?P<subset>[^/?#]+)(?:/(?P<split>[^/?#]+))?)?"
    r"|/(?:tree|blob|resolve|raw)/(?P<revision>[^/?#]+)(?:/(?P<path>[^?#]+))?)?"
)


def is_dataset(source: str, root: Path) -> bool:
    """A URL on the Hub, or an owner/name that cannot be a path here."""
    if _URL.match(source):
        return True
    return bool(_ID.fullmatch(source)) and not reader_for(source) and not (root / source).parent.exists()


def download(source: HubSource) -> Iterator[tuple[str, Path]]:
    from huggingface_hub import HfApi
    from huggingface_hub.errors import HfHubHTTPError, HFValidationError

    url = _URL.match(source.hub)
    pasted = {part: unquote(value) for part, value in url.groupdict().items() if value} if url else {}
    name, api = pasted.get("id", source.hub), HfApi()
    try:
        # One commit for all files, even if the branch moves meanwhile.
        info = api.dataset_info(name, revision=source.revision or pasted.get("revision"))
        if path := pasted.get("path", "").rstrip("/"):
            held = [sibling.rfilename for sibling in info.siblings or []]
            files = [file for file in held if file == path or (file.startswith(f"{path}/") and reader_for(file))]
            if not files:
                raise InputError(f'data.source: {name} has no data file at "{path}".')
        else:
            files = _split_files(
                name, info.sha, source.subset or pasted.get("subset"), source.split or pasted.get("split")
            )
        for file in sorted(files):
            yield f"{name}/{file}", Path(api.hf_hub_download(name, file, repo_type="dataset", revision=info.sha))
    except (HfHubHTTPError, HFValidationError) as error:
        if isinstance(error, HfHubHTTPError) and error.response.status_code not in (401, 403, 404):
            raise
        raise InputError(
            f'data.source: "{source.hub}" is neither a path nor a dataset and revision on the Hub that you can read.\n'
            "Check the spelling. For a private or gated dataset, accept its terms and set HF_TOKEN."
        ) from error


def _split_files(name: str, commit: str | None, subset: str | None, split: str | None) -> list[str]:
    from datasets import load_dataset_builder

    try:
        splits = load_dataset_builder(name, subset, revision=commit).config.data_files or {}
    except (ValueError, RuntimeError, FileNotFoundError) as error:
        problem = " ".join(str(error).splitlines()[:2]) or brief(error)
        raise InputError(
            f"data.source: {name}: {problem}\nName a subset as in {{hub: {name}, subset: NAME}}."
        ) from error
    split = split or "train"
    if split not in splits:
        raise InputError(f'data.source: {name} has no split "{split}". It has: {", ".join(map(str, splits))}.')
    return [url.partition(f"@{commit}/")[2] for url in splits[split]]
