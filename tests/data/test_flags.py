"""Flags, verdicts and ratings that may mean "do not learn this", and data.where."""

import re

import pytest
import tiny
import yaml
from projects import exchange

from tunegate import InputError
from tunegate.data.ingest import ingest_check_data

ROWS = tiny.pairs(40)
WANTED = ROWS[10:]


def saved(project, name, column, bad, good):
    """Ten bad rows, and then the good ones. A value of None is a missing key, or an empty cell."""
    rows = [row | {column: bad if n < 10 else good} for n, row in enumerate(ROWS)]
    if name.endswith(".csv"):
        return str(tiny.write_csv(project.root / name, rows))
    return project.write(name, [{key: value for key, value in row.items() if value is not None} for row in rows])


def trained(project, source, **settings):
    return list(map(exchange, project.records(source, **settings)))


def remedy(project, source, setting, **settings):
    with pytest.raises(InputError, match="is not read, and may say which") as refusal:
        project.ingest(source, **settings)
    return yaml.safe_load(re.search(rf"data\.{setting}: (.*)", str(refusal.value))[1])


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl"])
@pytest.mark.parametrize(
    ("column", "bad", "good"),
    [
        ("status", "rejected", "Approved"),
        ("Review status", "draft", None),
        ("deleted", True, None),
        ("truncated", 1, 0),
        ("Do not train", "x", None),
        ("checked", "no", "yes"),
        ("csat_score", 2, 5),
        ("quality", 0.1, 0.9),
        ("keep", "f", "t"),
        ("geprüft", "FALSCH", "WAHR"),
        ("flagged_by_user", 1, 0),
        ("rating", "1 star", "5 stars"),
        ("Stars", "★", "★★★★★"),
    ],
)
def test_a_flag_that_splits_the_rows_is_refused_with_two_remedies_that_work(project, name, column, bad, good):
    source = saved(project, name, column, bad, good)
    where = remedy(project, source, "where")
    assert trained(project, source, data__where=where) == WANTED
    assert project.ingest(source, data__where=where).account.rows.dropped == {"filtered": 10}
    assert trained(project, source, data__ignore=remedy(project, source, "ignore")) == ROWS


def test_one_refusal_names_every_flag_also_if_it_is_nested_late_or_splits_only_across_files(project):
    rows = [row | {"meta": {"approved": n < 1200}, "spam": False} for n, row in enumerate(tiny.pairs(1300))]
    project.write("t/1.jsonl", rows)
    project.write("t/2.jsonl", [row | {"meta": {"approved": True}, "spam": True} for row in tiny.pairs(20, seed=1)])
    assert remedy(project, "t", "ignore") == ["meta.approved", "spam"]
    assert project.ingest("t", data__where=remedy(project, "t", "where")).account.rows.kept == 1200


def test_a_flag_that_a_setting_explains_or_that_restates_the_answer_is_no_question(project):
    source = saved(project, "t.csv", "urgent", True, False)
    assert trained(project, source, gate__checks=[{"metric": "accuracy", "min": 0, "by": "urgent"}]) == ROWS
    rows = [
        {"prompt": row["prompt"], "completion": ["ham", "spam"][n % 2], "is_spam": n % 2} for n, row in enumerate(ROWS)
    ]
    assert len(trained(project, project.write("t.jsonl", rows))) == 40


@pytest.mark.parametrize(
    ("flags", "is_sure"),
    [
        ({"private": True}, True),
        ({"public": False}, True),
        ({"internal": True}, False),
        ({"type": "note"}, False),
        ({"metadata": {"private": True}}, True),
        ({"spam": 1}, False),
    ],
)
def test_a_note_among_the_turns_is_left_out_or_is_asked_about(project, flags, is_sure):
    def turns(row):
        said = [("customer", row["prompt"], {}), ("agent", "Never pays.", flags), ("agent", row["completion"], {})]
        return {"messages": [{"role": role, "content": text, **more} for role, text, more in said]}

    source = project.write("t.jsonl", list(map(turns, ROWS)))
    columns = None if is_sure else {"messages": remedy(project, source, "columns.messages")}
    assert project.records(source, data__columns=columns) == project.records(project.write("clean.jsonl", ROWS))
    if not is_sure:
        assert len(project.records(source, data__ignore=list(flags))[0]["messages"]) == 3


@pytest.mark.parametrize(
    "response",
    [
        lambda text, is_cut: {
            "role": "assistant",
            "content": text,
            "stop_reason": "max_tokens" if is_cut else "end_turn",
        },
        lambda text, is_cut: {
            "candidates": [
                {
                    "content": {"role": "model", "parts": [{"text": text}]},
                    "finishReason": "MAX_TOKENS" if is_cut else "STOP",
                }
            ]
        },
        lambda text, is_cut: {
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [{"role": "assistant", "content": text}],
        },
    ],
    ids=["anthropic", "gemini", "responses"],
)
def test_an_answer_that_was_cut_off_is_left_out_in_any_log_however_late_it_comes(project, response):
    rows = tiny.pairs(1200)
    log = [
        {"request": [{"role": "user", "content": row["prompt"]}], "response": response(row["completion"], n >= 1190)}
        for n, row in enumerate(rows)
    ]
    assert trained(project, project.write("log.jsonl", log)) == rows[:1190]


