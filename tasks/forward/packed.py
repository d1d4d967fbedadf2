"""The packed path: each node of the prompts' prefix tree goes through the model once.

The tree is cut into packs of consecutive nodes. A token's position is its depth, and a mask lets
it see only its ancestors. Ancestors in earlier packs all lie on one path, whose keys and values
are carried from pack to pack.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import numpy as np
from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicLayer

from reslens.tasks.forward.prefix_tree import PrefixTree
from reslens.tasks.forward.tree_attention import TreeAttention
from reslens.tasks.models.blocks import Stack
from reslens.tasks.prompts.encoding import Tokens

Path = list[tuple[Tensor, Tensor]]  # each block's keys and values along one path of the tree


class _PathLayer(DynamicLayer):
    """A cache that attention sees whole, but that keeps only the columns in `keep`."""

    def __init__(self, past: tuple[Tensor, Tensor] | None, keep: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._keep = keep
        if past is not None:
            self.lazy_initialization(*past)
            self.keys, self.values = past

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        keys, values = key_states, value_states
        if self.get_seq_length():
            keys, values = super().update(keys, values, *args, **kwargs)
        keep = self._keep.to(keys.device)
        self.keys, self.values = keys[..., keep, :], values[..., keep, :]
        return keys, values


def path_cache(stack: Stack, path: Path, keep: Tensor) -> Any:
    pasts: Sequence[tuple[Tensor, Tensor] | None] = path or [None] * len(stack.blocks)
    return Cache(layers=[_PathLayer(past, keep) for past in pasts])


def path_of(cache: Any) -> Path:
    return [(layer.keys, layer.values) for layer in cache.layers]


class PackedReader:
    def __init__(self, stack: Stack, last_mlp: nn.Module | None = None) -> None:
        self._stack = stack
        self._last_mlp = last_mlp
        self._preamble: tuple[Tokens, Path] = ((), [])

    def forget(self) -> None:
        self._preamble = ((), [])

    def read(
        self, sequences: Sequence[Tokens], pack_size: int, block: int, preamble: int = 0
    ) -> Iterator[Tensor]:
        """The vectors at each sequence's end, in order, as (sequence, layer, width) pieces.

        `sequences` are sorted and distinct. Their first `preamble` tokens, which all share and
        none ends in, are remembered for the next call.
        """
        tree = PrefixTree.of(sequences)
        tokens, path = self._preamble
        if tokens != sequences[0][:preamble]:
            path = []
            for _, cache in self._packs(tree, 0, preamble, [], pack_size, block):
                path = path_of(cache)
            self._preamble = (sequences[0][:preamble], path)
        for residuals, _ in self._packs(tree, preamble, len(tree), path, pack_size, block):
            yield residuals

    def _packs(
        self, tree: PrefixTree, first: int, last: int, path: Path, pack_size: int, block: int
    ) -> Iterator[tuple[Tensor, Any]]:
        stack = self._stack
        count = math.ceil((last - first) / pack_size)
        bounds = np.linspace(first, last, count + 1).round().astype(np.int64)
        ancestors = np.arange(first)
        for start, stop in pairwise(bounds):
            nodes = np.arange(start, stop)
            columns = np.concatenate([ancestors, nodes])
            keep = np.flatnonzero(tree.ends[columns] > stop)
            attention = TreeAttention(stack, tree, columns, nodes, block)
            leaves = stack.tensor(tree.leaves[slice(*tree.leaves.searchsorted([start, stop]))])
            rows = leaves - int(start)
            cache = path_cache(stack, path, stack.tensor(keep))
            with attention, _only_at(self._last_mlp, rows):
                residuals = stack.read(
                    lambda stream, rows=rows: stream[0, rows.to(stream.device)],  # type: ignore[misc]
                    cache,
                    input_ids=stack.tensor(tree.tokens[None, start:stop]),
                    position_ids=stack.tensor(tree.depths[None, start:stop]),
                    attention_mask=attention.mask,
                )
            ancestors, path = columns[keep], path_of(cache)
            yield residuals, cache


@contextmanager
def _only_at(mlp: nn.Module | None, rows: Tensor) -> Iterator[None]:
    """Run `mlp` at `rows` alone. Nothing reads the last block's output elsewhere."""
    if mlp is None:
        yield
        return
    rows = rows if len(rows) else rows.new_zeros(1)
    shapes = []

    def narrow(_: nn.Module, args: tuple[Tensor]) -> Tensor:
        shapes.append(args[0].shape)
        return args[0].index_select(-2, rows.to(args[0].device))

    def widen(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        return output.new_zeros(shapes.pop()).index_copy_(-2, rows.to(output.device), output)

    with mlp.register_forward_pre_hook(narrow), mlp.register_forward_hook(widen):
        yield
