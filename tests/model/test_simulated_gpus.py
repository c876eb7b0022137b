"""The plans for real models on real GPUs, held against real passes on meta tensors."""

import random
from dataclasses import replace
from functools import cache, partial

import pytest
import torch
from peft import LoraConfig, get_peft_model
from shapes import SHAPES
from simulated_gpu import FLEX_SHARED_BYTES, SimulatedGpu

from tunegate.config.training import GrpoTrain, SftTrain
from tunegate.data.examples import Example
from tunegate.engine.completion import Choices, Completion, Request
from tunegate.engine.decoders import InTrees, State
from tunegate.engine.decoding import Job, advance, complete
from tunegate.engine.ragged import Ragged
from tunegate.engine.shared_base import SharedBase
from tunegate.fastpath.attention import flex_shared_bytes
from tunegate.fastpath.choice import choose_losses
from tunegate.fastpath.losses import Plain
from tunegate.inspection.forecast import Forecast, work_on
from tunegate.methods.chat.objectives import NextToken, TokenizedRecord
from tunegate.methods.chat.scoring import example_losses
from tunegate.models.base import Base
from tunegate.models.gpus import GPUS
from tunegate.models.hardware import WORKSPACE_BYTES
from tunegate.training.job import SizingJob
from tunegate.training.weights import _outside_the_text_model

LONGEST, ANSWER = 4000, 500
FLEX, BLOCKS = "fused (flex attention)", "fused (blocks attention)"
PLANS = {
    ("Llama-3.1-8B", "t4"): ("float16", FLEX, True, False),
    ("Llama-3.1-8B", "l4"): ("bfloat16", FLEX, True, True),
    ("Llama-3.1-8B", "h100"): ("bfloat16", FLEX, True, True),
    ("Qwen3-14B", "t4"): ("float16", FLEX, False, False),
    ("Qwen3-14B", "l4"): ("bfloat16", FLEX, True, False),
    ("Qwen3-14B", "h100"): ("bfloat16", FLEX, True, True),
    ("Gemma-3-4B", "t4"): ("float32", BLOCKS, True, False),
    ("Gemma-3-4B", "l4"): ("bfloat16", BLOCKS, True, True),
    ("Gemma-3-4B", "h100"): ("bfloat16", FLEX, True, True),
}
"""The precision and the path, and whether rows of 4,000 tokens fit, alone and beside an endpoint."""


@pytest.fixture(scope="module")
def job_of(tmp_path_factory):
    @cache
    def job(name, settings=SftTrain):
        (config := SHAPES[name]()).save_pretrained(folder := tmp_path_factory.mktemp("config"))
        base = Base(id=str(folder), revision="", quantization="auto", trust_remote_code=False)
        context = config.get_text_config().max_position_embeddings
        return SizingJob(base=base, settings=settings(), context=context, longest_answer=ANSWER, max_new_tokens=None)

    return job


def adapted(base):
    config = LoraConfig(target_modules="all-linear", exclude_modules=_outside_the_text_model(base), r=16)
    with torch.device("meta"):
        return get_peft_model(base, config)


