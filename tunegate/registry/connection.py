"""Connects to the MLflow server in MLFLOW_TRACKING_URI, or else to the embedded store in the state folder."""

import os
import sqlite3
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import mlflow
from mlflow import MlflowClient
from mlflow.entities.model_registry import RegisteredModel
from mlflow.exceptions import MlflowException

from tunegate.errors import InputError, TransientError, TunegateError
from tunegate.registry.uris import require_supported_registry, server_uri
from tunegate.store.files import Stored, compact_sqlite, require_sound_sqlite, scratch
from tunegate.store.home import Home
from tunegate.store.process import Addresses
from tunegate.wording import excerpt, redacted

_DATABASE = "mlflow.db"
_STORED_PATHS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


def ui_url(home: Home) -> str | None:
    """The address of MLflow's UI. For the embedded store, that is where `tunegate up` serves it."""
    url = os.environ.get("TUNEGATE_MLFLOW_UI_URL") or server_uri() or Addresses.of(home).mlflow
    return redacted(url).rstrip("/") if url.startswith(("http://", "https://")) else None


@dataclass(frozen=True)
class Pages:
    """The addresses of one pipeline's pages in MLflow's UI. They are None if that has no address."""

    ui: str | None
    name: str
    experiment: str | None

    def run(self, run_id: str) -> str | None:
        return self.ui and f"{self.ui}/#/experiments/{self.experiment}/runs/{run_id}"

    def report(self, run_id: str) -> str | None:
        return self.ui and f"{self.run(run_id)}/artifacts/report.html"

    def version(self, number: int) -> str | None:
        return self.ui and f"{self.ui}/#/models/{self.name}/versions/{number}"


def connect(home: Home) -> MlflowClient:
    if uri := server_uri():
        require_supported_registry()
        return MlflowClient(uri, registry_uri=os.environ.get("MLFLOW_REGISTRY_URI") or uri)
    return open_embedded(home)


def experiment_id(client: MlflowClient, home: Home) -> str:
    experiment = client.get_experiment_by_name(home.name)
    if experiment is None:
        return client.create_experiment(home.name, None if server_uri() else f"{embedded_artifacts(home)}{home.name}")
    if experiment.lifecycle_stage != "active":
        raise InputError(f'The MLflow experiment "{home.name}" was deleted. Restore it, or rename the pipeline.')
    return str(experiment.experiment_id)


def registered_model(client: MlflowClient, name: str) -> RegisteredModel | None:
    try:
        with needing("READ", f'the registered model "{name}"'):
            found = client.get_registered_model(name)
    except MlflowException as error:
        if is_missing(error):
            return None
        raise
    if found.name != name:  # the client makes a blank model of an empty reply, which would read as "no champion"
        raise TransientError(f"MLflow gave an empty answer about the model {name}.")
    return found


def is_missing(error: MlflowException) -> bool:
    return bool(error.error_code == "RESOURCE_DOES_NOT_EXIST")


@contextmanager
def needing(permission: str, resource: str) -> Iterator[None]:
    """Turns a refusal by MLflow's access control into bad input, which is not retried."""
    try:
        yield
    except MlflowException as error:
        if error.get_http_status_code() == 401:
            raise InputError(
                "MLflow refuses the login. Check MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD."
            ) from None
        if error.get_http_status_code() == 403:
            raise InputError(
                f"This MLflow user needs the permission {permission} on {resource}.\n"
                "Ask its owner for that, or give the pipeline another name."
            ) from None
        raise


class _Setup(Stored):
    remedy = "Delete that file, and it is written again."

    artifacts: str
    mlflow: str
    """The release that last opened the database."""


def embedded_uri(home: Home) -> str:
    return _uri(home.mlflow / _DATABASE)


def embedded_artifacts(home: Home) -> str:
    return f"{(home.mlflow / 'artifacts').as_uri()}/"


def open_embedded(home: Home) -> MlflowClient:
    marker = home.mlflow / "setup.json"
    now = _Setup(artifacts=embedded_artifacts(home), mlflow=mlflow.__version__)
    with home.lock("mlflow"):  # two first starts would both create the tables
        home.mlflow.mkdir(exist_ok=True)
        before = _Setup.read(marker) if marker.exists() else None
        if before:
            _require_sound(home)
        if before and before.mlflow != now.mlflow:
            _migrate(home.mlflow / _DATABASE, before.mlflow)
        client = MlflowClient(embedded_uri(home), registry_uri=embedded_uri(home))
        if before and before.artifacts != now.artifacts:
            _follow_move(home.mlflow / _DATABASE, before.artifacts, now.artifacts)
        if before != now:
            now.write(marker)
    return client


def _require_sound(home: Home) -> None:
    database = home.mlflow / _DATABASE
    remedy = (
        f"Restore it from a backup. Or start afresh: move {home.mlflow} and {home.models.parent} aside. "
        "The second has the weights of the champions."
    )
    if database.exists() and database.stat().st_size < 2:  # which SQLite would take for a new database
        raise TunegateError(f"{database} is damaged: it is empty.\n{remedy}")
    require_sound_sqlite(database, remedy)


def compact_embedded(home: Home) -> None:
    """Clear the embedded database of what has been overwritten in it."""
    if (home.mlflow / _DATABASE).exists():
        compact_sqlite(home.mlflow / _DATABASE)


def _migrate(database: Path, earlier: str) -> None:
    """Upgrade the database to the installed MLflow. Its migration is no transaction, so it runs on a copy."""
    with scratch(database.parent) as copy:
        _copy(database, copy)
        command = [sys.executable, "-P", "-m", "mlflow", "db", "upgrade", _uri(copy)]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise TunegateError(
                f"MLflow {mlflow.__version__} cannot take over {database}, which is unchanged: "
                f"{excerpt(''.join(done.stderr.strip().splitlines()[-1:]), 300)}\nInstall MLflow {earlier} again."
            )
        _copy(copy, database)


def _copy(source: Path, target: Path) -> None:
    """Copy a database in one transaction, so that other processes never see a part."""
    with closing(sqlite3.connect(source, timeout=60)) as old, closing(sqlite3.connect(target, timeout=60)) as new:
        old.backup(new)


def _follow_move(database: Path, before: str, now: str) -> None:
    """Rewrite the artifact paths in the database.

    MLflow stores absolute paths. After the folder is moved or copied, they would still lead to the old one.
    """
    with closing(sqlite3.connect(database, timeout=60)) as connection, connection:
        for table, column in _STORED_PATHS:
            connection.execute(f"UPDATE {table} SET {column} = replace({column}, ?, ?)", (before, now))


def _uri(database: Path) -> str:
    return f"sqlite:///{quote(str(database), safe='/ ')}"
