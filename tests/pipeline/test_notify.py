import pytest

from tunegate import InputError, notify
from tunegate.config import deployed
from tunegate.config.unattended import Notify


@pytest.mark.slow
def test_rejections_decisions_and_failures_are_sent_and_a_skipped_run_is_not(promoted, inbox):
    promoted.set(notify="true")
    assert promoted.run().outcome == "skipped"
    rejected = promoted.run(train__max_steps=1)
    promoted.json("promote", "2", "--reason", "<b>As</b> asked")
    promoted.json("rollback", "--reason", "No")
    with pytest.raises(InputError):
        promoted.run(data__source="gone.csv")
    titles = [message["title"].removeprefix("tunegate: topics ") for message in inbox]
    assert titles == ["rejected", "promoted", "rolled back", "failed"]
    assert inbox[0]["message"].startswith(rejected.sentence())
    assert "/runs/flow-run/" in inbox[0]["message"]
    assert "<b>As</b> asked" in inbox[1]["message"]
    assert '"gone.csv" does not exist' in inbox[3]["message"]


def test_only_the_chosen_events_are_sent(inbox):
    for news in ("promoted", "failed"):
        notify.send(Notify(events=["failed"]), "topics", news, "Text")
    assert [(message["type"], message["message"]) for message in inbox] == [("failure", "Text")]


@pytest.mark.parametrize(("urls", "problem"), [("", "is not set"), ("unknown://secret", "not an Apprise URL")])
def test_unusable_urls_are_refused_at_the_start_and_only_warned_of_later(project, urls, problem, monkeypatch, caplog):
    monkeypatch.setenv("TUNEGATE_NOTIFY", urls)
    project.set(notify="true")
    result = project.cli("up")
    assert (result.returncode, problem in result.stderr, "secret" in result.stderr) == (2, True, False)
    notify.send(Notify(), "topics", "failed", "Text")
    assert problem in caplog.text


def test_people_can_be_told_that_the_file_is_broken(project, inbox, monkeypatch):
    monkeypatch.setenv("TUNEGATE_CONFIG", str(project.config))
    project.set(notify="{url_env: OWN}", misspelt="1")
    assert deployed.notify_settings("topics") == Notify(url_env="OWN")
    project.config.write_text("pipelines: [")
    assert deployed.notify_settings("topics") == Notify()
