"""Advancing a batch of prompts one token at a time."""

import logging
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor
from transformers import DynamicCache

from reslens.tasks.forward.padded import read_padded
from reslens.tasks.models.blocks import Stack
from reslens.tasks.prompts.encoding import Tokens

_log = logging.getLogger(__name__)


class Steps(Protocol):
    """Both methods return the vectors at each row's end: (row, layer, width)."""

    def __init__(self, stack: Stack) -> None: ...

    def start(self, contexts: Sequence[Tokens]) -> Tensor: ...

    def advance(self, rows: list[int], tokens: list[int]) -> Tensor:
        """Keep only `rows`, and append one token to each."""


class CachedSteps:
    """With a key-value cache, padded on the left."""

    def __init__(self, stack: Stack) -> None:
        self._stack = stack
        self._cache = DynamicCache(config=stack.model.config)

    def start(self, contexts: Sequence[Tokens]) -> Tensor:
        width = max(map(len, contexts))
        self._mask = self._stack.tensor([[0] * (width - len(c)) + [1] * len(c) for c in contexts])
        return self._read([c[:1] * (width - len(c)) + c for c in contexts])

    def advance(self, rows: list[int], tokens: list[int]) -> Tensor:
        if len(rows) < len(self._mask):
            kept = self._stack.tensor(rows)
            self._cache.reorder_cache(kept)  # type: ignore[arg-type]
            self._mask = self._mask[kept]
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        return self._read([(token,) for token in tokens])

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


def choose_steps(stack: Stack) -> type[Steps]:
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
    except torch.OutOfMemoryError:
        raise
    except Exception:  # a model with a cache of its own kind may reject ours in any way
        _log.debug("the model does not take a standard cache", exc_info=True)
    return RecomputedSteps
