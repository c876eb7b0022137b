"""Finds out before training whether the result could be published."""

import logging
from pathlib import Path

from tunegate.config.publishing import Exports
from tunegate.config.schema import Pipeline
from tunegate.errors import TunegateError, explained
from tunegate.export.gguf.programs import OWN_TYPES, insist_on_quantizer
from tunegate.publishing.hub import Repository
from tunegate.templates.spec import Rendering

logger = logging.getLogger(__name__)


def insist_on_publishable(pipeline: Pipeline, rendering: Rendering) -> None:
    if not (settings := pipeline.publish):
        return
    if pipeline.model.design and not pipeline.model.tokenizer:  # a Llama and a BPE, which tunegate writes itself
        insist_on_quantizer(settings, OWN_TYPES)
    else:
        insist_on_exportable(located(pipeline, settings), rendering, rendering.tokenizer)
    try:
        if settings.hub:
            Repository(settings.hub, pipeline.name).look()
    except TunegateError:
        raise
    except Exception as error:  # an outage of the Hub is no reason not to train
        logger.warning("The Hub could not be asked whether it would take the model. %s", explained(error))


def insist_on_exportable(settings: Exports, rendering: Rendering, description: Path) -> None:
    """`description` is the folder with the base model's configuration."""
    if settings.gguf:
        from tunegate.export.gguf.support import insist_on_possible
        from tunegate.templates.chat import ChatFormat

        insist_on_possible(description, ChatFormat.load(rendering), settings)


def gguf_note(pipeline: Pipeline, rendering: Rendering) -> list[str]:
    """For an adapter's pipeline that asks for no GGUF yet."""
    if pipeline.traits.is_whole:
        return []
    from tunegate.export.gguf.support import obstacle
    from tunegate.templates.chat import ChatFormat

    is_asked = pipeline.publish and pipeline.publish.gguf
    problem = None if is_asked else obstacle(rendering.tokenizer, ChatFormat.load(rendering))
    return [f"A GGUF export would take llama.cpp's converter, since {problem}."] if problem else []


def located(pipeline: Pipeline, settings: Exports) -> Exports:
    """The settings of the exports alone, with the converter's whole path."""
    converter = settings.converter and pipeline.root / settings.converter.expanduser()
    return Exports(**{key: getattr(settings, key) for key in Exports.model_fields} | {"converter": converter})
