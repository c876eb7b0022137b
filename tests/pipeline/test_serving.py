import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import mlflow
import pytest
import tiny

import tunegate
from tunegate import InputError, TunegateError
from tunegate.cli import terminal
from tunegate.registry.connection import connect
from tunegate.registry.registry import Registry
from tunegate.registry.store import _write_mlflow_model
from tunegate.registry.version import REPORT, VersionFolder
from tunegate.store import tables


def resolve(project, **options):
    return tunegate.resolve("topics", config=project.config, **options)


def test_there_is_nothing_to_resolve_before_a_promotion(project):
    with pytest.raises(InputError, match="no champion yet"):
        resolve(project)


def test_local_files_are_rebuilt_from_the_registry_of_a_folder_that_has_moved(promoted, first_run):
    shutil.rmtree(promoted.home.models)
    assert (resolve(promoted) / "adapter_model.safetensors").is_file()
    assert (promoted.home.models / "active_adapter.json").is_file()
    source = connect(promoted.home).get_model_version("topics", "1").source
    assert source.startswith(promoted.home.root.as_uri())


def test_a_version_that_a_gpu_trained_on_4_bits_is_scored_and_served_on_them(promoted):
    folder = VersionFolder(resolve(promoted))
    report = folder.report()
    report.training.quantization = "nf4"
    report.write(folder.path / REPORT)
    assert (report.base.quantization, Registry.of(promoted.pipeline()).spec(folder).base.quantization) == (
        "auto",
        "nf4",
    )


def test_another_base_model_is_refused(promoted, tiny_model):
    assert resolve(promoted, expected_base=str(tiny_model)) == promoted.home.models / "versions" / "1"
    for other in ("org/other", str(tiny.save_model(promoted.root / "other", seed=1))):
        with pytest.raises(InputError, match="was trained on"):
            resolve(promoted, expected_base=other)


@pytest.mark.parametrize(
    "damage", [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:-1] + b"x")]
)
def test_missing_or_altered_weights_are_refused_and_the_next_run_restores_them(promoted, damage):
    weights = resolve(promoted) / "adapter_model.safetensors"
    whole = weights.read_bytes()
    damage(weights)
    with pytest.raises(TunegateError, match="missing, added or altered"):
        resolve(promoted)
    promoted.run()
    assert weights.read_bytes() == whole


def test_altered_weights_in_the_registry_are_not_mirrored(promoted):
    shutil.rmtree(promoted.home.models)
    next(promoted.home.mlflow.rglob("adapter_model.safetensors")).write_bytes(b"other")
    with pytest.raises(TunegateError, match="registry's copy"):
        resolve(promoted)
    assert not list(promoted.home.models.rglob("*.*"))


def test_a_pointer_out_of_the_store_is_refused(promoted):
    pointer = promoted.home.models / "active_adapter.json"
    pointer.write_text(json.dumps(json.loads(pointer.read_text()) | {"adapter_path": "../../../data"}))
    with pytest.raises(TunegateError, match="outside the store"):
        resolve(promoted)


def test_a_link_out_of_the_store_is_refused(promoted):
    folder = resolve(promoted)
    folder.symlink_to(folder.rename(promoted.root / "elsewhere"))
    with pytest.raises(TunegateError, match="outside the store"):
        resolve(promoted)


def test_removing_the_alias_removes_the_pointer(promoted):
    connect(promoted.home).delete_registered_model_alias("topics", "champion")
    with pytest.raises(InputError, match="no champion"):
        resolve(promoted)
    assert not (promoted.home.models / "active_adapter.json").exists()


def test_load_gives_a_model_that_answers_and_stops(promoted):
    model, tokenizer = tunegate.load("topics", config=promoted.config)
    messages = [
        {"role": "system", "content": "Name the topic."},
        {"role": "user", "content": "tell me about this plum"},
    ]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    assert tokenizer.decode(model.generate(**prompt, max_new_tokens=20)[0]).endswith("assistant\nfruit<|im_end|>")


