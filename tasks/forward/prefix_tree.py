"""Sorted token sequences as one tree, laid out depth first."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from reslens.tasks.prompts.encoded import Tokens, shared_length

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class PrefixTree:
    """Node `a` is node `b` or one of its ancestors exactly when `a <= b < ends[a]`."""

    tokens: Indices
    depths: Indices
    ends: Indices
    leaves: Indices  # the node at which each sequence ends, ascending
    parents: Sequence[int]  # -1 for a sequence's first token

    @staticmethod
    def of(sequences: Sequence[Tokens]) -> "PrefixTree":
        """`sequences` are sorted, distinct and not empty."""
        tokens: list[int] = []
        depths: list[int] = []
        ends: list[int] = []
        leaves: list[int] = []
        parents: list[int] = []
        path: list[int] = []  # the nodes of the previous sequence
        previous: Tokens = ()
        for sequence in sequences:
            n_shared = shared_length(previous, sequence)
            for node in path[n_shared:]:
                ends[node] = len(tokens)
            new_nodes = range(len(tokens), len(tokens) + len(sequence) - n_shared)
            parents += [path[n_shared - 1] if n_shared else -1, *new_nodes[:-1]]
            path[n_shared:] = new_nodes
            tokens += sequence[n_shared:]
            depths += range(n_shared, len(sequence))
            ends += [0] * len(new_nodes)
            leaves.append(new_nodes[-1])
            previous = sequence
        for node in path:
            ends[node] = len(tokens)
        return PrefixTree(
            _indices(tokens), _indices(depths), _indices(ends), _indices(leaves), parents
        )

    def __len__(self) -> int:
        return len(self.tokens)

    def last_nodes(self, sequence: int, count: int) -> list[int]:
        """Those of that sequence's last `count` tokens, in order."""
        nodes = [int(self.leaves[sequence])]
        while len(nodes) < count:
            nodes.append(self.parents[nodes[-1]])
        return nodes[::-1]


def between(nodes: Indices, start: int, stop: int) -> Indices:
    """Those of the ascending `nodes` that lie in a range, counted from its start."""
    first, last = nodes.searchsorted([start, stop])
    return nodes[first:last] - start


def _indices(values: list[int]) -> Indices:
    return np.array(values, dtype=np.int64)
