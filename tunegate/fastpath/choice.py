"""Chooses the fastest path that is shown to be exact for the model in hand."""

import logging
import math
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from tunegate.data.examples import Example
from tunegate.errors import brief, is_out_of_memory
from tunegate.fastpath.attention import Blocks, Flex
from tunegate.fastpath.decoders import Decoder, OneByOne, Ragged, State
from tunegate.fastpath.fused import FAMILY, Fused
from tunegate.fastpath.generation import Batched, Generation, Prompt, Tree
from tunegate.fastpath.losses import Losses, Model, Packed, Plain, bare, takes

logger = logging.getLogger(__name__)

_PROBED_TOKENS = 16
_NEIGHBOURS = 160  # tokens beside a probed example: more than a block of either attention
_GRADIENT_PROBE = {"cpu": 16, "cuda": 160}  # an example's length
_LONGER_ROW = 256  # enough for FlexAttention to pad to another length
_ATTENTIONS = {"cpu": (Blocks,), "cuda": (Flex, Blocks)}
# In bf16, rounding alone parts two right paths by up to 0.09 nats and a third of the gradient, on SmolLM2.
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.04, torch.bfloat16: 0.2}  # mean nats a token
_GRADIENT_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.1, torch.bfloat16: 0.5}  # as a share of its length
_REFERENCE = Plain("it is the reference")


def can_fuse(config: PreTrainedConfig) -> bool:
    return config.model_type in FAMILY and config.hidden_act == "silu"


def choose_losses(
    model: Model, *, longest: int, row_tokens: int, compiled: bool = False, may_fuse: bool = True
) -> Losses:
    """The fastest path whose losses equal the plain path's. For a trainable adapter, the gradient is checked too."""
    if reason := _known_obstacle(model, longest):
        return plain(reason)
    for losses in _candidates(model, row_tokens, compiled) if may_fuse else [Packed(row_tokens)]:
        if reason:
            logger.warning("Taking a slower path, because %s.", reason)
        if not (reason := _measured_obstacle(model, losses, longest)):
            return losses
    return plain(str(reason))


def plain(reason: str) -> Plain:
    logger.warning("Taking the slower plain path, because %s.", reason)
    return Plain(reason)


@torch.no_grad()
def choose_generation(model: Model, losses: Losses, *, cached_tokens: int) -> Generation:
    """A prefix tree, if packing is exact and the model's cache can hold a tree too."""
    if isinstance(losses, Plain):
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
    may_batch = not _known_obstacle(model, getattr(config, "max_position_embeddings", 0))
    decoders: list[Decoder] = [Ragged(), OneByOne(math.inf), OneByOne(1)]
    for decoder in decoders[not may_batch :]:
        try:
            if _decoding_difference(model, decoder) <= _TOLERANCE[model.get_input_embeddings().weight.dtype]:
                return decoder
        except Exception as error:  # whatever a model's own code raises
            if is_out_of_memory(error):
                raise
    return OneByOne(0)


def _decoding_difference(model: Model, decoder: Decoder) -> float:
    """Two branches of one prefix, which read several tokens and then one."""
    generator, prefix = random.Random(0), State()

    def draw(count: int) -> list[int]:
        return generator.choices(range(model.config.get_text_config().vocab_size), k=count)

    decoder(model, [prefix], [draw(5)])
    states = [decoder.branch(prefix) for _ in range(2)]
    decoder(model, states, [draw(4), draw(2)])
    found_BV = decoder(model, states, [draw(1), draw(1)])
    expected_BV = OneByOne(0)(model, [State(), State()], [state.tokens for state in states])
    return float((found_BV.float().log_softmax(-1) - expected_BV.float().log_softmax(-1)).abs().mean())


def _candidates(model: Model, row_tokens: int, compiled: bool) -> Iterator[Losses]:
    """Fastest first. FSDP gathers a layer's weights only when the stock layer is called."""
    is_stock = type(bare(model)).__module__.startswith("transformers.")
    if can_fuse(model.config) and is_stock and not bare(model).is_distributed_loading_by_transformers:
        for is_compiled in (True, False) if compiled else (False,):
            yield from (Fused(row_tokens, attention, is_compiled) for attention in _ATTENTIONS[model.device.type])
    yield Packed(row_tokens)


