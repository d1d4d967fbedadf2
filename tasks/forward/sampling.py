"""Drawing a token, so that a prompt's text depends on the seed and not on its batch."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def choose_tokens(
    logits: Tensor, temperature: float | None, top_p: float | None, seeds: Sequence[Sequence[int]]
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
    generators = map(np.random.default_rng, seeds)
    return (scores + torch.stack([_gumbel(rng, scores[0]) for rng in generators])).argmax(1)


def _gumbel(rng: np.random.Generator, like: Tensor) -> Tensor:
    if like.is_cpu:
        return torch.from_numpy(rng.gumbel(size=len(like)).astype(np.float32))
    # Drawing a vocabulary of noise on the host would take longer than the GPU's whole step.
    generator = torch.Generator(like.device).manual_seed(int(rng.integers(2**63)))
    return -torch.empty_like(like).exponential_(generator=generator).log()
