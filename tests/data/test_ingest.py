import pytest
import tiny
from projects import exchange

from tunegate import InputError
from tunegate.store import tables

ROWS = tiny.pairs(100)


def test_every_row_is_kept_or_dropped_for_a_reason(project):
    rows = [*ROWS, *ROWS[:30], {"prompt": "a <synth> row", "completion": "x"}, {"prompt": "q", "completion": ""}]
    found = project.ingest(project.write("rows.jsonl", rows), data__forbid=["<synth>"], data__max_examples=60)
    assert found.account.rows.model_dump() == {
        "read": 132,
        "kept": 60,
        "dropped": {"duplicate": 30, "forbidden": 1, "empty": 1, "not_sampled": 40},
    }
    assert len(tables.read(found.table)) == 60


def test_fewer_than_twenty_usable_rows_are_refused(project):
    assert project.ingest(project.write("enough.jsonl", ROWS[:20])).account.rows.kept == 20
    with pytest.raises(InputError, match=r"Only 19 usable rows \(38 read; dropped: 19 duplicate\)"):
        project.ingest(project.write("few.jsonl", ROWS[:19] * 2))


def test_too_many_unusable_rows_fail_the_run_and_duplicates_do_not_dilute_them(project):
    def broken(count):
        return [{"prompt": f"q{n}", "completion": ""} for n in range(count)]

    assert project.ingest(project.write("a.jsonl", ROWS[:90] + broken(10))).account.rows.kept == 90
    name = project.write("b.jsonl", ROWS[:89] * 5 + broken(11))
    with pytest.raises(InputError, match=r"(?s)11.0% of the rows are unusable.*b.jsonl:446: the answer is empty"):
        project.ingest(name)
    assert project.ingest(name, data__max_dropped=0.2).account.rows.kept == 89


def test_faults_in_reading_and_in_rendering_add_up(project):
    rows = ROWS[:88] + [{"prompt": f"q{n}", "completion": "<|im_end|>" * (n < 6)} for n in range(12)]
    with pytest.raises(InputError, match=r"12.0% of the rows are unusable \(100 read; dropped: 6 empty, 6 control"):
        project.prepare(project.write("rows.jsonl", rows))


def test_the_sample_is_by_hash_and_stable_as_rows_arrive(project):
    def sample(rows):
        return {str(record) for record in project.records(project.write("rows.jsonl", rows), data__max_examples=30)}

    first = sample(ROWS[:60])
    assert first == sample(ROWS[:60][::-1]) != sample(ROWS[:30])
    assert sample(ROWS) & {str(record) for record in project.records(project.write("old.jsonl", ROWS[:60]))} <= first


def test_a_folder_a_glob_and_a_list_may_mix_formats(project):
    tiny.write_csv(project.root / "mix" / "a.csv", ROWS[:40])
    project.write("mix/deep/b.jsonl", ROWS[40:])
    for clutter in ("README.md", ".hidden/c.jsonl", "~$a.xlsx", "logo.png"):
        project.write(f"mix/{clutter}", "not data")
    expected = project.ingest(project.write("all.jsonl", ROWS)).fingerprint
    for source in ("mix", "mix/**/*.*", ["mix/*.csv", "mix/deep"]):
        assert project.ingest(source).fingerprint == expected
    assert project.ingest("mix").notes == [
        f"mix/{name} was skipped: it is not a data file." for name in ("README.md", "logo.png")
    ]


def test_an_export_that_a_pattern_misses_for_its_suffix_is_named(project):
    tiny.write_csv(project.root / "weeks/1.csv", ROWS[:40])
    tiny.write_csv(project.root / "weeks/2.CSV", ROWS[40:60])
    project.write("weeks/3.jsonl", ROWS[60:])
    for harmless in ("1.xlsx", "notes.txt", "4.xls"):
        project.write(f"weeks/{harmless}", "not data")
    [note] = project.ingest("weeks/*.csv").notes
    assert note.startswith('"weeks/*.csv" does not match weeks/2.CSV, weeks/3.jsonl. ')
    assert project.ingest(["weeks/*.csv", "weeks/*.CSV", "weeks/3.jsonl"]).notes == []
    with pytest.raises(InputError, match=r"weeks/4\.xls: this kind of spreadsheet is not read"):
        project.ingest("weeks/[34].*")
    tiny.write_csv(project.root / "weeks/4.csv", ROWS[:40])
    assert project.ingest("weeks/[34].*").account.rows.kept == 80


def test_a_name_with_brackets_is_a_file_before_it_is_a_pattern(project):
    assert project.ingest(project.write("export [1].jsonl", ROWS)).account.rows.kept == 100


@pytest.mark.parametrize(
    ("source", "message"),
    [("dta/rows.csv", "does not exist"), ("data/*.tsv", "matches no file"), ("pipelines.yaml", "unknown kind of file")],
)
def test_a_source_without_data_is_refused_even_beside_a_good_one(project, source, message):
    with pytest.raises(InputError, match=message):
        project.ingest(["data", source])


def test_a_validation_source_is_the_held_out_side_and_its_overlap_is_not_trained(project):
    shouted = [{"prompt": row["prompt"].upper() + "!", "completion": "other"} for row in ROWS[75:80]]
    prepared = project.prepare(
        project.write("train.jsonl", ROWS[:75] + shouted),
        data__validation_source=project.write("held.jsonl", ROWS[70:]),
    )
    assert prepared.splits.counts() == {"train": 70, "validation": 30}
    assert prepared.examples.account.rows.dropped == {"overlaps_validation": 10}
    assert {row["source"] for row in tables.rows(tables.read(prepared.splits.validation))} == {"held.jsonl"}


def test_moving_a_row_to_the_validation_source_changes_the_fingerprint(project):
    def fingerprint(cut):
        held = project.write("held.jsonl", ROWS[cut:])
        return project.ingest(project.write("train.jsonl", ROWS[:cut]), data__validation_source=held).fingerprint

    assert fingerprint(70) != fingerprint(71)


def test_only_new_rows_are_tokenized_when_a_file_is_added(project):
    assert project.prepare().examples.newly_rendered == 160
    project.write("data/more.jsonl", [{"prompt": f"new {n}", "completion": "x"} for n in range(7)])
    again = project.prepare()
    assert again.examples.newly_rendered == 7
    assert len(tables.read(again.splits.train)) + again.splits.validation_rows == 167
    assert project.prepare(data__system_prompt="Another.").examples.newly_rendered == 167


def test_rows_that_two_processes_rendered_at_once_are_trained_once(project):
    [part] = project.prepare().examples.parts
    table = tables.read(part)
    tables.store(part.parent, table.schema, table.slice(0, 50).to_batches())
    assert sum(project.prepare().splits.counts().values()) == 160


def test_the_summary_shows_conflicts_lengths_and_trained_spans(project):
    rows = [*ROWS, {"prompt": ROWS[0]["prompt"].upper() + "?", "completion": "something else"}]
    summary = project.prepare(project.write("rows.jsonl", rows)).summary(show=101)
    assert [conflict.answers for conflict in summary.conflicts] == [
        {ROWS[0]["completion"]: "rows.jsonl:1", "something else": "rows.jsonl:101"}
    ]
    assert sum(found.rows for found in summary.lengths) == 101
    assert sorted(sample.trained for sample in summary.examples) == sorted(
        [f"{r['completion']}<|im_end|>"] for r in rows
    )
    assert sum(sample.split == "validation" for sample in summary.examples) == summary.split["validation"]
    assert list(map(exchange, project.records("rows.jsonl"))) == rows
