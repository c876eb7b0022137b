"""One pipeline's registered model in MLflow. Its alias `champion` is the truth about what is in production."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from mlflow.entities import FileInfo
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from tunegate.answers import KINDS
from tunegate.errors import InputError, TunegateError
from tunegate.methods import method
from tunegate.registry import tags
from tunegate.registry.connection import Pages, connect, is_missing, needing, registered_model, ui_url
from tunegate.registry.history import Status
from tunegate.registry.journal import TAG, Journal
from tunegate.registry.version import ATTACHMENTS, HELD_OUT, GateResult, Report, Version, VersionFolder
from tunegate.store.files import digest_files, remove, scratch
from tunegate.store.home import Home

CHAMPION, CHALLENGER = "champion", "challenger"
_MODEL, _ROWS = "model", "held_out"
"""The run's two folders of artifacts. MLflow serves and ships the first, so the second has all text of rows.

A classifier cannot answer without its labels, so those are in the first.
"""
_WITH_TEXT_OF_ROWS = (HELD_OUT, ATTACHMENTS, *(kind.file for kind in KINDS.values()))
_MLFLOW_FILES = ("MLmodel", "code", "conda.yaml", "python_env.yaml", "requirements.txt", "registered_model_meta")


class Store:
    def __init__(self, home: Home) -> None:
        self._client = connect(home)
        self._home = home
        self._name = home.name
        self.journal = Journal(self._client, self._name)

    def has_model(self) -> bool:
        return registered_model(self._client, self._name) is not None

    def pages(self) -> Pages:
        experiment = self._client.get_experiment_by_name(self._name)
        return Pages(ui_url(self._home), self._name, experiment.experiment_id if experiment else None)

    def aliases(self) -> dict[str, int]:
        # Asking by alias would not tell "no such alias" from other faults, which share its error code.
        model = registered_model(self._client, self._name)
        return {alias: int(number) for alias, number in model.aliases.items()} if model else {}

    def champion(self) -> Version | None:
        number = self.aliases().get(CHAMPION)
        return None if number is None else self.version(number)

    def version(self, number: int) -> Version:
        try:
            return tags.parse_version(self._client.get_model_version(self._name, str(number)))
        except MlflowException as error:
            if is_missing(error):
                raise InputError(f"{self._name} has no version {number}. See: tunegate history {self._name}") from None
            raise

    def versions(self) -> list[Version]:
        """The versions, oldest first, without those that other programs have registered under this name."""
        return [tags.parse_version(found) for found in self._search(f"name = '{self._name}'") if tags.is_ours(found)]

    def made_by(self, run_id: str) -> Version | None:
        return next(map(tags.parse_version, self._search(f"name = '{self._name}' AND run_id = '{run_id}'")), None)

    def require_writable(self, *, with_challenger: bool) -> None:
        """Create the model if it is new, and refuse a user who could train a version but not register or promote it."""
        if not self.has_model():
            self._create()
        self.journal.require_writable()
        if with_challenger or CHALLENGER in self.aliases():
            self.remove_alias("tunegate-probe")  # there is none, and it takes the permission that any removal does

    def register(self, folder: VersionFolder, run_id: str) -> Version:
        """Upload the folder and create a model version. It is idempotent: a run gets only one version."""
        if found := self.made_by(run_id):
            return found
        if not self.has_model():
            self._create()
        report = folder.report()
        apart = set(_WITH_TEXT_OF_ROWS).difference(method(report.method).SCRIPT.own_files)
        with scratch(self._home.tables) as staging:
            _write_mlflow_model(staging / _MODEL, report)
            for path in filter(Path.is_file, folder.path.rglob("*")):
                name = path.relative_to(folder.path)
                link = staging / (_ROWS if str(name) in apart else _MODEL) / name
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(path.resolve())
            self._client.log_artifacts(run_id, str(staging))
        run = self._client.get_run(run_id)
        source = f"{run.info.artifact_uri}/{_MODEL}"
        flow_run_url = run.data.tags.get(tags.FLOW_RUN_URL)
        version_tags = tags.version_tags(report, digest_files(folder.path), flow_run_url)
        description = tags.description(report, flow_run_url)
        return tags.parse_version(
            self._client.create_model_version(self._name, source, run_id, version_tags, description=description)
        )

    def mark(self, version: Version, status: Status, headline: str | None = None) -> None:
        if headline:
            description = tags.with_headline(version.description, headline)
            self._client.update_model_version(self._name, str(version.number), description)
        self._tag(version, {"verdict": status})

    def note_gate_result(self, version: Version, gate_result: GateResult) -> None:
        self._tag(version, tags.gate_result_tags(gate_result))

    def note_report(self, version: Version, run_id: str) -> None:
        """Lead the version's links to this run, which has the report on it."""
        url = self._client.get_run(run_id).data.tags.get(tags.FLOW_RUN_URL)
        self._tag(version, {tags.REPORT_RUN: run_id} | ({tags.FLOW_RUN_URL: url} if url else {}))
        description = tags.with_links(version.description, self.pages().report(run_id), url)
        self._client.update_model_version(self._name, str(version.number), description)

    def note_takeover(self, version: Version, **changes: Any) -> None:
        self._tag(version, tags.takeover_tags(version.takeover.model_copy(update=changes)))

    def note_erasure(self, version: Version, **changes: Any) -> Version:
        erasure = version.erasure.model_copy(update=changes)
        self._tag(version, tags.erasure_tags(erasure))
        return version.model_copy(update={"erasure": erasure})

    def replace_rows(self, version: Version, file: Path) -> None:
        """Overwrite one of the version's files that have the text of rows."""
        self.separate_rows(version)
        is_in_model = any(Path(each.path).name == file.name for each in self._files(version, _MODEL))
        self._client.log_artifact(version.run_id, str(file), _MODEL if is_in_model else _ROWS)

    def separate_rows(self, version: Version) -> None:
        """Move any text of rows out of the model that MLflow serves.

        A file is copied before it is deleted, so the version is whole wherever this stops.
        """
        if version.has_rows_apart:
            return
        if self._files(version, _MODEL):
            store = self._artifacts(version)
            for file in (each for each in store.list_artifacts(_MODEL) if Path(each.path).name in _WITH_TEXT_OF_ROWS):
                with scratch(self._home.tables) as place:
                    place.mkdir()
                    store.log_artifact(store.download_artifacts(file.path, str(place)), _ROWS)
                store.delete_artifacts(file.path)
        self._tag(version, tags.ROWS_APART)

    def set_alias(self, alias: str, version: Version) -> None:
        self._client.set_registered_model_alias(self._name, alias, str(version.number))

    def remove_alias(self, alias: str) -> None:
        with needing("MANAGE", f'the registered model "{self._name}"'):
            self._client.delete_registered_model_alias(self._name, alias)

    def download(self, version: Version, target: Path) -> None:
        """The version's own files, without those that are there for MLflow."""
        self._require_not_removed(version)
        with scratch(target.parent) as place:
            place.mkdir()
            try:
                Path(self._client.download_artifacts(version.run_id, _MODEL, str(place))).replace(target)
            except MlflowException as error:
                if self._files(version, _MODEL):
                    raise
                raise TunegateError(f"The registry has no files for {self._name} version {version.number}.") from error
            for file in self._files(version, _ROWS):
                copy = Path(self._client.download_artifacts(version.run_id, file.path, str(place)))
                copy.replace(target / copy.name)
        for name in _MLFLOW_FILES:
            remove(target / name)

    def require_files(self, version: Version, folder: VersionFolder) -> None:
        """Refuse a version that other machines could not fetch, although this one has its folder."""
        self._require_not_removed(version)
        stored = {file.path.partition("/")[2]: file.file_size for file in self._all_files(version)}
        for path in filter(Path.is_file, sorted(folder.path.rglob("*"))):
            name = path.relative_to(folder.path).as_posix()
            if stored.get(name, -1) not in (path.stat().st_size, None):
                raise TunegateError(
                    f"The registry's copy of {self._name} version {version.number} is incomplete or altered: {name}.\n"
                    "Restore MLflow's artifacts from a backup, or choose another version."
                )

    def size(self, version: Version) -> int:
        return sum(file.file_size or 0 for file in self._all_files(version))

    def remove_files(self, version: Version) -> None:
        """Tag the version as removed, and delete its artifacts unless a copy of it in MLflow still shares them."""
        users = self._search(f"run_id = '{version.run_id}'")
        others = (each for each in users if (each.name, int(each.version)) != (self._name, version.number))
        for folder in (_ROWS, _MODEL) if all(map(tags.is_removed, others)) else ():
            if self._files(version, folder):
                self._artifacts(version).delete_artifacts(folder)
        self._tag(version, tags.REMOVED)

    def started_from(self) -> set[int]:
        """The versions that other pipelines' versions need, directly or further down a chain, as their origin."""
        found = list(self._search("tag.origin LIKE 'models:/%'"))
        origins = {f"models:/{each.name}/{each.version}": each.tags["origin"] for each in found}
        needed = {each.tags["origin"] for each in found if not tags.is_removed(each)}
        while more := {origins[uri] for uri in needed if uri in origins} - needed:
            needed |= more
        return {int(match[1]) for uri in needed if (match := re.fullmatch(rf"models:/{self._name}/(\d+)", uri))}

    def _require_not_removed(self, version: Version) -> None:
        if version.is_removed:
            raise InputError(f"The files of {self._name} version {version.number} were removed to free the disk.")

    def _all_files(self, version: Version, folders: Iterable[str] = (_MODEL, _ROWS)) -> Iterator[FileInfo]:
        for folder in folders:
            for file in self._files(version, folder):
                yield from self._all_files(version, [file.path]) if file.is_dir else [file]

    def _files(self, version: Version, folder: str) -> list[FileInfo]:
        try:
            return self._client.list_artifacts(version.run_id, folder)
        except MlflowException as error:
            if is_missing(error):  # `mlflow gc` has purged its run
                return []
            raise

    def _artifacts(self, version: Version) -> ArtifactRepository:
        uri = self._client.get_run(version.run_id).info.artifact_uri
        return get_artifact_repository(uri, tracking_uri=self._client.tracking_uri)

    def _create(self) -> None:
        try:
            self._client.create_registered_model(self._name, {TAG: self.journal.create()}, tags.ABOUT_THE_MODEL)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise

    def _tag(self, version: Version, tags: dict[str, str]) -> None:
        for key, value in tags.items():
            self._client.set_model_version_tag(self._name, str(version.number), key, value)

    def _search(self, query: str) -> Iterator[ModelVersion]:
        token = None
        while True:
            page = self._client.search_model_versions(query, 1000, ["version_number ASC"], page_token=token)
            yield from page
            if not (token := page.token):
                return


def _write_mlflow_model(folder: Path, report: Report) -> None:
    import mlflow.pyfunc  # slow to import, and only a run that trains needs it

    script = method(report.method).SCRIPT
    needed = ["mlflow", "torch", "transformers", *script.libraries, "accelerate"]
    if report.base_as_trained.needs_bitsandbytes:
        needed.append("bitsandbytes")
    pins = [f"{name}=={report.libraries[name].partition('+')[0]}" for name in needed]
    code = script.path
    mlflow.pyfunc.save_model(str(folder), loader_module=code.stem, code_paths=[str(code)], pip_requirements=pins)
    for path in folder.iterdir():  # MLflow also copies in the lock files of a uv project in the working folder
        if path.name not in _MLFLOW_FILES:
            path.unlink()
