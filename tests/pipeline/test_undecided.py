"""Versions that are better but not provably so, and the rows that arrive after them."""

import re

import pytest
import tiny
from versions import add_version, pointed, verdicts

from tunegate import InputError
from tunegate.pipeline import revisit
from tunegate.registry.registry import Registry
from tunegate.registry.run import Run
from tunegate.report.overview.standing import Registered

WEAK = {"train__max_steps": 1}


def arrive(project, name, numbers):
    """Rows of a label that version 1 does not know."""
    project.write(f"data/{name}.jsonl", [{"prompt": f"{n} {n * 7919}", "completion": "user"} for n in numbers])


def spoil(project, name, count=40):
    """Rows like the first ones, with their labels shifted by a row."""
    rows = tiny.pairs(160 + count)[160:]
    project.write(
        f"data/{name}.jsonl", [row | {"completion": rows[at - 1]["completion"]} for at, row in enumerate(rows)]
    )


@pytest.fixture
def waiting(promoted):
    """Version 2 has learnt a new label, of which too few rows are held out."""
    arrive(promoted, "week-2", range(14))
    result = promoted.invoke("run", "topics")
    assert result.exit_code == 3
    assert result.stdout.startswith("Rejected version 2 for now: accuracy is")
    return promoted


def test_later_rows_promote_an_undecided_version_and_diff_shows_what_it_has_learnt(waiting):
    assert verdicts(waiting) == ["promoted", "undecided"]
    skipped = waiting.json("run")
    assert (skipped["outcome"], skipped["trained"], skipped["undecided"]) == ("skipped", None, [2])
    assert "Undecided, and scored on later rows: version 2" in waiting.invoke("status", "topics").stdout
    add_version(waiting, "rejected")
    assert waiting.json("gc", "--keep", "0")["versions"] == []

    arrive(waiting, "week-3", range(20, 60))
    outcome = waiting.run(**WEAK)
    assert (outcome.outcome, outcome.version, outcome.trained, outcome.undecided) == ("promoted", 2, 4, [])
    assert re.search(r"against version 1's \d+%.* on 7\d held-out and later rows", outcome.reasons[0])
    assert (verdicts(waiting), pointed(waiting), outcome.path.name) == (["promoted"] * 2 + ["rejected"] * 2, 2, "2")
    assert re.search(r"(?s)version 2</title>.*this is look 2.*Version 4</td>", waiting.home.report.read_text())
    assert waiting.json("status")["metrics"] == outcome.metrics["candidate"]
    registered = Registered(Registry.of(waiting.pipeline()).peek())
    runs = {registered.report_run(registered.champion), registered.champion.run_id}
    assert ["Promoted version 2" in Run(waiting.home, run).read_text("report.html") for run in runs] == [True, True]
    assert re.search(r"loss 0\.\d+, accuracy \d+%", waiting.invoke("status", "topics").stdout)
    assert waiting.run(**WEAK).outcome == "skipped"

    found = waiting.json("diff", "1", "2")
    assert [found["rows"][kind] for kind in ("added", "relabelled", "removed", "unchanged")] == [14, 0, 0, 160]
    assert found["scores"]["accuracy"][0] < found["scores"]["accuracy"][1]
    assert [each["answers"][1] for each in found["answers"] if each["expected"] == "user"] == ["user"] * 3
    assert waiting.json("diff", "2", "4")["settings"] == {"train.max_steps": ["null", "1"]}


@pytest.mark.slow
def test_an_undecided_version_must_still_pass_every_check_and_then_stays_rejected(waiting):
    arrive(waiting, "week-3", range(20, 60))
    outcome = waiting.run(**WEAK, gate__checks=[{"metric": "loss", "max": 0}])
    assert (outcome.outcome, outcome.version, outcome.champion, outcome.undecided) == ("rejected", 3, 1, [])
    assert "above the maximum of 0" in waiting.json("history")["decisions"][2]["reason"]
    assert (waiting.run(**WEAK).champion, verdicts(waiting)) == (1, ["promoted", "rejected", "rejected"])


@pytest.mark.slow
def test_a_version_that_a_person_has_closed_is_never_promoted(waiting):
    assert "not undecided, only version 2" in waiting.json("close", "1", "--reason", "No.")["error"]
    assert waiting.json("close", "2", "--reason", "Not live yet.")["undecided"] == []
    assert "Closed version 2" in waiting.invoke("history", "topics").stdout
    assert waiting.run(gate__confidence=None).reasons == ["nothing has changed since version 2 was closed"]
    arrive(waiting, "week-3", range(20, 60))
    assert (waiting.run(**WEAK).champion, verdicts(waiting)) == (1, ["promoted", "declined", "rejected"])


