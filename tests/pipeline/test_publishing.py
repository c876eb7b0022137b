"""Exports and pushes, with the real Hub client against a stand-in."""

import json
import re
from types import SimpleNamespace

import pytest
import stand_ins
import tiny
import torch
from cards import example_of, run_example
from huggingface_hub import ModelCard

import tunegate
from tunegate import InputError, TunegateError
from tunegate.registry.connection import connect
from tunegate.tasks.finish import publish, report
from tunegate.tasks.track import describe_data


@pytest.fixture
def account(point_hub_at, monkeypatch):
    account = stand_ins.Account()
    with stand_ins.serving(account.handler()) as url:
        point_hub_at(url)
        monkeypatch.setenv("HF_TOKEN", account.token)
        yield account


def test_a_push_is_private_has_a_card_and_holds_no_row(promoted, account):
    assert [promoted.json("push")["pushed"] for _ in range(2)] == [True, False]
    repository = account.models["me/topics"]
    assert (repository.private, repository.commits) == (True, ["Version 1 of topics"])
    everything = b"".join(repository.files.values())
    assert not any(text.encode() in everything for text in [account.token, *(r["prompt"] for r in tiny.pairs(160))])

    card = ModelCard(repository.files["README.md"].decode())
    made = json.loads((tunegate.resolve("topics", config=promoted.config) / "training_report.json").read_text())
    assert (card.data.library_name, made["data_fingerprint"] in card.text) == ("peft", True)
    assert re.search(r"\| loss \| [\d.]+ \| [\d.]+ \|", card.text)


@pytest.mark.slow
@pytest.mark.parametrize("quantization", ["none", "nf4"])
def test_the_cards_example_runs_the_model_that_was_judged(promoted, account, tiny_model, capsys, quantization):
    if quantization == "nf4":
        promoted.set(model=f"{{id: {tiny_model}, quantization: nf4}}")
        promoted.json("promote", str(promoted.run().version), "--reason", "To have one in 4 bits")
    promoted.json("push")
    files = account.models["me/topics"].files
    for name, content in files.items():
        promoted.write(f"copy/{name}", content)
    code = example_of(files["README.md"].decode()).replace("Your message", "some little old new apple")
    capsys.readouterr()
    example = run_example(code, {"me/topics": promoted.root / "copy", tiny_model.name: tiny_model})
    assert capsys.readouterr().out == "fruit\n"
    judged, _ = tunegate.load("topics", config=promoted.config)
    torch.testing.assert_close(example["model"](example["output"]).logits, judged(example["output"]).logits)
    assert json.loads((promoted.home.models / "active_adapter.json").read_text())["quantization"] == quantization


@pytest.mark.parametrize("scarce", ["memory", "disk"])
def test_an_export_that_cannot_fit_is_refused_before_training(promoted, monkeypatch, scarce):
    if scarce == "memory":
        monkeypatch.setattr("tunegate.models.hardware.container_headroom", lambda: [2**20])
    else:
        monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=1000))
    promoted.add_rows()
    assert "error" not in promoted.json("check")
    promoted.set(publish="{merged: true}")
    exported = promoted.json("export", "--format", "merged", "--out", str(promoted.root / "out"))
    for refusal in (promoted.json("check"), promoted.json("run"), exported):
        assert (refusal["exit_code"], scarce in refusal["error"], "nf4" in refusal["error"]) == (2, True, False)
    assert len(connect(promoted.home).search_model_versions()) == 1


def test_a_private_push_to_a_public_repository_is_refused_and_others_files_stay(promoted, account):
    account.models["acme/open"] = repository = stand_ins.Repository(private=False, files={"LICENSE": b"Mine"})
    refusal = promoted.json("push", "--repo", "acme/open")
    assert (refusal["exit_code"], "is public" in refusal["error"], account.objects) == (2, True, {})
    assert promoted.json("push", "--repo", "acme/open", "--public")["pushed"]
    assert (repository.files["LICENSE"], "adapter_model.safetensors" in repository.files) == (b"Mine", True)
    repository.files["tunegate.json"] = repository.files["tunegate.json"].replace(b"topics", b"others")
    assert "holds the pipeline others" in promoted.json("push", "--repo", "acme/open", "--public")["error"]
    del repository.files["tunegate.json"]
    assert "tunegate did not push" in promoted.json("push", "--repo", "acme/open", "--public")["error"]


@pytest.mark.parametrize(
    ("token", "role", "message"),
    [("", "write", "no token"), ("hf_old", "write", "refuses the token"), ("hf_writes", "read", "may only read")],
)
def test_a_token_that_will_not_do_is_found_before_training(
    project, on_shared_prefect, account, monkeypatch, token, role, message
):
    monkeypatch.setenv("HF_TOKEN", token)
    account.role = role
    project.set(publish="{hub: true}")
    assert message in project.json("check")["error"]
    with pytest.raises(InputError, match=message):
        project.run()
    assert not project.home.work.exists()


