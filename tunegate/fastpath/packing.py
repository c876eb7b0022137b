"""Packs examples into rows in which each distinct prefix appears once.

Examples often start alike: they share a system prompt, or are the two sides of a preference pair. In a causal model a
token's hidden state depends only on the tokens before it, so a shared prefix needs to be computed only once. The
examples are sorted by their tokens, and each adds to the row only what follows its common prefix with the previous one.
The result is a prefix tree (a trie) in depth-first order. The inputs "a b c", "a b d" and "e f" become:

    node          0  1  2  3  4  5
    tokens        a  b  c  d  e  f
    depths        0  1  2  2  0  1
    subtree_ends  4  4  3  4  6  6
    paths         {0: [0, 1, 2], 1: [0, 1, 3], 2: [4, 5]}

A node's depth is its position id, and a node attends only to itself and its ancestors (see `attention.py`), so each
example gets the losses that it would get alone, up to rounding.

The price is that the model must accept a tree-shaped attention mask in place of the causal one. Rows are filled
greedily in sorted order, without bin packing, and a prefix is computed again in each row that needs it.
"""

import math
import sys
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from tunegate.data.examples import Example
from tunegate.records import shared_length


@dataclass
class Row:
    """A prefix tree, laid out depth first. Each token is a node, and each example a path from a root."""

    tokens: list[int] = field(default_factory=list)
    depths: list[int] = field(default_factory=list)
    paths: dict[int, list[int]] = field(default_factory=dict)
    """For each example, by its index: the node of each token that the model has to read."""

    def add(self, index: int, tokens: list[int], shared: int) -> None:
        """Add a path that has its first `shared` tokens in common with the one added last."""
        previous = next(reversed(self.paths.values()), [])
        start = len(self.tokens)
        self.tokens += tokens[shared:]
        self.depths += range(shared, len(tokens))
        self.paths[index] = previous[:shared] + list(range(start, len(self.tokens)))

    def subtree_ends(self) -> list[int]:
        """Node i is an ancestor of node j, or j itself, exactly when i <= j < ends[i]."""
        ends = [len(self.tokens)] * len(self.tokens)
        ancestors: list[int] = []
        for node, depth in enumerate(self.depths):
            while len(ancestors) > depth:
                ends[ancestors.pop()] = node
            ancestors.append(node)
        return ends


def pack(examples: Sequence[Example], row_tokens: int) -> Iterator[Row]:
    return pack_tokens([_inputs(example) for example in examples], row_tokens)


def pack_tokens(inputs: Sequence[list[int]], row_tokens: int, most_paths: float = math.inf) -> Iterator[Row]:
    """Rows of at most `row_tokens` tokens. An input that is longer gets a row to itself."""
    row = Row()
    previous = list[int]()
    # In sorted order, the longest prefix that an example shares with any earlier one is shared with the last.
    for index in sorted(range(len(inputs)), key=inputs.__getitem__):
        tokens = inputs[index]
        shared = shared_length(previous, tokens)
        if row.tokens and (len(row.tokens) + len(tokens) - shared > row_tokens or len(row.paths) >= most_paths):
            yield row
            row = Row()
            shared = 0
        row.add(index, tokens, shared)
        previous = tokens
    if row.tokens:
        yield row


def cut(units: Sequence[Sequence[Example]], row_tokens: int, multiple: int = 1) -> list[list[int]]:
    """Split the units into forward passes, and return the indexes of the units in each pass.

    A unit's examples stay together, even if they exceed `row_tokens`. The number of passes is what greedy filling
    needs, rounded up to a multiple of `multiple` if there are enough units. A binary search then finds the smallest row
    size that needs no more passes than that, which balances them.
    """
    firsts = [_inputs(unit[0]) for unit in units]
    order = sorted(range(len(units)), key=firsts.__getitem__)
    sizes = [len(next(pack(units[index], sys.maxsize)).tokens) for index in order]
    shared = [0, *(shared_length(firsts[before], firsts[after]) for before, after in pairwise(order))]

    def fill(room: int) -> list[list[int]]:
        passes: list[list[int]] = []
        used = math.inf
        for index, size, spared in zip(order, sizes, shared, strict=False):
            used += size - spared
            if used > room or not room:
                passes.append([])
                used = size
            passes[-1].append(index)
        return passes

    count = math.ceil(len(fill(row_tokens)) / multiple) * multiple
    return fill(bisect_left(range(row_tokens), True, key=lambda room: len(fill(room)) <= count))


def _inputs(example: Example) -> list[int]:
    """The tokens that the model must read: those before the last trained token. The rest cannot change any loss."""
    return example.tokens[: len(example.trained) - 1 - example.trained[::-1].index(True)]
