"""The functions that programs call. They import what they need, so that `import tunegate` stays light."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunegate.config.loading import Config
from tunegate.outcome import Outcome
from tunegate.quiet import quiet_libraries

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

ConfigPath = str | os.PathLike[str]
DEFAULT_CONFIG = "pipelines.yaml"


def run(
    name: str, config: ConfigPath = DEFAULT_CONFIG, overrides: Mapping[str, Any] | None = None, *, force: bool = False
) -> Outcome:
    """Run a pipeline. `overrides` has dotted keys, as in `{"train.epochs": 3}`. A rejection is not an error."""
    pipeline = Config(config).pipeline(name, overrides)
    with quiet_libraries():
        from tunegate.flows.launch import launch

        return launch(pipeline, force=force)


def predict(name: str, frame: Any, config: ConfigPath = DEFAULT_CONFIG, *, version: int | None = None) -> Any:
    """A copy of a pandas DataFrame, with the champion's `answer` to each row, and for labels its `confidence`."""
    pipeline = Config(config).for_use(name)
    with quiet_libraries("transformers"):
        from tunegate.serving.predict import predict_frame

        return predict_frame(pipeline, frame, version)


def resolve(name: str, config: ConfigPath = DEFAULT_CONFIG, expected_base: str | None = None) -> Path:
    """The champion's folder, after checking that its files are the ones that were registered."""
    pipeline = Config(config).for_use(name)
    with quiet_libraries():
        from tunegate.models.base import locate
        from tunegate.registry.registry import Registry

        base = expected_base and locate(expected_base, pipeline.root)[0]
        return Registry.of(pipeline).resolve(expected_base=base).path


def load(name: str, config: ConfigPath = DEFAULT_CONFIG) -> tuple[Any, "PreTrainedTokenizerBase"]:
    """The champion, ready to generate, as a model or a diffusers pipeline, and its tokenizer."""
    pipeline = Config(config).for_use(name)
    with quiet_libraries():
        from tunegate.export.files import shipped_templates
        from tunegate.methods import method
        from tunegate.registry.registry import Registry

        registry = Registry.of(pipeline)
        folder = registry.resolve()
    chosen = method(folder.report().method)
    with quiet_libraries("transformers", *{"diffusers"}.intersection(chosen.SCRIPT.libraries)):
        model, tokenizer = chosen.load(registry.spec(folder))
        if folder.report().traits.writes_answers:
            tokenizer.chat_template = shipped_templates(pipeline.endpoint, folder)
        return model, tokenizer
