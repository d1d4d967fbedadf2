"""Attention over a pack of the prefix tree, without the pairs that its mask hides anyway."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from reslens.tasks.forward.prefix_tree import Indices, PrefixTree
from reslens.tasks.models.blocks import Stack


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
        self._blocks = []
        for start in range(0, len(nodes), block):
            rows = slice(start, start + block)
            seen = np.flatnonzero((columns <= nodes[rows][-1]) & (ends > nodes[start]))
            keys = stack.tensor(seen)
            self._blocks.append((rows, keys, self.mask[:, :, rows, keys]))
        # Behind a long preamble most keys are seen by all, and copying them would not pay.
        if 2 * sum(mask.numel() for _, _, mask in self._blocks) > self.mask.numel():
            self._blocks = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is not scaled_dot_product_attention or not self._blocks or len(args) != 3:
            return func(*args, **kwargs)
        query = args[0]
        key, value = (t.transpose(1, 2).contiguous() for t in args[1:])  # (1, key, head, feature)
        parts = []
        for rows, keys, mask in self._blocks:
            seen = (t.index_select(1, keys.to(t.device)).transpose(1, 2) for t in (key, value))
            found = func(query[:, :, rows], *seen, **kwargs | {"attn_mask": mask.to(key.device)})
            parts.append(found.transpose(1, 2))
        return torch.cat(parts, dim=1).transpose(1, 2)  # laid out as the model will want it
