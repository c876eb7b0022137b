from dataclasses import replace
from functools import cache, partial
from itertools import product
from types import SimpleNamespace

import pytest
import torch
from gradients import adapted, batch, error_of, load
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from tunegate.data.examples import Example
from tunegate.fastpath import attention, choice, fused, kernels, recurrence
from tunegate.fastpath.attention import Blocks, Flex
from tunegate.fastpath.choice import choose_losses
from tunegate.fastpath.families import FAMILIES
from tunegate.fastpath.fused import Fused
from tunegate.fastpath.losses import Packed, Plain
from tunegate.fastpath.packing import cut, pack
from tunegate.models import memory
from tunegate.models.hardware import CPU, Device
from tunegate.models.size import Size

PATHS = pytest.mark.parametrize("path", [Fused, Packed])
SEQUENCES = st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=8), min_size=1, max_size=12)


def examples_of(sequences):
    return [Example(tokens, [False] + [True] * (len(tokens) - 1)) for tokens in sequences]


@pytest.mark.parametrize("architecture", [*FAMILIES, "gpt2", "gpt_oss"])
def test_the_fastest_path_is_chosen_and_equals_training_one_by_one(tmp_path, architecture):
    model = adapted(load(tmp_path, architecture))
    losses = choose_losses(model, longest=25, row_tokens=100)
    assert losses == (Fused if architecture in FAMILIES else Packed)(100)
    assert error_of(model, losses) < 2e-5


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        ("mistral", {"sliding_window": 70}),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}),
        ("gemma2", {}),
        ("lfm2", {"conv_bias": True, "layer_types": ["full_attention", "conv"]}),
        ("qwen3_5_text", {"layer_types": ["full_attention", "linear_attention"]}),
    ],
)
def test_the_fused_path_is_exact_over_many_blocks_and_chunks(tmp_path, monkeypatch, architecture, changes):
    monkeypatch.setattr(kernels, "_LEAST_CHUNK", 50)
    monkeypatch.setitem(memory.LOGITS_AT_ONCE, "cpu", 1)
    assert error_of(adapted(load(tmp_path, architecture, **changes)), Fused(1000), scale=10) < 2e-5


@PATHS
@pytest.mark.parametrize("row_tokens", [1, 30, 45, 1000])
def test_the_gradient_does_not_depend_on_how_a_step_is_cut(tmp_path, path, row_tokens):
    assert error_of(adapted(load(tmp_path, "mistral")), path(row_tokens)) < 2e-5


@PATHS
def test_a_path_is_exact_on_4_bit_weights(tmp_path, path):
    assert error_of(adapted(load(tmp_path, "llama", "nf4")), path(100)) < 2e-5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_fused_path_is_chosen_in_half_precision_and_4_bits_as_on_a_gpu(tmp_path, dtype):
    model = adapted(load(tmp_path, "qwen3", "nf4", Device("cpu", dtype)))
    assert choose_losses(model, longest=25, row_tokens=100) == Fused(100)
    assert error_of(model, Fused(100)) < 12 * torch.finfo(dtype).eps


