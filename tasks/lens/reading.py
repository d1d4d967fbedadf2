"""The logit lens: every measure of every layer. Only the final distribution is ever whole."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from reslens.tasks.forward.sizes import Sizes
from reslens.tasks.lens.readout import Readout
from reslens.tasks.lens.tiles import Reduced, Summer, reduce_earlier, reduce_final, sum_tiles
from reslens.tasks.models.blocks import integers

ALTERNATIVES = 5


class _Observed(NamedTuple):
    logits: Reduced  # (position, layer)
    residuals: Tensor  # (position, layer, width)
    emitted: Tensor  # (position, 1)


def _cross_entropy(observed: _Observed) -> Tensor:
    return observed.logits.cross_entropy(observed.logits.emitted_logit)


def _kl_to_final(observed: _Observed) -> Tensor:
    final_entropy = observed.logits.entropy[:, -1:]
    return (observed.logits.from_final - final_entropy).clamp(min=0)


def _rank(observed: _Observed) -> Tensor:
    n_above = observed.logits.above.nan_to_num().long().clamp(min=1)
    return torch.where(observed.logits.top == observed.emitted, 1, n_above + 1)


def _step_size(observed: _Observed) -> Tensor:
    steps = observed.residuals - observed.residuals.roll(1, dims=1)
    lengths: Tensor = steps.norm(dim=-1)
    return lengths


def _step_angle(observed: _Observed) -> Tensor:
    units = torch.nn.functional.normalize(observed.residuals, dim=-1)
    before = units.roll(1, dims=1)
    # Unlike acos of the cosine, this stays exact for small angles.
    return 2 * torch.atan2((units - before).norm(dim=-1), (units + before).norm(dim=-1))


# Each gives the field of `Reading`, and the column of `layers`, that has its name.
MEASURES: dict[str, Callable[[_Observed], Tensor]] = {
    "cross_entropy": _cross_entropy,
    "entropy": lambda observed: observed.logits.entropy,
    "kl_to_final": _kl_to_final,
    "rank": _rank,
    "top_token_id": lambda observed: observed.logits.top,
    "step_size": _step_size,
    "step_angle": _step_angle,
}


@dataclass(frozen=True, eq=False)
class Reading:
    """The lens at some positions, with a row for each token that was expected at each."""

    # (row, layer)
    cross_entropy: Tensor
    expected_cross_entropy: Tensor
    entropy: Tensor
    kl_to_final: Tensor
    rank: Tensor
    top_token_id: Tensor
    # Layer 0 has no step, and holds the whole way to the last layer in its place.
    step_size: Tensor
    step_angle: Tensor
    # (row,), of the final layer
    token_id: Tensor
    margin: Tensor
    # (row, alternative), of the final layer
    alternative_ids: Tensor
    alternative_probabilities: Tensor

    @staticmethod
    def concat(parts: Sequence["Reading"]) -> "Reading":
        """Also moves them to the CPU."""
        joined = {}
        for name in vars(parts[0]):
            joined[name] = torch.cat([getattr(part, name).cpu() for part in parts])
        return Reading(**joined)

    def take(self, rows: Sequence[int]) -> "Reading":
        index = torch.as_tensor(rows, dtype=torch.long)
        return Reading(**{name: column[index] for name, column in vars(self).items()})

    def finite(self) -> Tensor:
        """(row,): whether all of a row's numbers are usable."""
        by_field = [
            field.reshape(len(field), -1).isfinite().all(1) for field in vars(self).values()
        ]
        return torch.stack(by_field).all(0)


def read_lens(
    readout: Readout,
    residuals: Tensor,
    features: Tensor,
    sizes: Sizes,
    expected: Sequence[Sequence[int]],
    emitted: Sequence[int] | None = None,
    summer: Summer = sum_tiles,
) -> Reading:
    """Read (position, layer, width) vectors. Without `emitted`, it is the final layer's top.

    A position is read once, and returned once for each token that is `expected` there.
    """
    device = features.device
    final = readout.logits(features[:, -1])  # (position, vocabulary), soon probabilities
    best, best_ids = final.topk(ALTERNATIVES)
    # A tie goes to the lowest id, as in argmax. NaN equals nothing, and gets the last.
    top = torch.where(best == best[:, :1], best_ids, readout.vocabulary - 1).amin(1)
    tokens = top if emitted is None else integers(emitted, device)

    last = reduce_final(final, top, tokens, sizes)
    logits = Reduced(*(at_end[:, None] for at_end in last))
    if features.shape[1] > 1:
        inner = features[:, :-1].contiguous()
        earlier = reduce_earlier(readout, inner, tokens, final, sizes, summer)
        logits = Reduced(*(torch.cat(pair, 1) for pair in zip(earlier, logits, strict=True)))
    observed = _Observed(logits, residuals.to(device).float(), tokens[:, None])
    by_position = {name: measure(observed) for name, measure in MEASURES.items()}
    by_position["token_id"] = tokens
    by_position["margin"] = best[:, 0] - best[:, 1]
    by_position["alternative_ids"] = best_ids
    by_position["alternative_probabilities"] = final.gather(1, best_ids)

    positions = integers([place for place, ids in enumerate(expected) for _ in ids], device)
    expected_ids = integers([token for ids in expected for token in ids], device)
    by_row = {name: values[positions] for name, values in by_position.items()}
    # In parts, so that the features are never held more than twice.
    parts = zip(positions.split(len(features)), expected_ids.split(len(features)), strict=True)
    expected_logits = torch.cat([readout.logit_of(features[part], ids) for part, ids in parts])
    computed = Reduced(*(field[positions] for field in logits)).cross_entropy(expected_logits)
    is_emitted = (expected_ids == by_row["token_id"])[:, None]
    by_row["expected_cross_entropy"] = torch.where(is_emitted, by_row["cross_entropy"], computed)
    return Reading(**by_row)
