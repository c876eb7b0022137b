"""train.replay: which rows continue the champion, and when all of them do."""

import json
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from projects import exchange

from tunegate import InputError
from tunegate.methods.chat.recipe import ChatBatches
from tunegate.pipeline.prepare import prepare_as_next_run
from tunegate.pipeline.replay import plan_replay, stratified_sample
from tunegate.records import records_of
from tunegate.registry.pointer import mirrored_champion
from tunegate.registry.version import REPORT, Replay, VersionFolder
from tunegate.store import tables

OLD, NEW = tiny.pairs(160), tiny.pairs(172)[160:]
OPEN_GATE = "{confidence: null, min_improvement: -9, retention: null}"


@pytest.fixture
def weekly(promoted):
    promoted.set(start_from="champion", train="{epochs: 2, learning_rate: 2e-3, replay: 3}", gate=OPEN_GATE)
    promoted.write("data/new.jsonl", NEW)
    return promoted


def rows_in(prepared, *paths):
    records = tables.read(prepared.splits.records.table)
    wanted = np.isin(tables.keys(records, "id"), tables.keys(tables.read(*paths), "id"))
    return sorted((row["prompt"], row["completion"]) for row in map(exchange, records_of(records, wanted)))


def as_pairs(rows):
    return {(row["prompt"], row["completion"]) for row in rows}


def next_run(project, **overrides):
    return prepare_as_next_run(project.pipeline(**overrides))


@given(st.lists(st.integers(0, 9), max_size=200), st.integers(0, 250))
def test_a_sample_has_every_label_and_each_about_in_proportion(labels, size):
    labels = np.array(labels, np.int64)
    chosen = labels[stratified_sample(labels, size, np.random.default_rng(0))]
    assert set(chosen) == set(labels)
    assert len(chosen) == min(len(labels), max(size, len(set(labels))))
    for label, count in Counter(labels).items():
        assert (chosen == label).sum() <= count * len(chosen) / len(labels) + 2


