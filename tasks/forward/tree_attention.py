"""Attention within a pack, where a token sees only its ancestors in the prefix tree."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from reslens.tasks.forward.prefix_tree import Indices, PrefixTree
from reslens.tasks.models.blocks import Stack

_MOST_COPIES = 4  # of each key, on average, for all blocks to attend in one call
_BLOCKS_IN_A_RUN = 3  # fewer queries than this make a slow call
_MOST_WORK = 0.8  # of attending to every key, for runs to be worth their calls


def additive(stack: Stack, visible: Tensor) -> Tensor:
    """(query, key) booleans as the 4-D mask that attention adds to its scores."""
    mask = torch.zeros(visible.shape, dtype=stack.dtype, device=visible.device)
    return mask.masked_fill_(~visible, torch.finfo(stack.dtype).min)[None, None]


class TreeAttention(TorchFunctionMode):
    """While it is entered, each block of queries meets only its own nodes and their ancestors.

    That makes attention's cost linear in the pack's length. The packing check has shown that the
    model passes `mask` to attention unchanged.
    """

    def __init__(
        self, stack: Stack, tree: PrefixTree, columns: Indices, nodes: Indices, block: int
    ) -> None:
        """`columns` are the nodes that have keys: the carried ancestors, then `nodes`."""
        super().__init__()
        ends, queries = tree.ends[columns], stack.tensor(nodes)[:, None]
        visible = (stack.tensor(columns) <= queries) & (queries < stack.tensor(ends))
        self.mask = additive(stack, visible)
        self._attend: Callable[..., Tensor] | None = None
        if len(nodes) <= block:
            return
        # The last block is filled up with copies of the last node.
        n_blocks = math.ceil(len(nodes) / block)
        queried = np.arange(n_blocks * block).reshape(n_blocks, block).clip(max=len(nodes) - 1)
        first_nodes, last_nodes = nodes[queried[:, :1]], nodes[queried[:, -1:]]
        is_seen = (columns <= last_nodes) & (ends > first_nodes)  # (block, column)
        if n_blocks * is_seen.sum(1).max() <= _MOST_COPIES * len(columns):
            self._attend = _AllBlocksAtOnce(stack, self.mask, queried, is_seen)
        else:
            runs = _RunByRun(stack, self.mask, block, is_seen)
            if runs.work <= _MOST_WORK * self.mask.numel():  # behind a long preamble it is not
                self._attend = runs

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        is_attention = func is scaled_dot_product_attention and len(args) == 3
        # A watcher of attention makes calls of its own, for some of the queries.
        if self._attend and is_attention and args[0].shape[2] == self.mask.shape[2]:
            unmasked = {name: value for name, value in kwargs.items() if name != "attn_mask"}
            return self._attend(*args, unmasked)
        return func(*args, **kwargs)


class _AllBlocksAtOnce:
    """For short prompts: the blocks are one batch, each with a copy of the keys that it sees."""

    def __init__(self, stack: Stack, mask: Tensor, queried: Indices, is_seen: np.ndarray) -> None:
        # (block, key): those that it sees, and then others, which the mask hides.
        keys = np.argsort(~is_seen, axis=1, kind="stable")[:, : is_seen.sum(1).max()]
        self._queries, self._keys = stack.tensor(queried), stack.tensor(keys)
        self._masks = mask[0, 0, self._queries[..., None], self._keys[:, None]][:, None]

    def __call__(
        self, queries: Tensor, keys: Tensor, values: Tensor, options: dict[str, Any]
    ) -> Tensor:
        def in_blocks(whole: Tensor, places: Tensor) -> Tensor:
            """(1, head, token, feature) -> (block, head, token, feature)"""
            return whole[0].transpose(0, 1)[places.to(whole.device)].transpose(1, 2)

        output = scaled_dot_product_attention(
            in_blocks(queries, self._queries),
            in_blocks(keys, self._keys),
            in_blocks(values, self._keys),
            attn_mask=self._masks.to(queries.device),
            **options,
        )
        # Laid out as the model will want it.
        return output.transpose(1, 2).flatten(0, 1)[None, : queries.shape[2]].transpose(1, 2)


class _RunByRun:
    """For long texts: a few blocks in each call, without later keys or those of other branches."""

    def __init__(self, stack: Stack, mask: Tensor, block: int, is_seen: np.ndarray) -> None:
        self._runs: list[tuple[slice, Tensor, Tensor]] = []  # queries, keys, and their mask
        for first in range(0, len(is_seen), _BLOCKS_IN_A_RUN):
            rows = slice(first * block, (first + _BLOCKS_IN_A_RUN) * block)
            seen = stack.tensor(np.flatnonzero(is_seen[first : first + _BLOCKS_IN_A_RUN].any(0)))
            self._runs.append((rows, seen, mask[:, :, rows].index_select(3, seen)))
        self.work = sum(run_mask.numel() for _, _, run_mask in self._runs)

    def __call__(
        self, queries: Tensor, keys: Tensor, values: Tensor, options: dict[str, Any]
    ) -> Tensor:
        outputs = []
        for rows, seen, mask in self._runs:
            seen = seen.to(keys.device)
            output = scaled_dot_product_attention(
                queries[:, :, rows],
                keys.index_select(2, seen),
                values.index_select(2, seen),
                attn_mask=mask.to(queries.device),
                **options,
            )
            outputs.append(output.transpose(1, 2))
        return torch.cat(outputs, 1).transpose(1, 2)  # laid out as the model will want it
