"""Models that cannot be trained are refused by `check`, with the cause and a remedy."""

import json
import shutil

import pytest
import stand_ins
import tiny
from transformers import AutoConfig

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


def configured(model_type, **changes):
    return lambda folder: AutoConfig.for_model(model_type, **changes).save_pretrained(folder)


def with_config(**changes):
    return lambda folder: (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | changes)
    )


def only(name, content=""):
    def change(folder):
        for path in folder.iterdir():
            path.unlink()
        (folder / name).write_text(content)

    return change


def more_tokens(folder):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["zebra"])
    tokenizer.save_pretrained(folder)


def cut_weights(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])


FAULTS = {
    "roberta": (configured("roberta"), "is an encoder (roberta)"),
    "roberta as causal": (configured("roberta", architectures=["RobertaForCausalLM"]), "is an encoder (roberta)"),
    "distilbert": (configured("distilbert"), "is an encoder (distilbert)"),
    "t5": (configured("t5"), "is an encoder-decoder model (t5)"),
    "bart": (configured("bart"), "is an encoder-decoder model (bart)"),
    "vit": (configured("vit"), "does not write text"),
    "reward model": (with_config(architectures=["LlamaForSequenceClassification"]), "writes no text"),
    "unknown": (with_config(model_type="zebra"), "transformers does not know"),
    "own code": (with_config(model_type="zebra", auto_map={"AutoModelForCausalLM": "z.Z"}), "model.trust_remote_code"),
    "gptq": (with_config(quantization_config={"quant_method": "gptq", "bits": 4}), "stored quantized, as gptq"),
    "pickle": (
        lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"),
        "only as pytorch_model.bin",
    ),
    "a shard": (lambda folder: (folder / "model.safetensors").rename(folder / "part.safetensors"), "is missing"),
    "pointer": (lambda folder: (folder / "model.safetensors").write_text(POINTER), "git lfs pull"),
    "tokenizer pointer": (lambda folder: (folder / "tokenizer.json").write_text(POINTER), "git lfs pull"),
    "cut": (cut_weights, "damaged or cut short"),
    "more tokens": (more_tokens, "It has none for zebra"),
    "adapter": (only("adapter_config.json", '{"base_model_name_or_path": "acme/base"}'), "Name its base, acme/base"),
    "gguf": (only("model-q4.gguf"), "GGUF format"),
}


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "own")


@pytest.mark.parametrize("fault", FAULTS)
def test_a_folder_is_refused_with_its_cause(project, folder, fault):
    change, cause = FAULTS[fault]
    change(folder)
    found = project.json("check", "--set", f"model={folder}")
    assert (found.get("exit_code"), cause in found.get("error", "")) == (2, True), found.get("error")


@pytest.mark.parametrize("fault", ["roberta", "pickle", "adapter", "gguf"])
def test_a_model_on_the_hub_is_refused_before_its_weights_are_downloaded(
    project, folder, point_hub_at, tmp_path, fault
):
    change, cause = FAULTS[fault]
    change(folder)
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    with stand_ins.serving(stand_ins.hub({"acme/model": {"main": (files, {})}})) as url:
        point_hub_at(url)
        assert cause in project.json("check", "--set", "model=acme/model")["error"]
    assert not [path for path in (tmp_path / "hub").rglob("*") if path.suffix in (".bin", ".safetensors", ".gguf")]


@pytest.mark.parametrize("fault", ["t5", "more tokens"])
def test_a_run_and_pretraining_are_refused_alike(writing, folder, on_shared_prefect, fault):
    change, cause = FAULTS[fault]
    change(folder)
    writing.set(model=folder)
    found = writing.json("run")
    assert (found["exit_code"], cause in found["error"]) == (2, True)


def test_a_gguf_file_is_named_as_one(project):
    assert "GGUF format" in project.json("check", "--set", f"model={project.write('model.gguf', 'GGUF')}")["error"]


def test_a_template_that_is_only_in_chat_template_json_is_used(project, folder):
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "Preamble. " + tiny.CHATML}))
    assert not project.prepare(model=str(folder)).summary(1).examples[0].text.startswith("Preamble.")
    (folder / "chat_template.jinja").unlink()
    assert project.prepare(model=str(folder)).summary(1).examples[0].text.startswith("Preamble. <|im_start|>")


@pytest.mark.parametrize(("architecture", "is_said"), [("gpt_oss", True), ("qwen3_moe", False), ("llama", False)])
def test_check_says_if_the_experts_get_no_adapter(project, architecture, is_said):
    project.set(model=tiny.save_model(project.root / "base", architecture))
    assert any("get no adapter" in note for note in project.json("check")["notes"]) == is_said
