"""The share of each head's attention that falls on some keys, read as the model runs.

It needs no matrix of weights. Attention's output for a value that is 1 at those keys and 0
elsewhere is their share.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention, softmax
from torch.nn.utils.rnn import pad_sequence
from torch.overrides import TorchFunctionMode

# One for each range of keys. A GPU's kernels take heads whose width is a multiple of this.
CHANNELS = 8


class AttentionShares:
    """What a forward pass is watched by. A subclass's `take` follows each such pass."""

    _by_layer: Sequence[Tensor] = ()  # each (row, head, channel)

    @contextmanager
    def watching(self, key_positions: Tensor, n_queries: int, rows: Tensor) -> Iterator[None]:
        """`key_positions` are within their sequences, and `rows` count a batch's queries."""
        with self._watcher(key_positions, n_queries, rows) as watcher:
            yield
        self._by_layer = watcher.by_layer

    def _watcher(self, key_positions: Tensor, n_queries: int, rows: Tensor) -> "_Watcher":
        raise NotImplementedError


class RangeShares(AttentionShares):
    """On each of up to `CHANNELS` ranges of positions."""

    def __init__(self, ranges: Sequence[range]) -> None:
        starts_and_stops = [(keys.start, keys.stop) for keys in ranges]
        starts_and_stops += [(0, 0)] * (CHANNELS - len(ranges))
        self._bounds = torch.tensor(starts_and_stops)

    def take(self, channels: Sequence[int]) -> Tensor:
        """(row, head) for each row's channel, over the heads of all layers that attend.

        There are no heads if the model attends in a way that is not seen here, or not at all.
        """
        if not self._by_layer:
            return torch.empty(len(channels), 0)
        shares = torch.cat([of_layer.cpu() for of_layer in self._by_layer], 1)
        return shares[torch.arange(len(channels)), :, torch.tensor(channels, dtype=torch.long)]

    def _watcher(self, key_positions: Tensor, n_queries: int, rows: Tensor) -> "_Watcher":
        starts, stops = self._bounds.to(key_positions.device).T
        is_inside = (starts <= key_positions[:, None]) & (key_positions[:, None] < stops)
        return _RangeWatcher(is_inside, n_queries, rows)


class OwnShares(AttentionShares):
    """On the query's own key."""

    def take(self, n_rows: int) -> Tensor:
        """(row, layer, head), of the layers that attend. One with fewer heads is filled with 0."""
        if not self._by_layer:
            return torch.empty(n_rows, 0, 0)
        by_head = [of_layer[..., 0].T.cpu() for of_layer in self._by_layer]  # each (head, row)
        return pad_sequence(by_head).permute(2, 1, 0)

    def _watcher(self, key_positions: Tensor, n_queries: int, rows: Tensor) -> "_Watcher":
        return _OwnKeyWatcher(len(key_positions), n_queries, rows)


class _Watcher(TorchFunctionMode):
    """The last `n_queries` of the keys are the queries' own."""

    def __init__(self, n_keys: int, n_queries: int, rows: Tensor) -> None:
        super().__init__()
        self._n_keys, self._n_queries, self._rows = n_keys, n_queries, rows
        self.by_layer: list[Tensor] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        is_fused = func is scaled_dot_product_attention and len(args) >= 3
        if is_fused and args[1].shape[-2] == self._n_keys:
            return self._attend(*args, **kwargs)
        output = func(*args, **kwargs)
        if func in (softmax, torch.softmax) and self._are_weights(output):
            self._keep(self._shares_of(output[..., : self._n_keys]))
        return output

    def _attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        """Keep the shares, and return what the model's own call would."""
        raise NotImplementedError

    def _shares_of(self, weights: Tensor) -> Tensor:
        """(batch, head, query, key) -> (batch, head, query, channel)"""
        raise NotImplementedError

    def _are_weights(self, probabilities: Tensor) -> bool:
        """Eager attention's are (batch, head, query, key). A sink is one more key, at the end."""
        with_and_without_sink = [(self._n_queries, self._n_keys + sink) for sink in (0, 1)]
        return probabilities.ndim == 4 and probabilities.shape[2:] in with_and_without_sink

    def _keep(self, shares: Tensor) -> None:
        # With a single query, transformers lays a group's heads out where the queries are.
        by_head = shares.reshape(len(shares), -1, self._n_queries, shares.shape[-1])
        by_query = by_head.transpose(1, 2).flatten(0, 1)  # (query, head, channel)
        self.by_layer.append(by_query[self._rows.to(shares.device)].float())


class _RangeWatcher(_Watcher):
    """The values that mark the ranges ride along as extra channels of the model's own."""

    def __init__(self, is_inside: Tensor, n_queries: int, rows: Tensor) -> None:
        super().__init__(len(is_inside), n_queries, rows)
        self._is_inside = is_inside  # (key, channel)

    def _attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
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

    def _shares_of(self, weights: Tensor) -> Tensor:
        return weights @ self._is_inside.to(weights)


class _OwnKeyWatcher(_Watcher):
    """Each query needs a channel, so they attend again, as many at a time as a head is wide."""

    def __init__(self, n_keys: int, n_queries: int, rows: Tensor) -> None:
        super().__init__(n_keys, n_queries, rows)
        self._wanted = set((rows % n_queries).tolist())

    def _attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        options = dict(zip(("attn_mask", "dropout_p", "is_causal"), args, strict=False)) | kwargs
        mask, is_causal = options.pop("attn_mask", None), options.pop("is_causal", False)
        n_lines, width = queries.shape[-2:]  # a line is a query, or a head of a single query
        places = torch.arange(self._n_keys, device=keys.device)
        own_keys = places[-self._n_queries :].expand(n_lines)
        shares = queries.new_zeros(queries.shape[:-1])
        for start in range(0, n_lines, width):
            lines = slice(start, start + width)
            if self._n_queries > 1 and self._wanted.isdisjoint(range(start, start + width)):
                continue
            n_seen = self._n_keys - max(0, self._n_queries - lines.stop)
            seen, own = places[:n_seen], own_keys[lines]
            marks = pad((seen[:, None] == own).to(values), (0, width - len(own)))  # (key, channel)
            if mask is not None:
                options["attn_mask"] = mask.expand(*mask.shape[:-2], n_lines, -1)[
                    ..., lines, :n_seen
                ]
            elif is_causal:
                options["attn_mask"] = seen <= own[:, None]
            output = scaled_dot_product_attention(
                queries[..., lines, :],
                keys[..., :n_seen, :],
                marks.expand(*keys.shape[:-2], -1, -1),
                **options,
            )
            shares[..., lines] = output.diagonal(0, -2, -1)
        self._keep(shares[..., None])
        return scaled_dot_product_attention(queries, keys, values, *args, **kwargs)

    def _shares_of(self, weights: Tensor) -> Tensor:
        return weights.diagonal(self._n_keys - self._n_queries, -2, -1)[..., None]
