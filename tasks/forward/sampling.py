"""Drawing a token, so that a prompt's text depends on the seed and not on its batch."""

import numpy as np
import torch
from torch import Tensor

from reslens.core.options import Settings


def choose_tokens(logits: Tensor, settings: Settings, draws: list[tuple[int, int]]) -> Tensor:
    """One token for each row of (row, vocabulary). `draws` has each row's example and position."""
    if not settings.temperature:
        return logits.argmax(1)
    scores = (logits - logits.amax(1, keepdim=True)) / max(settings.temperature, 1e-30)
    if settings.top_p and settings.top_p < 1:
        ordered, order = scores.softmax(1).sort(dim=1, descending=True, stable=True)
        outside = ordered.cumsum(1) - ordered >= settings.top_p
        scores.masked_fill_(outside.scatter(1, order, outside), -torch.inf)
    # The Gumbel-max trick. Rounding, which differs between batches, changes its outcome only in a
    # near tie, while a cumulative sum has a boundary for every token of the vocabulary.
    generators = (np.random.default_rng([settings.seed or 0, *draw]) for draw in draws)
    return (scores + torch.stack([_gumbel(rng, scores[0]) for rng in generators])).argmax(1)


def _gumbel(rng: np.random.Generator, like: Tensor) -> Tensor:
    if like.is_cpu:
        return torch.from_numpy(rng.gumbel(size=len(like)).astype(np.float32))
    # Drawing a vocabulary of noise on the host would take longer than the GPU's whole step.
    generator = torch.Generator(like.device).manual_seed(int(rng.integers(2**63)))
    return -torch.empty_like(like).exponential_(generator=generator).log()
