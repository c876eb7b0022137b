from collections import Counter
from dataclasses import asdict
from itertools import pairwise

import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from projects import support_rows

from tunegate import InputError
from tunegate.config.data import Split
from tunegate.data.hold_out import hold_out
from tunegate.data.ingest import ingest_check_data
from tunegate.data.ledger import Hashes, Ledger, RowKeys, seen_by
from tunegate.data.split import UsableRows, split
from tunegate.evaluation.eval_set import EvalSet
from tunegate.records import key, normalise, opening
from tunegate.store import tables

NUMBERS = st.integers(0, 400)


def splits(rows, past=None, share=0.1, rows_in_group=1):
    ids = np.array([key(f"row {n}") for n in rows])
    groups = np.array([key(f"group {n // rows_in_group}") for n in rows])
    held, _, ledger = hold_out(RowKeys(ids, groups, groups), past or Ledger(), Split(validation=share))
    return set(np.array(rows)[~held]), set(np.array(rows)[held]), ledger


@given(
    first=st.lists(NUMBERS, min_size=20, max_size=60, unique=True),
    edits=st.lists(st.tuples(st.lists(NUMBERS, max_size=20), st.integers(0, 15), st.randoms()), max_size=5),
    shares=st.lists(st.sampled_from([0.01, 0.1, 0.3]), min_size=6, max_size=6),
    rows_in_group=st.sampled_from([1, 3]),
)
def test_appending_removing_and_reordering_never_move_a_row_across(first, edits, shares, rows_in_group):
    rows = first
    ever_trained, ever_held, ledger = splits(rows, None, shares[0], rows_in_group)
    for (added, removed, draw), share in zip(edits, shares[1:], strict=False):
        rows = list(dict.fromkeys(rows + added))
        draw.shuffle(rows)
        rows = rows[: max(20, len(rows) - removed)]
        untrained = {n // rows_in_group for n in rows} - {n // rows_in_group for n in ever_trained}
        if len(untrained) < 2:
            with pytest.raises(InputError, match="that the champion has not trained on"):
                splits(rows, ledger, share, rows_in_group)
            continue
        trained, held, ledger = splits(rows, ledger, share, rows_in_group)
        assert len(held) >= 2
        assert not held & ever_trained
        assert not trained & ever_held
        ever_trained |= trained
        ever_held |= held


@given(rows=st.lists(NUMBERS, min_size=40, max_size=80, unique=True), draw=st.randoms())
def test_even_without_a_ledger_new_rows_and_a_new_order_hold_out_no_trained_row(rows, draw):
    trained, _, _ = splits(rows[:20])
    draw.shuffle(rows)
    assert not trained & splits(rows)[1]


def test_about_the_wanted_share_is_held_out():
    assert len(splits(range(10_000))[1]) == pytest.approx(1000, abs=100)


def test_a_new_grouping_holds_out_no_trained_row():
    trained, _, ledger = splits(range(200))
    assert not trained & splits(range(400), ledger, rows_in_group=4)[1]


def test_a_ledger_survives_the_disk(tmp_path):
    ledger = splits(range(50))[2]
    again = Ledger.read(ledger.store(tmp_path))
    np.testing.assert_equal(asdict(again), asdict(ledger))
    assert len(again.trained.ids) + len(again.held_out.groups) == 50


def test_the_hash_that_decides_the_split_is_fixed():
    assert key("whereismyorder") == 8948996620854595808


def said(*texts):
    turns = [{"role": role, "content": text} for text in texts for role in ("user", "assistant")]
    return opening({"messages": turns})


def test_near_duplicates_and_longer_exports_share_a_group_but_greetings_do_not():
    assert said("Where is my blue order?") == said("where  is my BLUE order", "And the red one?")
    assert said("Hi!", "Where is my order?") != said("Hi!", "I cannot log in.")


def test_rows_with_one_value_of_group_by_stay_together(project):
    rows = [row | {"customer": f"c{at // 5}"} for at, row in enumerate(tiny.pairs(200))]
    validation = project.prepare(project.write("rows.jsonl", rows), split__group_by="customer").splits.validation
    customers = [(row["line"] - 1) // 5 for row in tables.rows(tables.read(validation))]
    assert {customers.count(customer) for customer in customers} == {5}


def test_rows_that_all_share_one_prompt_are_refused(project):
    name = project.write("rows.jsonl", [{"prompt": "Tell me a joke.", "completion": f"{n}"} for n in range(30)])
    with pytest.raises(InputError, match=r"(?s)Nothing is left to train on.*split\.group_by"):
        project.prepare(name)


def test_the_ledger_knows_trained_prompts_when_rows_are_grouped_by_a_column(project):
    rows = [row | {"customer": n % 40} for n, row in enumerate(tiny.pairs(160))]
    splits = project.prepare(project.write("rows.jsonl", rows), split__group_by="customer").splits
    again = project.ingest(project.write("again.jsonl", [row | {"prompt": f"{row['prompt']}?"} for row in rows]))
    assert seen_by([Ledger.read(splits.ledger)], RowKeys.of(tables.read(again.table))).sum() == splits.train_rows


def sides(project, rows, past=None, latest=None, **settings):
    """The held-out rows' indexes, and the split."""
    prepared = project.prepare(project.write("rows.jsonl", rows), **settings)
    splits = split(prepared.examples, past or Ledger(), prepared.pipeline, latest=latest)
    return {row["line"] - 1 for row in tables.rows(tables.read(splits.validation))}, splits


def test_each_label_has_its_share_of_held_out_rows_and_rows_keep_their_side_as_the_data_grows(project):
    rows, before, ledger = support_rows(), set(), None
    for old, size in pairwise([0, 160, 185, 240, 320]):
        held, splits = sides(project, rows[:size], latest=ledger, split__validation=0.1)
        assert {at for at in held if at < old} == before
        before, ledger = held, Ledger.read(splits.ledger)
        counts = Counter(rows[at]["completion"] for at in held)
        for label, count in Counter(row["completion"] for row in rows[:size]).items():
            assert abs(counts[label] - count / 10) <= 0.7


VARIANTS = [
    "{}",
    "Hi there, {}",
    "Ticket #48213: {}",
    "Good morning! {} Thanks, Ana",
    "[REF-2291] {}!!",
    "{} (case 77)",
]


@pytest.mark.parametrize("are_labels", [True, False])
def test_near_duplicates_stay_on_one_side_and_about_the_wanted_share_is_held_out(project, are_labels):
    originals = [row if are_labels else row | {"reasoning": "Hm."} for row in support_rows()[:200]]
    rows = [row | {"prompt": form.format(row["prompt"])} for row in originals for form in VARIANTS]
    held, splits = sides(project, rows)
    assert splits.records.answers.has_classes is are_labels
    assert set(Counter(at // len(VARIANTS) for at in held).values()) == {len(VARIANTS)}
    assert len(held) / len(rows) == pytest.approx(0.2, abs=0.07)


def test_a_later_near_duplicate_joins_its_original(project):
    rows = support_rows()[:100]
    held, splits = sides(project, rows)
    again = [row | {"prompt": f"Hello team, {row['prompt']} Ticket 55{at:03}"} for at, row in enumerate(rows)]
    assert sides(project, rows + again, Ledger.read(splits.ledger))[0] == held | {at + 100 for at in held}


def test_a_near_duplicate_of_a_given_held_out_row_is_set_aside_and_counted(project):
    rows = support_rows()[:100]
    given = project.write("held.jsonl", [row | {"prompt": f"Hi, {row['prompt']}"} for row in rows[:10]])
    counts = sides(project, rows, data__validation_source=given)[1].counts()
    assert counts == {"train": 90, "validation": 10, "near_duplicates": 10}


def test_a_held_out_row_is_not_scored_once_a_near_duplicate_has_been_trained_on(project):
    rows = support_rows()[:100]
    twins = [rows[0], rows[0] | {"prompt": f"Hi, {rows[0]['prompt']}"}]
    trained, held_out = (np.array([key(normalise(row["prompt"]))]) for row in twins)
    held, splits = sides(project, rows + twins[1:], Ledger(Hashes(groups=trained), Hashes(groups=held_out)))
    assert (held & {0, 100}, splits.counts()["near_duplicates"]) == (set(), 1)
    assert held_out not in Ledger.read(splits.ledger).trained.groups


def test_prompts_that_share_a_long_template_are_not_near_duplicates(project):
    preamble = "Read the following message from a customer of our shop with care, and say which team should get it: "
    rows = [row | {"prompt": preamble * 3 + row["prompt"]} for row in support_rows()]
    table = tables.read(project.ingest(project.write("rows.jsonl", rows)).table)
    assert len(set(RowKeys.of(table).clusters)) >= len(rows) - 3


def test_a_row_keeps_its_side_when_a_new_export_rewords_it_and_the_old_wording_is_gone(project):
    rows = support_rows()[:100]
    held, splits = sides(project, rows)
    reworded = [row | {"prompt": f"Ticket #55{at:03}: {row['prompt']}"} for at, row in enumerate(rows)]
    ledger = Ledger.read(splits.ledger)
    assert sides(project, reworded, ledger)[0] == held
    prepared = project.prepare("rows.jsonl")
    assert set(np.flatnonzero(UsableRows.of(prepared.examples, prepared.pipeline).unseen_by([ledger]))) == held


def test_filled_in_forms_are_still_split_when_every_form_is_on_both_sides(project):
    forms = [row["prompt"] for row in support_rows()[:15]]
    rows = [{"prompt": f"{forms[n % 15]} Order {48000 + n}", "completion": f"{48000 + n}"} for n in range(330)]
    counts = sides(project, rows[30:], data__validation_source=project.write("held.jsonl", rows[:30]))[1].counts()
    assert counts == {"train": 300, "validation": 30}


@pytest.mark.parametrize("count", [200, 320])
def test_a_validation_source_that_rewords_most_of_the_data_is_refused(project, count):
    given = project.write("held.jsonl", [row | {"prompt": f"Hi, {row['prompt']}"} for row in support_rows()[:count]])
    with pytest.raises(InputError, match=r"near-duplicates of rows in data\.validation_source"):
        sides(project, support_rows(), data__validation_source=given)


@pytest.mark.parametrize("group_by", [None, "customer"])
@pytest.mark.parametrize("has_the_data", [True, False])
def test_reworded_training_rows_are_left_out_of_any_other_data(project, group_by, has_the_data):
    rows = [row | {"customer": at} for at, row in enumerate(support_rows())]
    held, splits = sides(project, rows, split__group_by=group_by, split__validation=0.1)
    pipeline = project.pipeline(split__group_by=group_by)

    def kept(numbers):
        reworded = [{"prompt": f"Hi, {rows[at]['prompt']}", "completion": rows[at]["completion"]} for at in numbers]
        records = ingest_check_data(pipeline, [project.write("other.jsonl", reworded)], None, [])
        context = {"pipeline": pipeline, "training_data": splits.records if has_the_data else None}
        found = EvalSet.of_other_data("rows", records, {}, unseen_by=[Ledger.read(splits.ledger)], **context)
        return {numbers[row["line"] - 1] for row in found.rows}

    assert kept(range(320)) == held
    assert kept([*set(range(320)) - held, min(held)]) == set()  # one row is too little to judge on


def test_under_group_by_a_new_row_is_not_taken_for_one_that_has_left_its_group(project):
    rows = [row | {"customer": at % 20} for at, row in enumerate(tiny.pairs(150))]
    old, new = (
        sides(project, each, split__group_by="customer")[1].inventory()
        for each in (rows[:100], [*rows[50:99], rows[99] | {"completion": "user"}, *rows[100:]])
    )
    assert (new.added_since(old).sum(), new.replacing(old).sum()) == (50, 1)


def test_a_stock_phrase_that_ends_longer_conversations_is_no_label(project):
    def chat(row):
        texts = [row["prompt"], f"About {row['prompt']}", "Thanks!", "Any time!"]
        return {"messages": [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]}

    assert not project.ingest(project.write("rows.jsonl", list(map(chat, tiny.pairs(30))))).answers.has_classes


def test_one_message_under_several_ticket_numbers_stays_on_one_side_also_if_its_replies_cite_them(project):
    tickets = [(48000 + 3 * at + n, row) for at, row in enumerate(support_rows()[:100]) for n in range(3)]
    rows = [{"prompt": f"Ticket #{n}: {row['prompt']}", "completion": f"We are looking at {n}"} for n, row in tickets]
    assert set(Counter(at // 3 for at in sides(project, rows)[0]).values()) == {3}
    with pytest.raises(InputError, match="near-duplicates of rows"):
        sides(project, rows[1::3], data__validation_source=project.write("held.jsonl", rows[::3]))
