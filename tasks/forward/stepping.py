"""Advancing a batch of prompts one token at a time."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import Cache, DynamicLayer

from reslens.tasks.forward.packed import Path, additive
from reslens.tasks.forward.padded import batches_by_length, read_padded
from reslens.tasks.forward.prefix_tree import PrefixTree
from reslens.tasks.models.blocks import Stack
from reslens.tasks.models.devices import is_out_of_memory
from reslens.tasks.prompts.encoding import Tokens, shared_length

_SHORTEST_PREAMBLE = 16  # that is worth keeping from batch to batch
_MOST_TREE_KEYS = 16_384  # every row meets every key, so beyond this attention would dominate
_log = logging.getLogger(__name__)


def _rows(stack: Stack, values: Tensor, rows: list[int]) -> Tensor:
    """Indexing by a list would wait for a GPU."""
    return values[stack.tensor(rows).to(values.device)]


class Steps(Protocol):
    """Both methods return the vectors at each row's end: (row, layer, width)."""

    def start(self, contexts: Sequence[Tokens]) -> Tensor: ...

    def advance(self, rows: list[int], tokens: list[int]) -> Tensor:
        """Keep only `rows`, and append one token to each."""


class CachedSteps:
    """With a key-value cache, padded on the left."""

    def __init__(self, stack: Stack) -> None:
        self._stack = stack
        self._cache = DynamicCache(config=stack.model.config)

    def start(self, contexts: Sequence[Tokens]) -> Tensor:
        distinct = {context: at for at, context in enumerate(dict.fromkeys(contexts))}
        width = max(map(len, distinct))
        self._mask = self._stack.tensor([[0] * (width - len(c)) + [1] * len(c) for c in distinct])
        found = self._read([c[:1] * (width - len(c)) + c for c in distinct])
        self._keep(rows := [distinct[context] for context in contexts])
        return _rows(self._stack, found, rows)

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
            inputs["position_ids"] = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -len(new[0]) :]
        return self._stack.read(lambda stream: stream[:, -1].clone(), self._cache, **inputs)


class RecomputedSteps:
    """The whole text at every step: slow, but right where the cache or left padding is not."""

    def __init__(self, stack: Stack) -> None:
        self._stack = stack

    def start(self, contexts: Sequence[Tokens]) -> Tensor:
        self._texts = list(contexts)
        distinct = sorted(set(contexts))
        room = len(contexts) * max(map(len, contexts))
        ends = {
            distinct[at]: vectors
            for indices, residuals in read_padded(self._stack, distinct, room)
            for at, vectors in zip(indices, residuals, strict=True)
        }
        return torch.stack([ends[context] for context in contexts])

    def advance(self, rows: list[int], tokens: list[int]) -> Tensor:
        return self.start([(*self._texts[r], t) for r, t in zip(rows, tokens, strict=True)])


