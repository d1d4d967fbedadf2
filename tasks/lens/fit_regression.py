"""Fitting a lens by ridge regression: its text in batches, its sums, and their solution.

A shard is some text by some layers. It keeps nothing on its replica, so one that is lost or done
twice is counted once, and the shards are the same for any number of replicas. It needs no torch.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reslens.tasks.lens.fitted_file import AffineMap, Floats, LensFile

Batch = NDArray[np.int64]  # (span, token)

BATCH_TOKENS = 1024
FOLLOWING_TOKENS = 2**16  # that the held-out spans are spread over
# Prompts are mostly short, but a lens that has seen no late position reads those badly.
_SPAN_LENGTHS = (1024, 256, 64)
_HELD_OUT_SPANS = 16
_SHORTEST_HELD_OUT_SPAN = 16
_LONGEST_HELD_OUT_SPAN = 256
_CHARACTERS_AT_ONCE = 2**16

_PENALTY_PER_TOKEN = 1e-3


def least_tokens(width: int) -> int:
    """With fewer than a few tokens for each unknown, a map only learns them by heart."""
    return max(4 * width, 256)


def held_out_tokens(fitted_tokens: int) -> int:
    return min(fitted_tokens // 8, _HELD_OUT_SPANS * _LONGEST_HELD_OUT_SPAN)


def first_tokens(texts: Iterable[str], tokenizer: Any, vocabulary: int, count: int) -> list[int]:
    """The texts as one, read no further than needed."""
    ids: list[int] = []
    for text in texts:
        for start in range(0, len(text), _CHARACTERS_AT_ONCE):
            chunk = text[start : start + _CHARACTERS_AT_ONCE]
            chunk_ids = tokenizer([chunk], add_special_tokens=False, verbose=False)["input_ids"][0]
            ids += [token for token in chunk_ids if token < vocabulary]
            if len(ids) >= count:
                return ids[:count]
    return ids


def cut_spans(
    ids: Sequence[int], fitted_tokens: int, start_token: int | None, context_length: int | None
) -> tuple[list[Batch], Batch]:
    """Batches of the first `fitted_tokens`, and spans from all over the rest to hold out.

    Spans from within the fitted text would flatter a lens, and a small one most.
    """
    longest = context_length or BATCH_TOKENS
    batches = _fitted_batches(np.array(ids[:fitted_tokens]), start_token, longest)
    held_out = _held_out_spans(np.array(ids[fitted_tokens:]), held_out_tokens(fitted_tokens))
    return batches, _with_start(held_out, start_token)[:, :longest]


def _fitted_batches(ids: NDArray[np.int64], start_token: int | None, longest: int) -> list[Batch]:
    room_for_start = 0 if start_token is None else 1
    span_lengths = itertools.cycle(_SPAN_LENGTHS)
    batches = []
    while len(ids):
        length = min(next(span_lengths), longest) - room_for_start
        length = min(length, len(ids))
        n_spans = min(BATCH_TOKENS, len(ids)) // length
        spans = ids[: n_spans * length].reshape(n_spans, length)
        batches.append(_with_start(spans, start_token))
        ids = ids[n_spans * length :]
    return batches


def _held_out_spans(ids: NDArray[np.int64], wanted_tokens: int) -> Batch:
    """The ends of equal sections of `ids`."""
    n_tokens = min(wanted_tokens, len(ids))
    n_spans = min(_HELD_OUT_SPANS, n_tokens // _SHORTEST_HELD_OUT_SPAN)
    length = n_tokens // n_spans
    return np.stack([section[-length:] for section in np.array_split(ids, n_spans)])


def _with_start(spans: Batch, start_token: int | None) -> Batch:
    if start_token is None:
        return spans
    return np.insert(spans, 0, start_token, axis=1)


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
