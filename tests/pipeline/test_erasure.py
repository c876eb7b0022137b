"""A customer asks to be forgotten."""

import json
import shutil
import time
import uuid
from decimal import Decimal
from pathlib import Path

import pytest
import tiny
from endpoints import endpoint
from prefect import flow, get_run_logger, task
from prefect.artifacts import create_markdown_artifact
from projects import NAME, exchange, wait_for
from versions import add_version, verdicts

import tunegate
from tunegate import InputError
from tunegate.answers.labels import Labels
from tunegate.data.exclusion import Exclusion
from tunegate.flows.launch import embedded_server, reporting_to
from tunegate.pipeline.erase import erase
from tunegate.records import records_of
from tunegate.registry.registry import Registry
from tunegate.registry.store import Store
from tunegate.registry.version import VersionFolder
from tunegate.store import tables
from tunegate.store.exchanges import Exchange
from tunegate.store.traffic import Traffic

EXCLUDING = "{source: data, system_prompt: Name the topic., exclude: erased.txt}"


def holders(folder, *texts):
    """The files that have one of the texts anywhere in their bytes."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return sorted(
        str(path.relative_to(folder)) for path in files if any(t.encode() in path.read_bytes() for t in texts)
    )


def rows_of_version_1(project):
    held = list(map(exchange, records_of(tables.read(project.home.models / "versions/1/held_out.arrow"))))
    return held, [row for row in tiny.pairs(160) if row not in held]


def list_for_erasure(project, *entries):
    project.set(data=EXCLUDING)
    project.write("erased.txt", "".join(f"{entry}\n" for entry in entries))


@pytest.mark.parametrize(
    ("listed", "erased"),
    [
        ("JANE.doe@example.com\r\n\r\n", [0, 1]),
        ("\ufeffc-17", [2]),
        ("Zoë Müller".encode("utf-16"), [3]),
        ('{"prompt": "Where is my plum?", "completion": "fruit"}', [2]),
        ("Where is my plum?,fruit", [2]),
        ("张伟", [4]),
        ("c-1\njane@example.com\n---", []),
        ("", []),
    ],
)
def test_an_entry_is_found_as_whole_words_in_any_column(project, listed, erased):
    rows = [
        {"prompt": "Write to <jane.doe@example.com>.", "completion": "fruit"},
        {"prompt": "A pear", "completion": "fruit", "meta": {"from": "jane.doe@example.com"}},
        {"prompt": "Where is my plum?", "completion": "fruit", "customer": "C-17"},
        {
            "messages": json.dumps(
                [{"role": "user", "content": "I am\nZoë Müller"}, {"role": "assistant", "content": "a"}]
            )
        },
        {"prompt": "我是张伟啊", "completion": "fruit"},
    ]
    project.write("data/more.jsonl", rows)
    before = project.records()
    project.write("erased.txt", listed)
    after = project.records(data__exclude="erased.txt")
    assert [at for at, record in enumerate(before[:5]) if record not in after] == erased
    assert len(after) == 165 - len(erased)


def test_a_list_that_cannot_be_meant_is_refused(project):
    for name, words in [("missing.txt", "cannot read"), ("data/rows.csv", "is a table")]:
        with pytest.raises(InputError, match=words):
            project.ingest(data__exclude=name)
    project.write("tagged.jsonl", [row | {"channel": "email"} for row in tiny.pairs(40)])
    with pytest.raises(InputError, match=r"more than half.*line 1 of erased.txt"):
        project.ingest("tagged.jsonl", data__exclude=project.write("erased.txt", "email\njane@example.com"))


def test_erased_rows_leave_every_copy_and_a_clean_version_replaces_the_champion(promoted):
    held, trained = rows_of_version_1(promoted)
    quoted = [row["prompt"] for row in held if row["prompt"] in promoted.home.report.read_text()]
    shown = promoted.json("check")  # which fills the caches
    secrets = [quoted[0], trained[0]["prompt"], "jane@example.com"]
    traffic, chat = Traffic.of(promoted.pipeline()), {"messages": [{"role": "user", "content": "My secret plum"}]}
    for id_, user in (("hers", "jane@example.com"), ("other", "joe")):
        traffic.record(Exchange(id=id_, at=time.time(), version=1, user=user, chat=chat, answer={"content": "fruit"}))
    promoted.run(train__max_steps=1)
    add_version(promoted, "undecided", parent=1)
    elsewhere = shutil.copytree(promoted.home.models / "versions/1", promoted.root / "elsewhere")
    assert shown["rows"]["kept"] == 160
    assert len(holders(promoted.home.root, *secrets)) > 8

    list_for_erasure(promoted, *secrets)
    promoted.set(start_from="champion")
    assert "next run applies it" in promoted.invoke("status").stdout
    outcome = promoted.run()
    assert (outcome.outcome, outcome.version, verdicts(promoted)[2]) == ("promoted", 4, "rejected")
    assert "Version 1 was trained on erased rows, and this one is provably not worse" in outcome.reasons[0]
    assert not json.loads((outcome.path / "training_report.json").read_text())["continues"]
    assert "Trained on erased rows: versions 1, 2, 3\n" in promoted.invoke("status").stdout
    assert holders(promoted.home.root, *secrets) == []
    assert list(map(traffic.has, ("hers", "other"))) == [False, True]
    assert promoted.run().outcome == "skipped"

    shutil.rmtree(folder := promoted.home.models / "versions/1")
    elsewhere.rename(folder)  # as another machine still has it
    assert promoted.json("rollback", "--reason", "It must still work.")["champion"] == 1
    assert holders(tunegate.resolve(NAME, promoted.config), *secrets) == []


def marks(project):
    erase(project.pipeline(), lambda is_erased: None)
    return [version.erasure.was_trained for version in Store(project.home).versions()]


def test_a_version_is_marked_only_for_rows_that_it_trained_on(promoted):
    held, trained = rows_of_version_1(promoted)
    list_for_erasure(promoted, held[0]["prompt"], "nobody@example.com")
    assert marks(promoted) == ["no"]
    assert rows_of_version_1(promoted)[0] == held[1:]

    tiny.write_csv(promoted.root / "data/rows.csv", held + trained[1:])
    assert marks(promoted) == ["no"]
    list_for_erasure(promoted, "somebody@example.com")  # who may have written the row that is gone
    assert marks(promoted) == ["maybe"]
    list_for_erasure(promoted, trained[0]["prompt"])
    assert marks(promoted) == ["yes"]
    list_for_erasure(promoted)
    assert promoted.json("status")["trained_on_erased"] == [1]


@pytest.mark.slow
def test_a_worse_clean_version_does_not_replace_the_champion(promoted):
    list_for_erasure(promoted, rows_of_version_1(promoted)[1][0]["prompt"])
    outcome = promoted.run(train__max_steps=1)
    assert (outcome.outcome, outcome.champion, outcome.undecided) == ("rejected", 1, [])


def test_a_purge_that_is_cut_off_leaves_a_usable_version_and_is_finished_later(promoted, monkeypatch):
    list_for_erasure(promoted, secret := rows_of_version_1(promoted)[0][0]["prompt"])
    with monkeypatch.context() as outage:
        outage.setattr(Store, "replace_rows", lambda *given: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            marks(promoted)
    assert Registry.of(promoted.pipeline()).champion().number == 1
    marks(promoted)
    assert holders(promoted.home.mlflow, secret) == holders(promoted.home.models, secret) == []


def test_an_id_is_found_whatever_its_type():
    ids = [uuid.UUID(int=7), Decimal(1234), 56]
    exclusion = Exclusion((str(each), f"line {n}") for n, each in enumerate(ids))
    assert [exclusion.find({"customer": each}) for each in ids] == ["line 0", "line 1", "line 2"]


def test_an_earlier_form_of_a_row_counts_also_if_others_open_alike(promoted):
    held, trained = rows_of_version_1(promoted)
    changed = [row | {"completion": "other", "customer": "C777"} for row in (held[0], trained[0])]
    alike = [row | {"completion": "another"} for row in (held[0], trained[0])]
    tiny.write_csv(promoted.root / "data/rows.csv", held[1:] + trained[1:] + alike)
    promoted.write("data/more.jsonl", changed)
    list_for_erasure(promoted, "C777")
    assert (marks(promoted), rows_of_version_1(promoted)[0]) == (["maybe"], held[1:])


def test_a_short_turn_withdraws_no_report_and_a_damaged_version_stops_nothing(promoted, caplog):
    turns = [("user", "I am Zebulon Quux, of Oslo"), ("assistant", "Sure?"), ("user", "the"), ("assistant", "fruit")]
    promoted.write("data/chat.jsonl", [{"messages": [{"role": role, "content": text} for role, text in turns]}])
    add_version(promoted, "rejected")
    shutil.rmtree(promoted.home.mlflow / "artifacts" / NAME / Store(promoted.home).version(2).run_id)
    list_for_erasure(promoted, "Zebulon Quux", "nobody@example.com")
    assert (marks(promoted), promoted.home.report.exists()) == (["no", "maybe"], True)
    assert "Nothing has the words on line 2 of erased.txt" in caplog.text


def log_requests(project, count, said="Hello, where is parcel {}?", user=None):
    traffic = Traffic.of(project.pipeline())
    for number in range(count):
        chat = {"messages": [{"role": "user", "content": said.format(number)}]}
        answer = {"role": "assistant", "content": "fruit"}
        traffic.record(Exchange(id=uuid.uuid4().hex, at=0, version=1, user=user, chat=chat, answer=answer))
    return traffic


def test_the_words_of_a_messages_structure_erase_nothing(project):
    turns = [
        {"role": "user", "content": [{"type": "text", "text": "A pear"}]},
        {"role": "assistant", "content": "fruit"},
    ]
    project.write("data/chats.jsonl", [{"messages": turns}, {"messages": json.dumps(turns), "id": 1}])
    traffic = log_requests(project, 3)
    list_for_erasure(project, "user", "assistant", "role", "content", "text")
    marks(project)
    assert (len(list(traffic.requests())), "erased" in project.ingest().account.rows.dropped) == (3, False)


def test_the_log_is_guarded_as_the_data_is_and_what_goes_is_counted(project, caplog):
    traffic = log_requests(project, 12)
    log_requests(project, 11, "Hello, it is me again", user="jane@example.com")
    traffic.add_feedback({each.id: ("animal", None) for each in traffic.requests() if each.user})
    list_for_erasure(project, "parcel 3", "hello")
    with pytest.raises(InputError, match=r"more than half of the logged requests.*line 2 of erased.txt"):
        marks(project)
    assert len(list(traffic.requests())) == 23

    log_requests(project, 4, "And again", user="jane@example.com")  # who has now sent most of them
    list_for_erasure(project, "parcel 3", "jane@example.com")
    marks(project)
    assert len(list(traffic.requests())) == 11
    assert "data.exclude erases 16 logged requests, with 11 corrections." in caplog.text


MARKER = "Zebulonquux"


def test_an_erased_label_leaves_the_versions_and_the_running_endpoint(promoted):
    def with_a_personal_label(folder):
        labels = VersionFolder(folder).answers()
        labels.model_copy(update={"answers": [MARKER]}).write(folder / Labels.file)

    add_version(promoted, "promoted", change=with_a_personal_label)
    with endpoint(promoted) as served:
        assert served.say() == MARKER
        list_for_erasure(promoted, MARKER)
        marks(promoted)
        wait_for(lambda: served.say() == "fruit", 60)
    assert holders(promoted.home.root, MARKER) == []


def test_a_list_that_release_0_2_applied_is_applied_again_and_marks_no_clean_version(promoted):
    list_for_erasure(promoted, MARKER)
    marks(promoted)
    registry = Store(promoted.home)
    registry.note_erasure(registry.version(1), is_thorough=False)
    promoted.home.overview.write_text(MARKER)
    tiny.write_csv(promoted.root / "data/rows.csv", tiny.pairs(150))  # rows that have gone since were not theirs
    assert (marks(promoted), promoted.home.overview.exists()) == (["no"], False)


def as_release_0_2_reported(project):
    """Prefect was sent the text of rows: in an artifact, in the log, and in the error of a task."""

    @task
    def screen():
        create_markdown_artifact(f"| {MARKER} | fruit |", key="topics-verdict")
        get_run_logger().warning("The answer %s is rare.", MARKER)
        get_run_logger().warning("Read 160 rows.")
        raise InputError(f'rows.csv:2: "{MARKER}" looks broken')

    with embedded_server(project.home) as url, reporting_to(url):
        flow(lambda: screen(), name="finetune")(return_state=True)
    project.home.service_log("runner").write_text(f"Started.\nInputError: {MARKER} looks broken\n")
    project.home.overview.write_text(f"<p>The last run failed. {MARKER}</p>")


@pytest.mark.slow
def test_a_marker_reaches_no_place_that_cannot_forget_and_no_byte_is_left(project, quick_workers, inbox):
    rows = [{"prompt": f"{MARKER} {n * 7919} apple", "completion": "fruit"} for n in range(24)]
    rows += [{"prompt": f"{n * 7919}?", "completion": MARKER} for n in range(3)]
    rows += [{"prompt": "Who?", "completion": f"Dear {MARKER}, we refunded 80 EUR"}]
    project.write("data/more.jsonl", [*rows, {"messages": [{"role": MARKER, "content": "a"}]}])
    project.set(notify="true", endpoint="{log: true}")
    assert project.run().outcome == "promoted"
    assert VersionFolder(project.home.version(1)).answers().answers == [MARKER, "animal", "colour", "fruit"]

    project.write(
        "scorer.py", "def by_name(answer, expected, messages):\n    return {'a': 1}[messages[-1]['content']]\n"
    )
    project.write("theirs.jsonl", [{"prompt": f"I am {MARKER}", "completion": "fruit"}])
    with pytest.raises(InputError, match=MARKER):  # the caller may see it
        project.run(train__max_steps=1, gate__checks={"metric": "scorer.py:by_name", "min": 1, "data": "theirs.jsonl"})
    with pytest.raises(InputError, match=MARKER):
        project.run(data__source=project.write("headless.csv", f"{MARKER} wants a pear,1\nb c d,2\n"))
    with endpoint(project) as served:
        served.feedback(served.ask(f"I am {MARKER}"), answer="colour")
        served.ask([{"role": "system", "content": f"The customer is {MARKER}."}, {"role": "user", "content": "Hi"}])
    project.invoke("overview")

    assert (len(inbox), MARKER in str(inbox)) == (3, False)
    places = {Path(each).parts[0] for each in holders(project.home.root, MARKER)}
    assert places == {"cache", "endpoint", "logs", "mlflow", "models", "reports"}
    assert [each for each in holders(project.home.mlflow, MARKER) if "/model/" in each or ".db" in each] == []

    as_release_0_2_reported(project)
    assert holders(project.home.prefect, MARKER)
    list_for_erasure(project, MARKER)
    project.run()
    assert holders(project.home.root, MARKER) == []
    assert holders(project.home.prefect, "Read 160 rows.")
    assert project.home.service_log("runner").read_text() == "Started.\n"


@pytest.mark.parametrize("write", [json.dumps, lambda value: value])
@pytest.mark.parametrize(
    ("entry", "cell"), [("customer_id: 48213", {"customer_id": 48213}), ("jane_roe", {"jane_roe": {"owes": 80}})]
)
def test_the_keys_of_an_object_in_a_cell_are_peoples_text(entry, cell, write):
    exclusion = Exclusion([(entry, "line 1")])
    assert (exclusion.find([{"answer": write(cell)}]), exclusion.find([cell])) == ("line 1", None)


def test_an_address_that_most_of_a_quiet_log_has_is_erased(project):
    traffic = log_requests(project, 9)
    log_requests(project, 10, "Write to jane.roe@example.com about {}")
    list_for_erasure(project, "jane.roe@example.com")
    marks(project)
    assert len(list(traffic.requests())) == 9
