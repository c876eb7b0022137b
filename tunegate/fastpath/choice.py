"""Chooses the packed path where it is shown to be exact for the model in hand."""

import inspect
import logging
import random

import torch

from tunegate.data.examples import Example
from tunegate.errors import brief
from tunegate.fastpath.generation import Batched, Generation, Prompt, Tree
from tunegate.fastpath.losses import Losses, Model, Packed, Plain

logger = logging.getLogger(__name__)

_PROBED_TOKENS = 16
_UNSUPPORTED = (RuntimeError, ValueError, TypeError, IndexError, AttributeError)
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.1}  # mean nats a token


def choose_losses(model: Model, *, longest: int, row_tokens: int) -> Losses:
    """`model` is the bare base model, and `longest` the length of the longest example that it will see."""
    packed = Packed(row_tokens)
    if reason := _known_obstacle(model, longest) or _measured_obstacle(model, packed, longest):
        logger.warning("Taking the slower plain path, because %s.", reason)
        return Plain(reason)
    return packed


@torch.no_grad()
def choose_generation(model: Model, losses: Losses, *, cached_tokens: int) -> Generation:
    """A prefix tree, if packing is exact and the model's cache can hold a tree too."""
    if not isinstance(losses, Packed):
        return Batched(cached_tokens)
    tree, prompts = Tree(losses.row_tokens, cached_tokens), [Prompt([1, 2, 3], 3), Prompt([1, 4], 3)]
    try:
        answers = Tree(row_tokens=8, cached_tokens=8)(model, prompts, stops=[])
        for prompt, answer in zip(prompts, answers, strict=True):
            tokens_N = torch.tensor(prompt.tokens + answer, device=model.device)
            logits_TV = model(input_ids=tokens_N[None], use_cache=False).logits[0, -len(answer) - 1 : -1].float()
            shortfall = (logits_TV.amax(-1) - logits_TV[range(len(answer)), answer]).max().item()
            if not shortfall <= _TOLERANCE[model.get_input_embeddings().weight.dtype]:
                raise ValueError("it chose another token")
    except torch.OutOfMemoryError:
        raise
    except _UNSUPPORTED as error:
        logger.warning("Generating without shared prompts, because the model's cache fails at it: %s", brief(error))
        return Batched(cached_tokens)
    return tree


def _known_obstacle(model: Model, longest: int) -> str | None:
    config = model.config.get_text_config()
    if other := set(getattr(config, "layer_types", None) or []) - {"full_attention", "sliding_attention"}:
        return f"{' and '.join(sorted(other))} layers would mix the examples of a packed row"
    if missing := {"position_ids", "logits_to_keep"} - set(inspect.signature(model.forward).parameters):
        return f"the model takes no {' or '.join(sorted(missing))}"
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("dynamic", "longrope") and longest > rope.get(
        "original_max_position_embeddings", config.max_position_embeddings
    ):
        return "the model's position encoding depends on the longest example in a row"
    return None


@torch.no_grad()
def _measured_obstacle(model: Model, packed: Packed, longest: int) -> str | None:
    examples = _probe(longest, packed.row_tokens, model.config.get_text_config().vocab_size)
    last = len(examples) - 1
    expected = next(Plain("reference")(model, examples[last:]))[0]
    try:
        found = next(losses[last] for losses in packed(model, examples) if last in losses)
    except torch.OutOfMemoryError:
        raise
    except _UNSUPPORTED as error:
        return f"the model cannot read a packed row: {brief(error)}"
    difference = (found - expected).abs().mean().item()
    if not difference <= _TOLERANCE[model.get_input_embeddings().weight.dtype]:
        return f"a packed row changed the loss by {difference:.2g} a token"
    return None


def _probe(longest: int, row_tokens: int, vocabulary: int) -> list[Example]:
    """A full row whose last example is the hardest case: the longest, with all the others inside its span.

    It is scored just after the fork, where a leak between examples shows, and at its end, where a window does.
    """
    generator = random.Random(0)
    length = max(longest, 4)
    fork = max(1, length // 4)

    def draw(count: int) -> list[int]:
        return [generator.randrange(vocabulary) for _ in range(count)]

    stem, examples = draw(fork), []
    room = row_tokens - (length - 1)
    while room > 0:
        branch = min(room, length - fork - 1)
        first = generator.randrange(vocabulary - 1)  # sorts before the last example's branch
        examples.append(Example([*stem, first, *draw(branch)], [False] * (fork + branch) + [True]))
        room -= branch
    trained = [fork <= at < fork + _PROBED_TOKENS or at >= max(fork, length - _PROBED_TOKENS) for at in range(length)]
    return [*examples, Example([*stem, vocabulary - 1, *draw(length - fork - 1)], trained)]
