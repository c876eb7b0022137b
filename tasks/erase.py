"""The step that applies `data.exclude`, and its part in Prefect's own store."""

import json
import sqlite3
from contextlib import closing
from itertools import count
from pathlib import Path
from typing import Any

from prefect import get_client
from prefect.client.schemas import filters

from tunegate.config.schema import Pipeline
from tunegate.pipeline import erase as erasure
from tunegate.registry.run import WITHDRAWN
from tunegate.store.files import compact_sqlite
from tunegate.store.home import Home
from tunegate.tasks.artifacts import artifact_key, pipeline_tag
from tunegate.tasks.step import step

_PAGE = 100
_WITH_MESSAGES = {
    "artifact": ("data", "description"),
    "artifact_collection": ("data", "description"),
    "events": ("resource", "related", "payload"),
    "event_resources": ("resource",),
    "flow_run_state": ("message",),
    "task_run_state": ("message",),
    "log": ("message",),
}


@step
def erase(pipeline: Pipeline) -> None:
    """Purge the rows in data.exclude from every stored copy, and mark the versions that were trained on them."""

    def withdraw(is_erased: erasure.IsErased) -> None:
        """Prefect is sent no text of rows, but its store may have some from earlier releases."""
        _overwrite_in_embedded_store(Home.of(pipeline).prefect_database, is_erased)
        _delete_from_server(pipeline, is_erased)

    erasure.erase(pipeline, withdraw)


def _overwrite_in_embedded_store(database: Path, is_erased: erasure.IsErased) -> None:
    """Replace messages that quote erased rows directly in Prefect's SQLite database.

    Prefect's API cannot edit a log or an event, and deleting an artifact makes an event with a copy of it.
    """
    if not database.exists():
        return

    def withdrawn(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: withdrawn(item) for name, item in value.items()}
        if isinstance(value, list):
            return list(map(withdrawn, value))
        is_message = isinstance(value, str) and " " in value  # and no id or time, which a number in the list may be in
        return WITHDRAWN if is_message and is_erased(value) else value

    with closing(sqlite3.connect(database, timeout=60, isolation_level=None)) as store:
        for table, column in ((table, column) for table, columns in _WITH_MESSAGES.items() for column in columns):
            is_json = column not in ("message", "description")
            changes = []
            for row, text in store.execute(f"SELECT rowid, {column} FROM {table} WHERE typeof({column}) = 'text'"):
                before = json.loads(text) if is_json else text
                after = withdrawn(before)
                if after != before:
                    changes.append((json.dumps(after) if is_json else after, row))
            store.executemany(f"UPDATE {table} SET {column} = ? WHERE rowid = ?", changes)
    compact_sqlite(database)


def _delete_from_server(pipeline: Pipeline, is_erased: erasure.IsErased) -> None:
    """Delete the artifacts and failed flow runs that quote erased rows, through Prefect's API.

    On a server of the user's own, all that can be done is to delete an artifact or a failed run whole.
    """
    keys = filters.ArtifactFilterKey(any_=[artifact_key(pipeline, each) for each in ("data", "dropped", "verdict")])
    tagged = filters.FlowRunFilter(tags=filters.FlowRunFilterTags(all_=[pipeline_tag(pipeline.name)]))
    with get_client(sync_client=True) as client:
        artifact_ids, run_ids = [], []
        for offset in count(0, _PAGE):
            artifacts = client.read_artifacts(
                artifact_filter=filters.ArtifactFilter(key=keys), limit=_PAGE, offset=offset
            )
            runs = client.read_flow_runs(flow_run_filter=tagged, limit=_PAGE, offset=offset)
            artifact_ids += [each.id for each in artifacts if is_erased(str(each.data))]
            run_ids += [
                run.id for run in runs if run.state and run.state.is_failed() and is_erased(str(run.state.message))
            ]
            if not (artifacts or runs):
                break
        for id_ in artifact_ids:
            client.delete_artifact(id_)
        for id_ in run_ids:
            client.delete_flow_run(id_)