class TreeSteps:
    """For prompts that share much: one cache holds their prefix tree, and every row's new tokens.

    A mask lets a row see only its own, so a preamble, or the prompt of many samples, is neither
    computed nor stored twice. It is right wherever packing is.
    """

    def __init__(self, stack: Stack, pack_size: int, preamble: int, known: dict[Tokens, Path]):
        """`known` keeps the preamble's keys and values from batch to batch."""
        self._stack, self._pack_size = stack, pack_size
        self._preamble, self._known = preamble, known
        self._layers = [DynamicLayer() for _ in stack.blocks]

    def start(self, contexts: Sequence[Tokens]) -> Tensor:
        tensor, distinct = self._stack.tensor, sorted(set(contexts))
        tree, preamble = PrefixTree.of(distinct), distinct[0][: self._preamble]
        path = self._known.get(preamble, [])
        for layer, (keys, values) in zip(self._layers, path, strict=False):
            layer.update(keys, values)
        columns, ends, pieces = tensor(range(len(tree))), tensor(tree.ends), []

        def visible(nodes: Tensor, stop: int) -> Tensor:
            return (columns[:stop] <= nodes[:, None]) & (nodes[:, None] < ends[:stop])

        for start in range(len(preamble) if path else 0, len(tree), self._pack_size):
            span = slice(start, stop := min(len(tree), start + self._pack_size))
            leaves = tensor(tree.leaves[slice(*tree.leaves.searchsorted([start, stop]))] - start)
            mask = visible(columns[span], stop)
            pieces.append(self._read(tree.tokens[span], tensor(tree.depths[span]), mask, leaves))
        if preamble and not path:
            self._known.clear()
            self._known[preamble] = self._columns(columns[: len(preamble)])
        places = {context: at for at, context in enumerate(distinct)}
        rows = [places[context] for context in contexts]
        self._visible = visible(tensor(tree.leaves[rows]), len(tree))  # (row, key)
        return _rows(self._stack, torch.cat(pieces), rows)

    def advance(self, rows: list[int], tokens: list[int]) -> Tensor:
        visible = _rows(self._stack, self._visible, rows)
        if len(rows) < len(self._visible):
            needed = visible.any(0).nonzero()[:, 0]
            if 4 * len(needed) < 3 * visible.shape[1]:  # the rest belonged to rows that ended
                visible = visible[:, needed]
                for layer, kept in zip(self._layers, self._columns(needed), strict=True):
                    layer.keys, layer.values = kept
        own = torch.eye(len(rows), dtype=torch.bool, device=visible.device)
        self._visible = torch.cat([visible, own], 1)
        every = self._stack.tensor(range(len(rows)))
        return self._read(tokens, visible.sum(1), self._visible, every)

    def _read(self, tokens: Any, positions: Tensor, visible: Tensor, rows: Tensor) -> Tensor:
        return self._stack.read(
            lambda stream: stream[0, rows.to(stream.device)],
            Cache(layers=list(self._layers)),
            input_ids=self._stack.tensor(tokens)[None],
            position_ids=positions[None],
            attention_mask=additive(self._stack, visible),
        )

    def _columns(self, at: Tensor) -> Path:
        pairs: list[Any] = [(layer.keys, layer.values) for layer in self._layers]
        return [(k[..., at.to(k.device), :], v[..., at.to(v.device), :]) for k, v in pairs]


class Stepper:
    """Cuts prompts into batches that fit in memory, each with the quickest way to advance it."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self._preambles: dict[Tokens, Path] = {}

    def forget_preamble(self) -> None:
        self._preambles.clear()

    def batches(
        self, contexts: Sequence[Tokens], new_tokens: int, preamble: int
    ) -> Iterator[tuple[Steps, Sequence[int]]]:
        """`contexts` are sorted, and may repeat. Their first `preamble` tokens are the run's."""
        engine, sizes = self._engine, self._engine.sizes
        lengths = [len(context) + new_tokens for context in contexts]
        preamble = preamble if preamble >= _SHORTEST_PREAMBLE else 0
        before = [contexts[0][:preamble], *contexts[:-1]]
        own = [len(c) - shared_length(b, c) for b, c in zip(before, contexts, strict=True)]
        if max(lengths) > engine.longest_packed or 2 * sum(own) > sum(map(len, contexts)):
            for batch in batches_by_length(lengths, sizes.cached_tokens):
                yield engine.steps(engine.stack), batch
            return
        # A pack's activations are not held beside this cache, so it may take their share too.
        room, start = min(2 * sizes.cached_tokens, _MOST_TREE_KEYS), 0
        while start < len(contexts):
            stop, keys = start + 1, lengths[start]
            while stop < len(contexts) and (keys := keys + own[stop] + new_tokens) <= room:
                stop += 1
            steps = TreeSteps(engine.stack, sizes.pack_tokens, preamble, self._preambles)
            yield steps, range(start, stop)
            start = stop


def choose_steps(stack: Stack) -> type[CachedSteps | RecomputedSteps]:
    """The cache, if a padded batch that loses a row on the way still gives the plain numbers."""
    tokens = stack.probe_tokens(16)
    long, short = tokens[:11], tokens[11:]
    try:
        steps = CachedSteps(stack)
        found = [
            steps.start([long[:-1], short[:-2]])[1],
            steps.advance([0, 1], [long[-1], short[-2]])[1],
            steps.advance([1], [short[-1]])[0],
        ]
        if stack.agree(torch.stack(found), stack.read_alone(short)[-3:]):
            return CachedSteps
    except Exception as error:  # a model with a cache of its own kind may reject ours in any way
        if is_out_of_memory(error):
            raise
        _log.debug("the model does not take a standard cache", exc_info=True)
    return RecomputedSteps
