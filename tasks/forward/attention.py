"""The share of each head's attention that falls on some keys, read as the model runs.

It needs no matrix of weights. Attention's output for a value that is 1 at those keys and 0
elsewhere is their share, so such values ride along as extra channels of the model's own.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention, softmax
from torch.overrides import TorchFunctionMode

# One for each range of keys. A GPU's kernels take heads whose width is a multiple of this.
CHANNELS = 8


class AttentionShares:
    """Of up to `CHANNELS` ranges of positions. `take` follows each forward pass that it watched."""

    def __init__(self, ranges: Sequence[range]) -> None:
        starts_and_stops = [(keys.start, keys.stop) for keys in ranges]
        starts_and_stops += [(0, 0)] * (CHANNELS - len(ranges))
        self._bounds = torch.tensor(starts_and_stops)
        self._by_layer: list[Tensor] = []

    @contextmanager
    def watching(self, key_positions: Tensor, n_queries: int, rows: Tensor) -> Iterator[None]:
        """`key_positions` are within their sequences, and `rows` count a batch's queries."""
        starts, stops = self._bounds.to(key_positions.device).T
        is_inside = (starts <= key_positions[:, None]) & (key_positions[:, None] < stops)
        with _AttentionWatcher(is_inside, n_queries, rows) as watcher:
            yield
        self._by_layer = watcher.by_layer

    def take(self, channels: Sequence[int]) -> Tensor:
        """(row, head) for each row's channel, over the heads of all layers that attend.

        There are no heads if the model attends in a way that is not seen here, or not at all.
        """
        if not self._by_layer:
            return torch.empty(len(channels), 0)
        shares = torch.cat([of_layer.cpu() for of_layer in self._by_layer], 1)
        return shares[torch.arange(len(channels)), :, torch.tensor(channels, dtype=torch.long)]


class _AttentionWatcher(TorchFunctionMode):
    def __init__(self, is_inside: Tensor, n_queries: int, rows: Tensor) -> None:
        super().__init__()
        self._is_inside = is_inside  # (key, channel)
        self._n_keys, self._n_queries, self._rows = len(is_inside), n_queries, rows
        self.by_layer: list[Tensor] = []  # each (row, head, channel)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is scaled_dot_product_attention and len(args) >= 3:
            return self._attend(*args, **kwargs)
        output = func(*args, **kwargs)
        if func in (softmax, torch.softmax) and self._are_weights(output):
            self._keep(output[..., : self._n_keys] @ self._is_inside.to(output))
        return output

    def _attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        if keys.shape[-2] != self._n_keys:
            return scaled_dot_product_attention(queries, keys, values, *args, **kwargs)
        key_width, value_width = keys.shape[-1], values.shape[-1]
        if kwargs.get("scale") is None:
            kwargs["scale"] = key_width**-0.5
        indicators = self._is_inside.to(values).expand(*values.shape[:-1], CHANNELS)
        # The fast kernels want one width for all three, and zeros change no score.
        zeros = (0, max(0, value_width + CHANNELS - key_width))
        output = scaled_dot_product_attention(
            pad(queries, zeros),
            pad(keys, zeros),
            torch.cat([values, indicators], -1),
            *args,
            **kwargs,
        )
        self._keep(output[..., value_width:])
        return output[..., :value_width].contiguous()

    def _are_weights(self, probabilities: Tensor) -> bool:
        """Eager attention's are (batch, head, query, key). A sink is one more key, at the end."""
        with_and_without_sink = [(self._n_queries, self._n_keys + sink) for sink in (0, 1)]
        return probabilities.ndim == 4 and probabilities.shape[2:] in with_and_without_sink

    def _keep(self, shares: Tensor) -> None:
        # With a single query, transformers lays a group's heads out where the queries are.
        by_head = shares.reshape(len(shares), -1, self._n_queries, CHANNELS)
        by_query = by_head.transpose(1, 2).flatten(0, 1)  # (query, head, channel)
        self.by_layer.append(by_query[self._rows.to(shares.device)].float())
