"""Files of the state folder that are cut short or overwritten."""

import os
import time

import pytest
import tiny
from projects import NAME

from tunegate.store.files import make_once


def cut(path, size=None):
    os.truncate(path, path.stat().st_size // 2 if size is None else size)


@pytest.mark.parametrize("kept", [None, 0, -8], ids=["half", "nothing", "all but the end"])
def test_a_cache_that_is_cut_short_heals(project, kept):
    project.write("data/large.jsonl", [row | {"id": "x" * 200} for row in tiny.pairs(1500, seed=1)])
    before = project.json("check")
    files = [path for path in project.home.cache.rglob("*") if path.is_file()]
    assert {path.suffix for path in files} == {".arrow", ".json"}
    for suffix in (".arrow", ".json"):
        for path in project.home.cache.rglob(f"*{suffix}"):
            cut(path, path.stat().st_size + kept if kept else kept)
        assert project.json("check") == before


def test_cached_scores_that_are_cut_short_are_computed_again(promoted):
    before = promoted.json("evaluate")
    for path in promoted.home.results.rglob("*.arrow"):
        cut(path)
    assert promoted.json("evaluate")["metrics"]["base"] == pytest.approx(before["metrics"]["base"])


def test_a_file_that_is_made_once_is_made_again_if_it_is_cut_short(tmp_path):
    def made():
        make_once(path := tmp_path / "tokens.bin", lambda partial: partial.write_text(f"{time.time_ns()}"))
        return path.read_text()

    assert made() == (first := made())
    cut(tmp_path / "tokens.bin")
    assert int(made()) > int(first)


def overwrite_pages(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 8192 * 4096)
        file.write(b"\xff" * 16384)


@pytest.mark.parametrize("damage", [cut, overwrite_pages, lambda path: cut(path, 0), lambda path: path.write_text("x")])
def test_a_damaged_registry_is_named_with_a_remedy(promoted, damage):
    damage(database := promoted.home.mlflow / "mlflow.db")
    error = promoted.json("status")["error"]
    assert (error.startswith(f"{database} is damaged"), "Restore it from a backup" in error) == (True, True)


def test_a_damaged_progress_file_is_named_and_stops_nothing(promoted):
    cut(promoted.home.progress, 20)
    said = promoted.invoke("status")
    assert (said.exit_code, "Champion: version 1" in said.stdout) == (0, True)
    assert f"{promoted.home.progress} is damaged" in said.stdout
    assert "Delete that file" in said.stdout
    assert promoted.invoke("run", NAME).exit_code == 0
    assert promoted.json("status")["last_error"] is None
