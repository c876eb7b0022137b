import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from tunegate.engine import batching
from tunegate.engine.batching import Batcher
from tunegate.engine.choice import choose_decoder
from tunegate.engine.completion import Choices, Completion, Request, log_probability
from tunegate.engine.decoders import State
from tunegate.engine.decoding import Job
from tunegate.engine.ragged import Ragged
from tunegate.engine.shared_base import Adapter, SharedBase, adapts_experts
from tunegate.fastpath.families import FAMILIES

SYSTEM = list(range(10, 19))
PROMPTS = [[*SYSTEM, *range(30, 30 + length)] for length in (1, 4, 13)]
ONE_BY_ONE = {"lfm2", "qwen3_5_text", "bloom", "gpt_neo"}


def load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", **options).eval()


def answered(batcher, requests):
    batcher.jobs = (jobs := [Job(Completion(request)) for request in requests])[:]
    while batcher.jobs:
        batcher.run(batcher.next_pass())
    return [job.completion for job in jobs]


def with_adapter(folder, target, seed=0):
    torch.manual_seed(seed)
    tuned = get_peft_model(load(folder), LoraConfig(target_modules="all-linear", lora_alpha=3, init_lora_weights=False))
    tuned.save_pretrained(target)
    return tuned.eval()


@torch.no_grad()
def assert_greedy(reference, done):
    """Each token is the stock model's choice after the whole sequence, with the same log-probability."""
    prompt = done.request.prompt
    logprobs = reference(input_ids=torch.tensor([prompt + done.ids])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    assert done.ids == logprobs.argmax(-1).tolist()
    assert [token.logprob for token in done.tokens] == pytest.approx(logprobs.amax(-1).tolist(), abs=1e-4)


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_a_batch_answers_as_the_stock_model_does(architecture, tmp_path, monkeypatch):
    monkeypatch.setattr(batching, "_PASS_TOKENS", 7)  # so that prompts are read in pieces
    folder = tiny.save_model(tmp_path / "base", architecture)
    reference = with_adapter(folder, tmp_path / "adapter")
    if adapts_experts(tmp_path / "adapter"):
        model = reference
    else:
        base = SharedBase(model := load(folder))
        base.use(base.fit(Adapter.read(tmp_path / "adapter")))
    decoder = choose_decoder(model)
    assert isinstance(decoder, Ragged) == (architecture not in ONE_BY_ONE)
    for done in answered(Batcher(model, decoder, 1000), [Request(each, 9, shared=len(SYSTEM)) for each in PROMPTS]):
        assert len(done.ids) == 9
        assert_greedy(reference, done)


def test_adapters_share_a_base_and_each_reads_the_system_prompt_once(tiny_model, tmp_path):
    references = [with_adapter(tiny_model, tmp_path / str(seed), seed) for seed in (0, 1)]
    base, passes = SharedBase(model := load(tiny_model)), []
    model.register_forward_pre_hook(lambda _, args, given: passes.append(given["input_ids"].numel()), with_kwargs=True)
    adapters = [base.fit(Adapter.read(tmp_path / str(seed))) for seed in (0, 1)]
    batcher = Batcher(model, Ragged(), 1000, base.use)
    batcher.jobs = jobs = [Job(Completion(Request(p, 3, shared=9)), adapter) for p in PROMPTS for adapter in adapters]
    while batcher.jobs:
        batcher.run(batcher.next_pass())
    assert passes == [9, 9, 18, 18, 3, 3, 3, 3]
    for job in jobs:
        assert_greedy(references[adapters.index(job.adapter)], job.completion)


@pytest.mark.parametrize(("architecture", "is_half"), [("llama", False), *((each, True) for each in FAMILIES)])
def test_weights_are_packed_only_if_that_loses_nothing(tmp_path, architecture, is_half):
    folder = tiny.save_model(tmp_path, architecture)
    model, reference = (load(folder).bfloat16().float() if is_half else load(folder) for _ in range(2))
    SharedBase(model)
    can_pack = "fbgemm" in torch.backends.quantized.supported_engines
    assert hasattr(model.lm_head, "weight") == (not (is_half and can_pack))
    assert_greedy(reference, *answered(Batcher(model, choose_decoder(model), 1000), [Request(PROMPTS[2], 9)]))


def test_requests_wait_until_their_cache_fits(tiny_model):
    batcher = Batcher(load(tiny_model), Ragged(), cached_tokens=70)
    batcher.jobs, sizes = [Job(Completion(Request(SYSTEM, 11))) for _ in range(5)], []
    while batcher.jobs:
        sizes.append(len(chosen := batcher.next_pass()))
        batcher.run(chosen)
    assert sizes == [2] * 22 + [1] * 11


def test_a_seed_gives_the_same_answer_in_any_company(tiny_model):
    batcher = Batcher(load(tiny_model), Ragged(), 1000)

    def sample(*seeds, top_p=1):
        requests = (Request(SYSTEM, 12, temperature=2, seed=seed, top_p=top_p) for seed in seeds)
        return [done.ids for done in answered(batcher, requests)]

    one, two, free, other = sample(1, 2, None, None)
    assert sample(2) == [two]
    assert len({tuple(each) for each in (one, two, free, other)}) == 4
    assert sample(1, top_p=0) == [done.ids for done in answered(batcher, [Request(SYSTEM, 12)])]


@torch.no_grad()
def test_the_model_is_asked_only_where_the_choices_fork(tiny_model):
    model, answers, passes = load(tiny_model), [[5, 6, 7, 1], [5, 8, 9, 1]], []
    expected = model(input_ids=torch.tensor([[*SYSTEM, 5]])).logits[0, -1].log_softmax(-1)[[6, 8]]
    model.register_forward_pre_hook(lambda *given: passes.append(1))
    [done] = answered(Batcher(model, Ragged(), 1000), [Request(SYSTEM, 9, constraint=Choices(answers))])
    assert (done.ids, len(passes)) == (answers[expected.argmax()], 1)
    assert log_probability(done.tokens) == pytest.approx(expected.max().item(), abs=1e-4)


def answered_after(batcher, job):
    """The size of each pass until the job is done."""
    batcher.jobs.append(job)
    sizes = []
    while not job.completion.is_done:
        batcher.run(chosen := batcher.next_pass())
        sizes.append(sum(map(len, chosen.values())))
    return sizes


@pytest.mark.parametrize("shared", [0, 990], ids=["messages", "system prompts"])
def test_long_prompts_do_not_hold_up_a_short_one(tmp_path, shared):
    model = load(tiny.save_model(tmp_path, max_position_embeddings=2048))
    batcher = Batcher(model, Ragged(), 8000)  # which has room for five of them
    long = [Job(Completion(Request([n, *range(100, 199)] * 10, 2, shared=shared))) for n in range(20)]
    batcher.jobs = long[:]
    batcher.run(batcher.next_pass())
    sizes = answered_after(batcher, Job(Completion(Request([5, 6, 7], 3))))
    assert (len(sizes), max(sizes)) == (3, 3 + 64)
    assert len(answered_after(batcher, Job(Completion(Request([5, 6, 7], 3)), adapter="another"))) == 2 * 3
    assert len(answered_after(batcher, Job(Completion(Request(list(range(200)), 1))))) < 10
    while batcher.jobs:
        batcher.run(batcher.next_pass())
    for job in (long[0], long[-1]):
        assert_greedy(model, job.completion)


def test_a_long_system_prompt_is_read_once_also_if_its_first_reader_hangs_up(tmp_path):
    model, system = load(tiny.save_model(tmp_path, max_position_embeddings=2048)), list(range(100, 200)) * 5
    batcher = Batcher(model, Ragged(), 8000)
    first, *others = batcher.jobs = [Job(Completion(Request([*system, n], 1, shared=500))) for n in range(4)]
    batcher.run(batcher.next_pass())
    batcher.jobs.remove(first)
    assert sum(answered_after(batcher, Job(Completion(Request([*system, 9], 1, shared=500))))) == 500 + 4
    for job in others:
        assert_greedy(model, job.completion)


def test_small_requests_pass_a_large_one_and_do_not_starve_it(tiny_model):
    batcher, small = Batcher(load(tiny_model), Ragged(), cached_tokens=160), []
    first, second = (Job(Completion(Request([1] * 50, 40))) for _ in range(2))
    batcher.jobs = [first, second]
    for step in range(100):
        if step % 3 == 0:
            small.append(Job(Completion(Request([2, 3], 5))))
            batcher.jobs.append(small[-1])
        batcher.run(batcher.next_pass())
        if step == 20:
            assert (small[3].completion.is_done, second.state) == (True, None)
    assert second.completion.is_done


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "gpt_oss"])
def test_sequences_of_very_different_lengths_share_a_pass_and_a_pool(tmp_path, architecture):
    model, decoder = load(tiny.save_model(tmp_path, architecture, max_position_embeddings=2048)), Ragged()
    batcher, capacities = Batcher(model, decoder, 8000), []
    for lengths in ([3, 1400, 40, 300, 700, 41], [5, 9]):  # the second round gets the slots of the first
        requests = [Request([(n * length) % 250 for n in range(length)], 4 + length % 5) for length in lengths]
        for done in answered(batcher, requests):
            assert_greedy(model, done)
        capacities.append(decoder._pool._capacity)
    assert capacities[1] < capacities[0] / 4


def test_a_damaged_sequence_leaves_the_others_of_its_batch_alone(tiny_model):
    model, states = load(tiny_model), [State(), State()]
    model.get_input_embeddings().weight.data[99] = torch.nan
    damaged, sound = Ragged()(model, states, [[99, 5, 6], [5, 6]])[:, :99]
    assert (damaged.isnan().all(), sound.isfinite().all()) == (True, True)
