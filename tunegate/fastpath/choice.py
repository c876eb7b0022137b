"""Chooses the fastest path that is shown to be exact for the model in hand."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from transformers import PreTrainedConfig

from tunegate.fastpath.attention import Blocks, Flex, flex_shared_bytes
from tunegate.fastpath.check import measured_obstacle
from tunegate.fastpath.families import can_fuse
from tunegate.fastpath.fused import Fused
from tunegate.fastpath.losses import Losses, Model, Packed, Plain, bare, takes
from tunegate.models.hardware import Device
from tunegate.models.memory import LossPath

logger = logging.getLogger(__name__)

_ATTENTIONS = {"cpu": (Blocks,), "cuda": (Flex, Blocks)}


def choose_losses(
    model: Model, *, longest: int, row_tokens: int, compiled: bool = False, may_fuse: bool = True
) -> Losses:
    """The fastest path whose losses equal the plain path's. For a trainable adapter, the gradient is checked too."""
    if reason := known_obstacle(model, longest):
        return plain(reason)
    for losses in _candidates(model, row_tokens, compiled, may_fuse):
        if reason:
            logger.info("Taking a slower path, because %s.", reason)
        if not (reason := measured_obstacle(model, losses, longest)):
            return losses
    return plain(reason or str(mixing_layers(model.config)))


def expected_path(config: PreTrainedConfig, device: Device, *, may_fuse: bool) -> LossPath:
    """The path that `choose_losses` will take, as far as that is known without the model's weights."""
    if not (may_fuse and can_fuse(config)):
        return "plain" if mixing_layers(config) else "packed"
    text = config.get_text_config()
    head_size = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    return "flex" if flex_shared_bytes(head_size, device.dtype) <= device.shared_memory else "blocks"


def with_row_tokens(losses: Any, row_tokens: int) -> Losses:
    """The chosen path under its final plan. Stock layers are only known to be exact in rows as long as were checked."""
    resized: Losses = replace(
        losses, row_tokens=row_tokens if isinstance(losses, Fused) else min(row_tokens, losses.row_tokens)
    )
    return resized


def plain(reason: str) -> Plain:
    logger.warning("Taking the slower plain path, because %s.", reason)
    return Plain(reason)


def _candidates(model: Model, row_tokens: int, compiled: bool, may_fuse: bool) -> Iterator[Losses]:
    """Fastest first. FSDP gathers a layer's weights only when the stock layer is called."""
    is_stock = type(bare(model)).__module__.startswith("transformers.")
    if may_fuse and can_fuse(model.config) and is_stock and not bare(model).is_distributed_loading_by_transformers:
        for is_compiled in (True, False) if compiled else (False,):
            yield from (Fused(row_tokens, attention, is_compiled) for attention in _ATTENTIONS[model.device.type])
    if not mixing_layers(model.config):
        yield Packed(row_tokens)


def mixing_layers(config: PreTrainedConfig) -> str | None:
    kinds = getattr(config.get_text_config(), "layer_types", None) or []
    other = sorted(set(kinds) - {"full_attention", "sliding_attention"})
    return f"{' and '.join(other)} layers would mix the examples of a packed row" if other else None


def known_obstacle(model: Model, longest: int) -> str | None:
    config = model.config.get_text_config()
    if missing := [argument for argument in ("logits_to_keep", "position_ids") if not takes(model, argument)]:
        return f"the model takes no {' or '.join(missing)}"
    rope = getattr(config, "rope_parameters", None) or {}
    is_rescaled = rope.get("rope_type") in ("dynamic", "longrope")
    if is_rescaled and longest > rope.get("original_max_position_embeddings", config.max_position_embeddings):
        return "the model's position encoding depends on the longest example in a row"
    return None
