"""The logit lens: every measure of every layer. Only the final distribution is ever whole."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from reslens.tasks.forward.sizes import Sizes
from reslens.tasks.lens.readout import Readout
from reslens.tasks.lens.tiles import Reduced, reduce_earlier, reduce_final

ALTERNATIVES = 5


class Reading(NamedTuple):
    """The lens at some positions."""

    # (position, layer)
    cross_entropy: Tensor
    expected_cross_entropy: Tensor
    entropy: Tensor
    kl_to_final: Tensor
    rank: Tensor
    top_token_id: Tensor
    step_size: Tensor  # at layer 0, which has no step, the whole way to the last layer
    step_angle: Tensor
    # (position,)
    token_id: Tensor
    margin: Tensor
    # (position, alternative)
    alternative_ids: Tensor
    alternative_probabilities: Tensor

    @staticmethod
    def concat(parts: Sequence["Reading"]) -> "Reading":
        """Also moves them to the CPU: the one point at which a GPU is waited for."""
        return Reading(*(torch.cat(column).cpu() for column in zip(*parts, strict=True)))

    def take(self, positions: Sequence[int] | Tensor) -> "Reading":
        rows = torch.as_tensor(positions, dtype=torch.long)
        return Reading(*(column[rows] for column in self))

    def finite(self) -> Tensor:
        """(position,): whether all of a position's numbers are usable."""
        return torch.stack([c.reshape(len(c), -1).isfinite().all(1) for c in self]).all(0)


def read_lens(
    readout: Readout,
    residuals: Tensor,
    features: Tensor,
    sizes: Sizes,
    expected: Sequence[Sequence[int]],
    emitted: Sequence[int] | None = None,
) -> Reading:
    """Read (position, layer, width) vectors. Without `emitted`, it is the final layer's top.

    A position is read once, and returned once for each token that is `expected` there.
    """
    device = readout.weight.device

    def on_device(values: Sequence[int]) -> Tensor:
        return torch.tensor(values).to(device, non_blocking=True)

    final = readout.logits(features[:, -1])  # (position, vocabulary), soon probabilities
    best, best_ids = final.topk(ALTERNATIVES)
    # A tie goes to the lowest id, as in argmax. NaN equals nothing, and gets the last.
    top = torch.where(best == best[:, :1], best_ids, readout.vocabulary - 1).amin(1)
    tokens = top if emitted is None else on_device(emitted)

    last = reduce_final(final, top, tokens, sizes)
    earlier = reduce_earlier(readout, features[:, :-1].contiguous(), tokens, final, sizes)
    layers = Reduced(*(torch.cat([e, f[:, None]], 1) for e, f in zip(earlier, last, strict=True)))
    cross_entropy = layers.log_total + (layers.peak - layers.emitted_logit)
    rank = layers.above.nan_to_num().long().clamp(min=1) + 1
    rows = on_device([at for at, own in enumerate(expected) for _ in own])
    reading = Reading(
        cross_entropy,
        cross_entropy,
        layers.entropy,
        (layers.cross_entropy_of_final - last.entropy[:, None]).clamp(min=0),
        torch.where(layers.top == tokens[:, None], 1, rank),
        layers.top,
        *_steps(residuals.float()),
        tokens,
        best[:, 0] - best[:, 1],
        best_ids,
        final.gather(1, best_ids),
    ).take(rows)

    wanted = on_device([token for own in expected for token in own])
    spans = zip(rows.split(len(features)), wanted.split(len(features)), strict=True)
    logits = torch.cat([readout.logit_of(features[at], token) for at, token in spans])
    other = layers.log_total[rows] + (layers.peak[rows] - logits).clamp(min=0)
    is_emitted = (wanted == reading.token_id)[:, None]
    return reading._replace(
        expected_cross_entropy=torch.where(is_emitted, reading.cross_entropy, other)
    )


def _steps(residuals: Tensor) -> tuple[Tensor, Tensor]:
    """Distance and angle from each layer's vector to the one before, cyclically."""
    sizes = (residuals - residuals.roll(1, dims=1)).norm(dim=-1)
    units = torch.nn.functional.normalize(residuals, dim=-1)
    before = units.roll(1, dims=1)
    # Unlike acos of the cosine, this stays exact for small angles.
    return sizes, 2 * torch.atan2((units - before).norm(dim=-1), (units + before).norm(dim=-1))