def prompts(longest, row_tokens):
    """A full row: one long prompt, and short ones that branch off near its end, which block attention likes least."""
    draw = random.Random(0)
    first = draw.choices(range(1000), k=longest)
    return [first] + [[*first[:-100], 1000 + n, *first[-99:]] for n in range((row_tokens - longest) // 100)]


def examples(longest, row_tokens):
    """The first is trained nearly whole, as plain text is."""
    return [
        Example(tokens, [at >= (longest - 50 if number else 1) for at in range(longest)])
        for number, tokens in enumerate(prompts(longest, row_tokens))
    ]


def assert_estimated(estimate, counts, most=1.3):
    """The kernels' workspace is no tensor, so it cannot be seen here."""
    assert 1 <= (estimate - WORKSPACE_BYTES) / counts.peak_bytes <= most


@pytest.mark.parametrize(("model", "gpu"), PLANS)
def test_the_forecast(job_of, model, gpu):
    found = Forecast.of(job_of(model), GPUS[gpu], longest=LONGEST, step_tokens=8 * LONGEST)
    assert (found.precision, found.path, found.fits, found.fits_beside_endpoint) == PLANS[model, gpu]
    assert (found.longest_fitting_tokens >= LONGEST, found.refusal is None) == (found.fits, found.fits)
    assert not found.fits or found.peak_bytes < found.free_bytes


def test_the_rule_for_shared_memory_agrees_with_the_compiler():
    limits = {gpu.name: gpu.shared_memory for gpu in GPUS.values()}
    for (gpu, head_size, item), needed in FLEX_SHARED_BYTES.items():
        estimate = flex_shared_bytes(head_size, {2: torch.float16, 4: torch.float32}[item])
        assert (estimate <= limits[gpu]) == (needed <= limits[gpu])


def take_a_step(gpu, model, work):
    """Choose a path and train on a full row, as the training loop does."""
    budget, plan = work.budget, work.budget.plan(work.path)
    if plan.recompute:
        model.activation_checkpointing_enable({"use_reentrant": False})
    adapter = [weight for weight in model.train().parameters() if weight.requires_grad]
    batch = [TokenizedRecord(0, examples(budget.longest, plan.row_tokens)[: 2 if work.path == "plain" else None])]
    with gpu.counting() as checking:
        losses = (
            Plain("asked for")
            if work.path == "plain"
            else choose_losses(model, longest=budget.longest, row_tokens=plan.row_tokens)
        )
    adam = [torch.zeros_like(weight) for weight in adapter for _ in range(2)]
    for weight in adapter:  # as after a step's first pass
        weight.grad = torch.zeros_like(weight)
    with gpu.counting() as counts:
        for loss in NextToken(model, losses, SftTrain()).losses(batch):
            loss.backward()
    del adam
    model.zero_grad()
    assert losses.path == work.path
    assert checking.peak_bytes < counts.peak_bytes
    # The estimate adds the logits to a layer's attention scores, which on the plain path are both large.
    assert_estimated(budget.peak_bytes(work.path, plan), counts, 1.4 if work.path == "plain" else 1.3)
    return counts


@pytest.mark.slow
@pytest.mark.parametrize(("name", "card"), PLANS)
def test_a_run_stays_within_its_plan_on_the_longest_rows_that_it_keeps(job_of, monkeypatch, name, card):
    work = work_on(GPUS[card], job_of(name))
    work = work.up_to(min(work.longest_fitting(), 24_000))
    budget, path = work.scoring.budget, work.scoring.path
    plan = budget.plan(path)
    with SimulatedGpu(GPUS[card], monkeypatch) as gpu:
        model = adapted(gpu.load(SHAPES[name](), budget.device.dtype))
        training = take_a_step(gpu, model, work.training)
        losses = choose_losses(model.requires_grad_(False).eval(), longest=budget.longest, row_tokens=plan.row_tokens)
        with gpu.counting() as scoring:
            example_losses(model, losses, examples(budget.longest, plan.row_tokens))
        requests = [Request(prompt, 2) for prompt in prompts(budget.longest, plan.prompt_tokens)]
        with gpu.counting() as answering:  # which is what calibration does too
            complete(model, InTrees(plan.prompt_tokens, plan.cached_tokens), requests)
    assert_estimated(replace(budget, answers=0).peak_bytes(path, plan), scoring)
    assert_estimated(budget.peak_bytes(path, replace(plan, cached_tokens=2 * len(requests))), answering)
    assert training.math_attentions + scoring.math_attentions + answering.math_attentions == 0
    assert (training.waits, scoring.waits, answering.waits) == (0, 1, 2 * 2)
    assert training.operations / budget.size.layers < {"flex": 600, "blocks": 1000}[path]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "card"), [("Llama-3.1-8B", "h100"), ("Qwen3-14B", "h100"), ("Gemma-3-4B", "l4")])
def test_so_does_a_step_that_keeps_its_activations(job_of, monkeypatch, name, card):
    work = work_on(GPUS[card], job_of(name)).up_to(LONGEST).training
    assert not work.budget.plan(work.path).recompute
    with SimulatedGpu(GPUS[card], monkeypatch) as gpu:
        take_a_step(gpu, adapted(gpu.load(SHAPES[name](), work.budget.device.dtype)), work)


