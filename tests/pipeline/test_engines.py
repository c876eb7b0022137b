"""The engines in other processes, against the builtin one. llama.cpp is real, and vLLM a stand-in."""

import openai
import psutil
import pytest
from endpoints import endpoint
from projects import wait_for
from servers import have_ended, running
from versions import add_version, rambling
from vllm_stand_in import Vllm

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


@pytest.mark.slow
def test_llama_cpp_answers_alike_is_restarted_and_ends_with_the_endpoint(promoted, expected):
    def servers():
        return [each for each in running("llama-server", psutil.Process().children()) if not have_ended([each])]

    promoted.set(endpoint="{engine: llama.cpp}")
    with endpoint(promoted) as served:
        assert answers(served) == (expected[0], pytest.approx(expected[1], abs=0.03))
        sampled = [served.say(max_tokens=12, temperature=1.5, seed=seed) for seed in (1, 1, 2)]
        assert sampled[0] == sampled[1] != sampled[2]
        assert len(list(promoted.home.gguf_bases.iterdir())) == 1
        for each in servers():
            each.kill()
        wait_for(servers, 60)
        wait_for(lambda: served.http.post("/v1/chat/completions", json=BODY).is_success, 60)
        started = servers()
    assert have_ended(started)
