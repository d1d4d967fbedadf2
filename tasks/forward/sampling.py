"""Drawing a token, so that a prompt's text depends on the seed and not on its batch."""

import hashlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from reslens.tasks.models.blocks import integers

Seeds = Sequence[Sequence[int]]  # one for each row

# SplitMix64's step, and the shifts and factors of its mixing, as signed integers.
_STEP = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))


def choose_tokens(
    logits: Tensor, temperature: float | None, top_p: float | None, seeds: Seeds
) -> Tensor:
    """One token for each row of (row, vocabulary), each drawn from a seed of its own."""
    if not temperature:
        return logits.argmax(1)
    scores = (logits - logits.amax(1, keepdim=True)) / max(temperature, 1e-30)
    if top_p and top_p < 1:
        ordered, order = scores.softmax(1).sort(dim=1, descending=True, stable=True)
        outside = ordered.cumsum(1) - ordered >= top_p
        scores.masked_fill_(outside.scatter(1, order, outside), -torch.inf)
    # The Gumbel-max trick. Rounding, which differs between batches, changes its outcome only in a
    # near tie, while a cumulative sum has a boundary for every token of the vocabulary.
    if scores.is_cpu:
        noise = numpy_gumbel(seeds, scores.shape[1])
    else:
        noise = hashed_gumbel(seeds, scores.shape[1], scores.device)
    return scores.add_(noise).argmax(1)


def numpy_gumbel(seeds: Seeds, vocabulary: int) -> Tensor:
    """What numpy's `gumbel` gives for each seed, on which the texts of stored commands depend."""
    uniform = np.empty((len(seeds), vocabulary))
    for seed, row in zip(seeds, uniform, strict=True):
        np.random.default_rng(seed).random(out=row)
    exponential = torch.from_numpy(uniform).neg_().add_(1).log_().neg_()
    return exponential.log_().neg_().float()


def hashed_gumbel(seeds: Seeds, vocabulary: int, device: torch.device) -> Tensor:
    """SplitMix64's n-th number is a hash of its seed and n, so all rows are drawn at once."""
    starts = integers([_as_one_integer(seed) for seed in seeds], device)
    bits = starts[:, None] + torch.arange(1, vocabulary + 1, device=device) * _STEP
    for shift, factor in _ROUNDS:
        bits ^= _unsigned_shift(bits, shift)
        bits *= factor
    # SplitMix64's last shift is left out, since it changes only the lower half of the bits.
    uniform = _unsigned_shift(bits, 1).float().mul_(2.0**-63).clamp_(2.0**-63, 1 - 2.0**-24)
    # The largest noise comes from the numbers nearest to 0, where floats are densest.
    exponential = uniform.neg_().log1p_().neg_()
    return exponential.log_().neg_()


def _unsigned_shift(bits: Tensor, shift: int) -> Tensor:
    """torch would fill in copies of the sign bit."""
    return (bits >> shift).bitwise_and_(2 ** (64 - shift) - 1)


def _as_one_integer(seed: Sequence[int]) -> int:
    digest = hashlib.blake2b(" ".join(map(str, seed)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)