def test_a_push_that_the_repository_would_ignore_a_part_of_is_refused(promoted, account):
    account.ignored = ("adapter_model.safetensors",)
    assert "would leave out adapter_model.safetensors" in promoted.json("push")["error"]
    assert account.models["me/topics"].commits == []


def test_hub_lists_the_users_datasets_and_models(project, account):
    account.models = {"me/b": stand_ins.Repository(True), "acme/c": stand_ins.Repository(False)}
    account.datasets = {"me/a": stand_ins.Repository(False)}
    assert project.invoke("hub").stdout == "Datasets of me\n  me/a\nModels of me\n  me/b (private)\n"
    assert json.loads(project.invoke("hub", "--owner", "acme", "--json").stdout)["models"][0]["id"] == "acme/c"


@pytest.mark.slow
def test_a_failed_publish_is_made_up_for_and_a_rollback_is_published(promoted, account, monkeypatch):
    monkeypatch.setattr(publish, "retries", 0)
    current = promoted.home.exports / "current"
    promoted.set(publish="{gguf: q8_0, merged: true, hub: acme/topics}", gate="{retention: 0.5}")
    promoted.add_rows()
    account.is_down = True
    with pytest.raises(TunegateError, match="Version 2 is the champion, but was not published"):
        promoted.run()
    repository = account.models["acme/topics"]
    assert (promoted.json("status")["champion"], repository.commits) == (2, [])

    account.is_down = False
    outcomes = [promoted.run() for _ in range(2)]
    assert [(each.outcome, len(each.published)) for each in outcomes] == [("skipped", 1), ("skipped", 0)]
    assert repository.files["topics.q8_0.gguf"] == (current / "topics.q8_0.gguf").read_bytes()
    assert {"merged/model.safetensors", "Modelfile"} < set(repository.files)

    promoted.set(publish="{merged: true, hub: acme/topics}")
    assert promoted.json("rollback", "--reason", "Bad")["published"][0] == str(current / "merged")
    restored = tunegate.resolve("topics", config=promoted.config)
    assert repository.files["adapter_model.safetensors"] == (restored / "adapter_model.safetensors").read_bytes()
    assert (repository.commits[-1], "topics.q8_0.gguf" in repository.files) == ("Version 1 of topics", False)
    assert sorted(path.name[:2] for path in promoted.home.exports.iterdir()) == ["1-", "cu"]


@pytest.mark.slow
def test_no_fault_in_a_report_holds_up_a_champion(promoted, account, monkeypatch, caplog):
    for step in (report, describe_data):
        monkeypatch.setattr(step, "retries", 0)
    for part in ("tasks.finish.as_html", "tasks.track.summarise_data", "evaluation.comparison.pick_highlights"):
        monkeypatch.setattr(f"tunegate.{part}", lambda *_, **__: 1 / 0)
    promoted.set(publish="{hub: true}", gate="{retention: 0.5}")
    promoted.add_rows()
    outcome = promoted.run()
    assert (outcome.outcome, account.models["me/topics"].commits) == ("promoted", ["Version 2 of topics"])
    assert ("The report step failed" in caplog.text, promoted.home.report.exists()) == (True, False)
    assert connect(promoted.home).get_run(outcome.mlflow_run_id).info.status == "FINISHED"


def test_export_writes_where_it_is_told_and_overwrites_nothing(promoted):
    def export(path, *arguments):
        return promoted.json("export", "--out", str(promoted.root / path), *arguments)

    export("out/adapter")
    assert {path.suffix for path in (promoted.root / "out/adapter").iterdir()} == {".json", ".jinja", ".safetensors"}
    promoted.write("out/Modelfile", "Mine")
    model, modelfile = export("out/my model.gguf", "--format", "gguf", "--quant", "F16")["exports"]
    assert (model["precision"], model["drift"] < 0.02) == ("f16", True)
    assert modelfile["path"] == str(promoted.root / "out/my model.Modelfile")
    for path, arguments, message in [
        ("out", ["--format", "merged"], "exists already"),
        ("out/my model.gguf", ["--format", "gguf"], "exists already"),
        (".tunegate/new", [], "inside the state folder"),
        ("new", ["--format", "gguf", "--quant", "q9"], "--quant should be 'f16'"),
        ("new", ["--version", "7"], "no version 7"),
    ]:
        assert message in export(path, *arguments)["error"]
    assert sorted(path.name for path in (promoted.root / "out").iterdir())[:2] == ["Modelfile", "adapter"]
