"""Advancing a batch of prompts one token at a time."""

import logging
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import Cache, DynamicLayer

from reslens.tasks.forward.packed import KeyValues, additive, select_rows
from reslens.tasks.forward.padded import batches_by_length, read_padded
from reslens.tasks.forward.prefix_tree import PrefixTree, between
from reslens.tasks.forward.sizes import Sizes
from reslens.tasks.models.blocks import Stack
from reslens.tasks.models.devices import is_out_of_memory
from reslens.tasks.prompts.encoded import Tokens, shared_length

_SHORTEST_PREAMBLE = 16  # that is worth keeping from batch to batch
_MOST_TREE_KEYS = 16_384  # every row meets every key, so beyond this attention would dominate
_WORTH_COPYING = 0.75  # a cache is cut down once less than this share of it is needed
_log = logging.getLogger(__name__)


def _rows(stack: Stack, values: Tensor, rows: list[int]) -> Tensor:
    """Indexing by a list would wait for a GPU."""
    return values[stack.tensor(rows).to(values.device)]


class Steps(Protocol):
    """Both methods return the vectors at each row's end: (row, layer, width)."""

    def start(self, prompts: Sequence[Tokens]) -> Tensor: ...

    def advance(self, rows: list[int], tokens: list[int]) -> Tensor:
        """Keep only `rows`, and append one token to each."""


class CachedSteps:
    """With a key-value cache, padded on the left."""

    def __init__(self, stack: Stack) -> None:
        self._stack = stack
        self._cache = DynamicCache(config=stack.model.config)

    def start(self, prompts: Sequence[Tokens]) -> Tensor:
        row_of = {prompt: row for row, prompt in enumerate(dict.fromkeys(prompts))}
        width = max(map(len, row_of))
        padded, mask = [], []
        for prompt in row_of:
            n_padding = width - len(prompt)
            padded.append(prompt[:1] * n_padding + prompt)
            mask.append([0] * n_padding + [1] * len(prompt))
        self._mask = self._stack.tensor(mask)
        residuals = self._read(padded)
        rows = [row_of[prompt] for prompt in prompts]
        self._keep(rows)
        return _rows(self._stack, residuals, rows)

    def advance(self, rows: list[int], tokens: list[int]) -> Tensor:
        self._keep(rows)
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        return self._read([(token,) for token in tokens])

    def _keep(self, rows: list[int]) -> None:
        if len(rows) != len(self._mask):
            kept = self._stack.tensor(rows)
            self._cache.reorder_cache(kept)  # type: ignore[arg-type]
            self._mask = self._mask[kept]

    def _read(self, new: Sequence[Tokens]) -> Tensor:
        inputs = {"input_ids": self._stack.tensor(new), "attention_mask": self._mask}
        if self._stack.takes_positions:
            positions = (self._mask.cumsum(1) - 1).clamp(min=0)
            inputs["position_ids"] = positions[:, -len(new[0]) :]
        return self._stack.read(lambda stream: stream[:, -1].clone(), self._cache, **inputs)


class RecomputedSteps:
    """The whole text at every step: slow, but right where the cache or left padding is not."""

    def __init__(self, stack: Stack) -> None:
        self._stack = stack

    def start(self, prompts: Sequence[Tokens]) -> Tensor:
        self._texts = list(prompts)
        batch_tokens = len(prompts) * max(map(len, prompts))
        ends: dict[int, Tensor] = {}
        for rows, residuals in read_padded(self._stack, prompts, batch_tokens):
            ends.update(zip(rows, residuals, strict=True))
        return torch.stack([ends[row] for row in range(len(prompts))])

    def advance(self, rows: list[int], tokens: list[int]) -> Tensor:
        pairs = zip(rows, tokens, strict=True)
        return self.start([(*self._texts[row], token) for row, token in pairs])


