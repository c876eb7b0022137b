"""The user's account on the Hugging Face Hub, and the repository that a pipeline pushes to."""

from base64 import b64encode
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import (
    CommitOperationAdd,
    CommitOperationDelete,
    HfApi,
    ModelInfo,
    get_session,
    get_token,
    hf_raise_for_status,
)
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError

from tunegate.config.publishing import Hub
from tunegate.errors import InputError, brief
from tunegate.store.files import Stored
from tunegate.store.tables import chunks

MANIFEST = "tunegate.json"
_FILES_A_REQUEST = 256
_LOG_IN = "Set HF_TOKEN to a token that may write, or log in with: hf auth login"


class Manifest(Stored):
    """Says what the repository holds, so that any machine can tell whether that is the champion."""

    pipeline: str
    version: int
    digest: str
    """A digest of the version and of the settings of its exports."""
    files: tuple[str, ...] = ()


class HubAccount:
    def __init__(self) -> None:
        if not (token := get_token()):
            raise InputError(f"There is no token for the Hub. {_LOG_IN}")
        self.api = HfApi(token=token)
        with refusals():
            self._about: dict[str, Any] = self.api.whoami()
        self.user = str(self._about["name"])

    @property
    def may_only_read(self) -> bool:
        return bool(self._about.get("auth", {}).get("accessToken", {}).get("role") == "read")

    def holdings(self, owner: str) -> dict[str, list[dict[str, Any]]]:
        with refusals():
            listed: dict[str, Any] = {
                "datasets": self.api.list_datasets(author=owner),
                "models": self.api.list_models(author=owner),
            }
            return {
                kind: [{"id": each.id, "private": bool(each.private)} for each in sorted(found, key=lambda r: r.id)]
                for kind, found in listed.items()
            }


class Repository:
    def __init__(self, settings: Hub, pipeline: str) -> None:
        account = HubAccount()
        name = settings.repo or pipeline
        if account.may_only_read:
            raise InputError(f"The token for the Hub may only read. {_LOG_IN}")
        self._api, self._private, self._pipeline = account.api, settings.private, pipeline
        self.id = name if "/" in name else f"{account.user}/{name}"
        self.url = f"{self._api.endpoint}/{self.id}"

    def look(self) -> Manifest | None:
        """The manifest that the repository has now. A repository that must not be pushed to is refused."""
        info = self._info()
        return self._manifest(info) if info else None

    def push(self, manifest: Manifest, files: Mapping[str, Path | bytes]) -> None:
        """Upload the files in one commit, which also removes the files of an earlier push that are no longer wanted."""
        with refusals():
            self._api.create_repo(self.id, private=self._private, exist_ok=True)
            info = self._info()  # again, since the exports took a while
            assert info
            before = self._manifest(info)
            present = {file.rfilename for file in info.siblings or []}
            gone = sorted(present.intersection(before.files if before else []).difference(files))
            listing = manifest.model_copy(update={"files": tuple(sorted(files))}).model_dump_json(indent=2).encode()
            additions = [CommitOperationAdd(name, content) for name, content in {**files, MANIFEST: listing}.items()]
            if ignored := self._ignored(additions):
                raise InputError(f"The .gitignore of {self.id} would leave out {ignored[0]}. Remove that rule.")
            self._api.create_commit(
                self.id,
                [*map(CommitOperationDelete, gone), *additions],
                commit_message=f"Version {manifest.version} of {manifest.pipeline}",
                parent_commit=info.sha,
            )

    def _ignored(self, additions: list[CommitOperationAdd]) -> list[str]:
        """The files that the repository's .gitignore would drop.

        The client drops them silently, so this asks the Hub.
        """
        files = [
            {"path": each.path_in_repo, "size": info.size, "sample": b64encode(info.sample).decode()}
            for each, info in ((each, each.upload_info) for each in additions)
        ]
        url = f"{self._api.endpoint}/api/models/{self.id}/preupload/main"
        ignored = []
        for some in chunks(files, _FILES_A_REQUEST):
            reply = get_session().post(
                url, json={"files": some}, headers={"Authorization": f"Bearer {self._api.token}"}
            )
            hf_raise_for_status(reply)
            ignored += [each["path"] for each in reply.json()["files"] if each["shouldIgnore"]]
        return ignored

    def _info(self) -> ModelInfo | None:
        with refusals():
            try:
                info = self._api.model_info(self.id)
            except RepositoryNotFoundError:
                return None
        if self._private and not info.private:
            raise InputError(
                f"{self.id} exists and is public, and this push is private.\n"
                "Name another repository, or allow it with --public or with publish.hub: {private: false}"
            )
        return info

    def _manifest(self, info: ModelInfo) -> Manifest | None:
        files = [file.rfilename for file in info.siblings or []]
        if MANIFEST not in files:
            if own := [name for name in files if name.endswith((".safetensors", ".bin", ".gguf"))]:
                raise InputError(
                    f"{self.id} holds a model that tunegate did not push ({own[0]}). Name another repository."
                )
            return None
        manifest = Manifest.read(Path(self._api.hf_hub_download(self.id, MANIFEST, revision=info.sha)))
        if manifest.pipeline != self._pipeline:
            raise InputError(f"{self.id} holds the pipeline {manifest.pipeline}. Name another repository.")
        return manifest


@contextmanager
def refusals() -> Iterator[None]:
    try:
        yield
    except HfHubHTTPError as error:
        if error.response.status_code not in (401, 403):
            raise
        raise InputError(f"The Hub refuses the token: {brief(error)}\n{_LOG_IN}") from None
