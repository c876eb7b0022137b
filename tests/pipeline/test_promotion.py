"""Promotions, rollbacks and the clean-up, on a real registry whose versions are copies of one adapter."""

import os
import shutil

import pytest
from versions import add_version, add_versions, pointed, roll_back, verdicts

import tunegate
from tunegate.pipeline.cleanup import clean_up
from tunegate.pipeline.fingerprint import RunPlan
from tunegate.pipeline.recall import find_previous_runs
from tunegate.registry.connection import connect
from tunegate.registry.history import GATE, MLFLOW, this_user
from tunegate.registry.journal import Journal
from tunegate.registry.mirror import Mirror
from tunegate.registry.registry import Registry
from tunegate.registry.store import Store
from tunegate.registry.writer import ConflictError, Writer
from tunegate.tasks.finish import tidy


def test_each_rollback_goes_further_back_and_is_recorded(promoted):
    add_versions(promoted, "promoted rejected promoted")
    assert (roll_back(promoted)["champion"], pointed(promoted)) == (2, 2)
    assert (roll_back(promoted)["champion"], pointed(promoted)) == (1, 1)
    assert "had no champion before version 1" in roll_back(promoted)["error"]
    assert verdicts(promoted) == ["promoted", "rolled_back", "rejected", "rolled_back"]
    decisions = promoted.json("history")["decisions"]
    assert [(each["action"], each["version"], each["previous"], each["who"]) for each in decisions] == [
        ("promoted", 1, None, GATE),
        ("promoted", 2, 1, GATE),
        ("rejected", 3, 2, GATE),
        ("promoted", 4, 2, GATE),
        ("restored", 2, 4, this_user()),
        ("restored", 1, 2, this_user()),
    ]
    assert decisions[-1]["reason"] == "Customers complain."
    assert "Rolled back from version 2 to version 1" in promoted.invoke("history", "topics").stdout


def test_a_slip_in_the_training_settings_stops_neither_a_rollback_nor_serving(promoted):
    add_version(promoted, "promoted")
    promoted.set(train="{max_step: 3}")
    assert (roll_back(promoted)["champion"], tunegate.resolve("topics", config=promoted.config).name) == (1, "1")
    promoted.set(publsh="{merged: true}")
    assert 'unknown key "publsh"' in promoted.json("promote", "2", "--reason", "Again.")["error"]


def test_a_rollback_skips_versions_that_were_rolled_back_before(promoted):
    add_version(promoted, "promoted")
    roll_back(promoted)
    add_version(promoted, "promoted")
    assert roll_back(promoted)["champion"] == 1


def test_a_rollback_needs_nothing_from_the_champion_and_refuses_a_damaged_target(promoted):
    add_versions(promoted, "promoted promoted")
    shutil.rmtree(promoted.home.models)
    for number in (1, 3):
        next(promoted.home.mlflow.rglob(Store(promoted.home).version(number).run_id)).joinpath(
            "artifacts/model/row_hashes.arrow"
        ).unlink()
    assert roll_back(promoted)["champion"] == 2
    assert "incomplete or altered" in roll_back(promoted)["error"]
    assert (Store(promoted.home).champion().number, pointed(promoted)) == (2, 2)


def test_a_person_may_overrule_the_gate_and_their_words_stay_text(promoted):
    add_version(promoted, "rejected")
    assert promoted.invoke("promote", "topics", "2", "--reason", " ").exit_code == 2
    result = promoted.invoke("promote", "topics", "2", "--reason", "[red]<b>It's ![fine](x)\x1b")
    assert "Overruled the gate" in result.stdout
    assert tunegate.resolve("topics", config=promoted.config).name == "2"
    assert "[red]<b>It's ![fine](x)\\x1b" in promoted.invoke("history", "topics").stdout
    assert r"\[red\]\<b\>It's \!\[fine\](x)" in Store(promoted.home).version(2).description
    assert "champion already" in promoted.json("promote", "2", "--reason", "Again.")["error"]


def test_an_alias_moved_in_mlflow_enters_the_history(promoted):
    add_versions(promoted, "promoted rejected")
    for number, action, targets in ((1, "restored", []), (3, "promoted", [1])):
        connect(promoted.home).set_registered_model_alias("topics", "champion", str(number))
        found = promoted.json("history")
        assert (found["decisions"][-1]["action"], found["decisions"][-1]["who"]) == (action, MLFLOW)
        assert (found["champion"], found["rollback_targets"]) == (number, targets)
    assert verdicts(promoted) == ["promoted", "rolled_back", "promoted"]


@pytest.mark.parametrize(
    "dying", [(Journal, "append"), (Store, "set_alias"), (Store, "mark"), (Journal, "note_carried_out")]
)
def test_a_rollback_that_dies_halfway_has_happened_wholly_or_not_at_all(promoted, monkeypatch, dying):
    add_version(promoted, "promoted")
    with monkeypatch.context() as patch:
        patch.setattr(*dying, lambda *_: 1 / 0)
        assert "error" in roll_back(promoted)
    found = promoted.json("history")
    expected = (2, GATE, "promoted") if dying[1] == "append" else (1, this_user(), "rolled_back")
    assert (found["champion"], found["decisions"][-1]["who"], verdicts(promoted)[1]) == expected
    assert pointed(promoted) == found["champion"]


