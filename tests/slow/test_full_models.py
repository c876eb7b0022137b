"""Pretraining and diffusion through the flow, the gate and the registry."""

import base64
import io
import json
import re
import shutil

import mlflow.pyfunc
import pytest
import stand_ins
import tiny
import tiny_pictures
from gguf import GGUFReader
from PIL import Image
from tensorboard_files import scalars
from transformers import AutoModelForCausalLM

import tunegate
from tunegate import InputError
from tunegate.registry.connection import connect, embedded_uri

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("on_shared_prefect", "quick_workers")]
QUESTION = {"role": "user", "content": "apple"}
TUNED = "  tuned:\n    start_from: topics\n    data: {source: answers.jsonl}\n    train: {epochs: 2}\n"


def as_mlflow_serves(project):
    return mlflow.pyfunc.load_model(connect(project.home).get_model_version_by_alias("topics", "champion").source)


def test_a_pretrained_model_is_beaten_under_another_tokenizer_shipped_and_fine_tuned(writing, monkeypatch):
    writing.set(split="{validation: 0.6}")
    first = writing.run(train__tensorboard=True, model__vocab_size=260)
    assert re.match(r"bits per byte fell from \S+ \(the untrained model\)", first.reasons[0])
    mirrored = list(scalars(writing.home.tensorboard / first.mlflow_run_id))
    tracked = connect(writing.home).get_metric_history(first.mlflow_run_id, "train/loss")
    assert [value for tag, _, value in mirrored if tag == "train/loss"] == pytest.approx([p.value for p in tracked])
    assert ("candidate/bits_per_byte", 0, pytest.approx(first.metrics["candidate"]["bits_per_byte"])) in mirrored

    writing.set(train="{max_steps: 60, batch_size: 8}", publish="{merged: true, gguf: f16}")
    second = writing.run()
    ours, theirs = second.metrics["candidate"], second.metrics["champion"]
    assert (second.outcome, theirs["bits_per_byte"]) == ("promoted", first.metrics["candidate"]["bits_per_byte"])
    assert ours["bits_per_byte"] < theirs["bits_per_byte"]
    exports = writing.home.exports / "current"
    assert GGUFReader(exports / "topics.f16.gguf").fields["llama.context_length"].contents() == 32
    assert "{{ .Prompt }}" in (exports / "Modelfile").read_text()

    model, tokenizer = tunegate.load("topics", config=writing.config)
    assert writing.invoke("export", "topics", "--out", str(writing.root / "out")).exit_code == 0
    exported = AutoModelForCausalLM.from_pretrained(writing.root / "out")
    assert (exported.lm_head.weight.equal(model.lm_head.weight), len(tokenizer)) == (True, 320)
    assert not any((writing.root / "out").glob("*.arrow"))
    written = writing.invoke("sample", "topics", "please tell", "--max-tokens", "50").stdout
    assert (
        written
        == f"please tell{as_mlflow_serves(writing).predict({'prompt': 'please tell', 'max_tokens': 50})['text']}\n"
    )
    assert "tunegate sample topics" in writing.invoke("chat", "topics", "-m", "Hello").stderr

    writing.write("answers.jsonl", tiny.free_text(160))
    writing.config.write_text(writing.config.read_text() + TUNED)
    tuned = tunegate.run("tuned", config=writing.config)
    assert (tuned.outcome, "(version 2 of topics)" in tuned.reasons[0]) == ("promoted", True)
    shutil.rmtree(writing.home.models.parent)  # as on a machine that has only the registry
    monkeypatch.setenv("MLFLOW_TRACKING_URI", embedded_uri(writing.home))
    assert mlflow.pyfunc.load_model("models:/tuned@champion").predict({"messages": [QUESTION], "max_tokens": 2})[
        "choices"
    ]
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    adapted, _ = tunegate.load("tuned", config=writing.config)
    assert adapted.get_input_embeddings().weight.equal(model.get_input_embeddings().weight)


