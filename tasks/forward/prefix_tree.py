"""Sorted token sequences as one tree, laid out depth first."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from reslens.tasks.prompts.encoding import Tokens, shared_length

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class PrefixTree:
    """Node `a` is node `b` or one of its ancestors exactly when `a <= b < ends[a]`."""

    tokens: Indices
    depths: Indices
    ends: Indices
    leaves: Indices  # the node at which each sequence ends, ascending

    @staticmethod
    def of(sequences: Sequence[Tokens]) -> "PrefixTree":
        """`sequences` are sorted, distinct and not empty."""
        tokens: list[int] = []
        depths: list[int] = []
        ends: list[int] = []
        leaves: list[int] = []
        path: list[int] = []
        before: Tokens = ()
        for sequence in (*sequences, ()):  # the empty one closes the last path
            shared = shared_length(before, sequence)
            for node in path[shared:]:
                ends[node] = len(tokens)
            new = len(sequence) - shared
            path[shared:] = range(len(tokens), len(tokens) + new)
            tokens += sequence[shared:]
            depths += range(shared, len(sequence))
            ends += [0] * new
            leaves.append(len(tokens) - 1)
            before = sequence
        columns = (tokens, depths, ends, leaves[:-1])
        return PrefixTree(*(np.array(column, dtype=np.int64) for column in columns))

    def __len__(self) -> int:
        return len(self.tokens)