@pytest.mark.slow
def test_a_fault_leaves_a_version_undecided_and_gate_wait_bounds_their_number(waiting, monkeypatch, caplog):
    arrive(waiting, "week-3", range(20, 60))
    monkeypatch.setattr(revisit, "store_for_scoring", lambda *arguments: 1 / 0)
    assert waiting.run(**WEAK).undecided == [2]
    assert "Version 2 could not be judged again" in caplog.text
    assert (waiting.run(**WEAK, gate__wait=0).undecided, verdicts(waiting)[1]) == ([], "rejected")


@pytest.mark.slow
def test_broken_rows_are_refused_before_training_until_the_change_is_confirmed_and_prove_nothing(waiting):
    spoil(waiting, "week-3")
    with pytest.raises(InputError, match=r"(?s)40 new rows in data/week-3.jsonl look broken.*check_new_rows=false"):
        waiting.run()
    # Sound rows follow in the same file, and outnumber them.
    waiting.write("more.jsonl", tiny.pairs(400)[200:])
    with (waiting.root / "data/week-3.jsonl").open("a") as file:
        file.write((waiting.root / "more.jsonl").read_text())
    with pytest.raises(InputError, match=r"^40 new rows .* shifted by a row. The champion agrees with \d\d% of them"):
        waiting.run()
    assert verdicts(waiting) == ["promoted", "undecided"]
    arrive(waiting, "week-4", range(20, 60))
    outcome = waiting.run(**WEAK, gate__check_new_rows=False)
    assert (outcome.champion, outcome.trained, verdicts(waiting)[1]) == (1, 3, "rejected")
    assert waiting.run(train__max_steps=2).trained == 4


def test_diff_finds_what_a_relabelled_row_was_and_does_without_todays_data(promoted):
    rows = tiny.pairs(160)
    tiny.write_csv(promoted.root / "data/rows.csv", [rows[0] | {"completion": "user"}, *rows[1:150]])
    promoted.run(**WEAK)
    shown = promoted.invoke("diff", "topics", "1", "2").stdout
    assert "Rows: 0 added, 1 relabelled, 10 removed, 149 unchanged." in shown
    assert f"data/rows.csv:2  {rows[0]['prompt']}\n    {rows[0]['completion']} → user" in shown
    page = promoted.home.report.read_text()
    wrong, total = map(int, re.search(r"gets wrong</h2>\n<p>(\d+) of the (\d+)", page).groups())
    assert 1 - wrong / total == pytest.approx(
        promoted.json("history")["decisions"][-1]["metrics"]["candidate"]["accuracy"]
    )
    assert page.count('<td class="text failed"') >= wrong > 0
    assert '<b class="failed">wrong</b>' in page.partition("Rows that worsened most")[2]
    (promoted.root / "data/rows.csv").unlink()
    assert promoted.json("diff", "2", "1")["rows"]["added"] == 10
    assert "no version 9" in promoted.json("diff", "1", "9")["error"]


def test_a_week_of_swapped_pairs_is_refused(promoted):
    pairs = tiny.preferences(200)
    promoted.set(method="dpo", start_from="champion", data="{source: pairs.jsonl}", train="{epochs: 3}")
    promoted.write("pairs.jsonl", pairs[:160])
    promoted.json("promote", str(promoted.run().version), "--reason", "To go on from.")
    promoted.write(
        "pairs.jsonl",
        pairs[:160] + [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in pairs[160:]],
    )
    with pytest.raises(InputError, match=r"40 new rows in pairs.jsonl look broken: .* seem to be swapped"):
        promoted.run()


def test_shuffled_labels_do_not_become_version_1(project, on_shared_prefect, quick_workers):
    rows = tiny.pairs(160)
    tiny.write_csv(
        project.root / "data/rows.csv",
        [row | {"completion": rows[at - 1]["completion"]} for at, row in enumerate(rows)],
    )
    outcome = project.run(train__epochs=3)
    assert outcome.metrics["candidate"]["loss"] < outcome.metrics["base"]["loss"] / 2
    assert (outcome.outcome, outcome.champion, outcome.undecided) == ("rejected", None, [])
    assert "by always answering" in outcome.reasons[0]
