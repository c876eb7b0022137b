"""What people and proxies do to the registry behind tunegate's back."""

import sqlite3
from contextlib import closing

import pytest
from mlflow import MlflowClient
from mlflow.entities.model_registry import RegisteredModel
from versions import add_versions, pointed, roll_back

import tunegate
from tunegate import InputError, TunegateError
from tunegate.registry import journal
from tunegate.registry.connection import connect
from tunegate.registry.registry import Registry
from tunegate.registry.store import Store
from tunegate.registry.version import Origin
from tunegate.store.files import remove


def purge(project, run_id):
    """As `mlflow gc` does with a run that has been deleted."""
    connect(project.home)._tracking_client.store._hard_delete_run(run_id)


def test_after_the_champion_is_deleted_runs_wait_for_a_rollback(promoted):
    add_versions(promoted, "promoted promoted")
    connect(promoted.home).delete_model_version("topics", "3")
    with pytest.raises(InputError, match="Version 3, the champion of topics, was deleted"):
        promoted.run(train__seed=7)
    assert promoted.json("gc", "--keep", "0")["versions"] == []
    assert promoted.invoke("rollback", "topics", "--reason", "Deleted.").stdout == "Restored version 2.\n"
    assert (pointed(promoted), roll_back(promoted)["champion"]) == (2, 1)


def test_a_registry_that_does_not_know_the_model_is_refused_and_the_pointer_stays(promoted):
    connect(promoted.home).rename_registered_model("topics", "other")
    with pytest.raises(InputError, match='no model "topics", although'):
        promoted.run()
    assert pointed(promoted) == 1


def test_an_empty_answer_is_not_taken_for_a_removed_alias(promoted, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(MlflowClient, "get_registered_model", lambda *_: RegisteredModel(""))
        assert "empty answer" in promoted.json("status")["error"]
    assert (pointed(promoted), len(promoted.json("history")["decisions"])) == (1, 1)


def test_a_purged_history_is_refused_until_a_person_gives_it_up(promoted):
    client = connect(promoted.home)
    purge(promoted, client.get_registered_model("topics").tags[journal.TAG])
    assert "has been purged" in promoted.json("history")["error"]
    client.delete_registered_model_tag("topics", journal.TAG)
    assert promoted.json("history")["champion"] == 1


def test_gc_spares_files_that_a_copy_shares_and_passes_over_a_purged_run(promoted):
    add_versions(promoted, "rejected rejected rejected")
    client, registry = connect(promoted.home), Store(promoted.home)
    copied, purged, _ = registry.versions()[1:]
    client.copy_model_version("models:/topics/2", "production")
    purge(promoted, purged.run_id)
    assert promoted.json("gc", "--keep", "0")["versions"] == [2, 3]
    assert registry.size(copied) > 0


def test_the_tags_that_people_see_may_be_edited_and_notes_may_fill_the_description(promoted):
    add_versions(promoted, "promoted")
    client, notes = connect(promoted.home), "\n\n" + "Notes. " * 710
    for tag in ("parent", "fingerprint", "start_from"):
        client.delete_model_version_tag("topics", "1", tag)
    client.set_model_version_tag("topics", "1", "verdict", "lovely")
    client.update_model_version("topics", "1", f"Mine.{notes}")
    assert roll_back(promoted)["champion"] == 1
    description = Store(promoted.home).version(1).description
    assert (description[:11], description.endswith(notes), len(description)) == ("Rolled back", True, 5000)


def test_another_version_under_an_origins_number_is_refused(promoted):
    with pytest.raises(InputError, match="version 1 of topics is no longer the one"):
        Registry.of(promoted.pipeline()).folder_of(
            Origin(pipeline="topics", version=1, files="of a model that was deleted")
        )


def test_more_than_a_thousand_versions_are_all_read(promoted):
    with closing(sqlite3.connect(promoted.home.mlflow / "mlflow.db")) as database, database:
        for table in ("model_versions", "model_version_tags"):
            database.execute(f"CREATE TEMP TABLE copies AS SELECT * FROM {table}")
            for number in range(2, 1003):
                database.execute("UPDATE copies SET version = ?", (number,))
                database.execute(f"INSERT INTO {table} SELECT * FROM copies")
            database.execute("DROP TABLE copies")
    assert [version.number for version in Store(promoted.home).versions()] == list(range(1, 1003))


def as_left_by(project, revision):
    setup = project.home.mlflow / "setup.json"
    setup.write_text(setup.read_text().replace('"mlflow": "', '"mlflow": "0.'))
    with closing(sqlite3.connect(project.home.mlflow / "mlflow.db")) as database, database:
        database.execute("UPDATE alembic_version SET version_num = ?", (revision,))
    remove(project.home.models)


def test_the_embedded_store_follows_an_upgrade_of_mlflow(promoted):
    from mlflow.store.db.utils import ScriptDirectory, _get_alembic_config

    scripts = ScriptDirectory.from_config(_get_alembic_config(""))
    as_left_by(promoted, scripts.get_revision(scripts.get_current_head()).down_revision)
    assert tunegate.resolve("topics", config=promoted.config).name == "1"


def test_a_store_that_mlflow_cannot_migrate_is_left_as_it_is(promoted):
    as_left_by(promoted, "a newer one")
    before = (promoted.home.mlflow / "mlflow.db").read_bytes()
    with pytest.raises(TunegateError, match=r"(?s)cannot take over .*a newer one.*Install MLflow 0\."):
        tunegate.resolve("topics", config=promoted.config)
    assert (promoted.home.mlflow / "mlflow.db").read_bytes() == before


@pytest.mark.parametrize(
    ("tracking", "registry", "name"),
    [
        ("databricks", "", "Databricks"),
        ("databricks://team", "", "Databricks"),
        ("databricks", "databricks-uc", "Unity Catalog"),
        ("http://127.0.0.1:9", "uc:http://127.0.0.1:9", "Unity Catalog"),
    ],
)
def test_a_registry_that_cannot_work_is_refused_by_name_before_anything_starts(
    project, monkeypatch, tracking, registry, name
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking)
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", registry)
    monkeypatch.setattr("tunegate.registry.connection.MlflowClient", None)
    for command in ("check", "run", "status"):
        refusal = project.json(command)
        assert (refusal["exit_code"], f"names {name}, whose registry" in refusal["error"]) == (2, True)
    assert not project.home.prefect.exists()
