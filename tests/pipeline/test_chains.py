"""A DPO pipeline that starts from the champion of another."""

import json
import math

import pytest
import tiny
from projects import dotted

import tunegate
from tunegate.data.ledger import RowKeys, seen_by
from tunegate.registry.connection import connect
from tunegate.registry.version import VersionFolder
from tunegate.store import tables

ROWS = tiny.preferences(200)  # the first 160 prompts are those of the pipeline `topics`
LIKED = """  liked:
    method: dpo
    start_from: topics
    data: {source: pairs.jsonl}
    split: {validation: 0.4}
    train: {epochs: 2, learning_rate: 1e-3}
    gate:
      likelihood_drop: 1
      checks: [{metric: preference_accuracy, min: 0.6}, {metric: chosen_loss, data: other.jsonl, max_regression: 2}]
"""


@pytest.mark.slow
def test_a_chain_is_promoted_defended_against_swapped_pairs_and_stale_after_a_new_start(promoted, caplog):
    def run(**overrides):
        return tunegate.run("liked", config=promoted.config, overrides=dotted(overrides))

    def answer(*arguments):
        return json.loads(promoted.invoke(*arguments, "--json").stdout)

    promoted.config.write_text(promoted.config.read_text() + LIKED)
    promoted.write("pairs.jsonl", ROWS)
    promoted.write("other.jsonl", tiny.pairs(20, seed=9))
    first = run()
    assert "topics: Skipped: nothing has changed" in caplog.text
    assert (first.outcome, "(version 1 of topics)" in first.reasons[0]) == ("promoted", True)
    assert (first.metrics["base"]["loss"], first.metrics["base"]["preference_accuracy"]) == (
        pytest.approx(math.log(2)),
        0.5,
    )
    folder, start = VersionFolder(first.path), VersionFolder(tunegate.resolve("topics", config=promoted.config))
    assert folder.curves().losses[0] == pytest.approx(math.log(2), abs=1e-5)
    held_out = tables.read(folder.held_out)
    assert not seen_by([start.ledger()], RowKeys.of(held_out)).any()
    entry = connect(promoted.home).get_model_version_by_alias("liked", "champion")
    assert (entry.tags["origin"], "adapter of version 1 of topics" in entry.description) == ("models:/topics/1", True)
    assert (run().outcome, answer("status", "liked")["stale"]) == ("skipped", False)

    promoted.write("pairs.jsonl", [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in ROWS])
    swapped = run()
    assert (swapped.outcome, any("rows that it was judged on" in reason for reason in swapped.reasons)) == (
        "rejected",
        True,
    )

    promoted.write("pairs.jsonl", ROWS)
    lenient = "    gate: {min_improvement: -1, retention: 1}\n    train: {epochs: 12,"
    promoted.config.write_text(promoted.config.read_text().replace("    train: {epochs: 10,", lenient))
    again = run(gate__min_improvement=-1, gate__retention=None)
    assert (again.outcome, answer("status", "topics")["champion"]) == ("promoted", 2)
    assert VersionFolder(again.path).report().origin.uri == "models:/topics/2"
    assert again.metrics["base"]["loss"] == pytest.approx(math.log(2))
    assert not answer("status", "liked")["stale"]
    answer("rollback", "topics", "--reason", "Bad")
    assert answer("status", "liked")["stale"]
