"""Attention over a prefix tree: the masks, and the kernels that skip what a mask hides.

In a packed row (see `packing.py`) a node attends to itself and its ancestors. The row is in depth-first order, so every
subtree is a contiguous range, and the whole mask is the test `key <= query < subtree_end[key]`. A sliding window also
limits the difference in depth. There are three ways to apply that mask:

- `attention_mask` builds it densely, for a stock transformers model. Time and memory are quadratic in the row's length,
  although most entries are masked.
- `Blocks` cuts the row into short blocks of queries, and calls `scaled_dot_product_attention` on each with only the
  keys that it can see. It needs no compilation, but makes one call per block and copies the ancestors' keys and values
  for each.
- `Flex` is one block-sparse FlexAttention call. It has to be compiled, pads the row to whole blocks, and has no
  backward pass on a CPU.

Inputs and outputs have the shape (nodes, heads, features). In suffixes, N counts the nodes, Q the queries of this call
or block, K the keys that a block may see, and B blocks.
"""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from tunegate.fastpath.packing import Row

_QUERIES = 64
_FLEX_BLOCK = 128
_MOST_FLEX_VARIANTS = 64
"""A kernel is compiled for each window, precision and mode of gradients, twice. That is 16 for Gemma 3."""
_TAKES_GROUPED_KEYS, _MASK_ALIGNMENT = ("cpu",), 16


def sees(ends_N: Tensor, depths_N: Tensor, window: int | None) -> Callable[[Tensor, Tensor], Tensor]:
    """The mask as a function of node indexes: a query sees itself and its ancestors, within any sliding window."""

    def visible(query: Tensor, key: Tensor) -> Tensor:
        is_ancestor = (key <= query) & (query < ends_N[key])
        return is_ancestor & (depths_N[query] < depths_N[key] + window) if window else is_ancestor

    return visible


def ancestry(row: Row, device: torch.device) -> Tensor:
    """For each node, which nodes are its ancestors or itself."""
    ends_N, depths_N = (torch.tensor(each, device=device) for each in (row.subtree_ends(), row.depths))
    nodes_N = torch.arange(len(row.tokens), device=device)
    return sees(ends_N, depths_N, None)(nodes_N[:, None], nodes_N)


def windows(model: Any) -> list[int | None]:
    """Each layer's sliding window."""
    config = model.config.get_text_config()
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    window = getattr(config, "sliding_window", None) or None
    return [window if kind == "sliding_attention" else None for kind in kinds]


def additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Turn a boolean mask, or a batch of them, into an additive one of the shape (batch, 1, queries, keys).

    Eager attention would add the booleans to the scores as 0 and 1.
    """
    mask = torch.full_like(visible, torch.finfo(dtype).min, dtype=dtype).masked_fill_(visible, 0)
    return mask.view(-1, 1, *visible.shape[-2:])


def attention_mask(model: Any, ancestor_QN: Tensor, depths_N: Tensor) -> Tensor | dict[str, Tensor]:
    """The dense mask that a stock model takes."""
    dtype = model.get_input_embeddings().weight.dtype
    masks = {}
    for window in set(windows(model)):
        near_QN = depths_N[-len(ancestor_QN) :, None] < depths_N + window if window else True
        masks["sliding_attention" if window else "full_attention"] = for_groups(
            additive(ancestor_QN & near_QN, dtype), 1
        )
    return masks if len(masks) > 1 else masks.popitem()[1]


class Attention(Protocol):
    def __init__(self, row: Row, window: int | None, like: Tensor) -> None: ...

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float, cap: float | None = None) -> Tensor:
        """With `cap`, the scores are soft-capped."""


class Blocks:
    """The stock kernel, once for each block of nodes.

    In a depth-first row, a block sees only itself and the ancestors of its first node.
    """

    def __init__(self, row: Row, window: int | None, like: Tensor) -> None:
        tensor, blocks = partial(torch.tensor, device=like.device), list(_blocks(row))
        visible = sees(tensor(row.subtree_ends()), tensor(row.depths), window)
        self._seen = tensor([node for above, own in blocks for node in (*above, *own)])
        seen = self._seen.split([len(above) + len(own) for above, own in blocks])
        self._masks = [
            additive(visible(seen_K[-len(own) :, None], seen_K), like.dtype)
            for (_, own), seen_K in zip(blocks, seen, strict=True)
        ]
        self._for_groups: dict[int, list[Tensor]] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float, cap: float | None = None) -> Tensor:
        group = query.shape[1] // key.shape[1]
        if not cap and group not in self._for_groups:
            self._for_groups[group] = [for_groups(mask, group) for mask in self._masks]
        query_counts, key_counts = ([mask_QK.shape[side] for mask_QK in self._masks] for side in (-2, -1))
        keys, values = (each.index_select(0, self._seen).split(key_counts) for each in (key, value))
        attend: Any = partial(_capped_attention, scale=scale, cap=cap) if cap else partial(stock_attention, scale=scale)
        blocks = zip(
            query.split(query_counts), keys, values, self._masks if cap else self._for_groups[group], strict=True
        )
        return torch.cat([_by_node(attend(_by_head(q), _by_head(k), _by_head(v), mask)) for q, k, v, mask in blocks])


def stock_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *, scale: float | None) -> Tensor:
    """torch's attention on tensors of shape (batch, heads, tokens, features), under a mask from `for_groups`.

    On CUDA, grouped keys go to the math kernel under a mask, in fp32 or on a T4, and that kernel keeps all the scores.
    So there the heads that share a key become one head with more queries, which the memory-efficient kernel takes.
    """
    if query.device.type in _TAKES_GROUPED_KEYS:
        return functional.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)
    folded = query.reshape(*key.shape[:2], -1, query.shape[-1])
    mixed = functional.scaled_dot_product_attention(folded, key, value, mask, scale=scale)
    return mixed.reshape(*query.shape[:-1], value.shape[-1])


def for_groups(mask: Tensor, heads_to_a_key: int) -> Tensor:
    """An additive mask as `stock_attention` takes it. Its rows are aligned, or each layer would keep a padded copy."""
    if mask.device.type in _TAKES_GROUPED_KEYS:
        return mask
    batch, _, queries, keys = mask.shape
    aligned = mask.new_zeros(batch, heads_to_a_key, queries, keys + -keys % _MASK_ALIGNMENT)
    aligned[..., :keys] = mask
    return aligned.view(batch, 1, heads_to_a_key * queries, -1)[..., :keys]


def _capped_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, *, scale: float, cap: float) -> Tensor:
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    scores = (query @ key.mT * (scale / cap)).tanh() * cap + mask
    return scores.softmax(-1, dtype=torch.float32).to(query.dtype) @ value


def _blocks(row: Row) -> Iterator[tuple[list[int], range]]:
    """For each block, the ancestors of its first node and its own nodes.

    Every block copies its ancestors' keys and values, so blocks that lie deep in the tree are made longer.
    """
    ancestors: list[int] = []
    above = list[int]()
    start = 0
    for node, depth in enumerate(row.depths):
        is_fork = depth < len(ancestors)
        del ancestors[depth:]
        usual = max(_QUERIES, len(above) // 2)
        if node - start >= (max(_QUERIES // 2, len(above) // 3) if is_fork else usual):
            yield above, range(start, node)
            above = ancestors[:]
            start = node
        ancestors.append(node)
    yield above, range(start, len(row.depths))


class Flex:
    """FlexAttention: one block-sparse kernel for the whole row. On a CPU it has no backward pass."""

    def __init__(self, row: Row, window: int | None, like: Tensor) -> None:
        from torch.nn.attention.flex_attention import BlockMask

        # Whole blocks, and at least two, so that one compiled kernel serves every row. The padding sees only itself.
        block_count = max(2, -(-len(row.tokens) // _FLEX_BLOCK))
        length = block_count * _FLEX_BLOCK
        padding = range(len(row.tokens), length)
        ends_N = torch.tensor(row.subtree_ends() + [node + 1 for node in padding], device=like.device)
        visible = sees(ends_N, torch.tensor(row.depths + [0] * len(padding), device=like.device), window)
        starts_B = torch.arange(0, length, _FLEX_BLOCK, device=like.device)
        # For each block of queries, the blocks of keys that may hold an ancestor. The kernel skips the others.
        reached_BB = (starts_B <= starts_B[:, None]) & (starts_B[:, None] < ends_N.view(-1, _FLEX_BLOCK).amax(1))
        self._padding = len(padding)
        self.mask = BlockMask.from_kv_blocks(
            reached_BB.sum(1, dtype=torch.int32)[None, None],
            reached_BB.int().argsort(dim=1, descending=True, stable=True).int()[None, None],
            BLOCK_SIZE=_FLEX_BLOCK,
            mask_mod=lambda batch, head, query, key: visible(query, key),
        )

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float, cap: float | None = None) -> Tensor:
        padded = (_by_head(functional.pad(each, (0, 0, 0, 0, 0, self._padding))) for each in (query, key, value))
        capped = (lambda score, *place: (score / cap).tanh() * cap) if cap else None
        result = _flex_kernel()(*padded, score_mod=capped, block_mask=self.mask, scale=scale, enable_gqa=True)
        return _by_node(result)[: len(query)]


def flex_shared_bytes(head_size: int, dtype: torch.dtype) -> int:
    """About the shared memory that FlexAttention needs in torch's default tiles.

    This follows from compiling a kernel with those tiles for a T4, an L4 and an H100, at head sizes of 64 to 256.
    """
    return min(256 * head_size * dtype.itemsize, 165 * 2**10)


@cache
def _flex_kernel() -> Callable[..., Any]:
    from torch.nn.attention.flex_attention import flex_attention

    compiled: Callable[..., Any] = torch.compile(flex_attention, fullgraph=True)

    def kernel(*tensors: Tensor, **options: Any) -> Any:
        with torch._dynamo.config.patch(recompile_limit=_MOST_FLEX_VARIANTS):
            return compiled(*tensors, **options)

    return kernel


def _by_head(by_node: Tensor) -> Tensor:
    return by_node.transpose(0, 1)[None]


def _by_node(by_head: Tensor) -> Tensor:
    return by_head[0].transpose(0, 1)
