"""Convolution and recurrent layers over a prefix tree, in which each node goes on from its parent.

What examples share is computed once, and the gradient of each flows back through it. Suffixes give a tensor's shape:
N nodes in the row, L those in one block, H heads, F features.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tunegate.fastpath.packing import Row

_BLOCK = 64


class _Block(NamedTuple):
    """Consecutive nodes that all descend from one node before them."""

    nodes: range
    parent: int
    visible_LL: Tensor


@dataclass
class Lineage:
    row: Row
    device: torch.device

    @cached_property
    def _parents(self) -> list[int]:
        """Each node's parent. A root gets the index one past the last node, where `convolve` puts a row of zeros."""
        parents, path = [], [len(self.row.depths)]
        for node, depth in enumerate(self.row.depths):
            parents.append(path[depth])
            path[depth + 1 :] = [node]
        return parents

    @cached_property
    def _blocks(self) -> list[_Block]:
        parents = self._parents
        starts = [0]
        ends_N = torch.tensor(self.row.subtree_ends())
        for node, parent in enumerate(parents):
            start = starts[-1]
            is_below = parent == parents[start] or start <= parent < node
            if not is_below or node - start >= (_BLOCK if parent == node - 1 else _BLOCK * 3 // 4):
                starts.append(node)

        def block(start: int, end: int) -> _Block:
            nodes_L = torch.arange(start, end)
            visible_LL = (nodes_L <= nodes_L[:, None]) & (nodes_L[:, None] < ends_N[nodes_L])
            return _Block(range(start, end), parents[start], visible_LL.to(self.device))

        return list(map(block, starts, [*starts[1:], len(parents)]))

    def convolve(self, x_NF: Tensor, layer: torch.nn.Conv1d) -> Tensor:
        """A depthwise causal convolution, in which a node's preceding tokens are its nearest ancestors."""
        parents_N = torch.tensor([*self._parents, len(x_NF)], device=self.device)
        own_F, *earlier = layer.weight.detach()[:, 0].T.flip(0).contiguous().unbind()
        result_NF = x_NF * own_F
        padded_NF = functional.pad(x_NF, (0, 0, 0, 1))
        above_N = parents_N[:-1]
        for weight_F in earlier:
            result_NF = result_NF + padded_NF.index_select(0, above_N) * weight_F
            above_N = parents_N[above_N]
        return result_NF if layer.bias is None else result_NF + layer.bias.detach()

    def gated_delta_rule(
        self, query: Tensor, key: Tensor, value: Tensor, log_decay_NH: Tensor, beta_NH: Tensor
    ) -> Tensor:
        """The chunked form of Gated DeltaNet, in which a node's history is its ancestors and not all earlier nodes.

        Each block starts from the recurrent state at its parent, and states are materialized only for those parents.
        """
        sizes = [len(block.nodes) for block in self._blocks]
        wanted = {block.parent for block in self._blocks}
        inputs = (query, key, value, log_decay_NH[..., None], beta_NH[..., None])
        states = dict[int, Tensor]()
        outputs = []
        parts = (each.transpose(0, 1).split(sizes, 1) for each in inputs)
        for block, q_HLF, k_HLF, v_HLF, log_decay_HL1, beta_HL1 in zip(self._blocks, *parts, strict=True):
            summed_HL1 = block.visible_LL.float() @ log_decay_HL1
            decay_HLL = (summed_HL1 - summed_HL1.mT).masked_fill(~block.visible_LL, -torch.inf).exp()
            state_HFF = states.get(block.parent)
            kept_HL1 = summed_HL1.exp()
            if state_HFF is not None:
                v_HLF = v_HLF - (k_HLF @ state_HFF) * kept_HL1
            overlap_HLL = (k_HLF @ k_HLF.mT) * decay_HLL * beta_HL1
            written_HLF = torch.linalg.solve_triangular(overlap_HLL, v_HLF * beta_HL1, upper=False, unitriangular=True)
            output_HLF = ((q_HLF @ k_HLF.mT) * decay_HLL) @ written_HLF
            outputs.append(output_HLF if state_HFF is None else output_HLF + (q_HLF @ state_HFF) * kept_HL1)
            for node in wanted.intersection(block.nodes):
                at = node - block.nodes.start
                own_HFF = (k_HLF * decay_HLL[:, at, :, None]).mT @ written_HLF
                states[node] = own_HFF if state_HFF is None else own_HFF + state_HFF * kept_HL1[:, at, None]
        return torch.cat([each.transpose(0, 1) for each in outputs])
