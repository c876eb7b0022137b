"""The shipped examples on the real model, which is downloaded."""

import json

import llama_cpp
import pytest
from projects import Project
from transformers import AutoTokenizer

pytestmark = pytest.mark.slow
UNSEEN = {
    "It has been a fortnight and my parcel still hasn't come.": "track_order",
    "Please cancel the order I made last night.": "cancel_order",
    "The sweater is too small, how can I send it back?": "return_item",
    "The vase was cracked when I opened the box.": "damaged_item",
    "You charged my card two times.": "billing_problem",
    "I forgot my password and cannot sign in.": "account_access",
    "I moved house, please ship to my new address.": "change_address",
    "Is this rucksack available in red?": "product_question",
}


def test_the_example_is_promoted_routes_new_messages_also_in_llama_cpp_and_is_then_skipped(tmp_path, on_shared_prefect):
    project = Project(tmp_path)

    def run():
        result = project.cli("run", "support", "--json")
        return result.returncode, *map(json.loads(result.stdout).get, ("outcome", "version", "champion"))

    assert project.cli("init").returncode == 0
    assert not any(message in (tmp_path / "examples" / "support.csv").read_text() for message in UNSEEN)
    assert run() == (0, "promoted", 1, 1)
    assert project.cli("chat", "support", typed="\n".join(UNSEEN)).stdout.split() == list(UNSEEN.values())

    assert project.cli("export", "support", "--format", "gguf", "--out", "support.gguf").returncode == 0
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / ".tunegate/models/support/versions/1")
    with llama_cpp.serving(tmp_path / "support.gguf") as server:
        assert list(map(server.tokenize, llama_cpp.MIXED)) == list(map(tokenizer.encode, llama_cpp.MIXED))
        replies = [server.chat([{"role": "user", "content": message}])["choices"][0] for message in UNSEEN]
    assert [(each["message"]["content"], each["finish_reason"]) for each in replies] == [
        (answer, "stop") for answer in UNSEEN.values()
    ]

    assert run() == (0, "skipped", 1, 1)


def test_the_demo_turns_new_messages_into_json_and_classifies_them(tmp_path, on_shared_prefect):
    project = Project(tmp_path)
    assert project.cli("init", "--example", "extract").returncode == 0
    for name in ("tickets", "support"):
        assert json.loads(project.cli("run", name, "--json").stdout)["outcome"] == "promoted"
    typed = "The lamp from order 5512 flickers.\nPlease cancel order 8046.\nI forgot my password."
    assert list(map(json.loads, project.cli("chat", "tickets", typed=typed).stdout.splitlines())) == [
        {"order": "5512", "item": "lamp"},
        {"order": "8046", "item": None},
        {"order": None, "item": None},
    ]
    assert project.cli("chat", "support", typed=typed).stdout.split()[1:] == ["cancel_order", "account_access"]