def test_of_two_machines_that_decide_at_once_one_is_overtaken(promoted):
    add_versions(promoted, "rejected rejected")
    one, other = (
        Writer(Store(promoted.home), Mirror(promoted.home)) for _ in range(2)
    )  # no lock is shared between machines
    one.promote(2, "Mine.")
    with pytest.raises(ConflictError):
        other.promote(3, "No, mine.")
    assert (promoted.json("history")["champion"], verdicts(promoted)) == (2, ["promoted", "promoted", "rejected"])


def test_a_machine_that_stalls_before_moving_the_alias_does_not_undo_later_decisions(promoted, monkeypatch):
    add_versions(promoted, "rejected rejected")
    set_alias = Store.set_alias

    def stalling(*arguments):
        monkeypatch.undo()
        assert promoted.json("promote", "3", "--reason", "Later.")["previous"] == 2
        set_alias(*arguments)

    monkeypatch.setattr(Store, "set_alias", stalling)
    promoted.json("promote", "2", "--reason", "Earlier.")
    found = promoted.json("history")
    assert (found["champion"], found["decisions"][-1]["reason"]) == (3, "Later.")


def test_commands_that_run_around_a_late_move_of_the_alias_record_no_decision_of_their_own(promoted, monkeypatch):
    add_versions(promoted, "rejected rejected")
    set_alias = Store.set_alias

    def stalling(*arguments):
        monkeypatch.undo()
        promoted.json("promote", "3", "--reason", "Later.")
        set_alias(*arguments)
        assert promoted.json("history")["champion"] == 3

    monkeypatch.setattr(Store, "set_alias", stalling)
    assert "error" not in promoted.json("promote", "2", "--reason", "Earlier.")
    assert [each["reason"] for each in promoted.json("history")["decisions"][3:]] == ["Earlier.", "Later."]
    connect(promoted.home).set_registered_model_alias("topics", "champion", "2")
    assert promoted.json("history")["decisions"][-1]["who"] == MLFLOW


def test_a_command_between_any_two_writes_of_a_promotion_records_no_decision_of_its_own(promoted, monkeypatch):
    add_version(promoted, "rejected")
    writes = [(Journal, "append"), (Store, "set_alias"), (Store, "mark"), (Journal, "note_carried_out")]
    for owner, name, write in [(owner, name, getattr(owner, name)) for owner, name in writes]:

        def interrupted(*arguments, write=write):
            monkeypatch.undo()
            promoted.json("history")
            result = write(*arguments)
            promoted.json("history")
            return result

        monkeypatch.setattr(owner, name, interrupted)
        assert promoted.json("promote", "2", "--reason", "Better.")["champion"] == 2
        roll_back(promoted)
    assert [each["who"] for each in promoted.json("history")["decisions"][2:]] == [this_user()] * 8


@pytest.mark.parametrize("loss", ["clean-up", "accident"])
def test_a_version_that_only_this_machine_still_has_is_not_promoted(promoted, loss):
    add_versions(promoted, "rejected rejected")
    mirror = Registry.of(promoted.pipeline())
    mirror.folder(version := mirror.version(2))
    if loss == "clean-up":  # as on another machine
        Store(promoted.home).remove_files(version)
    else:
        next(promoted.home.mlflow.rglob(f"{version.run_id}/**/adapter_model.safetensors")).unlink()
    message = "were removed to free the disk" if loss == "clean-up" else "is incomplete or altered"
    assert message in promoted.json("promote", "2", "--reason", "Oops.")["error"]
    assert promoted.json("history")["champion"] == 1


@pytest.mark.parametrize("going_back", [("rollback",), ("promote", "1")])
def test_a_rolled_back_version_is_not_trained_again_whatever_has_happened_since(promoted, going_back):
    fingerprint = RunPlan.of(promoted.pipeline(train__seed=7), promoted.ingest()).training_fingerprint
    add_version(promoted, "promoted", fingerprint=fingerprint)
    add_version(promoted, "rejected", fingerprint=fingerprint)
    add_version(promoted, "rejected")
    promoted.json(*going_back, "--reason", "Worse in production.")
    connect(promoted.home).delete_model_version("topics", "2")
    outcome = promoted.run(train__seed=7)
    assert (outcome.reasons, outcome.champion) == (["nothing has changed since version 2 was rolled back"], 1)
    assert len(promoted.json("history")["decisions"]) == 5


def test_a_challenger_that_continues_a_rolled_back_version_loses_its_alias(promoted):
    add_version(promoted, "promoted")
    add_version(promoted, "passed", parent=2)
    roll_back(promoted)
    assert promoted.json("status")["challenger"] is None


