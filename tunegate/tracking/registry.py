"""One pipeline's registered model. Its alias `champion` is the truth about what is in production."""

from pathlib import Path

from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException

from tunegate.champion.version import Decision, Standing, Version, VersionFolder
from tunegate.errors import InputError, TunegateError
from tunegate.store.files import digest_files, scratch
from tunegate.store.home import Home
from tunegate.tracking.connection import connect, is_missing

ALIAS = "champion"
_ARTIFACT = "model"
_FORMAT = "1"


class Registry:
    def __init__(self, home: Home) -> None:
        self._client, self._name = connect(home), home.name

    def champion(self) -> Version | None:
        # Asking by alias would not tell "no such alias" from other faults, which share its error code.
        try:
            number = self._client.get_registered_model(self._name).aliases.get(ALIAS)
        except MlflowException as error:
            if is_missing(error):
                return None
            raise
        return None if number is None else self.version(int(number))

    def version(self, number: int) -> Version:
        try:
            return _version(self._client.get_model_version(self._name, str(number)))
        except MlflowException as error:
            if is_missing(error):
                raise InputError(f"{self._name} has no version {number}.") from None
            raise

    def latest(self) -> Version | None:
        found = self._search(f"tags.tunegate_format = '{_FORMAT}'")
        return _version(found[0]) if found else None

    def register(self, folder: VersionFolder, run_id: str) -> Version:
        """A run has one version, however often this is called."""
        if found := self.made_by(run_id):
            return found
        try:
            self._client.create_registered_model(self._name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        self._client.log_artifacts(run_id, str(folder.path), _ARTIFACT)
        report = folder.report()
        tags = {
            "tunegate_format": _FORMAT,
            "verdict": "pending",
            "fingerprint": report.fingerprint,
            "data_fingerprint": report.data_fingerprint,
            "base_model": report.base.id,
            "files_digest": digest_files(folder.path),
        }
        source = f"{self._client.get_run(run_id).info.artifact_uri}/{_ARTIFACT}"
        return _version(self._client.create_model_version(self._name, source, run_id, tags))

    def made_by(self, run_id: str) -> Version | None:
        found = self._search(f"run_id = '{run_id}'")
        return _version(found[0]) if found else None

    def mark(self, version: Version, verdict: Standing, decision: Decision | None = None) -> None:
        """The verdict is written first, so that a new decision never stands beside an old, final verdict."""
        self._client.set_model_version_tag(self._name, str(version.number), "verdict", verdict)
        if decision:
            self._client.set_model_version_tag(self._name, str(version.number), "decision", decision.model_dump_json())

    def describe(self, version: Version, description: str) -> None:
        self._client.update_model_version(self._name, str(version.number), description)

    def crown(self, version: Version) -> None:
        self._client.set_registered_model_alias(self._name, ALIAS, str(version.number))

    def download(self, version: Version, target: Path) -> None:
        with scratch(target.parent) as place:
            place.mkdir()
            Path(self._client.download_artifacts(version.run_id, _ARTIFACT, str(place))).replace(target)

    def _search(self, condition: str) -> list[ModelVersion]:
        query = f"name = '{self._name}' AND {condition}"
        return self._client.search_model_versions(query, max_results=1, order_by=["version_number DESC"])


def _version(entry: ModelVersion) -> Version:
    tags = entry.tags
    if tags.get("tunegate_format") != _FORMAT:
        maker = "a newer tunegate" if "tunegate_format" in tags else "something other than tunegate"
        raise TunegateError(f"Version {entry.version} of the registered model {entry.name} was made by {maker}.")
    return Version.model_validate(
        {
            "number": entry.version,
            "run_id": entry.run_id,
            "fingerprint": tags["fingerprint"],
            "files": tags["files_digest"],
            "verdict": tags["verdict"],
            "decision": Decision.model_validate_json(tags["decision"]) if "decision" in tags else None,
        }
    )