def test_a_well_learnt_token_keeps_its_small_gradient_in_half_precision():
    weight = torch.randn(300, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    hidden, targets = (weight[:8] / 4).requires_grad_(), torch.arange(8)
    losses = kernels.token_losses(hidden, weight, targets)
    expected = torch.nn.functional.cross_entropy(hidden.double() @ weight.double().T, targets, reduction="none")
    found, slope = (torch.autograd.grad(each.sum(), hidden)[0].double() for each in (losses, expected))
    assert losses.max() < 0.1
    assert ((found - slope).norm(dim=1) / slope.norm(dim=1)).max() < 0.1


def kept_bytes(model, losses, examples):
    """What a pass keeps for its backward pass, besides the weights."""
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        results = losses(model, examples)
    assert results[0].requires_grad
    return sum(size for place, size in kept.items() if place not in {w.data_ptr() for w in model.parameters()})


@pytest.mark.parametrize(("architecture", "losses"), [("gemma3_text", Packed(100)), ("llama", Fused(100))], ids=str)
def test_a_path_is_exact_and_keeps_less_when_activations_are_recomputed(tmp_path, architecture, losses):
    model = adapted(load(tmp_path, architecture))
    before = kept_bytes(model, losses, batch())
    model.activation_checkpointing_enable({"use_reentrant": False})
    assert kept_bytes(model, losses, batch()) < before / 2
    assert error_of(model, losses) < 2e-5


def test_the_fused_path_keeps_about_what_its_plan_reckons_with(tmp_path):
    base, examples = load(tmp_path, "llama", num_hidden_layers=12), batch(10)
    budget, [row] = memory.Budget(Size.of(base.config), CPU, free=0, longest=1), pack(examples, 10**6)
    planned = budget._saved_bytes("blocks", len(row.tokens))
    assert kept_bytes(adapted(base), Fused(10**6), examples) == pytest.approx(planned, rel=0.25)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"swiglu": lambda gate, up: gate * up}, "changed the loss"),
        ({"swiglu_derivative": lambda gradient, gate, up: (gradient * up, gradient * gate)}, "changed the gradient"),
    ],
)
def test_a_wrong_kernel_is_noticed_at_run_time(tmp_path, monkeypatch, caplog, fault, reason):
    monkeypatch.setattr("tunegate.fastpath.fused.kernels", lambda compiled: kernels.Kernels(**fault))
    model = adapted(load(tmp_path, "llama"))
    assert (choose_losses(model, longest=25, row_tokens=100), reason in caplog.text) == (Packed(100), True)
    assert all(weight.grad is None for weight in model.parameters())


def test_the_check_sees_a_new_adapters_arithmetic_and_leaves_it_new(tmp_path, monkeypatch):
    model = get_peft_model(load(tmp_path, "llama"), LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))
    assert choose_losses(model, longest=25, row_tokens=100) == Fused(100)
    assert not any(weight.any() for name, weight in model.named_parameters() if "lora_B" in name)
    # The updates are added in this way, and only the fused path does so.
    monkeypatch.setattr(torch.Tensor, "addmm_", lambda self, a, b, alpha=None: self if alpha else self.add_(a @ b))
    assert choose_losses(model, longest=25, row_tokens=100) == Packed(100)


