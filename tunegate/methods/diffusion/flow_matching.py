"""The flow-matching loss. Suffixes give a tensor's shape: B examples, and C, H, W those of a picture's latents."""

from typing import Any

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor

from tunegate.config.training import Noise
from tunegate.methods.diffusion.families import FAMILIES
from tunegate.training.micro_batches import TensorBatch

_JUDGED_LEVELS = 4
_REMEMBERED_CAPTIONS = 64


class FlowMatching:
    def __init__(self, pipe: Any) -> None:
        self._pipe = pipe
        self._family = FAMILIES[type(pipe).__name__]
        self._encoded = LRUCache[str | None, dict[str, Tensor]](_REMEMBERED_CAPTIONS)

    def batch(
        self, latents_BCHW: Tensor, captions: list[str | None], levels_B: Any, draw: np.random.Generator
    ) -> TensorBatch:
        """A batch with its noise, which numpy draws so that it is the same on any device.

        A caption of None gets the unconditional embedding, for classifier-free guidance.
        """
        tensors = {
            "latents": latents_BCHW,
            "noise": torch.from_numpy(draw.standard_normal(latents_BCHW.shape, np.float32)),
            "levels": torch.tensor(levels_B, dtype=torch.float32),
        }
        transformer = self._pipe.transformer
        on_device = {name: tensor.to(transformer.device) for name, tensor in tensors.items()}
        tokens = latents_BCHW.shape[2] * latents_BCHW.shape[3] // transformer.config.patch_size**2
        return TensorBatch(on_device | self._conditions(captions), tokens)

    def fixed(self, latents_CHW: Tensor, caption: str, key: int) -> TensorBatch:
        """A deterministic evaluation batch: one picture at four stratified noise levels, seeded by its key."""
        draw = np.random.default_rng([key])
        count = _JUDGED_LEVELS
        levels_B = (np.arange(count) + draw.random()) / count
        return self.batch(latents_CHW.expand(count, -1, -1, -1), [caption] * count, levels_B, draw)

    def losses(self, transformer: Any, batch: TensorBatch) -> Tensor:
        conditions = dict(batch.tensors)
        latents_BCHW, noise_BCHW, levels_B = (conditions.pop(name) for name in ("latents", "noise", "levels"))
        noisy_BCHW = torch.lerp(latents_BCHW, noise_BCHW, levels_B[:, None, None, None])
        velocity_BCHW = self.velocity(transformer, noisy_BCHW, levels_B, conditions)
        return (velocity_BCHW - (noise_BCHW - latents_BCHW)).square().mean((1, 2, 3))

    def velocity(self, transformer: Any, noisy_BCHW: Tensor, levels_B: Tensor, conditions: dict[str, Tensor]) -> Tensor:
        timestep_B = self._family.timestep(self._pipe.transformer.config, levels_B)
        output: Tensor = transformer(hidden_states=noisy_BCHW, timestep=timestep_B, **conditions, return_dict=False)[0]
        return self._family.sign * output[:, : noisy_BCHW.shape[1]].float()  # any more channels are a variance

    @torch.no_grad()
    def _conditions(self, captions: list[str | None]) -> dict[str, Tensor]:
        """The captions' embeddings.

        Recent captions are cached, which covers most where the captions are a few labels.
        """
        known = {caption: self._encoded[caption] for caption in captions if caption in self._encoded}
        if None in captions and None not in known:
            known[None] = {name: own[0] for name, own in self._family.encode(self._pipe, [""], blank=True).items()}
        if new := [caption for caption in dict.fromkeys(captions) if caption is not None and caption not in known]:
            found = self._family.encode(self._pipe, new)
            known.update({text: {name: own[at].clone() for name, own in found.items()} for at, text in enumerate(new)})
        self._encoded.update(known)
        return {name: torch.stack([known[caption][name] for caption in captions]) for name in known[captions[0]]}


def noise_levels(noise: Noise, count: int, draw: np.random.Generator) -> Any:
    """Sample noise levels from a uniform or a logit-normal distribution."""
    if noise.levels == "uniform":
        return draw.random(count)
    return 1 / (1 + np.exp(-draw.normal(noise.shift, noise.scale, count)))


def drop_words(caption: str, caption_dropout: float, word_dropout: float, draw: np.random.Generator) -> str | None:
    words = caption.split()
    kept = [word for word in words if draw.random() >= word_dropout]
    if draw.random() < caption_dropout:
        return None
    return " ".join(kept) if 0 < len(kept) < len(words) else caption
