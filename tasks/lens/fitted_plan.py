"""Fitting a lens by least squares: the text in pieces of work, and their sums solved. No torch.

A piece is some text by some layers. It keeps nothing on its replica, so one that is lost or done
twice is counted once, like any shard, and the pieces are the same for any number of replicas.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from reslens.tasks.lens.fitted_file import Floats, LensFile, Maps

Batch = NDArray[np.int64]  # (span, token)
_RIDGE = 1e-3  # for each token
_BATCH_TOKENS = 1024
# Prompts are mostly short, but a lens that has seen no late position reads those badly.
_SPAN_LENGTHS = (1024, 256, 64)
_HELD_OUT_SPANS, _HELD_OUT_LENGTH = 16, 256
FOLLOWING_TOKENS = 2**16  # that the held-out spans are spread over
_CHARACTERS = 2**16  # tokenized at once


def least_tokens(width: int) -> int:
    """With fewer than a few tokens for each unknown, a map only learns them by heart."""
    return max(4 * width, 256)


def held_out_tokens(fitted: int) -> int:
    return min(fitted // 8, _HELD_OUT_SPANS * _HELD_OUT_LENGTH)


def layer_bytes(width: int) -> int:
    """Of one layer's sums."""
    return 4 * (width + 1) * (2 * width + 1)


def first_tokens(texts: Iterable[str], tokenizer: Any, vocabulary: int, count: int) -> list[int]:
    """The texts as one, read no further than needed."""
    ids: list[int] = []
    for text in texts:
        for start in range(0, len(text), _CHARACTERS):
            part = [text[start : start + _CHARACTERS]]
            (found,) = tokenizer(part, add_special_tokens=False, verbose=False)["input_ids"]
            ids += [token for token in found if token < vocabulary]
            if len(ids) >= count:
                return ids[:count]
    return ids


def cut_spans(
    ids: Sequence[int], fitted: int, start: int | None, context: int | None
) -> tuple[list[Batch], Batch]:
    """Batches of the first `fitted` tokens, and spans from all over the rest to hold out.

    Each opens with `start`. Spans from within the fitted text would flatter a lens, and a small
    one most.
    """
    opening = int(start is not None)
    longest = context or _BATCH_TOKENS

    def spans(tokens: Any, rows: int) -> Batch:
        return np.pad(
            np.reshape(tokens, (rows, -1)), [(0, 0), (opening, 0)], constant_values=start or 0
        )

    rest, held_out = np.array(ids[:fitted]), min(held_out_tokens(fitted), len(ids) - fitted)
    parts = np.array_split(np.array(ids[fitted:]), min(_HELD_OUT_SPANS, held_out // 16))
    each = held_out // len(parts)
    held = spans([part[-each:] for part in parts], len(parts))[:, :longest]
    batches, lengths = [], itertools.cycle(_SPAN_LENGTHS)
    while len(rest):
        length = min(min(next(lengths), longest) - opening, len(rest))
        rows = min(_BATCH_TOKENS, len(rest)) // length
        batches.append(spans(rest[: rows * length], rows))
        rest = rest[rows * length :]
    return batches, held


class Sums(NamedTuple):
    layers: range
    products: list[Floats]  # for each, Xᵀ[X Y]: (width + 1, width + 1 + feature)
    tokens: int
    head_sample: Floats


@dataclass(frozen=True)
class Stretch:
    """One piece of work."""

    batches: Sequence[Batch]
    layers: range


def divide(batches: Sequence[Batch], tokens: int, n_layers: int, at_once: int) -> list[Stretch]:
    """About `tokens` by `at_once` layers each. A group of layers ends before the next begins."""
    step = max(1, tokens // _BATCH_TOKENS)
    return [
        Stretch(batches[at : at + step], range(n_layers)[first : first + at_once])
        for first in range(0, n_layers, at_once)
        for at in range(0, len(batches), step)
    ]


def sum_stretch(replica: Any, stretch: Stretch) -> Sums:
    """A replica's task. The driver imports this module, and must not import torch."""
    from reslens.tasks.lens.fitted_sums import sums_of

    return sums_of(replica.engine, stretch)


def score_spans(lens: LensFile, replica: Any, spans: Batch) -> Floats:
    """A replica's task, once it is given the lens."""
    from reslens.tasks.lens.fitted_sums import divergences

    return divergences(replica.engine, lens, spans)


def solve(name: str, results: Iterator[Sums], tokens: int) -> LensFile:
    """A layer is solved, and its sums let go, as soon as all the `tokens` are in them."""
    totals: dict[int, NDArray[np.float64]] = {}
    counts: dict[int, int] = {}
    maps: Maps = {}
    for sums in results:
        for layer, products in zip(sums.layers, sums.products, strict=True):
            totals.setdefault(layer, np.zeros(products.shape))[:] += products
            counts[layer] = counts.get(layer, 0) + sums.tokens
            if counts[layer] == tokens:
                maps[layer] = _ridge(totals.pop(layer), tokens)
    assert not totals
    return LensFile(name, maps, sums.head_sample)


def _ridge(products: NDArray[np.float64], tokens: int) -> tuple[Floats, Floats]:
    gram, cross = np.split(products, [len(products)], axis=1)
    gram[np.diag_indices(len(gram) - 1)] += _RIDGE * tokens  # the constant, last, goes free
    solution = np.linalg.solve(gram, cross).astype(np.float32)
    return solution[:-1].T.copy(), solution[-1].copy()
