"""What a release leaves behind between runs: caches, checkpoints and deployments. Made through the public surface."""

import json
import os
import platform
from contextlib import contextmanager
from importlib import metadata
from unittest.mock import Mock, patch

import httpx
import pytest
import zygote

import tunegate

NAMES = ("topics", "liked", "writer", "painter")
LIBRARIES = """tunegate torch transformers tokenizers trl peft datasets accelerate bitsandbytes prefect mlflow diffusers
ftfy"""
SIX_STEPS = {"train.max_steps": 6, "train.epochs": 9, "train.checkpoint_steps": 3, "train.weight_decay": 0.01}


def libraries():
    return {"python": platform.python_version()} | {name: metadata.version(name) for name in LIBRARIES.split()}


@contextmanager
def as_if_installed(versions):
    """Cache keys cover the libraries' versions."""
    installed = metadata.distribution

    def distribution(name):
        return Mock(wraps=installed(name), version=versions[name]) if name in versions else installed(name)

    with (
        patch.object(metadata, "distribution", distribution),
        patch("platform.python_version", lambda: versions["python"]),
    ):
        yield


def cache_keys(project):
    """The folders of tokens and scores that an evaluation of each champion fills."""
    for name in NAMES:
        assert project.invoke("evaluate", name).exit_code == 0
    cache = project.root / ".tunegate" / "cache"
    return {
        path.relative_to(cache).as_posix() for kind in ("renderings", "results") for path in cache.glob(f"*/{kind}/*")
    }


def train(project, name):
    return tunegate.run(name, config=project.config, overrides=SIX_STEPS | {"train.early_stopping": name == "topics"})


def interrupt(project, name):
    with (
        patch.dict(os.environ, {zygote.PRELUDE: zygote.stopping_in_step(5)}),
        pytest.raises(tunegate.TunegateError, match="Interrupted"),
    ):
        train(project, name)


def losses(outcome):
    return json.loads((outcome.path / "curves.json").read_text())["losses"]


def deployments(project, prefect_url):
    """As `tunegate deploy` stores them on the server."""
    api = httpx.Client(base_url=prefect_url)
    api.post("/work_pools/", json={"name": "recorded", "type": "process"}).raise_for_status()
    with patch.dict(os.environ, MLFLOW_TRACKING_URI="http://127.0.0.1:9"):
        assert project.invoke("deploy", "--work-pool", "recorded").exit_code == 0
    stored = api.post("/deployments/filter", json={}).raise_for_status().json()
    fields = ("name", "entrypoint", "job_variables")
    return sorted(({field: each[field] for field in fields} for each in stored if each["name"] == "liked"), key=str)