def test_a_week_trains_on_its_rows_and_the_next_one_on_others(weekly):
    prepared = next_run(weekly)
    plan = prepared.replay()
    new = rows_in(prepared, plan.new)
    assert set(new) == as_pairs(NEW) - set(rows_in(prepared, prepared.splits.validation))
    assert len(rows_in(prepared, *plan.old)) == 3 * len(new)
    assert set(rows_in(prepared, *plan.old)) <= as_pairs(OLD) & set(rows_in(prepared, prepared.splits.train))
    assert (
        f"train.replay: training is on {len(new)} new rows and a sample of {3 * len(new)} old rows."
        in (weekly.json("check")["notes"])
    )

    expected, outcome = weekly.json("probe", "--steps", "1"), weekly.run()
    folder = VersionFolder(outcome.path)
    report = folder.report()
    assert (outcome.outcome, report.continues, report.replay) == ("promoted", True, plan.counts)
    assert outcome.training.steps == expected["steps"] < expected["without_replay"]["steps"] / 4
    assert expected["without_replay"]["steps"] == 2 * -(-report.split["train"] // 8)
    assert outcome.metrics["candidate"]["accuracy"] >= outcome.metrics["champion"]["accuracy"] > 0.9
    assert f"on {plan.counts}:" in (weekly.root / ".tunegate/reports/topics.html").read_text()
    assert folder.answers().answers == sorted(tiny.TOPICS)
    assert weekly.run().outcome == "skipped"

    weekly.write("data/newer.jsonl", tiny.pairs(184)[172:])
    later = next_run(weekly)
    assert set(rows_in(later, later.replay().new)) <= as_pairs(tiny.pairs(184)[172:])
    assert later.replay().counts.since_full == len(new) + later.replay().counts.new_rows
    assert rows_in(later, *later.replay().old) != rows_in(prepared, *plan.old)


def test_a_relabelled_row_is_new_and_so_is_one_whose_label_came_back(weekly):
    (weekly.root / "data/new.jsonl").unlink()
    prompt, answer = rows_in(prepared := next_run(weekly), prepared.splits.train)[0]
    for label in (min(tiny.TOPICS.keys() - {answer}), answer):
        rows = [row | {"completion": label} if row["prompt"] == prompt else row for row in OLD]
        tiny.write_csv(weekly.root / "data/rows.csv", rows)
        prepared = next_run(weekly, train__replay=0)
        assert rows_in(prepared, prepared.replay().new) == [(prompt, label)]
        assert sorted(label for _, label in rows_in(prepared, *prepared.replay().old)) == sorted(tiny.TOPICS)
        assert label == answer or weekly.run().outcome == "promoted"


def test_rows_that_early_stopping_only_watched_are_new_once_they_are_trained_on(weekly):
    assert VersionFolder(weekly.run(train__early_stopping=True).path).report().replay
    watching = next_run(weekly, train__early_stopping=True)
    prepared = next_run(weekly)
    assert rows_in(prepared, prepared.replay().new) == rows_in(watching, watching.splits.watched)


def test_a_correction_is_new_even_if_the_champion_has_had_its_row(weekly):
    prepared = next_run(weekly)
    records, [old, *_] = tables.read(prepared.splits.records.table), prepared.replay().old
    is_corrected = tables.keys(records, "id") == tables.keys(tables.read(old), "id")[0]
    corrections = tables.store(weekly.root, records.schema, tables.select(records, is_corrected))
    before = rows_in(prepared, prepared.replay().new)
    prepared.splits.records.corrections = corrections
    assert rows_in(prepared, prepared.replay().new) == sorted(before + rows_in(prepared, corrections))


def test_the_order_of_the_rows_does_not_change_the_sample(weekly):
    before = rows_in(prepared := next_run(weekly), *prepared.replay().old)
    tiny.write_csv(weekly.root / "data/rows.csv", OLD[::-1])
    prepared = next_run(weekly)
    assert rows_in(prepared, *prepared.replay().old) == before


@pytest.mark.parametrize("epochs", [1, 2, 3])
def test_each_epoch_has_the_new_rows_and_every_sampled_row_comes_up(weekly, epochs):
    prepared = next_run(weekly, train__epochs=epochs)
    plan = prepared.replay()
    batches = ChatBatches(SimpleNamespace(examples=plan.new, replayed=plan.old, settings=prepared.pipeline.train))
    times = Counter(record.id for step in range(epochs * batches.epoch_steps) for record in batches.at(step))
    new, old = (tables.keys(tables.read(*paths), "id") for paths in ([plan.new], plan.old))
    assert set(times) == {*new, *old}
    assert {times[id_] for id_ in new} == {epochs}


@pytest.mark.parametrize(
    ("overrides", "edits", "reason"),
    [
        ({"data__source": "data/rows.csv"}, {}, "none is new"),
        ({"data__source": ["data", "tools.jsonl"]}, {}, "the label “tool” is new"),
        ({"data__system_prompt": "Which topic?"}, {}, "the system prompt, the template"),
        ({"data__system_prompt": "Which topic?"}, {"rendering": None}, "the system prompt, the template"),
        ({"model__chat_template": "other.jinja"}, {}, "the system prompt, the template"),
        ({"model__chat_template": "other.jinja"}, {"rendering": None}, "the system prompt, the template"),
        ({}, {"method": "dpo"}, "trained by dpo"),
        ({}, {"training": {"steps": 3}}, "within its first epoch"),
        ({}, {"training": {"best_step": 3}}, "within its first epoch"),
        ({}, {"replay": dict(Replay(new_rows=1, old_rows=3, since_full=30))}, "after the last such training"),
    ],
)
def test_all_rows_are_trained_on_if_the_champion_may_not_know_the_old_ones(weekly, overrides, edits, reason):
    weekly.write("tools.jsonl", [{"prompt": each, "completion": "tool"} for each in ("a saw", "my drill", "hammers")])
    weekly.write("other.jinja", "Chat: " + tiny.CHATML)
    prepared, path = next_run(weekly, **overrides), mirrored_champion(weekly.home).path / REPORT
    stored = json.loads(path.read_text())
    edits = {key: stored[key] | value if isinstance(stored[key], dict) else value for key, value in edits.items()}
    path.write_text(json.dumps(stored | edits))
    assert reason in prepared.replay().reason


@pytest.mark.slow
def test_pairs_are_replayed_too(weekly):
    weekly.set(method="dpo", data="{source: pairs.jsonl, system_prompt: Name the topic.}", train="{replay: 1}")
    weekly.write("pairs.jsonl", tiny.preferences(160))
    first = VersionFolder(weekly.run(gate__likelihood_drop=None).path).report()
    weekly.write("pairs.jsonl", tiny.preferences(172))
    second = VersionFolder(weekly.run().path).report()
    assert (first.replay, second.replay.old_rows) == (None, second.split["train"] - first.split["train"])
    assert second.training.learning_rate == pytest.approx(first.training.learning_rate / 10)


def test_a_first_run_and_one_from_the_base_take_all_rows(project):
    project.set(start_from="champion", train="{replay: 3}")
    prepared = project.prepare()
    assert "training is on all rows, since there is no champion" in str(prepared.replay())
    assert plan_replay(project.pipeline(start_from="base"), prepared.rendering, prepared.splits, None) is None


def test_a_replay_without_a_champion_to_continue_is_a_mistake(project):
    project.set(train="{replay: 3}")
    with pytest.raises(InputError, match=r"pipelines\.yaml:\d+: train\.replay .* needs start_from: champion"):
        project.pipeline()
