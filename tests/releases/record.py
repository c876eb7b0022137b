"""Records this release's public surface, and a small project that it has worked on. Run by `make release-record`."""

import json
import os
import sys
import tarfile
import tempfile
import time
from contextlib import chdir
from importlib.metadata import version
from pathlib import Path
from unittest.mock import patch

import bookings
import httpx
import surface
import tiny
import tiny_pictures
import zygote
from endpoints import endpoint
from projects import Project
from stand_ins import ChatModel

import tunegate
from tunegate.config.loading import Config
from tunegate.flows.launch import embedded_server
from tunegate.store.exchanges import Exchange
from tunegate.store.home import Home
from tunegate.store.traffic import Traffic

PIPELINES = """\
defaults:
  gate: {confidence: null}
pipelines:
  topics:
    model: ./base
    data: {source: rows.csv, system_prompt: Name the topic.}
    train: {max_steps: 6, learning_rate: 0.01, lora: {rank: 2}}
  liked:
    method: dpo
    start_from: topics
    data: {source: pairs.jsonl}
    split: {validation: 0.3}
    gate: {likelihood_drop: null}
  writer:
    method: pretrain
    model: {width: 16, layers: 1, heads: 2, context: 16, vocab_size: 280}
    data: {source: text.txt}
    train: {max_steps: 20, batch_size: 8}
  painter:
    method: diffusion
    model: {width: 16, layers: 1, heads: 2, context: 8, text_encoder: ./parts/encoder}
    data: {source: images}
    train: {epochs: 5, batch_size: 8, samples: false}
  thumbs:
    method: kto
    start_from: topics
    data: {source: thumbs.jsonl}
    train: {beta: 0.1, learning_rate: 0.003}
    gate: {likelihood_drop: null}
  rewarded:
    method: grpo
    model: ./base
    data: {source: asked.jsonl}
    train: {reward: "reward.py:vowels", max_new_tokens: 4, max_steps: 20, learning_rate: 0.01, lora: {rank: 2}}
  searched:
    model: ./base
    data: {source: rows.csv}
    train: {lora: false, max_steps: 12, candidates: [{learning_rate: 0.01}, {learning_rate: 0.00001}]}
  student:
    model: ./base
    data:
      source: [asked.jsonl, {feedback: true}]
      teacher: {url: TEACHER, model: big, max_requests: 1}
    train: {epochs: 12, learning_rate: 0.01, lora: {rank: 4}}
    gate: {confidence: 0.95}
    split: {validation: 0.3}
    endpoint: {log: true}
  sorter:
    method: classify
    model: ./encoder
    data: {source: labels.csv}
    endpoint: {log: true}
  tagger:
    method: classify
    model: ./encoder
    data: {source: sets.jsonl}
  booker:
    model: ./base
    data: {source: bookings.jsonl}
    train: {max_steps: 150, learning_rate: 0.01, lora: {rank: 4}}
    split: {validation: 0.2}
  router:
    method: classify
    model: ./encoder
    data: {source: {traffic: true}, redact: [email]}
    endpoint:
      fallback: {url: TEACHER, model: big}
"""
NAMES = (
    "topics",
    "liked",
    "writer",
    "painter",
    "thumbs",
    "rewarded",
    "searched",
    "sorter",
    "tagger",
    "booker",
    "student",
    "router",
)
_MADE_AGAIN = ("cache", "locks", "logs", "vae", "__pycache__")


def work_on(project, teacher):
    small = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 4}
    tiny.save_model(project.root / "base", **small)
    tiny_pictures.save_parts(project.root / "parts")
    tiny_pictures.write_folder(project.root / "images", 30)
    free_text = [row | {"completion": f"{row['completion']} {at}"} for at, row in enumerate(tiny.pairs(80))]
    tiny.write_csv(project.root / "rows.csv", free_text)
    project.write("pairs.jsonl", [row | {"rejected": "old"} for row in tiny.preferences(140)[80:]])
    project.write("text.txt", tiny.prose(4000))
    project.write("thumbs.jsonl", tiny.thumbs(200)[280:])
    project.write("asked.jsonl", [{"prompt": row["prompt"]} for row in tiny.pairs(200)])
    tiny.save_encoder(project.root / "encoder")
    tiny.write_csv(project.root / "labels.csv", tiny.pairs(160))
    pairs = zip(tiny.pairs(160), tiny.pairs(160, seed=1), strict=True)
    both = [
        {"prompt": f"{a['prompt']} {b['prompt']}", "completion": sorted({a["completion"], b["completion"]})}
        for a, b in pairs
    ]
    project.write("sets.jsonl", both)
    project.write("bookings.jsonl", bookings.rows(200))
    project.write("reward.py", tiny.REWARD)
    project.write("pipelines.yaml", PIPELINES.replace("TEACHER", teacher.settings["url"]))

    assert (first := project.run()).outcome == "promoted", first.reasons
    assert project.run(train__max_steps=1).outcome == "rejected"
    assert project.json("promote", "2", "--reason", "To try it.")["champion"] == 2
    assert project.json("rollback", "--reason", "It was worse.")["champion"] == 1
    assert project.run(train__max_steps=50, gate__approval="manual").outcome == "challenger"
    for name in NAMES[1:-2]:
        outcome = tunegate.run(name, config=project.config)
        assert outcome.outcome == "promoted", (name, outcome.reasons)
    teach_a_student(project)
    take_over(project)
    return {name: json.loads(project.invoke("history", name, "--json").stdout) for name in NAMES}


