"""Chooses the fastest decoder that predicts what the stock model does from a whole sequence."""

import logging
import math
import random
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from tunegate.engine.decoders import (
    Batching,
    BranchingDecoder,
    Decoder,
    InStacks,
    InTrees,
    OneByOne,
    Stacked,
    State,
    Tree,
)
from tunegate.engine.ragged import Ragged
from tunegate.errors import is_out_of_memory
from tunegate.fastpath.check import TOLERANCE
from tunegate.fastpath.choice import known_obstacle, mixing_layers, with_row_tokens
from tunegate.fastpath.losses import Losses, Model, Plain
from tunegate.models.memory import Plan

logger = logging.getLogger(__name__)


def choose_decoder(model: Model) -> BranchingDecoder:
    """For requests that come and go."""
    context = getattr(model.config.get_text_config(), "max_position_embeddings", 0)
    decoders: list[BranchingDecoder] = [OneByOne(math.inf), OneByOne(1)]
    if not (mixing_layers(model.config) or known_obstacle(model, context)):
        decoders.insert(0, Ragged())
    return next((each for each in decoders if _is_exact(model, partial(_on_two_branches, model, each))), OneByOne(0))


def choose_batching(model: Model, losses: Losses, plan: Plan) -> Batching:
    """For requests that are all known. A tree takes a model for which packing is exact, as `losses` shows."""
    if not (isinstance(losses, Plain) or mixing_layers(model.config)):
        if _is_exact(model, partial(_in_a_batch, model, Tree())):
            return InTrees(with_row_tokens(losses, plan.prompt_tokens).row_tokens, plan.cached_tokens)
        logger.info("Generating without shared prompts, because the model's cache cannot hold a prefix tree.")
    if _is_exact(model, partial(_in_a_batch, model, Stacked())):
        return InStacks(plan.cached_tokens)
    return InStacks(plan.cached_tokens, partial(OneByOne, 0))


@torch.no_grad()
def _is_exact(model: Model, trial: Callable[[], tuple[list[State], Tensor]]) -> bool:
    """Whether the logits at the end of a trial are those of the stock model without a cache."""
    try:
        states, found_BV = trial()
        expected_BV = OneByOne(0)(model, [State() for _ in states], [state.tokens for state in states])
    except Exception as error:  # whatever a model's own code raises
        if is_out_of_memory(error):
            raise
        return False
    difference = (found_BV.float().log_softmax(-1) - expected_BV.float().log_softmax(-1)).abs().mean()
    return bool(difference <= TOLERANCE[model.get_input_embeddings().weight.dtype])


def _on_two_branches(model: Model, decoder: BranchingDecoder) -> tuple[list[State], Tensor]:
    draw, prefix = _random_tokens(model), State()
    decoder(model, [prefix], [draw(5)])
    states = [decoder.branch(prefix) for _ in range(2)]
    decoder(model, states, [draw(4), draw(2)])
    return states, decoder(model, states, [draw(1), draw(1)])


def _in_a_batch(model: Model, decoder: Decoder) -> tuple[list[State], Tensor]:
    """Three prompts that share a prefix, of which the first ends early."""
    draw, states = _random_tokens(model), [State() for _ in range(3)]
    prefix = draw(3)
    decoder(model, states, [prefix + draw(2) for _ in states])
    return states[1:], decoder(model, states[1:], [draw(1), draw(1)])


def _random_tokens(model: Model) -> Callable[[int], list[int]]:
    generator, vocabulary = random.Random(0), range(model.config.get_text_config().vocab_size)
    return lambda count: generator.choices(vocabulary, k=count)