class TreeSteps:
    """For prompts that share much: one cache holds their prefix tree, and every row's new tokens.

    A mask lets a row see only its own, so a preamble, or the prompt of many samples, is neither
    computed nor stored twice. It is right wherever packing is.
    """

    def __init__(
        self, stack: Stack, pack_size: int, preamble: int, known: dict[Tokens, KeyValues]
    ) -> None:
        """`known` keeps the preamble's keys and values from batch to batch."""
        self._stack, self._pack_size = stack, pack_size
        self._preamble, self._known = preamble, known
        self._layers = [DynamicLayer() for _ in stack.blocks]

    def start(self, prompts: Sequence[Tokens]) -> Tensor:
        tensor = self._stack.tensor
        distinct = sorted(set(prompts))
        tree = PrefixTree.of(distinct)
        nodes, ends = tensor(range(len(tree))), tensor(tree.ends)

        def visible(queries: Tensor, n_keys: int) -> Tensor:
            """(query, key): whether the key is that node or one of its ancestors."""
            return (nodes[:n_keys] <= queries[:, None]) & (queries[:, None] < ends[:n_keys])

        preamble_ids = distinct[0][: self._preamble]
        n_cached = 0
        if preamble_ids in self._known:
            for layer, (keys, values) in zip(self._layers, self._known[preamble_ids], strict=True):
                layer.update(keys, values)
            n_cached = len(preamble_ids)
        pieces = []
        for start in range(n_cached, len(tree), self._pack_size):
            stop = min(len(tree), start + self._pack_size)
            positions = tensor(tree.depths[start:stop])
            leaves = tensor(between(tree.leaves, start, stop))
            mask = visible(nodes[start:stop], stop)
            pieces.append(self._read(tree.tokens[start:stop], positions, mask, leaves))
        if preamble_ids and not n_cached:
            self._known.clear()
            self._known[preamble_ids] = self._cached_at(nodes[: len(preamble_ids)])

        row_of = {prompt: row for row, prompt in enumerate(distinct)}
        rows = [row_of[prompt] for prompt in prompts]
        self._visible = visible(tensor(tree.leaves[rows]), len(tree))  # (row, key)
        return _rows(self._stack, torch.cat(pieces), rows)

    def advance(self, rows: list[int], tokens: list[int]) -> Tensor:
        visible = _rows(self._stack, self._visible, rows)
        if len(rows) < len(self._visible):
            needed = visible.any(0).nonzero()[:, 0]  # the rest belonged to rows that ended
            if len(needed) < _WORTH_COPYING * visible.shape[1]:
                visible = visible[:, needed]
                for layer, kept in zip(self._layers, self._cached_at(needed), strict=True):
                    layer.keys, layer.values = kept
        new_keys = torch.eye(len(rows), dtype=torch.bool, device=visible.device)
        self._visible = torch.cat([visible, new_keys], 1)
        all_rows = self._stack.tensor(range(len(rows)))
        return self._read(tokens, visible.sum(1), self._visible, all_rows)

    def _read(self, tokens: Any, positions: Tensor, visible: Tensor, rows: Tensor) -> Tensor:
        return self._stack.read(
            partial(select_rows, rows),
            Cache(layers=list(self._layers)),
            input_ids=self._stack.tensor(tokens)[None],
            position_ids=positions[None],
            attention_mask=additive(self._stack, visible),
        )

    def _cached_at(self, columns: Tensor) -> KeyValues:
        kept = []
        for layer in self._layers:
            assert layer.keys is not None and layer.values is not None
            there = columns.to(layer.keys.device)
            kept.append((layer.keys[..., there, :], layer.values[..., there, :]))
        return kept


class CheckedModel(Protocol):
    """What tasks/lens/engine.py has learnt of a model."""

    stack: Stack
    longest_packed: int

    @property
    def sizes(self) -> Sizes: ...
    @property
    def steps(self) -> type[CachedSteps | RecomputedSteps]: ...


class Stepper:
    """Cuts prompts into batches that fit in memory, each with the quickest way to advance it."""

    def __init__(self, model: CheckedModel) -> None:
        self._model = model
        self._preambles: dict[Tokens, KeyValues] = {}

    def forget_preamble(self) -> None:
        self._preambles.clear()

    def batches(
        self, prompts: Sequence[Tokens], new_tokens: int, preamble: int
    ) -> Iterator[tuple[Steps, Sequence[int]]]:
        """`prompts` are sorted, and may repeat. Their first `preamble` tokens are the run's."""
        model, sizes = self._model, self._model.sizes
        if preamble < _SHORTEST_PREAMBLE:
            preamble = 0
        lengths = [len(prompt) + new_tokens for prompt in prompts]
        unshared = [
            len(prompt) - shared_length(previous, prompt)
            for previous, prompt in pairwise([prompts[0][:preamble], *prompts])
        ]
        shares_little = sum(unshared) > sum(map(len, prompts)) / 2
        if shares_little or max(lengths) > model.longest_packed:
            for batch in batches_by_length(lengths, sizes.cached_tokens):
                yield model.steps(model.stack), batch
            return
        # A pack's activations are not held beside this cache, so it may take their share too.
        max_keys = min(2 * sizes.cached_tokens, _MOST_TREE_KEYS)
        start = 0
        while start < len(prompts):
            stop, n_keys = start + 1, lengths[start]
            while stop < len(prompts) and n_keys + unshared[stop] + new_tokens <= max_keys:
                n_keys += unshared[stop] + new_tokens
                stop += 1
            steps = TreeSteps(model.stack, sizes.pack_tokens, preamble, self._preambles)
            yield steps, range(start, stop)
            start = stop


def choose_steps(stack: Stack) -> type[CachedSteps | RecomputedSteps]:
    """The cache, if a padded batch that loses a row on the way still gives the plain numbers."""
    tokens = stack.probe_tokens(16)
    long, short = tokens[:11], tokens[11:]
    try:
        steps = CachedSteps(stack)
        stepped = [
            steps.start([long[:-1], short[:-2]])[1],
            steps.advance([0, 1], [long[-1], short[-2]])[1],
            steps.advance([1], [short[-1]])[0],
        ]
        if stack.agree(torch.stack(stepped), stack.read_alone(short)[-3:]):
            return CachedSteps
    except Exception as error:  # a model with a cache of its own kind may reject ours in any way
        if is_out_of_memory(error):
            raise
        _log.debug("the model does not take a standard cache", exc_info=True)
    return RecomputedSteps
