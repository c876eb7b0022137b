"""The engines in other processes, against the builtin one. llama.cpp is real, and vLLM a stand-in."""

from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
import tiny
from endpoints import endpoint
from projects import wait_for
from servers import have_ended, running
from versions import add_version, rambling
from vllm_stand_in import Vllm

from tunegate.errors import InputError
from tunegate.export.gguf.serving import write_base
from tunegate.models.base import Base
from tunegate.models.hardware import Device
from tunegate.registry.version import KNOWN_SCORES
from tunegate.serving.engines import llama_cpp as llama_engine

BODY = {"model": "topics", "messages": [{"role": "user", "content": "a"}], "max_tokens": 1}


def answers(served):
    label = served.ask("1 2 some pear horse", model="topics@1")
    scored = served.ask(model="topics@1", logprobs=True)
    free = served.ask(model="topics@2", max_tokens=16, logprobs=True, top_logprobs=2)
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in served.ask(max_tokens=16, stream=True))
    entries = free.choices[0].logprobs.content + scored.choices[0].logprobs.content
    figures = [label.confidence, *(each.logprob for entry in entries for each in (entry, *entry.top_logprobs))]
    texts = [(each.choices[0].message.content, each.choices[0].finish_reason, each.usage) for each in (label, free)]
    return [*texts, streamed], figures


@pytest.fixture
def expected(promoted):
    add_version(promoted, "promoted", change=rambling)
    with endpoint(promoted) as served:
        return answers(served)


def test_vllm_loads_and_unloads_adapters_and_survives_a_restart(promoted, expected, tiny_model):
    with (vllm := Vllm(tiny_model)).serving() as url:
        promoted.set(endpoint=f"{{engine: {{vllm: '{url}/v1/'}}}}")
        with endpoint(promoted) as served:
            assert answers(served) == (expected[0], pytest.approx(expected[1], abs=1e-3))
            assert sorted(name[:8] for name in vllm.adapters) == ["topics@1", "topics@2"]
            vllm.adapters.clear()
            assert served.say(model="topics@1") == "fruit"
            vllm.cut_after = 3
            with pytest.raises(openai.InternalServerError, match="broke off"):
                served.ask()
            with pytest.raises(openai.APIError, match="broke off"):
                list(served.ask(stream=True))
        assert vllm.adapters == {}

        vllm.root = "acme/another-model"
        with (
            endpoint(promoted) as served,
            pytest.raises(openai.InternalServerError, match="has the model acme/another"),
        ):
            served.ask()


def test_vllms_own_context_holds_and_its_refusal_is_the_clients(promoted, tiny_model):
    add_version(promoted, "promoted", change=rambling)
    with (vllm := Vllm(tiny_model)).serving() as url:
        vllm.max_model_len = 48
        promoted.set(endpoint=f"{{engine: {{vllm: '{url}'}}}}")
        with endpoint(promoted) as served:
            reply = served.ask()
            assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (48, "length")
            with pytest.raises(openai.BadRequestError, match="the model reads 48"):
                served.ask("apple " * 40)
            vllm.max_model_len = 40
            with pytest.raises(openai.BadRequestError, match="maximum context length is 40"):
                served.ask()


def test_vllm_with_another_base_of_the_same_name_is_refused_also_after_a_restart(promoted, tiny_model):
    other = tiny.save_model(promoted.root / "revised", seed=1)
    with (vllm := Vllm(tiny_model)).serving() as url:
        promoted.set(endpoint=f"{{engine: {{vllm: '{url}'}}}}")
        with endpoint(promoted) as served:
            assert served.say() == "fruit"
            vllm.base, vllm.adapters = other, {}
            with pytest.raises(openai.InternalServerError, match="does not compute the model that was judged"):
                served.ask()


@pytest.mark.slow
def test_an_adapter_that_was_judged_in_nf4_is_not_served_on_an_unquantized_base(
    project, tiny_model, on_shared_prefect, quick_workers
):
    project.run(model__quantization="nf4")
    add_version(project, "rejected", change=lambda folder: (folder / KNOWN_SCORES).unlink())  # as 0.2.0 stored it
    with Vllm(tiny_model).serving() as url:
        project.set(endpoint=f"{{engine: {{vllm: '{url}'}}}}")
        with endpoint(project) as served:
            with pytest.raises(openai.InternalServerError, match="with --quantization bitsandbytes"):
                served.ask()
            with pytest.raises(openai.NotFoundError, match="has no scores by which"):
                served.ask(model="topics@2")


def test_a_base_that_does_not_fit_in_memory_is_not_converted_for_llama_cpp(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(Device, "free_bytes", lambda device: 2**20)
    base = Base(id=str(tiny_model), revision="", quantization="none", trust_remote_code=False)
    with pytest.raises(InputError, match=r"Converting the model for llama\.cpp needs at least"):
        write_base(tmp_path / "base.gguf", base)


def servers():
    return [each for each in running("llama-server", psutil.Process().children()) if not have_ended([each])]


@pytest.mark.slow
def test_llama_cpp_is_never_given_more_than_its_cache_holds(promoted, monkeypatch):
    monkeypatch.setattr(llama_engine, "_CONTEXT", 768)
    add_version(promoted, "promoted", change=rambling)
    promoted.set(endpoint="{engine: llama.cpp}")
    with endpoint(promoted) as served:
        replies = list(ThreadPoolExecutor(8).map(lambda n: served.ask(f"{n} " * 40), range(8)))
    assert sum(reply.usage.total_tokens for reply in replies) > 2 * 768


@pytest.mark.slow
def test_where_it_has_a_gpu_llama_cpp_runs_one_server_for_all_adapters(promoted, expected, monkeypatch):
    assert not llama_engine.has_gpu()
    monkeypatch.setattr(llama_engine, "has_gpu", lambda: True)
    promoted.set(endpoint="{engine: llama.cpp}")
    with endpoint(promoted) as served:
        begun = served.ask(stream=True, max_tokens=100)
        text = next(begun).choices[0].delta.content
        assert answers(served) == (expected[0], pytest.approx(expected[1], abs=0.03))  # which loads version 1 too
        assert text + "".join(each.choices[0].delta.content or "" for each in begun) == served.say(max_tokens=100)
        assert len(started := servers()) == 1
    assert have_ended(started)


@pytest.mark.slow
def test_llama_cpp_answers_alike_is_restarted_and_ends_with_the_endpoint(promoted, expected):
    promoted.set(endpoint="{engine: llama.cpp}")
    with endpoint(promoted) as served:
        assert answers(served) == (expected[0], pytest.approx(expected[1], abs=0.03))
        sampled = [served.say(max_tokens=12, temperature=1.5, seed=seed) for seed in (1, 1, 2)]
        assert sampled[0] == sampled[1] != sampled[2]
        assert len(list(promoted.home.gguf_bases.glob("*.gguf"))) == 1
        for each in servers():
            each.kill()
        wait_for(servers, 60)
        wait_for(lambda: served.http.post("/v1/chat/completions", json=BODY).is_success, 60)
        started = servers()
    assert have_ended(started)