def test_pretraining_continues_its_champion_unless_the_design_has_changed(writing):
    writing.set(start_from="champion", split="{validation: 0.6}")
    first = writing.run()
    writing.write("text.txt", tiny.prose(4000) + tiny.prose(500, seed=1))
    with pytest.raises(InputError, match="cannot be continued"):
        writing.run(model__layers=3)
    second = writing.run(train__learning_rate=0.003)
    assert (second.outcome, "(version 1)" in second.reasons[0]) == ("promoted", True)
    assert (second.path / "tokenizer.json").read_bytes() == (first.path / "tokenizer.json").read_bytes()
    assert writing.json("evaluate")["metrics"]["candidate"] == second.metrics["candidate"]


def test_a_diffusion_model_is_promoted_shown_served_and_defended(drawing, picture_parts, point_hub_at, monkeypatch):
    samples = "{every_steps: 100, steps: 4, prompts: [green]}"
    drawing.set(train=f"{{max_steps: 200, epochs: 99, batch_size: 8, learning_rate: 0.01, samples: {samples}}}")
    first = drawing.run()
    grids = connect(drawing.home).list_artifacts(first.mlflow_run_id, "samples")
    assert (first.outcome, [each.path[-7:] for each in grids]) == ("promoted", ["100.png", "200.png"])

    target = drawing.root / "green.png"
    assert drawing.invoke("sample", "topics", "green", "--out", str(target)).exit_code == 0
    served = base64.b64decode(as_mlflow_serves(drawing).predict({"prompt": "green"})["png"])
    assert Image.open(target).tobytes() == Image.open(io.BytesIO(served)).tobytes()
    for arguments, problem in {
        ("--out", str(target)): "exists already",
        ("--out", str(drawing.root / "images/new.png")): "is inside data.source",
        ("--out", str(drawing.root / "odd.png"), "--width", "9"): "multiples of 2",
        (): "needs a .png",
    }.items():
        refusal = drawing.invoke("sample", "topics", "green", *arguments)
        assert (refusal.exit_code, problem in refusal.stderr) == (2, True)

    account = stand_ins.Account()
    with stand_ins.serving(account.handler()) as url:
        point_hub_at(url)
        monkeypatch.setenv("HF_TOKEN", account.token)
        assert drawing.json("push").get("error") is None
    files = account.models["me/topics"].files
    assert ("library_name: diffusers" in files["README.md"].decode(), any("held" in name for name in files)) == (
        True,
        False,
    )
    for name, content in files.items():
        drawing.write(f"copy/{name}", content)
    exec(
        re.search(r"(?s)```python\n(.*)```", files["README.md"].decode())[1].replace(
            "me/topics", str(drawing.root / "copy")
        ),
        {},
    )

    with pytest.raises(InputError, match=r"measured on pixels.*on the latents of the VAE"):
        drawing.run(model__vae=str(picture_parts / "vae"))

    # The captions are of other pictures, and the champion's own pictures are gone from the folder and the cache.
    shutil.rmtree(drawing.root / "images")
    shutil.rmtree(drawing.home.cache)
    for number in range(100, 160):
        drawing.write(f"images/{number}.txt", tiny_pictures.picture(number + 1)[1])
        tiny_pictures.picture(number)[0].save(drawing.root / f"images/{number}.png")
    second = drawing.run()
    assert (second.outcome, "rows that it was judged on" in second.reasons[0]) == ("rejected", True)
    rows = re.findall(r"(?s)<tr>(.*?)</tr>", drawing.home.report.read_text())
    assert {row.count('src="data:image/png;base64,iVBOR') for row in rows} == {0, 3}
    assert json.loads((drawing.home.models / "active_adapter.json").read_text())["is_whole_model"]


def test_probe_measures_the_heaviest_bucket(drawing):
    tiny_pictures.write_folder(drawing.root / "mixed", 60, sizes=[(8, 8)] * 9 + [(16, 24)])
    found = drawing.json("probe", "--set", "data.source=mixed")
    assert (found["longest_tokens"], found["steps"]) == (96, 12)
