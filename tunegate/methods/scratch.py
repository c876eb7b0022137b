"""Describes a model that is built from scratch: its dimensions, and a folder in the cache with its configuration."""

from collections.abc import Callable, Mapping
from pathlib import Path

from tunegate.config.models import Model
from tunegate.config.schema import Pipeline
from tunegate.data.examples import Rendering
from tunegate.errors import InputError
from tunegate.models import base
from tunegate.store.files import digest, make_once
from tunegate.store.home import Home


def dimensions(model: Model, presets: Mapping[str, Mapping[str, int]]) -> dict[str, int]:
    found = {key: getattr(model, key) or value for key, value in presets[model.preset or "tiny"].items()}
    if found["width"] % (4 * found["heads"]):
        raise InputError(
            f"model: a width of {found['width']} does not give each of {found['heads']} heads a multiple of 4.\n"
            "Change model.width or model.heads."
        )
    return found


def description_folder(
    pipeline: Pipeline, config: str, parts: str = "", add: Callable[[Path], None] = lambda _: None
) -> Path:
    """A folder with this config.json and the files that `add` writes. `parts` is the digest of those files."""
    home = Home.of(pipeline)
    folder = home.renderings / digest([config, parts])

    def write(partial: Path) -> None:
        partial.mkdir()
        add(partial)
        (partial / "config.json").write_text(config, encoding="utf-8")

    with home.lock(f"scratch-{home.name}"):
        make_once(folder, write)
    return folder


def pin(pipeline: Pipeline, rendering: Rendering, scale: str) -> base.Base:
    if pipeline.model.id:
        found = base.pin(pipeline.model, pipeline.root, rendering.tokenizer)
        return found.model_copy(update={"quantization": "none", "scale": scale})
    revision = rendering.tokenizer.name
    return base.Base(id=base.SCRATCH, revision=revision, quantization="none", trust_remote_code=False, scale=scale)
