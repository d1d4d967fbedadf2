"""What it is to advance some rows a token at a time, and the two plainest ways to do so."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import DynamicCache

from reslens.tasks.forward.padded import read_padded
from reslens.tasks.models.blocks import Stack
from reslens.tasks.prompts.encoded import Tokens


class Steps(Protocol):
    """A row is one text. Vectors are those at a row's end: (row, layer, width)."""

    def start(self, prompts: Sequence[Tokens]) -> Tensor:
        """Add rows after those that there are, and return the new rows' vectors."""

    def keep(self, rows: list[int]) -> None:
        """Drop all others. `rows` ascend."""

    def advance(self, tokens: Sequence[int]) -> Tensor:
        """Append one token to each row, and return their vectors."""


def take_rows(stack: Stack, values: Tensor, rows: Any) -> Tensor:
    """Indexing by a list would wait for a GPU."""
    return values[stack.tensor(rows).to(values.device)]


def read_left_padded(stack: Stack, cache: Any, new: Sequence[Tokens], mask: Tensor) -> Tensor:
    """`mask` is (row, token), over the cached tokens and the `new` ones, and 0 on padding."""
    inputs = {"input_ids": stack.tensor(new), "attention_mask": mask}
    if stack.takes_positions:
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        inputs["position_ids"] = positions[:, -len(new[0]) :]
    return stack.read(lambda stream: stream[:, -1].clone(), cache, **inputs)


class CachedSteps:
    """With transformers' own cache, of whatever kind. It starts rows only when it has none."""

    def __init__(self, stack: Stack) -> None:
        self._stack = stack

    def start(self, prompts: Sequence[Tokens]) -> Tensor:
        row_of = {prompt: row for row, prompt in enumerate(dict.fromkeys(prompts))}
        width = max(map(len, row_of))
        padded, mask = [], []
        for prompt in row_of:
            n_padding = width - len(prompt)
            padded.append(prompt[:1] * n_padding + prompt)
            mask.append([0] * n_padding + [1] * len(prompt))
        self._cache = DynamicCache(config=self._stack.model.config)
        self._mask = self._stack.tensor(mask)
        residuals = read_left_padded(self._stack, self._cache, padded, self._mask)
        rows = [row_of[prompt] for prompt in prompts]
        self.keep(rows)
        return take_rows(self._stack, residuals, rows)

    def keep(self, rows: list[int]) -> None:
        if len(rows) != len(self._mask):
            kept = self._stack.tensor(rows)
            self._cache.reorder_cache(kept)  # type: ignore[arg-type]
            self._mask = self._mask[kept]

    def advance(self, tokens: Sequence[int]) -> Tensor:
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        new = [(token,) for token in tokens]
        return read_left_padded(self._stack, self._cache, new, self._mask)

    def hand_over(self, rows: list[int]) -> Iterator[Any]:
        """Each layer of the cache in turn, with just these rows, which may repeat."""
        kept = self._stack.tensor(rows)
        while self._cache.layers:
            layer = self._cache.layers.pop(0)
            layer.reorder_cache(kept)  # type: ignore[arg-type]
            yield layer


class RecomputedSteps:
    """The whole text at every step: slow, but right where the cache or left padding is not."""

    def __init__(self, stack: Stack) -> None:
        self._stack = stack
        self._texts: list[Tokens] = []

    def start(self, prompts: Sequence[Tokens]) -> Tensor:
        self._texts += prompts
        return self._read(prompts)

    def keep(self, rows: list[int]) -> None:
        self._texts = [self._texts[row] for row in rows]

    def advance(self, tokens: Sequence[int]) -> Tensor:
        self._texts = [(*text, token) for text, token in zip(self._texts, tokens, strict=True)]
        return self._read(self._texts)

    def _read(self, texts: Sequence[Tokens]) -> Tensor:
        batch_tokens = len(texts) * max(map(len, texts))
        ends: dict[int, Tensor] = {}
        for rows, residuals in read_padded(self._stack, texts, batch_tokens):
            ends.update(zip(rows, residuals, strict=True))
        return torch.stack([ends[row] for row in range(len(texts))])