def teach_a_student(project):
    """Leaves a teacher's answers, a correction, calibrated labels and an undecided version.

    The file's cap of one request refuses any later run that has lost the answers, before it asks for them.
    """

    def run(overrides):
        return tunegate.run("student", config=project.config, overrides=overrides)

    traffic = Traffic.of(Config(project.config).pipeline("student"))
    chat, answer = {"messages": [{"role": "user", "content": "a ripe apple"}]}, {"role": "assistant", "content": "old"}
    traffic.record(Exchange(id="first", at=time.time(), version=1, chat=chat, answer=answer, confidence=0.5))
    traffic.add_feedback({"first": ("fruit", None)})
    assert (first := run({"data.teacher.max_requests": 200})).outcome == "promoted", first.reasons
    assert any(run({"train.learning_rate": rate}).undecided for rate in (0.0101, 0.0099, 0.0102, 0.0098))


def take_over(project):
    """Leaves a fallback's answers, masked and partly sampled, and a champion with its proof."""
    with endpoint(project, names=["router"]) as served:
        for at, row in enumerate(tiny.pairs(700)):
            served.ask(row["prompt"] + " ana@example.com" * (at == 0), "router")
    assert (first := tunegate.run("router", config=project.config)).outcome == "promoted", first.reasons


def pack(project, target):
    def anonymous(member):
        member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
        return None if Path(member.name).name in _MADE_AGAIN else member

    with tarfile.open(target, "w:xz") as archive:
        archive.add(project.root, ".", filter=anonymous)


def deployments(project, prefect_url):
    """As `tunegate deploy` stores them on the server."""
    api = httpx.Client(base_url=prefect_url)
    api.post("/work_pools/", json={"name": "recorded", "type": "process"}).raise_for_status()
    with patch.dict(os.environ, MLFLOW_TRACKING_URI="http://127.0.0.1:9"):
        assert project.invoke("deploy", "--work-pool", "recorded").exit_code == 0
    stored = api.post("/deployments/filter", json={}).raise_for_status().json()
    fields = ("name", "entrypoint", "job_variables")
    return sorted(({field: each[field] for field in fields} for each in stored if each["name"] == "liked"), key=str)


def main():
    folder = Path(__file__).with_name(version("tunegate"))
    if folder.exists():
        sys.exit(f"{folder} exists, and a record is never rewritten. Raise the version in pyproject.toml, and install.")
    with (
        tempfile.TemporaryDirectory(prefix="release-") as root,
        chdir(root),  # MLflow notes the working folder
        tempfile.TemporaryDirectory() as elsewhere,
        embedded_server(Home(Path(elsewhere), "")) as url,
        patch.dict(os.environ, PREFECT_API_URL=url),
        zygote.running() as address,
        zygote.in_use(address),
        ChatModel(lambda messages: tiny.topic_of(messages[-1]["content"])).serving() as teacher,
        patch("socket.gethostname", lambda: "host"),
        patch("getpass.getuser", lambda: "user"),
    ):
        project = Project(Path(root))
        histories = work_on(project, teacher)
        folder.mkdir()
        pack(project, folder / "project.tar.xz")
        left_behind = {"deployments": deployments(project, url)}
    (folder / "work_in_progress.json").write_text(json.dumps(left_behind, indent=1) + "\n")
    (folder / "histories.json").write_text(json.dumps(histories, indent=1) + "\n")
    (folder / "surface.txt").write_text("".join(f"{line}\n" for line in surface.lines()))


if __name__ == "__main__":
    main()
