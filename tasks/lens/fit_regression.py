"""Fitting a lens by ridge regression: its sums in shards, and their solution. It needs no torch.

A shard is some text by some layers. It keeps nothing on its replica, so one that is lost or done
twice is counted once, and the shards are the same for any number of replicas.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from reslens.tasks.lens.fit_text import BATCH_TOKENS, Batch
from reslens.tasks.lens.fitted_file import AffineMap, Floats, LensFile

_PENALTY_PER_TOKEN = 1e-3


@dataclass(frozen=True)
class RegressionShard:
    batches: Sequence[Batch]
    layers: range

    @property
    def tokens(self) -> int:
        return sum(batch.size for batch in self.batches)


@dataclass(frozen=True)
class RegressionSums:
    """What a shard adds to the normal equations."""

    products: dict[int, Floats]  # for each layer, Xᵀ[X Y]: (width + 1, width + 1 + feature)
    tokens: int
    head_sample: Floats


def layer_bytes(width: int) -> int:
    """Of one layer's sums."""
    return 4 * (width + 1) * (2 * width + 1)


def make_shards(
    batches: Sequence[Batch], shard_tokens: int, n_layers: int, layers_at_once: int
) -> list[RegressionShard]:
    """A group of layers ends before the next begins, so the driver holds one group's sums."""
    batches_each = max(1, shard_tokens // BATCH_TOKENS)
    shards = []
    for first_layer in range(0, n_layers, layers_at_once):
        layers = range(first_layer, min(first_layer + layers_at_once, n_layers))
        for start in range(0, len(batches), batches_each):
            shards.append(RegressionShard(batches[start : start + batches_each], layers))
    return shards


def solve(name: str, shard_sums: Iterable[RegressionSums], tokens: int) -> LensFile:
    """A layer is solved, and its sums let go, as soon as all the `tokens` are in them."""
    totals: dict[int, NDArray[np.float64]] = {}
    tokens_summed: Counter[int] = Counter()
    maps: dict[int, AffineMap] = {}
    head_sample = None
    for sums in shard_sums:
        head_sample = sums.head_sample
        for layer, products in sums.products.items():
            if layer not in totals:
                totals[layer] = np.zeros(products.shape)
            totals[layer] += products
            tokens_summed[layer] += sums.tokens
            if tokens_summed[layer] == tokens:
                maps[layer] = _ridge(totals.pop(layer), tokens)
    assert not totals
    return LensFile(name, maps, head_sample)


def _ridge(products: NDArray[np.float64], tokens: int) -> AffineMap:
    unknowns = len(products)  # a weight for each unit of the width, and last the constant
    gram, cross = products[:, :unknowns], products[:, unknowns:]
    gram[np.diag_indices(unknowns - 1)] += _PENALTY_PER_TOKEN * tokens  # the constant goes free
    solution = np.linalg.solve(gram, cross).astype(np.float32)
    return AffineMap(weight=solution[:-1].T.copy(), bias=solution[-1].copy())
