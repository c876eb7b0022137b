"""Versions that are copies of the first adapter, in a real registry."""

import json
import shutil
import uuid

import torch
from safetensors.torch import load_file, save_file

from tunegate.answers.labels import Labels
from tunegate.registry.connection import connect
from tunegate.registry.registry import Registry
from tunegate.registry.run import Owner, Run
from tunegate.registry.version import KNOWN_SCORES, REPORT, GateResult, VersionFolder
from tunegate.store.process import Process


def add_version(project, action, parent=None, fingerprint=None, change=None):
    registry = Registry.of(project.pipeline())
    run = Run.open(
        project.home, Owner(flow_run_id=str(uuid.uuid4()), process=Process.this()), name="copy", flow_run_url=None
    )
    folder = VersionFolder(shutil.copytree(project.home.models / "versions/1", project.root / run.id))
    changes = {"fingerprint": fingerprint or run.id, "parent": parent, "continues": bool(parent)}
    folder.report().model_copy(update=changes).write(folder.path / REPORT)
    if change:
        change(folder.path)
    gate_result = GateResult(gate="", reasons=["so it seemed"], metrics={"candidate": {"loss": 1}}, run_id=run.id)
    with registry.writing() as writer:
        version = writer.register(folder, run.id)
        is_undecided = action == "undecided"
        writer.apply_verdict(version, gate_result, "rejected" if is_undecided else action, undecided=is_undecided)


def rambling(folder):
    """Makes a version write free text, with an adapter so disturbed that it hardly ever stops."""
    for name in (Labels.file, KNOWN_SCORES):
        (folder / name).unlink()
    weights, generator = load_file(folder / "adapter_model.safetensors"), torch.Generator().manual_seed(1)
    noise = {name: 0.1 * torch.randn(weight.shape, generator=generator) for name, weight in weights.items()}
    save_file(noise, folder / "adapter_model.safetensors")


def add_versions(project, actions):
    for action in actions.split():
        add_version(project, action)


def verdicts(project):
    """Each version's status, which its tag must show too."""
    now = Registry.of(project.pipeline()).peek()
    found = [now.status(number) for number in now.versions]
    assert found == [
        connect(project.home).get_model_version(project.home.name, each).tags["verdict"] for each in now.versions
    ]
    return found


def pointed(project):
    return json.loads((project.home.models / "active_adapter.json").read_text())["version"]


def roll_back(project):
    return project.json("rollback", "--reason", "Customers complain.")
