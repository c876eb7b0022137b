"""How each kind of diffusers pipeline calls its transformer. A test compares each with the pipeline's own loop."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class DiffusionFamily:
    second: str
    """The transformer's name for the mask or the pooled embedding that goes with a caption's embedding."""
    timestep: Callable[[Any, Any], Any]
    """Maps the transformer's configuration and noise levels, from 0 (the picture) to 1 (pure noise), to its timestep.
    """
    sign: int = 1
    """-1 if the transformer predicts picture - noise, and not the velocity noise - picture."""
    options: Callable[[Any], dict[str, Any]] = lambda pipe: {}
    """The options that the pipeline passes to its `encode_prompt`."""
    places: tuple[tuple[int, int], tuple[int, int]] = ((0, 1), (2, 3))
    """The indexes in `encode_prompt`'s result of the two conditional tensors, and of the two unconditional ones."""

    def encode(self, pipe: Any, captions: list[str], *, blank: bool = False) -> dict[str, Any]:
        found = pipe.encode_prompt(captions, do_classifier_free_guidance=blank, **self.options(pipe))
        first, second = self.places[blank]
        return {"encoder_hidden_states": found[first], self.second: found[second]}


def _sana_options(pipe: Any) -> dict[str, Any]:
    defaults = inspect.signature(pipe.__call__).parameters
    return {name: defaults[name].default for name in ("complex_human_instruction", "clean_caption")}


FAMILIES = {
    "PRXPipeline": DiffusionFamily("attention_mask", lambda config, levels: levels),
    "SanaPipeline": DiffusionFamily(
        "encoder_attention_mask", lambda config, levels: 1000 * levels * config.timestep_scale, options=_sana_options
    ),
    "StableDiffusion3Pipeline": DiffusionFamily(
        "pooled_projections",
        lambda config, levels: 1000 * levels,
        options=lambda pipe: {"prompt_2": None, "prompt_3": None},
        places=((0, 2), (1, 3)),
    ),
    "Lumina2Pipeline": DiffusionFamily("encoder_attention_mask", lambda config, levels: 1 - levels, sign=-1),
}