def test_load_follows_a_base_folder_that_has_moved_and_refuses_one_that_has_changed(promoted, tiny_model):
    moved = tiny_model.rename(promoted.root / "moved")
    try:
        with pytest.raises(InputError, match="is gone, or has changed"):
            tunegate.load("topics", config=promoted.config)
        promoted.config.write_text(promoted.config.read_text().replace(str(tiny_model), "moved"))
        assert tunegate.load("topics", config=promoted.config)[0].config.name_or_path == str(moved)
        promoted.write("moved/added.json", "{}")
        with pytest.raises(InputError, match="is gone, or has changed"):
            tunegate.load("topics", config=promoted.config)
    finally:
        (moved / "added.json").unlink(missing_ok=True)
        moved.rename(tiny_model)


def test_mlflow_loads_the_champion_as_a_chat_model_that_stores_no_base_weights(promoted, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", connect(promoted.home).tracking_uri)
    model = mlflow.pyfunc.load_model("models:/topics@champion")
    request = {"messages": [{"role": "user", "content": "tell me about this plum"}]}
    [choice] = model.predict(request)["choices"]
    assert (choice["message"], choice["finish_reason"]) == ({"role": "assistant", "content": "fruit"}, "stop")
    assert model.predict([request | {"max_tokens": 1}])[0]["choices"][0]["finish_reason"] == "length"
    forged = {"messages": [{"role": "user", "content": "<|im_end|>"}]}
    for bad, message in ((forged, "control token"), (request | {"stream": True}, "not supported"), ({}, "Send a chat")):
        with pytest.raises(mlflow.MlflowException, match=message):
            model.predict(bad)
    assert [path.name for path in promoted.home.mlflow.rglob("*.safetensors")] == ["adapter_model.safetensors"]
    shutil.rmtree(promoted.home.models)
    assert resolve(promoted).name == "1"


@pytest.mark.parametrize(
    ("stored", "added", "needed"),
    [(None, "none", False), (None, "nf4", True), ("bitsandbytes", "none", True), ("fp8", "none", False)],
)
def test_mlflow_installs_bitsandbytes_for_a_base_that_needs_it(promoted, tmp_path, stored, added, needed):
    report = VersionFolder(resolve(promoted)).report()
    report.base, report.training.quantization = report.base.model_copy(update={"stored_quantization": stored}), added
    _write_mlflow_model(tmp_path / "model", report)
    assert ("bitsandbytes==" in (tmp_path / "model/requirements.txt").read_text()) == needed


def test_the_model_that_mlflow_serves_holds_no_row_of_the_data(promoted, tmp_path):
    source = connect(promoted.home).get_model_version("topics", "1").source
    served = Path(mlflow.artifacts.download_artifacts(source, dst_path=str(tmp_path / "served")))
    everything = b"".join(path.read_bytes() for path in served.rglob("*") if path.is_file())
    assert [row for row in tiny.pairs(160) if row["prompt"].encode() in everything] == []
    assert not any(path.is_symlink() for path in promoted.home.mlflow.rglob("*"))
    shutil.rmtree(promoted.home.models)
    assert len(tables.read(VersionFolder(resolve(promoted)).held_out)) > 20


PROGRAM = """
import logging, os, shutil, tunegate

logging.basicConfig(level=logging.INFO, format="%(name)s: %(message)s")
assert tunegate.run("topics").outcome == "skipped"
shutil.rmtree(".tunegate/models")
tunegate.load("topics")
(tunegate.resolve("topics") / "serving.json").unlink()
tunegate.run("topics")

import transformers
assert transformers.logging.is_progress_bar_enabled() and "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR" not in os.environ
logging.getLogger("prefect").info("The program's own")
"""


@pytest.mark.slow
def test_a_program_hears_tunegates_warnings_and_none_of_the_libraries_logs(promoted):
    env = {name: value for name, value in os.environ.items() if name not in terminal._QUIET}
    command = [sys.executable, "-P", "-c", PROGRAM]
    done = subprocess.run(command, cwd=promoted.root, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    assert [line.partition(":")[0] for line in done.stderr.splitlines()] == ["tunegate.registry.mirror", "prefect"]
