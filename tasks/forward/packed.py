"""The packed path: each node of the prompts' prefix tree goes through the model once.

The tree is cut into packs of consecutive nodes. A token's position is its depth, and a mask lets
it see only its ancestors. Ancestors in earlier packs all lie on one path, whose keys and values
are carried from pack to pack.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicLayer

from reslens.tasks.forward.attention import AttentionShares
from reslens.tasks.forward.prefix_tree import Indices, PrefixTree, between
from reslens.tasks.forward.tree_attention import TreeAttention
from reslens.tasks.models.blocks import Stack
from reslens.tasks.prompts.encoded import Tokens

KeyValues = list[tuple[Tensor, Tensor]]  # each block's keys and values along one path of the tree
Preambles = dict[Tokens, KeyValues]  # the last one that was read, which the next batch may share


class _PathLayer(DynamicLayer):
    """A cache that attention sees whole, but that keeps only the columns in `keep`."""

    def __init__(self, past: tuple[Tensor, Tensor] | None, keep: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.keep = keep
        if past is not None:
            self.lazy_initialization(*past)
            self.keys, self.values = past

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        keys, values = key_states, value_states
        if self.get_seq_length():
            keys, values = super().update(keys, values, *args, **kwargs)
        else:
            self.lazy_initialization(keys, values)
        keep = self.keep.to(keys.device)
        self.keys, self.values = keys[..., keep, :], values[..., keep, :]
        return keys, values


def path_cache(stack: Stack, path: KeyValues, keep: Tensor) -> Any:
    pasts: Sequence[tuple[Tensor, Tensor] | None] = path or [None] * len(stack.blocks)
    return Cache(layers=[_PathLayer(past, keep) for past in pasts])


def path_of(cache: Any) -> KeyValues:
    return [(layer.keys, layer.values) for layer in cache.layers]


class PackedReader:
    def __init__(self, stack: Stack, last_mlp: nn.Module | None = None) -> None:
        self._stack = stack
        self._last_mlp = last_mlp
        self.preambles: Preambles = {}

    def read(
        self, sequences: Sequence[Tokens], pack_size: int, block: int, preamble: int = 0
    ) -> Iterator[Tensor]:
        """The vectors at the end of each of the sorted and distinct `sequences`, in order."""
        tree = PrefixTree.of(sequences)
        return self.read_nodes(tree, tree.leaves, pack_size, block, preamble)

    def read_nodes(
        self,
        tree: PrefixTree,
        wanted: Indices,
        pack_size: int,
        block: int,
        preamble: int = 0,
        shares: AttentionShares | None = None,
    ) -> Iterator[Tensor]:
        """The vectors at the ascending nodes `wanted`, as (node, layer, width) pieces.

        The first `preamble` nodes, which all sequences share and none of which is wanted, are
        remembered for the next call. `shares` watches the pass behind each piece.
        """
        path = self._preamble_path(tree, preamble, pack_size, block) if preamble else []
        cache = path_cache(self._stack, path, self._stack.tensor([]))
        rest = range(preamble, len(tree))
        yield from self._packs(tree, wanted, rest, cache, pack_size, block, shares)

    def _preamble_path(
        self, tree: PrefixTree, preamble: int, pack_size: int, block: int
    ) -> KeyValues:
        preamble_ids = tuple(tree.tokens[:preamble].tolist())
        if preamble_ids not in self.preambles:
            self.preambles.clear()
            cache = path_cache(self._stack, [], self._stack.tensor([]))
            for _ in self._packs(tree, np.arange(0), range(preamble), cache, pack_size, block):
                pass  # only the keys and values are wanted
            self.preambles[preamble_ids] = path_of(cache)
        return self.preambles[preamble_ids]

    def _packs(
        self,
        tree: PrefixTree,
        wanted: Indices,
        span: range,
        cache: Any,
        pack_size: int,
        block: int,
        shares: AttentionShares | None = None,
    ) -> Iterator[Tensor]:
        """Run the nodes of `span` in packs of even size. All before it are in `cache`."""
        stack = self._stack
        n_packs = math.ceil(len(span) / pack_size)
        bounds = np.linspace(span.start, span.stop, n_packs + 1).round().astype(np.int64)
        ancestors = np.arange(span.start)
        for start, stop in pairwise(bounds):
            nodes = np.arange(start, stop)
            columns = np.concatenate([ancestors, nodes])
            still_needed = np.flatnonzero(tree.ends[columns] > stop)
            keep = stack.tensor(still_needed)
            for layer in cache.layers:
                layer.keep = keep
            attention = TreeAttention(stack, tree, columns, nodes, block)
            rows = between(wanted, start, stop)
            with ExitStack() as modes:
                modes.enter_context(attention)
                modes.enter_context(_only_at(self._last_mlp, stack.tensor(np.unique(rows))))
                if shares:  # entered last, so that it sees attention before that is cut in blocks
                    positions = stack.tensor(tree.depths[columns])
                    modes.enter_context(shares.watching(positions, len(nodes), stack.tensor(rows)))
                residuals = stack.read(
                    partial(select_rows, stack.tensor(rows)),
                    cache,
                    input_ids=stack.tensor(tree.tokens[None, start:stop]),
                    position_ids=stack.tensor(tree.depths[None, start:stop]),
                    attention_mask=attention.mask,
                )
            ancestors = columns[still_needed]
            yield residuals


def select_rows(rows: Tensor, stream: Tensor) -> Tensor:
    """(1, token, width) -> (row, width)"""
    return stream[0, rows.to(stream.device)]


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
