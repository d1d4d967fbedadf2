"""Rows that share much: one cache holds their prompts' prefix tree, and every row's new tokens.

A mask lets a row see only its own, so a preamble, or the prompt of many samples, is neither
computed nor stored twice. It is right wherever packing is.

Rows get their numbers in the order of their prompts, so the rows that see a token have consecutive
numbers. The host keeps that range for each column of the cache, and never asks the device.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

from reslens.tasks.forward.packed import Preambles, select_rows
from reslens.tasks.forward.prefix_tree import Indices, PrefixTree, between
from reslens.tasks.forward.steps import take_rows
from reslens.tasks.forward.tree_attention import additive
from reslens.tasks.models.blocks import Stack
from reslens.tasks.prompts.encoded import Tokens

GROWTH = 1.25  # of the cache, when it is full
_WORTH_COPYING = 0.75  # it is cut down once less than this share of it is needed
_ALL_ROWS = (0, 2**62)


class _GrowingLayer(DynamicLayer):
    """It has spare columns, so that new ones are written in place."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._buffers: list[Tensor] = []  # of keys and of values: (1, head, column, feature)
        self._length = 0

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        new = (key_states, value_states)
        start, stop = self._length, self._length + key_states.shape[2]
        if not self._buffers or stop > self._buffers[0].shape[2]:
            capacity = int(stop * GROWTH)
            larger = [part.new_empty(1, part.shape[1], capacity, part.shape[3]) for part in new]
            for buffer, old in zip(larger, self._buffers, strict=False):
                buffer[:, :, :start] = old[:, :, :start]
            self._buffers, self.is_initialized = larger, True
        for buffer, part in zip(self._buffers, new, strict=True):
            buffer[:, :, start:stop] = part
        self._length = stop
        self.keys, self.values = (buffer[:, :, :stop] for buffer in self._buffers)
        return self.keys, self.values

    def get_seq_length(self) -> int:
        return self._length

    def at(self, columns: Tensor) -> tuple[Tensor, Tensor]:
        """Copies of the keys and the values there."""
        keys, values = self._buffers
        columns = columns.to(keys.device)
        return keys[:, :, columns], values[:, :, columns]

    def keep(self, columns: Tensor) -> None:
        self._length = 0
        self.update(*self.at(columns))


class TreeSteps:
    def __init__(self, stack: Stack, pack_size: int, preamble: int, known: Preambles) -> None:
        """All prompts share their first `preamble` tokens, whose keys and values `known` keeps."""
        self._stack, self._pack_size = stack, pack_size
        self._preamble, self._known = preamble, known
        self._layers = [_GrowingLayer() for _ in stack.blocks]
        self._seen_by: Indices = np.empty((0, 2), np.int64)  # by column: a range's start and stop
        self._n_started = 0
        # By row.
        self._numbers: Indices = np.empty(0, np.int64)
        self._lengths: Indices = np.empty(0, np.int64)

    @property
    def n_keys(self) -> int:
        """Some may be of rows that have ended."""
        return len(self._seen_by)

    def start(self, prompts: Sequence[Tokens]) -> Tensor:
        if self._preamble and not self.n_keys:
            self._begin_with(prompts[0][: self._preamble])
        endings = [prompt[self._preamble :] for prompt in prompts]
        place_of = {ending: place for place, ending in enumerate(sorted(set(endings)))}
        places = [place_of[ending] for ending in endings]
        tree = PrefixTree.of(list(place_of))
        leaves = tree.leaves[places]  # by row

        numbers = self._n_started + leaves.argsort().argsort()
        subtrees = np.stack([np.arange(len(tree)), tree.ends], 1)
        seen_by = self._n_started + np.searchsorted(np.sort(leaves), subtrees)
        self._n_started += len(prompts)
        self._numbers = np.append(self._numbers, numbers)
        self._lengths = np.append(self._lengths, [len(prompt) for prompt in prompts])
        at_leaves = self._read(tree.tokens, self._preamble + tree.depths, seen_by, tree.leaves)
        return take_rows(self._stack, at_leaves, places)

    def keep(self, rows: list[int]) -> None:
        if len(rows) == len(self._numbers):
            return
        self._numbers, self._lengths = self._numbers[rows], self._lengths[rows]
        n_before = np.searchsorted(np.sort(self._numbers), self._seen_by)
        needed = np.flatnonzero(n_before[:, 0] < n_before[:, 1])
        if len(needed) < _WORTH_COPYING * self.n_keys:
            self._seen_by = self._seen_by[needed]
            columns = self._stack.tensor(needed)
            for layer in self._layers:
                layer.keep(columns)

    def advance(self, tokens: Sequence[int]) -> Tensor:
        positions, self._lengths = self._lengths, self._lengths + 1
        seen_by = np.stack([self._numbers, self._numbers + 1], 1)
        return self._read(np.array(tokens), positions, seen_by, wanted=np.arange(len(tokens)))

    def hand_over(self, rows: list[int]) -> Iterator[DynamicLayer]:
        """Each layer of a cache in turn that holds these rows apart, padded on the left."""
        starts, stops = self._seen_by.T
        columns = np.zeros((len(rows), self._lengths[rows].max()), np.int64)
        for of_row, number in zip(columns, self._numbers[rows], strict=True):
            visible_columns = np.flatnonzero((starts <= number) & (number < stops))
            of_row[-len(visible_columns) :] = visible_columns
        on_device = self._stack.tensor(columns)
        for layer in self._layers:
            apart = DynamicLayer()
            keys, values = layer.at(on_device)  # (1, head, row, token, feature)
            apart.update(keys[0].transpose(0, 1), values[0].transpose(0, 1))
            yield apart

    def _begin_with(self, preamble_ids: Tokens) -> None:
        positions = np.arange(len(preamble_ids))
        seen_by = np.tile(_ALL_ROWS, (len(preamble_ids), 1))
        if preamble_ids in self._known:
            for layer, (keys, values) in zip(self._layers, self._known[preamble_ids], strict=True):
                layer.update(keys, values)
            self._seen_by = seen_by
            return
        self._known.clear()
        self._read(np.array(preamble_ids), positions, seen_by, wanted=positions[:0])
        columns = self._stack.tensor(positions)
        self._known[preamble_ids] = [layer.at(columns) for layer in self._layers]

    def _read(
        self, tokens: Indices, positions: Indices, seen_by: Indices, wanted: Indices
    ) -> Tensor:
        """Add a column for each token, and return the vectors at those that are `wanted`."""
        stack, pieces = self._stack, []
        for start in range(0, len(tokens), self._pack_size):
            pack = slice(start, start + self._pack_size)
            n_cached = self.n_keys
            self._seen_by = np.concatenate([self._seen_by, seen_by[pack]])
            starts, stops = stack.tensor(self._seen_by).T
            # A token sees the earlier ones that its rows see. Any of its rows can stand for all.
            row = starts[n_cached:, None]
            visible = ((starts <= row) & (row < stops)).tril(n_cached)  # (query, key)
            pieces.append(
                stack.read(
                    partial(select_rows, stack.tensor(between(wanted, pack.start, pack.stop))),
                    Cache(layers=list(self._layers)),
                    input_ids=stack.tensor(tokens[None, pack]),
                    position_ids=stack.tensor(positions[None, pack]),
                    attention_mask=additive(stack, visible),
                )
            )
        return torch.cat(pieces)
