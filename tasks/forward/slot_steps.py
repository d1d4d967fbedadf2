"""Continuous batching: each row has a slot in the cache, which a new row takes when it ends.

Rows are padded on the left, so that their newest tokens are in one column. The model then makes
its own masks, and its windows and position biases stay right. New rows' prompts are read apart,
and their keys and values copied in.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import (
    CacheLayerMixin,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionLayer,
)

from reslens.tasks.forward.padded import batches_by_length
from reslens.tasks.forward.prefix_tree import Indices
from reslens.tasks.forward.sizes import SPARE_COLUMNS
from reslens.tasks.forward.steps import CachedSteps, read_left_padded, take_rows
from reslens.tasks.forward.tree_steps import TreeSteps
from reslens.tasks.models.blocks import Stack
from reslens.tasks.prompts.encoded import Tokens, shared_length


class _SlotLayer(DynamicLayer):
    """One block's keys and values. A step writes them in place, into a spare column."""

    # With this, transformers does not wait for the device to see whether the mask hides anything.
    is_compileable = True

    def __init__(self, window: int | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.is_sliding, self.is_initialized = window is not None, True
        self._window = window
        self._buffers: list[Tensor] = []  # of keys and of values: (slot, head, column, feature)
        self._n_rows = 0  # they have the first slots
        self._length = 0  # of the longest row
        self._end = 0  # the first spare column

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """Takes one token for each row."""
        n_slots, _, n_columns, _ = self._buffers[0].shape
        if self._end == n_columns:
            self._reallocate(self._buffers, n_slots, self._length)
        start = self._end - self._n_seen(self._length)
        self._end += 1
        self._length += 1
        keys, values = (buffer[: self._n_rows, :, start : self._end] for buffer in self._buffers)
        keys[:, :, -1:], values[:, :, -1:] = key_states, value_states
        self.keys, self.values = keys, values
        return keys, values

    def get_seq_length(self) -> int:
        return self._length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        n_seen = self._n_seen(self._length)
        return n_seen + query_length, self._length - n_seen

    def add(self, source: Any, n_slots: int) -> None:
        """The rows of another cache's layer. `n_slots` counts those that are to follow, too."""
        new = (source.keys, source.values)
        length = max(self._length, source.get_seq_length())
        if self._n_seen(length) > self._end or n_slots > len(self._buffers[0]):
            self._reallocate(new, n_slots, length)
        slots = slice(self._n_rows, self._n_rows + len(source.keys))
        n_new = self._n_seen(source.get_seq_length())
        for buffer, part in zip(self._buffers, new, strict=True):
            buffer[slots, :, : self._end - n_new] = 0  # no mask would hide an earlier row's NaN
            buffer[slots, :, self._end - n_new : self._end] = part[:, :, -n_new:]
        self._n_rows, self._length = slots.stop, length

    def keep(self, sources: Tensor, targets: Tensor, n_rows: int, length: int) -> None:
        """Move some rows to other slots, and keep the first `n_rows`."""
        if len(sources):
            for buffer in self._buffers:
                used = buffer[:, :, : self._end]
                used[targets.to(used.device)] = used[sources.to(used.device)]
        self._n_rows, self._length = n_rows, length

    def _n_seen(self, length: int) -> int:
        """How many of a row's tokens its next one attends to."""
        return length if self._window is None else min(length, self._window - 1)

    def _reallocate(self, like: Sequence[Tensor], n_slots: int, length: int) -> None:
        """Make room for rows of `length`, and leave behind the columns that no row sees."""
        rows, n_kept, end = slice(self._n_rows), self._n_seen(self._length), self._n_seen(length)
        buffers = [
            part.new_zeros(n_slots, part.shape[1], end + SPARE_COLUMNS, part.shape[3])
            for part in like
        ]
        for buffer, old in zip(buffers, self._buffers, strict=False):
            buffer[rows, :, end - n_kept : end] = old[rows, :, self._end - n_kept : self._end]
        self._buffers, self._end = buffers, end
        self.keys = self.values = None  # these views would keep the old buffers


class SlotSteps:
    def __init__(
        self, stack: Stack, pack_size: int = 512, new_tree: Callable[[], TreeSteps] | None = None
    ) -> None:
        """With `new_tree`, what the new rows' prompts share is read once."""
        self._stack, self._pack_size, self._new_tree = stack, pack_size, new_tree
        self._cache: Any = DynamicCache(config=stack.model.config)
        self._cache.layers = [_with_slots(layer) for layer in self._cache.layers]
        self._slots: Indices = np.empty(0, np.int64)  # by row
        self._lengths: Indices = np.empty(0, np.int64)  # by slot

    def start(self, prompts: Sequence[Tokens]) -> Tensor:
        distinct = sorted(set(prompts))
        n_shared = shared_length(distinct[0][:-1], distinct[-1]) if self._new_tree else 0
        lengths = [len(prompt) - n_shared for prompt in distinct]
        n_earlier = len(self._slots)
        arrivals: list[int] = []  # the new rows, in the order of their slots
        pieces = []
        for batch in batches_by_length(lengths, self._pack_size):
            place_of = {distinct[index]: place for place, index in enumerate(batch)}
            rows = [row for row, prompt in enumerate(prompts) if prompt in place_of]
            places = [place_of[prompts[row]] for row in rows]
            reader = self._new_tree() if self._new_tree else CachedSteps(self._stack)
            pieces.append(take_rows(self._stack, reader.start(list(place_of)), places))
            for index, source in enumerate(reader.hand_over(places)):
                self._add_to_layer(index, source, n_slots=n_earlier + len(prompts))
            self._lengths = np.append(self._lengths, [len(prompts[row]) for row in rows])
            arrivals += rows
        arrival_of = np.argsort(arrivals)
        self._slots = np.append(self._slots, n_earlier + arrival_of)
        return take_rows(self._stack, torch.cat(pieces), arrival_of)

    def keep(self, rows: list[int]) -> None:
        """The rows in the last slots move to those that became free, and no other is copied."""
        n_rows = len(rows)
        if n_rows == len(self._slots):
            return
        self._slots = self._slots[rows]
        must_move = self._slots >= n_rows
        sources, targets = self._slots[must_move], np.setdiff1d(np.arange(n_rows), self._slots)
        self._slots[must_move] = targets
        earlier_slots = np.arange(n_rows)
        earlier_slots[targets] = sources
        self._lengths = self._lengths[earlier_slots]

        tensor, longest = self._stack.tensor, int(self._lengths.max(initial=0))
        moves, order = (tensor(sources), tensor(targets)), tensor(earlier_slots)
        for layer in self._cache.layers:
            if isinstance(layer, _SlotLayer):
                layer.keep(*moves, n_rows, longest)
            else:
                layer.reorder_cache(order)

    def advance(self, tokens: Sequence[int]) -> Tensor:
        stack = self._stack
        self._lengths += 1
        longest = int(self._lengths.max())
        n_padding = stack.tensor(longest - self._lengths)
        mask = (torch.arange(longest, device=stack.device) >= n_padding[:, None]).long()
        by_slot = [(tokens[row],) for row in self._slots.argsort()]
        return take_rows(stack, read_left_padded(stack, self._cache, by_slot, mask), self._slots)

    def _add_to_layer(self, index: int, source: Any, n_slots: int) -> None:
        layer = self._cache.layers[index]
        if isinstance(layer, _SlotLayer):
            layer.add(source, n_slots)
        elif not len(self._lengths):
            self._cache.layers[index] = source
        elif isinstance(layer, LinearAttentionLayer):
            _append_states(layer.conv_states, source.conv_states)
            _append_states(layer.recurrent_states, source.recurrent_states)


def _with_slots(layer: Any) -> Any:
    """A subclass of one of these layers would hold more, which no slot has a place for."""
    if type(layer) is DynamicLayer:
        return _SlotLayer(window=None)
    if type(layer) is DynamicSlidingWindowLayer:
        return _SlotLayer(layer.sliding_window)
    if isinstance(layer, CacheLayerMixin):
        raise NotImplementedError(f"a cache with a {type(layer).__name__} has no slots")
    return layer  # a recurrent state, or nothing


def _append_states(states: dict[int, Any], new: dict[int, Any]) -> None:
    for index, state in states.items():
        if state is not None:
            states[index] = torch.cat([state, new[index]])
