"""MLflow's store in the state folder. It follows a move of that folder, and an upgrade of MLflow."""

import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from urllib.parse import quote

import mlflow
from mlflow import MlflowClient

from tunegate.errors import TunegateError
from tunegate.store.files import Stored, scratch
from tunegate.store.home import Home
from tunegate.wording import excerpt

_DATABASE = "mlflow.db"
_STORED_PATHS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


class _Setup(Stored):
    artifacts: str
    mlflow: str
    """The release that last opened the database."""


def embedded_uri(home: Home) -> str:
    return _uri(home.mlflow / _DATABASE)


def embedded_artifacts(home: Home) -> str:
    return f"{(home.mlflow / 'artifacts').as_uri()}/"


def open_embedded(home: Home) -> MlflowClient:
    marker, now = home.mlflow / "setup.json", _Setup(artifacts=embedded_artifacts(home), mlflow=mlflow.__version__)
    with home.lock("mlflow"):  # two first starts would both create the tables
        home.mlflow.mkdir(exist_ok=True)
        before = _Setup.read(marker) if marker.exists() else None
        if before and before.mlflow != now.mlflow:
            _migrate(home.mlflow / _DATABASE, before.mlflow)
        client = MlflowClient(embedded_uri(home), registry_uri=embedded_uri(home))
        if before and before.artifacts != now.artifacts:
            _follow_move(home.mlflow / _DATABASE, before.artifacts, now.artifacts)
        if before != now:
            now.write(marker)
    return client


def _migrate(database: Path, earlier: str) -> None:
    """MLflow refuses another release's tables, and its migration is no transaction. So that works on a copy."""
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
    """In one transaction, which other processes see whole."""
    with closing(sqlite3.connect(source, timeout=60)) as old, closing(sqlite3.connect(target, timeout=60)) as new:
        old.backup(new)


def _follow_move(database: Path, before: str, now: str) -> None:
    """MLflow stores absolute paths. After the folder is moved or copied, they would still lead to the old one."""
    with closing(sqlite3.connect(database, timeout=60)) as connection, connection:
        for table, column in _STORED_PATHS:
            connection.execute(f"UPDATE {table} SET {column} = replace({column}, ?, ?)", (before, now))


def _uri(database: Path) -> str:
    return f"sqlite:///{quote(str(database), safe='/ ')}"
