"""Answers that are marked as good or bad, for KTO."""

import pytest
import tiny

from tunegate import InputError
from tunegate.evaluation.plan import EvalPlan
from tunegate.records import records_of
from tunegate.store import tables
from tunegate.store.exchanges import Exchange
from tunegate.store.traffic import Traffic

ROWS = tiny.thumbs(15)


def marks(project, source, **overrides):
    found = project.records(source, method="kto", **overrides)
    return {(each["messages"][0]["content"], each["messages"][-1]["content"]): each["is_good"] for each in found}


def saved(project, column, good, bad, more=()):
    rows = [{"prompt": r["prompt"], "answer": r["completion"], column: good if r["label"] else bad} for r in ROWS]
    return str(tiny.write_csv(project.root / "marked.csv", rows + list(more)))


@pytest.mark.parametrize(
    ("column", "good", "bad"),
    [
        ("label", "TRUE", "FALSE"),
        ("kto_tag", 1, 0),
        ("Thumbs", "👍", "👎"),
        ("feedback", "up", "down"),
        ("vote", 1, -1),
        ("score", "0,8", 0.25),
        ("thumbs_down", "no", "yes"),
    ],
)
def test_marks_are_read_in_any_spelling_and_rows_without_one_are_left_out(project, column, good, bad):
    unmarked = [{"prompt": f"question {n}", "answer": "fruit", column: ""} for n in range(40)]
    found = marks(project, saved(project, column, good, bad, unmarked))
    assert found == {(row["prompt"], row["completion"]): row["label"] for row in ROWS}


def test_marks_that_could_be_misread_are_refused(project):
    with pytest.raises(InputError, match="its mark is “5”, on a scale that is not known"):
        marks(project, saved(project, "rating", 5, 1))
    with pytest.raises(InputError, match="Name the column that marks an answer"):
        marks(project, "data")
    two = project.write("two.jsonl", [row | {"helpful": False} for row in ROWS])
    with pytest.raises(InputError, match='any of "helpful", "label" could be the mark'):
        marks(project, two)
    named = marks(project, two, data__columns={"prompt": "prompt", "completion": "completion", "label": "label"})
    assert sum(named.values()) == len(named) / 2 == 15
    pipeline = project.pipeline(method="kto", data__source=saved(project, "label", 1, 1))
    with pytest.raises(InputError, match="Every answer has the same mark"):
        EvalPlan.of(pipeline, project.ingest(pipeline.data.source, method="kto"))


def test_rows_to_judge_on_need_no_marks(project):
    right = project.write("right.jsonl", tiny.pairs(30)[20:])
    records = project.ingest(saved(project, "label", 1, 0), method="kto", data__validation_source=right)
    assert [each["is_good"] for each in records_of(tables.read(records.table))][: records.given] == [True] * 10


def test_the_endpoints_scores_are_rows_and_a_correction_gives_a_good_and_a_bad_one(project):
    traffic = Traffic.of(project.pipeline())
    for number, row in enumerate([*ROWS, *({"prompt": each, "completion": "fruit"} for each in ("a", "b"))]):
        chat, answer = [{"role": "user", "content": row["prompt"]}], {"role": "assistant", "content": row["completion"]}
        traffic.record(Exchange(id=str(number), at=0, version=1, chat={"messages": chat}, answer=answer))
    traffic.add_feedback({str(n): (None, float(row["label"])) for n, row in enumerate(ROWS)} | {"30": ("animal", 1.0)})
    traffic.expire(1, keeps_scored=True)
    expected = {(row["prompt"], row["completion"]): row["label"] for row in ROWS}
    assert marks(project, {"feedback": True}) == expected | {("a", "animal"): True, ("a", "fruit"): False}
    assert len(project.ingest({"feedback": True}, method="kto").correction_ids()) == 2