@pytest.mark.slow
@pytest.mark.parametrize(("path", "takes_math"), [("blocks", False), ("plain", True)])
def test_so_do_the_paths_that_a_t4_falls_back_to(job_of, monkeypatch, path, takes_math):
    work = replace(work_on(GPUS["t4"], job_of("Llama-3.1-8B")).up_to(1700).training, path=path)
    with SimulatedGpu(replace(GPUS["t4"], shared_memory=0), monkeypatch) as gpu:
        counts = take_a_step(gpu, adapted(gpu.load(SHAPES["Llama-3.1-8B"](), torch.float16)), work)
    assert bool(counts.math_attentions) == takes_math


@pytest.mark.slow
@pytest.mark.parametrize("card", GPUS)
def test_a_steps_rollouts_are_sampled_together_and_fit_at_their_full_length(job_of, monkeypatch, card):
    job = job_of("Llama-3.1-8B", partial(GrpoTrain, reward="exact_match", max_new_tokens=256))
    work = work_on(GPUS[card], job).up_to(300).training
    plan = work.budget.plan(work.path)
    requests = [Request([n // 8] * 300, 256, temperature=1) for n in range(64)]
    [(_, tree)] = InTrees(plan.prompt_tokens, plan.cached_tokens).batches(requests)
    jobs = [Job(Completion(request), state=State()) for request in requests]
    with SimulatedGpu(GPUS[card], monkeypatch) as gpu:
        model = adapted(gpu.load(SHAPES["Llama-3.1-8B"](), work.budget.device.dtype)).eval()
        advance(model, tree, {job: job.unread() for job in jobs})
        for job in jobs:
            job.completion.ids += [0] * 253
        advance(model, tree, {job: job.unread() for job in jobs})
        with gpu.counting() as counts:
            advance(model, tree, {job: job.unread() for job in jobs})
    assert all(job.completion.is_done for job in jobs)
    assert counts.peak_bytes + 12 * 16 * work.budget.size.adapter_parameters < work.budget.peak_bytes(work.path, plan)
    assert (counts.waits, counts.math_attentions) == (2, 0)


def decoding_pass(gpu, model, requests):
    """The counts of a pass in which each request writes one token."""
    decoder, jobs = Ragged(), [Job(Completion(request), state=State()) for request in requests]
    advance(model, decoder, {job: job.unread() for job in jobs})
    with gpu.counting() as counts:
        advance(model, decoder, {job: job.unread() for job in jobs})
    return counts


@pytest.mark.slow
@pytest.mark.parametrize(("name", "card"), [(name, card) for name, card in PLANS if card == "t4" or "Llama" in name])
def test_an_endpoint_with_a_full_cache_stays_within_its_plan(job_of, monkeypatch, name, card):
    found, dtype = (
        Forecast.of(job_of(name), GPUS[card], longest=1000, step_tokens=1000),
        work_on(GPUS[card], job_of(name)).scoring.budget.device.dtype,
    )
    lengths = [found.serving.cached_tokens // 2 * share // 136 for share in range(1, 17)] * 2
    with SimulatedGpu(GPUS[card], monkeypatch) as gpu:
        counts = decoding_pass(
            gpu, adapted(gpu.load(SHAPES[name](), dtype)).eval(), [Request([1] * n, 9) for n in lengths]
        )
    assert_estimated(found.serving.peak_bytes, counts)
    assert counts.math_attentions == 0


def test_a_pass_of_the_endpoint_costs_the_same_for_32_requests_as_for_4(monkeypatch):
    config = SHAPES["Llama-3.1-8B"]()
    config.num_hidden_layers = 2
    labels = Choices([[5, 6], [5, 7], [0, 0], [0, 8]])
    kinds = [{"temperature": 1, "top_p": 0.9}, {"constraint": labels}, {"alternatives": 3}, {}]
    requests = [Request([1] * (20 + n), 9, **kinds[n % 4]) for n in range(32)]
    with SimulatedGpu(GPUS["t4"], monkeypatch) as gpu:
        SharedBase(model := gpu.load(config, torch.float16).eval())
        few, many = (decoding_pass(gpu, model, requests[:count]) for count in (4, 32))
    assert (many.operations, many.waits, many.math_attentions) == (few.operations, 4, 0)
