"""Rows of thousands of tokens, which the default keeps as far as the context and the memory go."""

import json

import pytest
import tiny
import zygote
from shapes import SHAPES

from tunegate import InputError
from tunegate.models.gpus import GPUS
from tunegate.pipeline.fingerprint import RunPlan
from tunegate.pipeline.prepare import prepare

LITTLE_MEMORY = """
from tunegate.models import hardware
hardware.Device.free_bytes = lambda _: hardware.WORKSPACE_BYTES + 2**27
"""


def long_rows(*lengths):
    return [{"prompt": f"{n} " + "apple " * words, "completion": "fruit"} for n, words in enumerate(lengths)]


@pytest.fixture
def wide(project):
    """The project, on a model with a context of 32,768 tokens."""
    project.set(model=tiny.save_model(project.root / "base", max_position_embeddings=2**15))
    return project


def test_rows_are_kept_up_to_the_context(wide):
    wide.write("data/long.jsonl", long_rows(4000, 30_000, 40_000))
    examples = wide.prepare().examples
    assert (examples.longest() > 30_000, examples.account.rows.dropped.get("too_long")) == (True, 1)
    assert wide.prepare(data__max_length=1024).examples.account.rows.dropped["too_long"] == 3


def test_a_run_drops_only_the_rows_that_the_memory_cannot_hold(wide, quick_workers, on_shared_prefect, monkeypatch):
    wide.write("data/long.jsonl", long_rows(1500, 30_000))
    monkeypatch.setenv(zygote.PRELUDE, LITTLE_MEMORY)
    wide.run(train__max_steps=1)
    [dropped] = map(json.loads, wide.home.dropped.read_text().splitlines())
    assert (dropped["source"], dropped["line"], dropped["reason"]) == ("data/long.jsonl", 2, "too_long")


def test_too_many_such_rows_are_refused_for_the_memory(wide):
    wide.write("data/long.jsonl", long_rows(*[3000] * 60))
    with pytest.raises(InputError, match=r"(?s)memory holds examples of up to 2,048 tokens.*60 too_long"):
        prepare(wide.pipeline(), longest_fitting=lambda job: 2500)


@pytest.mark.parametrize(("settings", "fitting"), [({"data__max_length": 9000}, 2500), ({}, 500)])
def test_no_row_goes_for_the_memory_under_a_set_limit_or_if_the_model_itself_is_too_large(wide, settings, fitting):
    wide.write("data/long.jsonl", long_rows(3000))
    assert prepare(wide.pipeline(**settings), longest_fitting=lambda job: fitting).examples.longest() > 3000


def test_short_rows_need_no_worker(wide):
    assert prepare(wide.pipeline(), longest_fitting=lambda job: pytest.fail("asked")).examples.longest() < 100


def test_the_default_has_a_fingerprint_of_its_own_once_a_row_is_long(wide):
    def is_as_with_1024():
        plans = [RunPlan.of(wide.pipeline(**each), wide.ingest()) for each in ({}, {"data__max_length": 1024})]
        return plans[0].training_fingerprint == plans[1].training_fingerprint

    assert is_as_with_1024()
    wide.write("data/long.jsonl", long_rows(2000))
    assert not is_as_with_1024()


@pytest.fixture
def llama(project):
    """The project, on a folder with Llama-3.1-8B's configuration and no weights."""
    SHAPES["Llama-3.1-8B"]().save_pretrained(folder := project.root / "llama")
    tiny.tokenizer().save_pretrained(folder)
    project.set(model=folder)
    return project


@pytest.mark.parametrize("card", GPUS)
def test_probe_plans_for_a_gpu_that_is_not_here(llama, card):
    llama.write("data/long.jsonl", long_rows(4000))
    found = llama.json("probe", "--device", card)
    precision = "float16" if card == "t4" else "bfloat16"
    assert (found["fits"], found["precision"], found["path"]) == (True, precision, "fused (flex attention)")
    assert (found["longest_tokens"] > 4000, 6 * 2**30 < found["peak_bytes"] < GPUS[card].memory) == (True, True)


def test_probe_says_what_would_make_a_model_fit(llama):
    unquantized = ("--device", "T4", "--set", "model.quantization=none")
    assert llama.json("probe", *unquantized)["fits"] is False
    assert "set model.quantization: nf4" in llama.invoke("probe", "topics", *unquantized).stdout
    assert "this GPU has no bf16" in llama.json("probe", "--device", "t4", "--set", "train.precision=bf16")["error"]


@pytest.mark.parametrize(("count", "fits"), [(1, True), (60, False)])
def test_probe_drops_rows_for_that_gpus_memory_as_a_run_would(llama, count, fits):
    llama.write("data/long.jsonl", long_rows(*[15_000] * count))
    found = llama.json("probe", "--device", "t4")
    assert (found["fits"], found["longest_tokens"] > 15_000) == (fits, not fits)
