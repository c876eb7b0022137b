"""Attention masks for a prefix tree. N counts all nodes, and Q the last of them, which the model reads now."""

from typing import Any

import torch
from torch import Tensor

from tunegate.fastpath.packing import Row


def ancestry(row: Row, device: torch.device) -> Tensor:
    """For each node, which nodes are its ancestors or itself."""
    nodes_N, ends_N = torch.arange(len(row.tokens), device=device), torch.tensor(row.subtree_ends(), device=device)
    return (nodes_N[None] <= nodes_N[:, None]) & (nodes_N[:, None] < ends_N[None])


def attention_mask(model: Any, ancestor_QN: Tensor, depths_N: Tensor) -> Tensor | dict[str, Tensor]:
    """Lets each token see its ancestors, and in a sliding-window layer only the nearest of them."""

    def additive(visible_QN: Tensor) -> Tensor:  # eager attention would add a boolean mask as 0 and 1
        dtype = model.get_input_embeddings().weight.dtype
        return torch.zeros_like(visible_QN, dtype=dtype).masked_fill_(~visible_QN, torch.finfo(dtype).min)[None, None]

    config = model.config.get_text_config()
    window = getattr(config, "sliding_window", None)
    kinds = set(getattr(config, "layer_types", None) or ["sliding_attention"])
    if not window or "sliding_attention" not in kinds:
        return additive(ancestor_QN)
    sliding = additive(ancestor_QN & (depths_N[-len(ancestor_QN) :, None] - depths_N[None] < window))
    return {"full_attention": additive(ancestor_QN), "sliding_attention": sliding} if len(kinds) > 1 else sliding
