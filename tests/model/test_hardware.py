import gc
import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from gradients import load
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, GptOssConfig, LlamaConfig, Qwen2Config, Qwen3MoeConfig

from tunegate import InputError
from tunegate.data.examples import Example
from tunegate.fastpath.fused import Fused
from tunegate.fastpath.losses import Plain
from tunegate.models import hardware, memory
from tunegate.models.hardware import CPU, Device, choose_device, container_headroom
from tunegate.models.size import Size

GIB = 2**30


@pytest.fixture(scope="module")
def seven_billion():
    return Size.of(LlamaConfig())


def plan(size, free, path="packed", **options):
    return memory.Budget(size, CPU, free * GIB, longest=512, rank=16, **options).plan(path)


def test_a_model_is_measured_without_its_weights(seven_billion):
    assert seven_billion.parameters == 6_738_415_616


def test_a_model_that_cannot_fit_is_refused_with_both_figures(seven_billion):
    with pytest.raises(InputError, match=r"(?s)needs about 2\d\.\d GiB and 16\.0 GiB is free.*quantization: nf4"):
        plan(seven_billion, 16)
    assert plan(seven_billion, 16, nf4=True).row_tokens > 0
    assert plan(seven_billion, 16, shards=4).row_tokens > 0


def test_less_memory_first_shortens_rows_and_then_recomputes(seven_billion):
    roomy, tight, tighter = (plan(seven_billion, free) for free in (64, 35, 29))
    assert roomy.row_tokens > tight.row_tokens >= 512
    assert (roomy.recompute, tight.recompute, tighter.recompute) == (False, False, True)
    assert plan(seven_billion, 35, "blocks").row_tokens > tight.row_tokens


QWEN_7B = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064}
QWEN_7B |= {"num_attention_heads": 28, "num_key_value_heads": 4}


@pytest.mark.parametrize("config", [Qwen2Config(**QWEN_7B), LlamaConfig()], ids=["qwen2.5-7b", "llama-2-7b"])
@pytest.mark.parametrize("path", ["flex", "blocks", "packed"])
def test_long_examples_train_and_short_ones_are_answered_many_at_once(config, path):
    gpu = memory.Budget(Size.of(config), Device("cuda", torch.bfloat16), 23 * GIB, longest=5000, nf4=True)
    assert replace(gpu, rank=16).plan(path).row_tokens >= 5000
    assert replace(gpu, longest=2048, answers=99, answer_tokens=512).plan(path).cached_tokens >= 16 * 512


@pytest.mark.parametrize("path", [Fused(999), Plain("asked for")], ids=str)
def test_the_estimate_covers_what_recurrent_layers_keep_for_the_backward_pass(path):
    sizes = {"hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 4, "vocab_size": 10, "head_dim": 32}
    config = AutoConfig.for_model("qwen3_5_text", **sizes, linear_num_key_heads=2, linear_num_value_heads=2)
    model = get_peft_model(AutoModelForCausalLM.from_config(config), LoraConfig(target_modules="all-linear", r=4))
    kept = {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        path(model, [Example([1] * 256, [False] + [True] * 255)])
    for weight in model.parameters():
        kept.pop(weight.data_ptr(), None)
    budget = memory.Budget(Size.of(config), CPU, 64 * GIB, longest=256, rank=4)
    estimate = budget.peak_bytes(path.path, memory.Plan(256, recompute=False)) - budget.held_bytes()
    assert 1 < estimate / sum(storage.nbytes() for storage in kept.values()) < 3


def test_a_mixtures_estimate_has_the_adapters_of_its_experts_and_leaves_those_unquantized():
    config = Qwen3MoeConfig(num_hidden_layers=2, num_attention_heads=32, head_dim=128)  # Qwen3-30B-A3B has 48
    size = Size.of(config)
    assert (size.adapts_experts, round(size.adapter_parameters * 16 * 24 / 1e6)) == (True, 997)
    assert not Size.of(GptOssConfig(num_hidden_layers=2)).adapts_experts
    with pytest.raises(InputError, match="nf4 does not quantize the experts"):
        plan(size, 4, nf4=True)
    with pytest.raises(InputError) as refusal:
        plan(size, 4)
    assert "nf4" not in str(refusal.value)


@pytest.mark.parametrize(
    ("flags", "library_agrees", "gain", "wanted", "dtype"),
    [
        ({"avx512_f": True}, True, 2, "auto", torch.float32),
        ({"amx_bf16": True}, True, 2, "auto", torch.bfloat16),
        ({"bf16": True}, True, 2, "auto", torch.bfloat16),
        ({"avx512_bf16": True}, True, 1.1, "auto", torch.float32),
        ({"avx512_bf16": True}, False, 2, "auto", torch.float32),
        ({"avx512_bf16": True}, True, 2, "fp32", torch.float32),
    ],
)
def test_a_cpu_trains_in_bf16_only_if_that_is_faster(monkeypatch, flags, library_agrees, gain, wanted, dtype):
    monkeypatch.setattr(hardware, "product_seconds", {torch.float32: gain, torch.bfloat16: 1}.get)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: flags)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: library_agrees)
    assert (hardware.training_device(wanted), choose_device()) == (Device("cpu", dtype), CPU)


