"""Chooses the fastest path that is shown to be exact for the model in hand."""

import logging
import math
from collections.abc import Iterator

import torch

from tunegate.errors import brief, is_out_of_memory
from tunegate.fastpath.attention import Blocks, Flex
from tunegate.fastpath.check import TOLERANCE, decoding_difference, measured_obstacle
from tunegate.fastpath.decoders import Decoder, OneByOne, Ragged
from tunegate.fastpath.families import can_fuse
from tunegate.fastpath.fused import Fused
from tunegate.fastpath.generation import Batched, Generation, Prompt, Tree
from tunegate.fastpath.losses import Losses, Model, Packed, Plain, bare, takes

logger = logging.getLogger(__name__)

_ATTENTIONS = {"cpu": (Blocks,), "cuda": (Flex, Blocks)}


def choose_losses(
    model: Model, *, longest: int, row_tokens: int, compiled: bool = False, may_fuse: bool = True
) -> Losses:
    """The fastest path whose losses equal the plain path's. For a trainable adapter, the gradient is checked too."""
    if reason := _known_obstacle(model, longest):
        return plain(reason)
    for losses in _candidates(model, row_tokens, compiled, may_fuse):
        if reason:
            logger.warning("Taking a slower path, because %s.", reason)
        if not (reason := measured_obstacle(model, losses, longest)):
            return losses
    return plain(reason or str(_mixing_layers(model)))


def plain(reason: str) -> Plain:
    logger.warning("Taking the slower plain path, because %s.", reason)
    return Plain(reason)


@torch.no_grad()
def choose_generation(model: Model, losses: Losses, *, cached_tokens: int) -> Generation:
    """A prefix tree, if packing is exact and the model's cache can hold a tree too."""
    if isinstance(losses, Plain) or _mixing_layers(model):
        return Batched(cached_tokens)
    tree, prompts = Tree(losses.row_tokens, cached_tokens), [Prompt([1, 2, 3], 3), Prompt([1, 4], 3)]
    try:
        answers = Tree(row_tokens=8, cached_tokens=8)(model, prompts, stops=[])
        for prompt, answer in zip(prompts, answers, strict=True):
            tokens_N = torch.tensor(prompt.tokens + answer, device=model.device)
            logits_TV = model(input_ids=tokens_N[None], use_cache=False).logits[0, -len(answer) - 1 : -1].float()
            shortfall = (logits_TV.amax(-1) - logits_TV[range(len(answer)), answer]).max().item()
            if not shortfall <= TOLERANCE[model.get_input_embeddings().weight.dtype]:
                raise ValueError("it chose another token")
    except Exception as error:
        if is_out_of_memory(error):
            raise
        logger.warning("Generating without shared prompts, because the model's cache fails at it: %s", brief(error))
        return Batched(cached_tokens)
    return tree


@torch.no_grad()
def choose_decoder(model: Model) -> Decoder:
    """The fastest decoder that predicts what the stock model does from a whole sequence."""
    config = model.config.get_text_config()
    may_batch = not (_mixing_layers(model) or _known_obstacle(model, getattr(config, "max_position_embeddings", 0)))
    decoders: list[Decoder] = [OneByOne(math.inf), OneByOne(1)]
    if may_batch:
        decoders.insert(0, Ragged())
    for decoder in decoders:
        try:
            if decoding_difference(model, decoder) <= TOLERANCE[model.get_input_embeddings().weight.dtype]:
                return decoder
        except Exception as error:  # whatever a model's own code raises
            if is_out_of_memory(error):
                raise
    return OneByOne(0)


def _candidates(model: Model, row_tokens: int, compiled: bool, may_fuse: bool) -> Iterator[Losses]:
    """Fastest first. FSDP gathers a layer's weights only when the stock layer is called."""
    is_stock = type(bare(model)).__module__.startswith("transformers.")
    if may_fuse and can_fuse(model.config) and is_stock and not bare(model).is_distributed_loading_by_transformers:
        for is_compiled in (True, False) if compiled else (False,):
            yield from (Fused(row_tokens, attention, is_compiled) for attention in _ATTENTIONS[model.device.type])
    if not _mixing_layers(model):
        yield Packed(row_tokens)


def _mixing_layers(model: Model) -> str | None:
    kinds = getattr(model.config.get_text_config(), "layer_types", None) or []
    other = sorted(set(kinds) - {"full_attention", "sliding_attention"})
    return f"{' and '.join(other)} layers would mix the examples of a packed row" if other else None


def _known_obstacle(model: Model, longest: int) -> str | None:
    config = model.config.get_text_config()
    if missing := [argument for argument in ("logits_to_keep", "position_ids") if not takes(model, argument)]:
        return f"the model takes no {' or '.join(missing)}"
    rope = getattr(config, "rope_parameters", None) or {}
    is_rescaled = rope.get("rope_type") in ("dynamic", "longrope")
    if is_rescaled and longest > rope.get("original_max_position_embeddings", config.max_position_embeddings):
        return "the model's position encoding depends on the longest example in a row"
    return None