@pytest.mark.parametrize(
    ("bad", "good", "where"),
    [
        ("FALSE", "TRUE", "kept"),
        ("false", "True", "kept == `true`"),
        ("0", "1.0", "kept == '1'"),
        ("9", "10", "kept > `9`"),
        ("3,5", "4,5", "kept >= `4`"),
        ("Rejected ", "fine", "Kept != 'rejected'"),
        ("7", "007", "kept == '007'"),
        ("2024-12-31", "2025-01-02", "kept >= '2025-01-01'"),
        ("499", "1,200", "kept >= `500`"),
        ("1.1", "1.10", "kept == '1.10'"),
        ("Rejected", "fine", "!contains(['rejected'], kept)"),
        ("", "a", "kept != `null`"),
        ('{"by": "bot"}', '{"by": "Ana"}', "kept.by != 'bot'"),
    ],
)
def test_a_condition_compares_cells_by_what_they_spell(project, bad, good, where):
    assert trained(project, saved(project, "t.csv", "kept", bad, good), data__where=where) == WANTED


@pytest.mark.parametrize(
    ("where", "words"),
    [
        ("stauts != 'rejected'", 'no row has a column "stauts". Did you mean "status"'),
        ('status == "approved"', "Text stands in single quotes"),
        ("status = 'approved'", "not valid JMESPath"),
        ("status == 'aproved'", r"Only 0 usable rows \(40 read; dropped: 40 filtered"),
    ],
)
def test_a_mistake_in_a_condition_is_named(project, where, words):
    with pytest.raises(InputError, match=words):
        project.ingest(saved(project, "t.csv", "status", "rejected", "approved"), data__where=where)


def test_a_file_without_the_conditions_column_is_not_lost_and_may_still_be_scored(project):
    sources, where = ["data", saved(project, "t.csv", "status", "rejected", "approved")], "status == 'approved'"
    with pytest.raises(InputError, match=r'data/rows.csv: it has no column "status"'):
        project.ingest(sources, data__where=where)
    assert project.ingest(sources, data__where=f"status == `null` || {where}").account.rows.dropped["filtered"] == 10
    scored = [ingest_check_data(project.pipeline(data__where=where), [source], None, []) for source in sources]
    assert [each.account.rows.kept for each in scored] == [160, 30]


@pytest.mark.parametrize(
    "values", [lambda n: n / 41, lambda n: "NULL" if n == 5 else n % 2, lambda n: "N/A" if n == 5 else n % 5 + 1]
)
def test_a_rating_with_many_values_or_a_gap_is_asked_about(project, values):
    source = project.write("t.jsonl", [row | {"reward": values(n)} for n, row in enumerate(ROWS)])
    assert remedy(project, source, "ignore") == ["reward"]


def test_a_condition_settles_only_the_key_that_it_tests(project):
    source = project.write("t.jsonl", [row | {"meta": {"lang": "en", "approved": n > 9}} for n, row in enumerate(ROWS)])
    where = remedy(project, source, "where", data__where="meta.lang == 'en'")
    assert trained(project, source, data__where=where) == WANTED


@pytest.mark.parametrize(
    ("bad", "good"),
    [
        ({"approved": 0}, {"approved": 1}),
        ({"score": "1"}, {"score": "5"}),
        ({"feedback": {"rating": "thumbsDown"}}, {"feedback": {"rating": "thumbsUp"}}),
    ],
)
def test_a_flag_on_each_rows_only_answer_is_mended_by_a_condition_on_the_row(project, bad, good):
    def turns(n, row):
        said = {"from": "gpt", "value": row["completion"], **(bad if n < 10 else good)}
        return {"conversations": [{"from": "human", "value": row["prompt"]}, said]}

    source = project.write("t.jsonl", [turns(n, row) for n, row in enumerate(ROWS)])
    assert trained(project, source, data__where=remedy(project, source, "where")) == WANTED


def test_only_the_answers_own_ending_counts_and_it_can_be_ignored(project):
    judged = project.write("t.jsonl", [row | {"judge": {"finish_reason": "length"}} for row in ROWS])
    assert trained(project, judged) == ROWS
    assert (
        trained(project, saved(project, "t.csv", "finish_reason", "length", "stop"), data__ignore="finish_reason")
        == ROWS
    )
    chats = [
        [{"role": "user", "content": row["prompt"]}, {"role": "agent", "content": row["completion"], "private": True}]
        for row in ROWS
    ]
    assert (
        trained(project, project.write("t.jsonl", [{"messages": each} for each in chats]), data__ignore="private")
        == ROWS
    )


def test_the_scores_on_a_pairs_answers_are_no_question(project):
    def side(text, score):
        return [{"role": "assistant", "content": text, "score": score}]

    pairs = [
        row | {"chosen": side(row["chosen"], n % 3 + 5), "rejected": side(row["rejected"], 1)}
        for n, row in enumerate(tiny.preferences(30))
    ]
    assert project.ingest(project.write("t.jsonl", pairs), method="dpo").account.rows.kept == 30
