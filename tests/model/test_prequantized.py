"""Base models whose checkpoints are stored quantized."""

import json

import pytest
import tiny
import torch
from cards import run_example
from exported import Tuned
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from trials import Trial

from tunegate.methods.chat import usage
from tunegate.models.hardware import Device
from tunegate.registry.tunegate_chat import ChatModel


def declare(folder, settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": settings}))
    return folder


def bitsandbytes(folder, **options):
    settings = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.bfloat16}
    plain = tiny.save_model(folder.with_name("plain"), **options)
    AutoModelForCausalLM.from_pretrained(plain, quantization_config=BitsAndBytesConfig(**settings)).save_pretrained(
        folder
    )
    tiny.tokenizer().save_pretrained(folder)
    return folder


def fp8(folder, **options):
    weights = load_file(path := tiny.save_model(folder, "qwen3", **options) / "model.safetensors")
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        weights[f"{name}_scale_inv"] = torch.full([size // 32 for size in weights[name].shape], 1 / 256)
        weights[name] = (weights[name] * 256).to(torch.float8_e4m3fn)
    save_file(weights, path)
    return declare(folder, {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]})


def mxfp4(folder, **options):
    weights = load_file(path := tiny.save_model(folder, "gpt_oss", **options) / "model.safetensors")
    for name in [name for name in weights if name.endswith("_proj")]:
        experts, inputs, outputs = weights.pop(name).shape
        weights[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 121, dtype=torch.uint8)
    save_file(weights, path)
    return declare(folder, {"quant_method": "mxfp4", "modules_to_not_convert": ["self_attn", "router", "lm_head"]})


@pytest.mark.parametrize(
    ("save", "quantization"), [(bitsandbytes, "none"), (fp8, "none"), (mxfp4, "none"), (tiny.save_model, "nf4")]
)
def test_a_base_is_quantized_once_and_served_as_it_was_trained_on(project, save, quantization, monkeypatch):
    monkeypatch.setattr(Device, "quantization", lambda device, wanted: wanted.replace("auto", "nf4"))  # as on a GPU
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)  # it then has a less exact kernel
    base = save(project.root / "base")
    trial = Trial(project, model=str(base), train__max_steps=12).train()
    assert (trial.training.quantization, trial.loss("tuned") < trial.loss("base") - 1) == (quantization, True)

    served = ChatModel(trial.job.output)._model
    as_trained = trial.job.base.model_copy(update={"quantization": quantization})
    example = run_example(usage(str(trial.job.output), as_trained), {"base": base})
    trained, _ = trial.method.load(trial.served())
    tokens = torch.arange(20)[None]
    for model in (served, example["model"]):
        torch.testing.assert_close(model(tokens).logits, trained(tokens).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("save", [bitsandbytes, fp8, mxfp4])
def test_an_adapter_merges_into_the_dequantized_weights(tmp_path, save):
    tuned = Tuned(tmp_path, save=save)
    assert tuned.export(merged=True)["merged"].drift < 1e-4
    model, tokens = AutoModelForCausalLM.from_pretrained(tuned.output / "merged"), torch.arange(20)[None]
    assert not hasattr(model.config, "quantization_config")
    torch.testing.assert_close(model(tokens).logits, tuned.model(tokens).logits, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("settings", "overrides", "message"),
    [
        ({"quant_method": "awq", "bits": 4}, [], "as awq, which cannot be trained on here"),
        ({"quant_method": "gptq", "bits": 4}, [], "as gptq, which cannot be trained on here"),
        ({"quant_method": "exl2"}, [], "as exl2, which cannot be trained on here"),
        ({"bits": 4, "group_size": 64}, [], "as an unnamed format"),
        ({"quant_method": "fp8"}, ["model.quantization=nf4"], "cannot be quantized again"),
        ({"load_in_4bit": True}, ["model.quantization=none", "train.fsdp=true", "train.workers=2"], "be sharded"),
    ],
)
def test_a_format_that_cannot_work_is_refused_by_name_before_any_weights(project, settings, overrides, message):
    base = declare(tiny.save_model(project.root / "base"), settings)
    (base / "model.safetensors").unlink()
    project.set(model=f"{{id: {base}}}")
    refusal = project.json("check", *(f"--set={each}" for each in overrides))
    assert (refusal["exit_code"], message in refusal["error"]) == (2, True), refusal