def _known_obstacle(model: Model, longest: int) -> str | None:
    config = model.config.get_text_config()
    if other := set(getattr(config, "layer_types", None) or []) - {"full_attention", "sliding_attention"}:
        return f"{' and '.join(sorted(other))} layers would mix the examples of a packed row"
    if missing := [argument for argument in ("logits_to_keep", "position_ids") if not takes(model, argument)]:
        return f"the model takes no {' or '.join(missing)}"
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("dynamic", "longrope") and longest > rope.get(
        "original_max_position_embeddings", config.max_position_embeddings
    ):
        return "the model's position encoding depends on the longest example in a row"
    return None


def _measured_obstacle(model: Model, losses: Losses, longest: int) -> str | None:
    # FlexAttention compiles one kernel for the first length of row that it meets, and another for all others.
    extras = (0, _LONGER_ROW) if isinstance(losses, Fused) and losses.attention is Flex else (0,)
    try:
        with _stirred_adapter(model) as adapter:
            return next(filter(None, (_difference(model, losses, longest, extra, adapter) for extra in extras)), None)
    except Exception as error:  # whatever a kernel, its compiler or a model's own code raises
        if is_out_of_memory(error):
            raise
        return f"the path {losses} failed: {brief(error)}"


@contextmanager
def _stirred_adapter(model: Model) -> Iterator[list[Tensor]]:
    """Randomise the adapter's zero weights for the block, since zeros would hide most of its arithmetic."""
    adapter = [weight for name, weight in model.named_parameters() if "lora_" in name and weight.requires_grad]
    zeros, generator = [weight.data for weight in adapter if not weight.any()], torch.Generator().manual_seed(0)
    for weight in zeros:
        weight.copy_(0.01 * torch.randn(weight.shape, generator=generator))
    try:
        yield adapter
    finally:
        for weight in zeros:
            weight.zero_()


def _difference(model: Model, losses: Losses, longest: int, extra_tokens: int, adapter: list[Tensor]) -> str | None:
    dtype, vocabulary = model.get_input_embeddings().weight.dtype, model.config.get_text_config().vocab_size
    # A stock layer may count places in the row, so it gets a whole one.
    row_tokens = min(losses.row_tokens, longest + _NEIGHBOURS) if isinstance(losses, Fused) else losses.row_tokens
    difference = _loss_difference(model, losses, _probe(longest, row_tokens + extra_tokens, vocabulary))
    if not difference <= _TOLERANCE[dtype]:
        return f"the path {losses} changed the loss by {difference:.2g} a token"
    if adapter:
        length = min(longest, _GRADIENT_PROBE[model.device.type])
        difference = _gradient_difference(model, losses, _probe(length, 2 * length + extra_tokens, vocabulary), adapter)
        if not difference <= _GRADIENT_TOLERANCE[dtype]:
            return f"the path {losses} changed the gradient by {difference:.1%}"
    return None


@torch.no_grad()
def _loss_difference(model: Model, losses: Losses, examples: Sequence[Example]) -> float:
    with torch.compiler.set_stance("force_eager"):
        [expected] = _REFERENCE(model, examples[-1:])
    return (losses(model, examples)[-1] - expected).abs().mean().item()


def _gradient_difference(model: Model, losses: Losses, examples: Sequence[Example], adapter: list[Tensor]) -> float:
    def gradient(of_tokens: Tensor) -> Tensor:
        of_tokens.mean().backward()
        found = torch.cat([weight.grad.flatten() for weight in adapter if weight.grad is not None])
        model.zero_grad()
        return found

    model.zero_grad()  # a path that failed may have left some
    with torch.compiler.set_stance("force_eager"):
        expected = gradient(_REFERENCE(model, examples[-1:])[0])
    return float((gradient(losses(model, examples)[-1]) - expected).norm() / expected.norm())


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