def test_another_activation_is_not_fused_even_where_the_check_is_coarse(tmp_path):
    base = load(tmp_path, "llama", device=Device("cpu", torch.bfloat16), hidden_act="gelu")
    assert choose_losses(base, longest=25, row_tokens=100) == Packed(100)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_a_kernel_that_fails_gives_way_to_the_next(tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(choice._ATTENTIONS, "cpu", choice._ATTENTIONS["cuda"])
    monkeypatch.setattr("tunegate.fastpath.attention._flex_kernel", lambda: flex_attention)
    base = load(tmp_path, "mistral")
    assert choose_losses(base.requires_grad_(False), longest=150, row_tokens=400) == Fused(400, Flex)
    assert choose_losses(adapted(base), longest=25, row_tokens=100) == Fused(100, Blocks)
    assert "does not support backward on CPU" in caplog.text


def test_flex_attention_visits_just_the_blocks_in_which_something_is_visible():
    [row] = pack([*batch(12), *batch(11)[:1], *examples_of([[300 + n] * 90 for n in range(6)])], 10**6)
    mask = Flex(row, None, torch.zeros(1)).mask
    needed = create_block_mask(mask.mask_mod, None, None, *mask.seq_lengths, device="cpu").to_dense()
    assert torch.equal(mask.to_dense(), needed)
    assert needed.sum() < torch.ones_like(needed).tril().sum() * 0.6


def test_block_attention_does_work_in_proportion_to_a_row_of_short_examples():
    def pairs(count):
        [row] = pack(examples_of([[0] * 30 + [1 + n] * 21 for n in range(count)]), 10**6)
        return sum(mask.numel() for mask in Blocks(row, None, torch.zeros(1))._masks) / len(row.tokens)

    assert pairs(400) < 1.1 * pairs(25)


@pytest.mark.parametrize(
    ("architecture", "reason"),
    [("bloom", "takes no position_ids"), ("gpt_neo", "changed the loss")],
)
def test_a_model_that_packing_would_change_takes_the_plain_path(tmp_path, caplog, architecture, reason):
    base = load(tmp_path, architecture)
    losses = choose_losses(base, longest=25, row_tokens=100)
    assert isinstance(losses, Plain)
    assert reason in caplog.text
    assert error_of(adapted(base), losses) < 2e-5


def test_layers_that_would_leak_are_never_packed_and_the_probe_alone_would_notice(tmp_path, monkeypatch):
    model = load(tmp_path, "lfm2")
    assert "conv layers would mix" in choose_losses(model, longest=25, row_tokens=100, may_fuse=False).reason
    monkeypatch.setattr(choice, "mixing_layers", lambda model: None)
    assert "changed the loss" in choose_losses(model, longest=25, row_tokens=100, may_fuse=False).reason


@pytest.mark.parametrize("block", [1, 4, 9])
def test_recurrent_states_are_handed_on_wherever_the_blocks_end(tmp_path, monkeypatch, block):
    monkeypatch.setattr(recurrence, "_BLOCK", block)
    assert error_of(adapted(load(tmp_path, "qwen3_5_text")), Fused(1000)) < 2e-5


def leaking(monkeypatch):
    """One node sees a node of another example."""
    sees = attention.sees
    monkeypatch.setattr(attention, "sees", lambda *row: lambda q, k: sees(*row)(q, k) | (k == q - 1))


def misplacing(monkeypatch):
    """The positions are a twentieth too far apart."""
    begin = fused._Pass.__init__
    monkeypatch.setattr(
        fused._Pass,
        "__init__",
        lambda own, path, m, t, x: begin(own, path, m, replace(t, depths_N=t.depths_N * 1.05), x),
    )


def misscaling(monkeypatch):
    """The gradient lacks a factor of the adapter's scale."""
    backward = kernels._Projection.backward

    def unscaled(ctx, *gradients):
        ctx.scales = [1] * len(ctx.scales)
        return backward(ctx, *gradients)

    monkeypatch.setattr(kernels._Projection, "backward", staticmethod(unscaled))


@pytest.mark.parametrize("quantization", ["none", "nf4"])
@pytest.mark.parametrize("fault", [leaking, misplacing, misscaling])
def test_the_check_fails_on_a_small_fault_also_in_bf16(tmp_path, monkeypatch, fault, quantization):
    base = load(tmp_path, "llama", quantization, Device("cpu", torch.bfloat16), num_hidden_layers=4)
    model = get_peft_model(base, LoraConfig(target_modules="all-linear", r=4, lora_alpha=5))
    before = {name: (weight.dtype, weight.data_ptr()) for name, weight in model.named_parameters()}
    assert choose_losses(model, longest=25, row_tokens=100) == Fused(100)
    fault(monkeypatch)
    assert not isinstance(choose_losses(model, longest=25, row_tokens=100), Fused)
    assert {name: (weight.dtype, weight.data_ptr()) for name, weight in model.named_parameters()} == before


def test_positions_that_scale_with_length_are_packed_only_below_that_length(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    base = load(tmp_path, "llama", rope_parameters=rope, max_position_embeddings=20)
    assert isinstance(choose_losses(base, longest=20, row_tokens=100), Fused)
    assert isinstance(choose_losses(base, longest=21, row_tokens=100), Plain)


def test_the_head_runs_only_where_a_token_is_trained(tmp_path):
    model, rows = load(tmp_path, "llama"), []
    model.lm_head.register_forward_hook(lambda module, inputs, output: rows.append(output.shape[1]))
    Packed(1000)(model, batch())
    predictors = {tuple(e.tokens[:at]) for e in batch() for at, trained in enumerate(e.trained) if trained}
    assert rows == [len(predictors)]


@given(SEQUENCES, st.integers(7, 100))
def test_a_row_holds_each_prefix_once_and_shows_a_token_only_its_own_past(sequences, row_tokens):
    examples = examples_of(sequences)
    rows = list(pack(examples, row_tokens))
    assert sorted(index for row in rows for index in row.paths) == list(range(len(examples)))
    for row in rows:
        prefixes = {tuple(sequences[index][:end]) for index in row.paths for end in range(1, len(sequences[index]))}
        assert len(row.tokens) == len(prefixes) <= row_tokens
        ends = row.subtree_ends()
        for index, path in row.paths.items():
            assert [row.tokens[node] for node in path] == sequences[index][:-1]
            for depth, node in enumerate(path):
                assert [other for other in range(node + 1) if node < ends[other]] == path[: depth + 1]
                assert row.depths[node] == depth


@given(SEQUENCES, st.integers(0, 30), st.integers(1, 3))
def test_passes_hold_each_unit_once_and_fit_a_row(sequences, row_tokens, size):
    examples = examples_of(sequences)
    units = [examples[start : start + size] for start in range(0, len(examples), size)]
    passes = cut(units, row_tokens)
    assert sorted(index for indexes in passes for index in indexes) == list(range(len(units)))
    for indexes in passes:
        [row] = pack([example for index in indexes for example in units[index]], 10**6)
        assert len(indexes) == 1 or len(row.tokens) <= row_tokens


@pytest.mark.parametrize(("row_tokens", "workers", "counts"), [(100, 1, [6, 6]), (200, 2, [6, 6]), (50, 2, [3] * 4)])
def test_passes_are_even_and_go_round_the_workers(row_tokens, workers, counts):
    units = [examples_of([[n] * 11]) for n in range(12)]
    assert list(map(len, cut(units, row_tokens, workers))) == counts


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text"])
def test_block_attention_is_exact_as_a_gpu_calls_it_and_never_passes_a_mask_with_grouped_keys(
    tmp_path, monkeypatch, architecture
):
    calls, stock = [], torch.nn.functional.scaled_dot_product_attention

    def noted(query, key, value, mask, **options):
        calls.append((query.shape[1] == key.shape[1], "enable_gqa" in options, mask.stride(-2) % 8))
        return stock(query, key, value, mask, **options)

    monkeypatch.setattr(attention, "_TAKES_GROUPED_KEYS", ())
    monkeypatch.setattr(
        attention, "functional", SimpleNamespace(scaled_dot_product_attention=noted, pad=torch.nn.functional.pad)
    )
    model = adapted(load(tmp_path, architecture))
    assert model.config.num_attention_heads > model.config.num_key_value_heads
    assert error_of(model, Fused(1000), 5) < 1e-4
    assert set(calls) == {(True, False, 0)}


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_is_kept_if_only_its_float32_kernel_does_not_fit_the_card(tmp_path, monkeypatch):
    def as_on_a_t4(query, *others, **options):
        if query.dtype == torch.float32:
            raise RuntimeError("out of resource: shared memory, Required: 81920, Hardware limit: 65536.")
        return flex_attention(query, *others, **options)

    monkeypatch.setitem(choice._ATTENTIONS, "cpu", choice._ATTENTIONS["cuda"])
    monkeypatch.setattr(attention, "_flex_kernel", lambda: as_on_a_t4)
    base = load(tmp_path, "llama", device=Device("cpu", torch.float16)).requires_grad_(False)
    assert choose_losses(base, longest=40, row_tokens=100) == Fused(100, Flex)
    misplacing(monkeypatch)
    assert not isinstance(choose_losses(base, longest=40, row_tokens=100), Fused)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_compiles_for_every_variant_that_a_model_with_two_kinds_of_layer_needs(monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    monkeypatch.setattr(attention, "_flex_kernel", cache(attention._flex_kernel.__wrapped__))
    torch.compiler.reset()
    for dtype, window, length, grad in product((torch.float32, torch.bfloat16), (None, 6), (20, 300), (True, False)):
        [row] = pack(examples_of([list(range(length))]), 1000)
        x = torch.randn(len(row.tokens), 2, 16, dtype=dtype)
        with torch.set_grad_enabled(grad):
            found = Flex(row, window, x)(x, x, x, 0.25)
        assert torch.allclose(found, Blocks(row, window, x)(x, x, x, 0.25), atol=0.05)


def test_the_check_of_a_long_example_is_short_and_still_meets_a_wide_window(tmp_path, monkeypatch):
    model, lengths = load(tmp_path, "mistral", sliding_window=4096, max_position_embeddings=2**15), []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: lengths.append(inputs[0].numel()))
    assert choose_losses(model, longest=20_000, row_tokens=20_000) == Fused(20_000)
    assert (max(lengths) < 1000, model.config.sliding_window) == (True, 4096)
    monkeypatch.setattr(fused, "windows", lambda model: [None] * model.config.num_hidden_layers)
    assert not isinstance(choose_losses(model, longest=20_000, row_tokens=600), Fused)
