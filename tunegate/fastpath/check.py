"""Holds a fast path against the stock model, on random tokens, before the path is used.

In half precision, rounding alone parts two right paths by up to a third of the gradient. So the comparison that counts
is made in float32, and a second one only shows that the kernels work in the model's own precision.
"""

import random
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tunegate.data.examples import Example
from tunegate.errors import brief, is_out_of_memory
from tunegate.fastpath.attention import Blocks, Flex
from tunegate.fastpath.families import can_fuse
from tunegate.fastpath.fused import Fused
from tunegate.fastpath.losses import Losses, Model, Plain, bare
from tunegate.models.hardware import Device

_PROBED_TOKENS, _PROBED_VOCABULARY = 16, 4096
_NEIGHBOURS = 160  # tokens beside a probed example: more than a block of either attention
_GRADIENT_PROBE = {"cpu": 16, "cuda": 160}  # an example's length
_LONGEST_PROBE = 512  # for the known families, where a longer example would show nothing more
_LONGER_ROW = 256  # enough for FlexAttention to pad to another length
TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.04, torch.bfloat16: 0.2}  # mean nats a token
_GRADIENT_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.1, torch.bfloat16: 0.5}  # as a share of its length
_REFERENCE = Plain("it is the reference")


def measured_obstacle(model: Model, losses: Losses, longest: int) -> str | None:
    """Why this path cannot be used: it fails, or its loss or gradient is not the stock model's."""
    # FlexAttention compiles one kernel for the first length of row that it meets, and another for all others.
    extras = (0, _LONGER_ROW) if isinstance(losses, Fused) and losses.attention is Flex else (0,)

    def difference(path: Losses) -> str | None:
        with _randomised_adapter(model) as adapter:
            return next(filter(None, (_difference(model, path, longest, extra, adapter) for extra in extras)), None)

    def difference_in_float32() -> str | None:
        if not (isinstance(losses, Fused) and losses.attention is Flex):
            return difference(losses)
        try:
            return difference(losses)
        except Exception as error:  # whatever the compiler wraps Triton's error in
            if "out of resource" not in str(error):
                raise
        # FlexAttention's float32 tiles exceed a T4's shared memory. It has passed in the precision that it will run in.
        return difference(replace(losses, attention=Blocks))

    try:
        with ExitStack() as undo:
            is_sharded = bare(model).is_distributed_loading_by_transformers
            if can_fuse(model.config) and not is_sharded:
                _shorten(bare(model), undo)
                if longest > _LONGEST_PROBE:
                    _narrow_window(bare(model), undo)
                    longest = _LONGEST_PROBE
            problem = difference(losses)
            return problem or (difference_in_float32() if not is_sharded and _widen(model, undo) else None)
    except Exception as error:  # whatever a kernel, its compiler or a model's own code raises
        if is_out_of_memory(error):
            raise
        return f"the path {losses} failed: {brief(error)}"


def _replace(owner: Any, name: str, value: Any, undo: ExitStack) -> None:
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _shorten(model: Model, undo: ExitStack) -> None:
    """Leave the first layer of each kind, the last layer and the start of the vocabulary. The others are alike."""
    decoder, config = model.get_decoder(), model.get_decoder().config
    kinds = getattr(config, "layer_types", None)
    kept = sorted({0, len(decoder.layers) - 1, *(map(kinds.index, kinds) if kinds else ())})
    _replace(decoder, "layers", torch.nn.ModuleList(decoder.layers[at] for at in kept), undo)
    _replace(config, "num_hidden_layers", len(kept), undo)
    if kinds:
        _replace(config, "layer_types", [kinds[at] for at in kept], undo)
    _replace(decoder.embed_tokens, "padding_idx", None, undo)
    for weight in (decoder.embed_tokens.weight, model.lm_head.weight):
        _replace(weight, "data", weight.data[:_PROBED_VOCABULARY], undo)


def _narrow_window(model: Model, undo: ExitStack) -> None:
    """Make any sliding window end inside the longest probe."""
    config = model.get_decoder().config
    if window := getattr(config, "sliding_window", None):
        _replace(config, "sliding_window", min(window, _LONGEST_PROBE // 2), undo)


def _widen(model: Model, undo: ExitStack) -> bool:
    """Compute in float32. False if the model does so already, or the copies of its weights would not fit."""
    parts = (bare(model).get_decoder(), model.get_output_embeddings())
    narrow = {
        weight for part in parts for weight in part.parameters() if weight.dtype in (torch.bfloat16, torch.float16)
    }
    needed = 2 * sum(weight.nbytes for weight in narrow)
    if not narrow or needed > Device(model.device.type, torch.float32).free_bytes() / 2:
        return False
    for weight in narrow:
        _replace(weight, "data", weight.data.float(), undo)
    for layer in model.modules():
        if hasattr(layer, "compute_dtype") and (state := getattr(layer.weight, "quant_state", None)):
            _replace(layer, "compute_dtype", torch.float32, undo)
            _replace(state, "dtype", torch.float32, undo)
    return True


@contextmanager
def _randomised_adapter(model: Model) -> Iterator[list[Tensor]]:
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
    embedding = model.get_input_embeddings().weight
    dtype, vocabulary = embedding.dtype, min(len(embedding), model.config.get_text_config().vocab_size)
    # A stock layer may count places in the row, so it gets a whole one.
    row_tokens = min(losses.row_tokens, longest + _NEIGHBOURS) if isinstance(losses, Fused) else losses.row_tokens
    difference = _loss_difference(model, losses, _probe(longest, row_tokens + extra_tokens, vocabulary))
    if not difference <= TOLERANCE[dtype]:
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