@pytest.mark.parametrize(("resumed_in", "gain"), [("float32", 2), ("bfloat16", 1)])
def test_a_resumed_training_keeps_its_precision(monkeypatch, resumed_in, gain):
    monkeypatch.setattr(hardware, "product_seconds", {torch.float32: gain, torch.bfloat16: 1}.get)
    monkeypatch.setattr(hardware, "_cpu_has_bf16", lambda: True)
    assert hardware.training_device("auto", resumed_in).precision == resumed_in


@pytest.mark.parametrize(
    ("membership", "top", "limit", "usage", "cache"),
    [
        ("0::/pod/box", ".", "memory.max", "memory.current", "inactive_file"),
        (
            "3:cpu:/x\n4:memory:/pod/box",
            "memory",
            "memory.limit_in_bytes",
            "memory.usage_in_bytes",
            "total_inactive_file",
        ),
    ],
    ids=["v2", "v1"],
)
def test_the_limit_of_a_container_or_its_parent_counts_less_reclaimable_cache(
    tmp_path, membership, top, limit, usage, cache
):
    (tmp_path / "cgroup").write_text(membership)
    for folder, ceiling in (("pod", "1000"), ("pod/box", "max")):
        place = tmp_path / top / folder
        place.mkdir(parents=True)
        (place / limit).write_text(f"{ceiling}\n")
        (place / usage).write_text("700\n")
        (place / "memory.stat").write_text(f"anon 500\n{cache} 200\n")
    assert container_headroom(tmp_path, tmp_path / "cgroup") == [500]


def test_free_memory_is_the_least_of_the_machine_and_the_container(monkeypatch):
    monkeypatch.setattr(hardware, "container_headroom", lambda: [123])
    assert CPU.free_bytes() == 123


def test_a_gpu_that_is_listed_but_cannot_compute_is_not_used(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert choose_device() == CPU
    assert "a product on the GPU failed" in caplog.text


@pytest.mark.parametrize(("has_bf16", "dtype"), [(True, torch.bfloat16), (False, torch.float16)])
def test_a_gpu_that_computes_gets_half_precision_and_nf4(monkeypatch, has_bf16, dtype):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_bf16)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: SimpleNamespace(shared_memory_per_block_optin=7))
    monkeypatch.setattr(torch, "ones", lambda *shape, device: torch.zeros(shape))
    torch.backends.cuda.enable_cudnn_sdp(True)
    assert (choose_device(), torch.backends.cuda.cudnn_sdp_enabled()) == (Device("cuda", dtype), False)
    assert hardware.training_device("fp32").shared_memory == 7
    assert (choose_device().quantization("auto"), CPU.quantization("auto")) == ("nf4", "none")


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma4_text", {}),
        ("deepseek_v2", {}),
        ("hunyuan_v1_moe", {"moe_topk": [1, 2], "num_experts": 4, "head_dim": 64}),
    ],
)
def test_a_model_whose_layers_differ_or_whose_settings_are_unset_is_measured(family, changes):
    size = Size.of(AutoConfig.for_model(family, num_hidden_layers=2, **changes))
    assert (size.key_width > 0, size.linear_features > 0) == (True, True)


def test_4_bit_weights_are_gone_before_free_memory_is_measured(tmp_path):
    gc.disable()
    try:
        model = load(tmp_path, "llama", "nf4")
        weight = weakref.ref(model.model.layers[0].mlp.up_proj.weight)
        del model
        assert weight() is not None
        CPU.free_bytes()
        assert weight() is None
    finally:
        gc.enable()


def test_a_mac_has_bf16_instructions_and_no_onednn_and_trains_in_fp32(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"bf16": True})
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    monkeypatch.setattr(torch.ops, "mkldnn", SimpleNamespace())
    assert hardware.training_device("auto") == CPU
