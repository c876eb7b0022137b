"""What each release has offered and stored, under today's code."""

import json
import os
import tarfile
from importlib.metadata import version
from pathlib import Path

import mlflow
import numpy as np
import pytest
import surface
from mlflow.tracking._tracking_service.utils import _artifact_repos_cache
from prefect.flows import load_flow_from_entrypoint
from projects import NAME, Project

import tunegate
from tunegate.config import deployed
from tunegate.config.loading import Config
from tunegate.data.ledger import RowKeys
from tunegate.registry.connection import connect
from tunegate.registry.registry import Registry
from tunegate.registry.version import VersionFolder
from tunegate.store import tables
from tunegate.store.files import digest_files, remove

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.txt"))

WITHDRAWN = {name: {"command init --method"} for name in ("0.1.0", "0.2.0")}
"""By the release that had it. Each has its upgrade step in the changelog."""


@pytest.fixture(
    params=[pytest.param(each, id=each.name, marks=[pytest.mark.slow] * (each != RELEASES[0])) for each in RELEASES]
)
def release(request):
    """The oldest is the likeliest to break, so the quick tests have that one."""
    return request.param


@pytest.fixture
def stored(release, tmp_path, on_shared_prefect, quick_workers):
    with tarfile.open(release / "project.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    _artifact_repos_cache.clear()  # MLflow remembers each run's folder by its id, which the copies share
    return Project(tmp_path)


def test_this_release_is_recorded():
    assert version("tunegate") in [release.name for release in RELEASES], "run: make release-record"


def test_nothing_has_left_the_public_surface(release):
    assert set((release / "surface.txt").read_text().splitlines()) - set(surface.lines()) == WITHDRAWN.get(
        release.name, set()
    )


def test_each_history_is_whole_each_champion_scores_as_it_did_and_nothing_is_trained_again(release, stored):
    for name, then in json.loads((release / "histories.json").read_text()).items():
        history, scored = (json.loads(stored.invoke(each, name, "--json").stdout) for each in ("history", "evaluate"))
        assert {key: history[key] for key in then if key != "decisions"} | {"decisions": then["decisions"]} == then
        assert all(old.items() <= new.items() for old, new in zip(then["decisions"], history["decisions"], strict=True))
        for metric, value in then["decisions"][0]["metrics"]["candidate"].items():  # prompts alone have no loss
            if metric == "takeover":  # of the sampled requests, and not of the held-out rows
                champion = Registry.of(Config(stored.config).pipeline(name)).version(1)
                assert champion.takeover.proof.threshold is not None
            elif (name, metric) == ("student", "accuracy"):  # 0.2.0 judged it without its labels
                assert scored["metrics"]["candidate"][metric] >= value
            else:
                assert scored["metrics"]["candidate"][metric] == (value and pytest.approx(value, rel=1e-3))
        outcome = tunegate.run(name, config=stored.config)
        assert outcome.reasons == ["nothing has changed since version 1, the champion"]


def test_a_stored_champion_is_fetched_served_defended_and_succeeded(stored):
    remove(stored.home.models.parent)
    assert stored.run(train__max_steps=1).reasons == ["nothing has changed since version 2 was rolled back"]
    outcome = stored.run(train__max_steps=2)
    assert (outcome.outcome, outcome.version, outcome.champion) == ("rejected", 4, 1)
    assert "The 80 rows are the same" in stored.home.report.read_text()
    assert stored.json("promote", "3", "--reason", "Approved.")["previous"] == 1
    for name, answer in (("writer", "text"), ("painter", "png")):
        served = mlflow.pyfunc.load_model(connect(stored.home).get_model_version(name, "1").source)
        assert list(served.predict({"prompt": "green"})) == [answer]


@pytest.mark.parametrize(
    "release", [RELEASES[0], pytest.param(RELEASES[1], marks=pytest.mark.slow)], ids=["0.1.0", "0.2.0"]
)
def test_the_text_of_rows_leaves_the_models_that_mlflow_serves_and_the_versions_stay_whole(stored):
    def in_served_models():
        found = (stored.home.mlflow / "artifacts").glob("*/*/artifacts/model/*")
        return [path.name for path in found if path.name.startswith(("held_out", "labels"))]

    before, names = digest_files(stored.home.version(1)), Config(stored.config).names
    assert in_served_models()
    for name in names:
        assert stored.invoke("history", name).exit_code == 0
    assert in_served_models() == []
    remove(stored.home.models.parent)
    assert digest_files([tunegate.resolve(name, stored.config) for name in names][names.index(NAME)]) == before


@pytest.fixture
def left_behind(release):
    return json.loads((release / "work_in_progress.json").read_text())


def test_a_stored_deployment_finds_its_flow_and_its_pipeline(left_behind, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ | {"TUNEGATE_HOME": str(tmp_path)})
    for deployment in left_behind["deployments"]:
        os.environ.update(deployment["job_variables"]["env"])
        assert load_flow_from_entrypoint(deployment["entrypoint"]).name == deployment["entrypoint"].rpartition(".")[2]
        assert [each.method for each in deployed.pipeline(deployment["name"], {}).chain()] == ["sft", "dpo"]


def test_a_stored_ledger_knows_the_rows_that_its_version_trained_on_and_held_out(stored):
    folder, table = VersionFolder(stored.home.version(1)), tables.read(stored.ingest("rows.csv").table)
    keys, counts = RowKeys.of(table), folder.report().split
    is_held = np.isin(keys.ids, tables.keys(tables.read(folder.held_out), "id"))
    trained, held = folder.ledger().sides(keys)
    assert (trained.tolist(), held.tolist()) == ((~is_held).tolist(), is_held.tolist())
    assert (len(folder.inventory().learnt), held.sum()) == (counts["train"], counts["validation"])