def test_an_alias_that_was_served_or_removed_enters_the_history_and_gc_follows_it(promoted):
    add_versions(promoted, "promoted rejected")
    client = connect(promoted.home)
    client.set_registered_model_alias("topics", "champion", "1")
    tunegate.resolve("topics", config=promoted.config)
    client.set_registered_model_alias("topics", "champion", "2")
    promoted.json("status")
    client.set_registered_model_alias("topics", "champion", "1")
    assert (promoted.json("gc", "--keep", "0")["versions"], pointed(promoted)) == ([2], 1)
    client.delete_registered_model_alias("topics", "champion")
    actions = [each["action"] for each in promoted.json("history")["decisions"]]
    assert actions[3:] == ["restored", "promoted", "restored", "withdrawn"]


@pytest.mark.slow
def test_gc_removes_only_what_nothing_needs(promoted):
    add_versions(promoted, "promoted promoted")
    roll_back(promoted)
    add_version(promoted, "promoted", parent=3)  # 4 was trained from 3, which was rolled back meanwhile
    add_versions(promoted, "rejected rejected rejected passed rejected rejected")
    connect(promoted.home).set_registered_model_alias("topics", "staging", "6")
    assert promoted.json("gc", "--keep", "0", "--dry-run")["versions"] == [5, 7, 9]
    assert promoted.json("gc", "--keep", "1")["versions"] == [5, 7]
    assert promoted.json("gc", "--keep", "0")["versions"] == [9]
    assert len(list(promoted.home.mlflow.rglob("adapter_model.safetensors"))) == 7
    assert not list(promoted.home.cache.rglob("*.arrow"))
    assert "were removed to free the disk" in promoted.json("promote", "5", "--reason", "Oops.")["error"]
    assert len(promoted.json("history")["decisions"]) == 11
    shutil.rmtree(promoted.home.models)
    assert [roll_back(promoted)["champion"] for _ in range(2)] == [2, 1]


@pytest.mark.slow
def test_past_champions_stay_until_a_setting_bounds_the_rollbacks(promoted):
    for parent in range(1, 13):
        add_version(promoted, "promoted", parent=parent)
    promoted.set(gc="{keep: 0, rollbacks: all}")
    assert promoted.json("gc")["versions"] == []
    promoted.set(gc="{keep: 0}")
    tidy.fn(promoted.pipeline())
    assert promoted.json("history")["rollback_targets"] == list(range(12, 0, -1))
    assert promoted.json("gc")["versions"] == []
    tidy.fn(promoted.pipeline(gc__rollbacks=2))
    assert promoted.json("history")["rollback_targets"] == [12, 11]
    for place in (promoted.home.mlflow, promoted.home.models):
        assert [len(list(place.rglob(name))) for name in ("adapter_model.safetensors", "held_out.arrow")] == [3, 3]
    assert [roll_back(promoted)["champion"] for _ in range(2)] == [12, 11]
    assert "no longer has the files of any earlier champion" in roll_back(promoted)["error"]


def test_gc_spares_a_version_that_another_pipeline_stands_on_also_through_a_third(promoted):
    add_versions(promoted, "promoted promoted promoted promoted")
    client = connect(promoted.home)
    for name, tags in {
        "direct": {"origin": "models:/topics/1"},
        "middle": {"origin": "models:/topics/2", "files": "removed"},
        "last": {"origin": "models:/middle/1"},
        "gone": {"origin": "models:/topics/3", "files": "removed"},
    }.items():
        client.create_registered_model(name)
        client.create_model_version(name, str(promoted.root), tags=tags)
    promoted.set(gc="{keep: 0, rollbacks: 1}")
    assert promoted.json("gc")["versions"] == [3]


def test_gc_waits_for_no_run_and_a_run_cleans_up_by_itself(promoted):
    add_versions(promoted, "rejected rejected rejected")
    with promoted.home.sole_run():
        assert promoted.cli("gc").returncode == 4
    old, fresh = promoted.home.tables / "old.arrow", next(promoted.home.renderings.iterdir())
    old.touch()
    os.utime(old, (0, 0))
    assert promoted.run(gc__keep=1).outcome == "skipped"
    assert [version.is_removed for version in Store(promoted.home).versions()] == [False, True, False, False]
    assert (old.exists(), fresh.exists()) == (False, True)
    assert clean_up(promoted.pipeline(), keep=None).versions == []


def test_a_version_that_stops_waiting_is_superseded_or_declined(promoted):
    add_versions(promoted, "undecided passed passed undecided")
    assert verdicts(promoted) == ["promoted", "superseded", "superseded", "passed", "undecided"]
    for number in ("4", "5"):
        promoted.json("close", number, "--reason", "Not this one.")
    found = promoted.json("history")
    assert (found["challenger"], found["undecided"], found["statuses"]["4"]) == (None, [], "declined")
    assert verdicts(promoted)[3:] == ["declined", "declined"]


def test_after_a_rollback_the_data_of_a_challenger_that_continued_it_is_trained_again(promoted):
    plan = RunPlan.of(promoted.pipeline(train__seed=1), promoted.ingest())
    add_version(promoted, "promoted")
    add_version(promoted, "passed", parent=2, fingerprint=plan.training_fingerprint)
    roll_back(promoted)
    previous = find_previous_runs(Registry.of(promoted.pipeline()), plan, force=False)
    assert (previous.skip, previous.candidate, verdicts(promoted)[2]) == (None, None, "declined")
