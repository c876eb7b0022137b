"""Finds out before training whether the result could be exported and published."""

import logging
from pathlib import Path

from tunegate.config.publishing import Exports
from tunegate.config.schema import Pipeline
from tunegate.data.examples import Rendering
from tunegate.errors import InputError, TunegateError, explained
from tunegate.export.gguf.programs import OWN_TYPES, require_quantizer
from tunegate.export.hub import Repository
from tunegate.models.base import MERGEABLE, Base, read_config, stored_quantization
from tunegate.store.home import Home

logger = logging.getLogger(__name__)
_WITHOUT_MERGING = "To ship the version as it is, leave out publish.merged and publish.gguf."


def require_publishable(pipeline: Pipeline, rendering: Rendering) -> None:
    if not (settings := pipeline.publish):
        return
    if pipeline.model.design and not pipeline.model.tokenizer:  # a Llama and a BPE, which tunegate writes itself
        require_quantizer(settings, OWN_TYPES)
    elif settings.gguf or (settings.merged and pipeline.traits.is_chat):
        require_exportable(
            with_absolute_converter(pipeline.root, settings), rendering, rendering.tokenizer, Home.of(pipeline).exports
        )
    try:
        if settings.hub:
            Repository(settings.hub, pipeline.name).look()
    except TunegateError:
        raise
    except Exception as error:  # an outage of the Hub is no reason not to train
        logger.warning("The Hub could not be asked whether it would take the model. %s", explained(error))


def gguf_note(pipeline: Pipeline, rendering: Rendering) -> list[str]:
    """A note for `check` if a GGUF export of the chat model would need llama.cpp's converter."""
    if not pipeline.traits.writes_answers:
        return []
    from tunegate.data.templates.chat import ChatFormat
    from tunegate.export.gguf.writer import obstacle

    is_asked = pipeline.publish and pipeline.publish.gguf
    problem = None if is_asked else obstacle(rendering.tokenizer, ChatFormat.load(rendering))
    return [f"A GGUF export would take llama.cpp's converter, since {problem}."] if problem else []


def require_exportable(settings: Exports, rendering: Rendering, description: Path, output: Path) -> None:
    """Refuse an export that cannot be made. `description` is the folder with the base model's configuration."""
    if (kind := stored_quantization(read_config(description))) and kind not in MERGEABLE:
        raise InputError(f"An adapter cannot be merged into weights that are stored as {kind}.\n{_WITHOUT_MERGING}")
    if settings.gguf:
        from tunegate.data.templates.chat import ChatFormat
        from tunegate.export.gguf.writer import require_gguf_possible

        require_gguf_possible(description, ChatFormat.load(rendering), settings)
    from tunegate.models.loading import require_room  # slow to import

    base = Base(id=str(description), revision="", quantization="none", trust_remote_code=rendering.trust_remote_code)
    remedy = f"Run tunegate export on a larger machine. {_WITHOUT_MERGING}"
    require_room(base, output, "A merged or GGUF export", remedy, in_memory=4, on_disk=4)


def with_absolute_converter(root: Path, settings: Exports) -> Exports:
    """The settings of the exports alone, with the converter's whole path."""
    converter = settings.converter and root / settings.converter.expanduser()
    return Exports(**{key: getattr(settings, key) for key in Exports.model_fields} | {"converter": converter})
